// What the capture of release a8b374c and its tests share.
import assert from "node:assert/strict";
import { join } from "node:path";
import { SignJWT } from "jose";
import { encodeForm } from "./launcher.js";

export const STORE_IDS = {
  /** Has every kind of counter, override and record. Its counters and callers are in its row of state. */
  inline: 42,
  /** The same, but further callers have moved those entries to the tables `counters` and `callers`. */
  spilled: 43,
  /** Has an open lease of 3 permits, of which 1 is consumed, after 3 other requests. */
  leased: 44,
  blocked: 45,
  /** Its overrides and audit entries are not in the directory, which was unreachable. */
  unpublished: 46,
  /** Its install has created 9,999 of the 10,000 partitions that the rule `devices` allows. */
  partitioned: 47,
  jwt: 48,
};
/** The merchant keys that overflow the `spilled` store's row of state. Each counts once in 4 regions of its own. */
export const MERCHANT_KEY_COUNT = 40;
export const LOGIN_OPTIONS = { headers: { "cf-connecting-ip": "203.0.113.7" } };
export const PER_TOKEN_CONFIG = "wrangler.per-token.toml";
export const PER_TOKEN_CALLERS = [
  { authorization: "Bearer t1", requestCount: 2, limit: 15 },
  { authorization: "Token t2", requestCount: 3, limit: 18 },
];

/** @type {import("./launcher.js").Release} */
export const RELEASE = {
  fixtureDirectory: join(import.meta.dirname, "release-a8b374c"),
  captureTime: Date.UTC(2040, 0, 2, 12),
  isClockFrozen: true,
  /** A token is `install.ID.STORE` or `merchant.ID.STORE`. */
  getIdentity(authorization) {
    const [kind, id, store_id] = authorization.replace("Bearer ", "").split(".");
    const install_id = kind === "install" ? id : undefined;
    return { store_id, install_id, key_id: `key_${id}`, user_id: `user_${id}`, plan: "pro", billing_day: 15 };
  },
  writes: {
    multipart: encodeForm("first"),
    query: { path: "/v1/orders?amount=10" },
    vary: { headers: { "x-account": "first" } },
    unknown: { path: "/v1/payments" },
    cost: { path: "/v1/completions" },
    "running-unknown": { path: "/v1/payments" },
    "running-cost": { path: "/v1/completions" },
    "running-slot": { path: "/v1/images" },
    "running-stream": { path: "/v1/images" },
  },
};

/** Sends the requests of one caller of a store, and admin calls under that store's path. */
export function createClient(gateway, storeId, caller = "install.7") {
  const token = `${caller}.${storeId}`;
  return {
    get: (path, headers) => gateway.send("GET", path, { token, headers }),
    sendWrite: (key, overrides) => gateway.sendWrite(key, { token, ...overrides }),
    callAdmin: (method, path, body) => gateway.callAdmin(method, `/stores/${storeId}${path}`, body),
  };
}

/** Signs a token that is issued at `issuedAt`. `claims` replace the default ones. */
export function signJwt(issuedAt, claims) {
  const defaultClaims = {
    iss: "https://auth.example.com/",
    aud: "api",
    sub: "user_1",
    azp: "client_1",
    scope: "openid orders",
    permissions: ["orders:read", "orders:write"],
    org_id: STORE_IDS.jwt,
    plan: "pro",
    jti: `${issuedAt}`,
    iat: issuedAt / 1000,
    exp: issuedAt / 1000 + 60,
  };
  const secret = Buffer.from("the-hs256-secret-of-the-upgrade-tests");
  return new SignJWT({ ...defaultClaims, ...claims }).setProtectedHeader({ alg: "HS256" }).sign(secret);
}

/** The admin API's responses that come from the directory, by path. */
export async function readDirectory(gateway) {
  const usagePaths = ["2039-11", "2039-12", "2040-01"].map((month) => `/usage?month=${month}`);
  const responses = {};
  for (const path of ["/stores", "/overrides", "/audit", ...usagePaths]) {
    const { cursor, ...page } = await gateway.callAdmin("GET", path);
    assert.equal(cursor, null, `${path} has more than one page`);
    responses[path] = page;
  }
  return responses;
}

/** The admin API's responses that come from a store's own objects, by path, without entity tags and idle minutes. */
export async function readStore(gateway, storeId) {
  const responses = {};
  for (const path of ["/usage", "/installs/7/usage", "/installs/8/usage", "/installs/9/usage"]) {
    const { etag, ...usage } = await gateway.callAdmin("GET", `/stores/${storeId}${path}`);
    if (usage.last_hour) usage.last_hour = usage.last_hour.filter(({ admitted, refused }) => admitted + refused > 0);
    responses[path] = usage;
  }
  for (const state of ["running", "answered", "outcome_unknown"]) {
    const { records } = await gateway.callAdmin("GET", `/stores/${storeId}/records?state=${state}`);
    responses[`/records?state=${state}`] = records.toSorted((a, b) => (a.key < b.key ? -1 : 1));
  }
  return responses;
}
