// JWT identity. `jose` makes the tokens and key sets, and a loopback server publishes the keys.
import assert from "node:assert/strict";
import { generateKeyPairSync, sign } from "node:crypto";
import { once } from "node:events";
import http from "node:http";
import { after, beforeEach, test } from "node:test";
import { base64url, EncryptJWT, exportJWK, exportSPKI, generateKeyPair, SignJWT, UnsecuredJWT } from "jose";
import { countStatuses, runConcurrently, runPooled, waitUntil } from "../support/client.js";
import {
  assertRejection,
  createEnvironment,
  createSharedEnvironment,
  DAY,
  getRemaining,
  isReplay,
  MINUTE,
  SECOND,
} from "../support/environment.js";
import { assertMatchesOpenApi } from "../support/openapi.js";
import { respondWith } from "../support/origin.js";
import { readPersistedBytes, STARTER } from "../support/scenarios.js";

const [ISSUER, AUDIENCE] = ["https://auth.example.com/", "api"];
const JWT_SECRET = "a-shared-secret-of-32-characters";
const [KEY_SET_TTL, REFETCH_INTERVAL] = [10 * MINUTE, 5 * SECOND];
const encodeText = (text) => new TextEncoder().encode(text);
let serial = 0;

async function createKey(alg, kid = `key-${++serial}`) {
  const { publicKey, privateKey } = await generateKeyPair(alg);
  return { alg, kid, publicKey, privateKey, jwk: { ...(await exportJWK(publicKey)), alg, kid, use: "sig" } };
}

const KEYS = {};
for (const alg of ["RS256", "PS256", "ES256", "EdDSA", "Ed25519"]) KEYS[alg] = await createKey(alg);
const SECRET_KEY = { alg: "HS256", privateKey: encodeText(JWT_SECRET) };

/** `handler`, if set, responds instead of `keys`. `requests` holds the headers of each fetch. */
const jwks = { keys: [], handler: undefined, requests: [] };
const server = http.createServer((request, response) => {
  jwks.requests.push(request.headers);
  (jwks.handler ?? respondWith(200, { keys: jwks.keys }))(response);
});
await once(server.listen(0, "127.0.0.1"), "listening");
after(() => server.close().closeAllConnections());

/** Environment options. `jwt` adds to the `identity.jwt` table, and `identity` to its parent. */
function buildOptions({ jwt, identity, vars } = {}) {
  const jwks_url = `http://127.0.0.1:${server.address().port}/jwks.json`;
  const table = { jwks_url, issuer: ISSUER, audience: AUDIENCE, store_id: "org_id", user_id: "sub", ...jwt };
  const policy = (base) => Object.assign(base, { identity: { jwt: table, ...identity }, logs: { sample: 1 } });
  return { toml: STARTER, vars, policy };
}

const shared = await createSharedEnvironment(buildOptions({ vars: { ORIGIN_SECRET: "origin-secret" } }));
beforeEach(() => {
  Object.assign(jwks, { keys: Object.values(KEYS).map(({ jwk }) => jwk), handler: undefined, requests: [] });
  return shared.advance(KEY_SET_TTL);
});

/** Valid claims for a new store. */
function buildClaims(environment, claims) {
  const exp = (environment.now + DAY) / SECOND;
  return { iss: ISSUER, aud: AUDIENCE, sub: "ann", org_id: `org-${++serial}`, jti: `${serial}`, exp, ...claims };
}

const createCaller = (environment, token) => Object.assign(environment.createAnonymousCaller(), { token });

async function createJwtCaller({ environment = shared, key = KEYS.ES256, claims, header } = {}) {
  const jwt = new SignJWT(buildClaims(environment, claims));
  jwt.setProtectedHeader({ alg: key.alg, kid: key.kid, ...header });
  return createCaller(environment, await jwt.sign(key.privateKey, { crit: { extension: true } }));
}

/** Sends a GET with a new token. */
const sendWithJwt = async (options) => (await createJwtCaller(options)).get();

async function assertAccepted(options) {
  const response = await sendWithJwt(options);
  assert.equal(response.status, 200, response.text);
}

async function assertUnauthorized(caller, expectedMessage) {
  const forwardedCount = caller.seen.length;
  const response = await caller.get();
  assertRejection(response, 401, "unauthorized", expectedMessage);
  assert.deepEqual([response.headers["www-authenticate"], caller.seen.length], ["Bearer", forwardedCount]);
}

for (const key of [...Object.values(KEYS), SECRET_KEY]) {
  test(`${key.alg}: a valid token is accepted, and a modified one gets 401`, async (t) => {
    const environment =
      key === SECRET_KEY
        ? await createEnvironment(t, buildOptions({ jwt: { jwks_url: undefined }, vars: { JWT_SECRET } }))
        : shared;
    const caller = await createJwtCaller({ environment, key });
    const response = await caller.get();
    assert.deepEqual([response.status, getRemaining(response).store, caller.lookups], [200, 99, []]);
    const [header, payload, signature] = caller.token.split(".");
    const otherPayload = base64url.encode(JSON.stringify(buildClaims(environment)));
    await assertUnauthorized(createCaller(environment, `${header}.${otherPayload}.${signature}`), /invalid signature/);
    const zeroSignature = "A".repeat(signature.length);
    for (const invalid of ["", "!", signature.slice(0, 40), `${signature}AAAA`, zeroSignature]) {
      await assertUnauthorized(createCaller(environment, `${header}.${payload}.${invalid}`), /invalid signature/);
    }
  });
}

test("alg none, an unlisted algorithm and a crit header get 401 without a fetch", async () => {
  await assertUnauthorized(createCaller(shared, new UnsecuredJWT(buildClaims(shared)).encode()), /unsupported/);
  await assertUnauthorized(await createJwtCaller({ key: await createKey("ES384") }), /unsupported/);
  await assertUnauthorized(await createJwtCaller({ header: { crit: ["extension"], extension: 1 } }), /unsupported/);
  assert.deepEqual(jwks.requests, []);
});

test("an HMAC signed with the public key or a published secret gets 401, with or without JWT_SECRET", async (t) => {
  const withSecret = await createEnvironment(t, buildOptions({ vars: { JWT_SECRET } }));
  const { kid, jwk, publicKey } = KEYS.RS256;
  const publishedSecret = "a-secret-that-the-key-set-publishes";
  jwks.keys.push({ kty: "oct", kid, k: base64url.encode(publishedSecret) });
  for (const environment of [shared, withSecret]) {
    await assertAccepted({ environment, key: KEYS.RS256 });
    for (const secret of [await exportSPKI(publicKey), JSON.stringify(jwk), jwk.n, publishedSecret]) {
      const key = { alg: "HS256", kid, privateKey: encodeText(secret) };
      await assertUnauthorized(await createJwtCaller({ environment, key }), /unknown key|invalid signature/);
    }
  }
  await assertAccepted({ environment: withSecret, key: SECRET_KEY });
});

test("a key in the token's header, for encryption, for another algorithm or under 2048 bits is not used", async () => {
  const [embeddedKey, encryptionKey] = [await createKey("ES256"), await createKey("ES256")];
  const short = generateKeyPairSync("rsa", { modulusLength: 1024 });
  jwks.keys = [
    { ...encryptionKey.jwk, use: "enc" },
    { ...KEYS.RS256.jwk, alg: "PS256" },
    short.publicKey.export({ format: "jwk" }),
  ];
  for (const key of [embeddedKey, encryptionKey, KEYS.RS256]) {
    await assertUnauthorized(await createJwtCaller({ key, header: { jwk: key.jwk } }), /unknown key/);
  }
  // `jose` does not sign with a 1024-bit key.
  const text = [{ alg: "RS256" }, buildClaims(shared)].map((part) => base64url.encode(JSON.stringify(part))).join(".");
  const signature = base64url.encode(sign("sha256", encodeText(text), short.privateKey));
  await assertUnauthorized(createCaller(shared, `${text}.${signature}`), /unknown key/);
});

test("an invalid iss, aud, exp or nbf gets 401 without a fetch", async () => {
  const now = shared.now / SECOND;
  for (const [claims, expectedMessage] of [
    [{ iss: "https://auth.example.com" }, /another issuer/],
    [{ iss: undefined }, /another issuer/],
    [{ aud: "api2" }, /another audience/],
    [{ aud: ["web", "API"] }, /another audience/],
    [{ aud: undefined }, /another audience/],
    [{ exp: now }, /has expired/],
    [{ exp: -1 }, /has expired/],
    [{ exp: undefined }, /no valid exp/],
    [{ exp: `${now + 60}` }, /no valid exp/],
    [{ nbf: now + 6 }, /not valid yet/],
    [{ nbf: "0" }, /not valid yet/],
  ]) {
    await assertUnauthorized(await createJwtCaller({ claims }), expectedMessage);
  }
  assert.deepEqual(jwks.requests, []);
  for (const claims of [{ aud: ["web", AUDIENCE] }, { exp: now + 1 }, { exp: 1e30 }, { nbf: now + 5 }]) {
    await assertAccepted({ claims });
  }
});

test("a token that is not a JWT, or lacks the store claim, gets 401", async () => {
  await assertUnauthorized(shared.createMerchant(), /not a JWT/);
  await assertUnauthorized(await createJwtCaller({ claims: { org_id: undefined } }), /org_id/);
});

test("a cached token is rejected from its exp on, for a replay too", async () => {
  const caller = await createJwtCaller({ claims: { exp: shared.now / SECOND + 2 } });
  await caller.postOrder("k");
  await shared.advance(2 * SECOND - 1);
  assert.ok(isReplay(await caller.postOrder("k")));
  await shared.advance(1);
  assertRejection(await caller.postOrder("k"), 401, "unauthorized", /has expired/);
  await assertUnauthorized(caller, /has expired/);
});

test("concurrent tokens share one fetch, which carries no credential", async () => {
  const responses = await runConcurrently(20, () => sendWithJwt());
  assert.deepEqual([countStatuses(responses), jwks.requests.length], [{ 200: 20 }, 1]);
  assert.doesNotMatch(JSON.stringify(jwks.requests), /authorization|origin-secret/);
});

test("a rotated key is fetched when a token names it", async () => {
  await assertAccepted();
  const key = await createKey("ES256");
  jwks.keys.push(key.jwk);
  await shared.advance(REFETCH_INTERVAL);
  await assertAccepted({ key });
  await assertAccepted();
  assert.equal(jwks.requests.length, 2);
});

for (const [description, kid] of [
  ["has no kid", undefined],
  ["reuses the kid", "current"],
]) {
  test(`a rotated key that ${description} is fetched when a signature fails`, async () => {
    for (const generated of [await createKey("ES256"), await createKey("ES256")]) {
      jwks.keys = [{ ...generated.jwk, kid }];
      await assertAccepted({ key: { ...generated, kid } });
      await shared.advance(REFETCH_INTERVAL);
    }
    assert.equal(jwks.requests.length, 2);
  });
}

test("a withdrawn key is accepted for 10 minutes, and a cached token of it for 60 s more", async () => {
  await assertAccepted();
  jwks.keys = [KEYS.RS256.jwk];
  await shared.advance(KEY_SET_TTL - SECOND);
  const caller = await createJwtCaller();
  assert.equal((await caller.get()).status, 200);
  await shared.advance(SECOND);
  await assertUnauthorized(await createJwtCaller(), /unknown key/);
  assert.equal((await caller.get()).status, 200);
  await shared.advance(MINUTE - SECOND);
  await assertUnauthorized(caller, /unknown key/);
});

test("entries of an unknown type in the key set are ignored", async () => {
  jwks.keys.unshift(null, { kty: "AKP", pub: "AAAA" }, { kid: 7 });
  await assertAccepted();
});

for (const [description, buildKey] of [
  ["unknown kids", (key, index) => ({ ...key, kid: `unknown-${index}` })],
  ["invalid signatures", (key) => ({ ...key, kid: KEYS.ES256.kid })],
]) {
  test(`a flood of ${description} causes one fetch in 5 s, and valid tokens still pass`, async () => {
    const key = await createKey("ES256");
    for (const expectedFetchCount of [1, 2]) {
      const responses = await runPooled(100, 10, (index) => sendWithJwt({ key: buildKey(key, index) }));
      await shared.advance(REFETCH_INTERVAL - 1);
      responses.push(await sendWithJwt({ key: buildKey(key, 100) }));
      await assertAccepted();
      assert.deepEqual([countStatuses(responses), jwks.requests.length], [{ 401: 101 }, expectedFetchCount]);
      await shared.advance(1);
    }
  });
}

test("a JWKS outage with no cached key gives 502, with one fetch a second, until it ends", async (t) => {
  const environment = await createEnvironment(t, buildOptions());
  const caller = await createJwtCaller({ environment });
  for (const handler of [
    respondWith(500),
    respondWith(401),
    respondWith(200, "<html>"),
    respondWith(200, { error: "no keys member" }),
    respondWith(200, { keys: jwks.keys, padding: "x".repeat(512 << 10) }),
    (response) => response.destroy(),
  ]) {
    jwks.handler = handler;
    assertRejection(await caller.get(), 502, "server_error");
    const fetchCount = jwks.requests.length;
    assertRejection(await sendWithJwt({ environment }), 502, "server_error");
    assert.equal(jwks.requests.length, fetchCount);
    await environment.advance(SECOND);
  }
  jwks.handler = () => {};
  assertRejection(await environment.advanceUntilSettled(caller.get(), 10 * SECOND), 502, "server_error");
  jwks.handler = undefined;
  await environment.advance(SECOND);
  assert.deepEqual([(await caller.get()).status, caller.seen.length], [200, 1]);
});

test("cached keys outlast a JWKS outage, during which an unknown kid gets 502", async () => {
  await assertAccepted();
  jwks.handler = respondWith(503);
  await shared.advance(DAY);
  await assertAccepted();
  await shared.advance(MINUTE - 1);
  await assertAccepted();
  assert.equal(jwks.requests.length, 2);
  await waitUntil(() => shared.logs.some(({ message }) => message.includes("the JWKS could not be fetched")));
  const key = await createKey("ES256");
  assertRejection(await sendWithJwt({ key }), 502, "server_error");
  await assertUnauthorized(await createJwtCaller({ key: { ...key, kid: KEYS.ES256.kid } }), /invalid signature/);
  Object.assign(jwks, { handler: undefined, keys: [key.jwk] });
  await shared.advance(REFETCH_INTERVAL);
  await assertAccepted({ key });
});

test("a retry after a token refresh replays, but not for another subject, client, scope or store", async () => {
  const base = { org_id: "refresh", client_id: "web", scope: "read write" };
  const postOrder = async (claims, key) =>
    (await createJwtCaller({ key, claims: { ...base, ...claims } })).postOrder("k");
  const first = await postOrder();
  for (const claims of [{}, { scope: "write read" }, { scope: undefined, scp: ["write", "read"] }]) {
    const retry = await postOrder(claims, KEYS.RS256);
    assert.deepEqual([isReplay(retry), retry.text], [true, first.text]);
  }
  for (const claims of [{ scope: "read" }, { sub: "bob" }, { client_id: "cli" }, { org_id: "other" }]) {
    const response = await postOrder(claims);
    assert.deepEqual([response.status, isReplay(response)], [201, false], JSON.stringify(claims));
  }
});

/** Writes with a token that has `firstClaims`, and repeats the write with one that has `repeatClaims`. */
async function repeatWrite(firstClaims, repeatClaims, environment = shared) {
  const org_id = `org-${++serial}`;
  const create = (claims) => createJwtCaller({ environment, claims: { org_id, ...claims } });
  const [first, second] = [await create(firstClaims), await create(repeatClaims)];
  const origin = respondWith(201, "confidential", { location: "/confidential" });
  assert.equal((await first.postOrder("k", { origin })).status, 201);
  return { repeat: await second.postOrder("k"), first, second };
}

test("a repeat under other roles, groups or permissions neither replays nor runs", async () => {
  for (const buildPermissions of [
    (values) => ({ permissions: values }),
    (values) => ({ roles: values }),
    (values) => ({ role: values[0] }),
    (values) => ({ groups: values }),
    (values) => ({ "cognito:groups": values }),
    (values) => ({ "https://example.com/roles": values }),
    (values) => ({ realm_access: { roles: values } }),
    (values) => ({ resource_access: { api: { roles: values } } }),
    (values) => ({ app_metadata: { userRole: values[0] } }),
    (values) => ({ o: { id: "org", rol: values[0] } }),
    (values) => ({ wids: values }),
    (values) => ({ scopes: values }),
    (values) => ({ role_ids: values }),
    (values) => ({ perms: values }),
    (values) => ({ roles: Object.fromEntries(values.map((value) => [value, {}])) }),
    (values) => ({ admin_access: values.length > 0 }),
    (values) => ({ memberships: [{ org: values[0], role: "owner" }] }),
    (values) => ({ permissions: values, undecodable: "\ud83d" }),
  ]) {
    const { repeat, first, second } = await repeatWrite(buildPermissions(["admin"]), buildPermissions([]));
    assertRejection(repeat, 500, "response_unavailable", /status 201.*other roles or permissions/);
    assert.deepEqual([repeat.headers["idempotency-body"], isReplay(repeat), second.seen.length], ["omitted", true, 0]);
    assert.doesNotMatch(repeat.text + repeat.rawHeaders, /confidential/);
    assert.equal((await first.postOrder("k")).text, "confidential");
  }
});

test("a repeat replays if its permissions differ only in order, or in an empty list", async () => {
  const buildClaims = (roles) => ({ roles, authorization: { permissions: [{ rsid: 1, scopes: roles }] } });
  const { repeat } = await repeatWrite(
    { ...buildClaims(["a", "b"]), groups: [], sid: 1 },
    { ...buildClaims(["b", "a"]), sid: 2 },
  );
  assert.equal(repeat.text, "confidential");
});

test("under a key_id claim and null_data too, a narrower scope gets response_unavailable", async (t) => {
  const { policy, ...options } = buildOptions({ jwt: { key_id: "sub" } });
  const environment = await createEnvironment(t, {
    ...options,
    policy: (base) => Object.assign(policy(base).idempotency, { omitted_body: "null_data" }),
  });
  const { repeat } = await repeatWrite({ scope: "read write" }, { scope: "read" }, environment);
  assertRejection(repeat, 500, "response_unavailable");
});

test("an empty subject is absent, so service tokens of Cloudflare Access share no record", async () => {
  for (const [firstName, secondName, isReplayExpected] of [
    ["a.access", "b.access", false],
    ["a.access", "a.access", true],
    [undefined, undefined, false],
  ]) {
    const { repeat } = await repeatWrite({ sub: "", common_name: firstName }, { sub: "", common_name: secondName });
    assert.deepEqual([repeat.status, isReplay(repeat)], [201, isReplayExpected]);
  }
});

test("the key set is fetched with a User-Agent, and the health check fetches it too", async () => {
  const readHealth = async () => {
    const response = await shared.sendAdmin("GET", "/health");
    assertMatchesOpenApi("GET", "/health", undefined, response);
    return [response.status, response.json.keys.problem];
  };
  assert.deepEqual(await readHealth(), [200, null]);
  assert.match(jwks.requests[0]["user-agent"], /^bawaba\/\d/);
  jwks.keys = [];
  assert.deepEqual(await readHealth(), [503, "the JWKS has no key"]);
  jwks.handler = respondWith(403);
  assert.deepEqual(await readHealth(), [503, "the JWKS could not be fetched: status 403"]);
});

test("a key set at the gateway's or the origin's host is fetched from the origin, else from its URL", async (t) => {
  const script = `export default { fetch: ({ url }, { KEYS }) =>
    url.endsWith("/base/v1/jwks.json") ? Response.json(KEYS) : new Response("", { status: url.endsWith("orders") ? 200 : 404 }) };`;
  const bindings = { KEYS: { keys: jwks.keys } };
  const publicHost = `127.0.0.1:${server.address().port}`;
  for (const [jwks_url, host, expectedPublicFetches] of [
    ["https://api.test/api/jwks.json", "api.test", 0],
    ["https://origin.test/base/v1/jwks.json", "api.test", 0],
    [`http://${publicHost}/jwks.json`, publicHost, 1],
  ]) {
    const { policy, ...options } = buildOptions({
      jwt: { jwks_url },
      vars: { ORIGIN_URL: "https://origin.test/base" },
    });
    const environment = await createEnvironment(t, {
      ...options,
      policy: (base) => Object.assign(policy(base), { origin_prefix: "/v1", addresses: [{ prefix: "/api" }] }),
      worker: { serviceBindings: { ORIGIN: "api" } },
      workers: [{ name: "api", modules: true, script, bindings, compatibilityDate: "2026-12-01" }],
    });
    const response = await (await createJwtCaller({ environment })).get("/api/orders", { headers: { host } });
    assert.deepEqual([response.status, jwks.requests.length], [200, expectedPublicFetches], jwks_url);
  }
});

test("a token with neither subject nor client is its own credential", async () => {
  const claims = { org_id: "no-subject", sub: undefined };
  const [caller, other] = [await createJwtCaller({ claims }), await createJwtCaller({ claims })];
  await caller.postOrder("k");
  assert.deepEqual([isReplay(await caller.postOrder("k")), isReplay(await other.postOrder("k"))], [true, false]);
});

test("claim paths reach names with dots and array elements", async (t) => {
  const jwt = { store_id: "https://example.com/org.id", key_id: "grants[1].id", user_id: "users.0" };
  const environment = await createEnvironment(t, buildOptions({ jwt }));
  const claims = { "https://example.com/org": { id: 42 }, grants: [{ id: "a" }, { id: "b" }], users: ["bob"] };
  const caller = await createJwtCaller({ environment, claims });
  await caller.get();
  const getHeader = (name) => caller.seen[0].headers[`x-gateway-${name}`];
  assert.deepEqual(["store", "key", "user"].map(getHeader), ["42", "b", "bob"]);
});

test("X-Gateway-User is the encoded user_id claim, never the client's header", async () => {
  for (const [sub, expected] of [
    ["auth0|ann/é", "auth0|ann%2F%C3%A9"],
    [undefined, undefined],
  ]) {
    const caller = await createJwtCaller({ claims: { sub } });
    await caller.get("/v1/orders", { headers: { "x-gateway-user": "admin" } });
    assert.equal(caller.seen[0].headers["x-gateway-user"], expected);
  }
});

test("beside look_up, only other tokens are looked up, and both kinds share a store's budget", async (t) => {
  const identity = { look_up: "/v1/whoami", store_id: "data.store_id" };
  const environment = await createEnvironment(t, buildOptions({ identity }));
  const apiKey = environment.createMerchant({ store: 42 });
  assert.equal(getRemaining(await sendWithJwt({ environment, claims: { org_id: "42" } })).store, 99);
  assert.equal(getRemaining(await apiKey.get()).store, 98);
  await assertUnauthorized(await createJwtCaller({ environment, claims: { iss: "other" } }), /another issuer/);
  assert.equal(environment.origin.lookups.length, 1);

  const encrypted = new EncryptJWT({}).setProtectedHeader({ alg: "dir", enc: "A256GCM" });
  for (const token of ["key.with.dots", await encrypted.encrypt(encodeText(JWT_SECRET))]) {
    const caller = createCaller(environment, token);
    caller.setIdentity({ data: { store_id: 43 } });
    assert.deepEqual([(await caller.get()).status, caller.lookups.length], [200, 1], token);
  }
});

test("beside per_token, other tokens are their own stores, and an invalid JWT still gets 401", async (t) => {
  const environment = await createEnvironment(t, buildOptions({ identity: { per_token: true } }));
  const callers = [await createJwtCaller({ environment, claims: { org_id: 42 } }), environment.createCaller()];
  for (const caller of callers) await caller.get();
  assert.match(callers.map(({ seen }) => seen[0].headers["x-gateway-store"]).join(), /^42,token_[0-9a-f]{32}$/);
  await assertUnauthorized(await createJwtCaller({ environment, claims: { exp: 1 } }), /has expired/);
});

for (const [expectedMessage, settings] of [
  [/identity\.jwt\.jwks_url: must be an https URL/, { jwt: { jwks_url: "http://auth.example.com/jwks.json" } }],
  [/identity\.jwt\.issuer: is empty/, { jwt: { issuer: "" } }],
  [/identity\.jwt\.audience: is empty/, { jwt: { audience: "" } }],
  [/identity\.jwt: .*store_id/, { jwt: { store_id: undefined } }],
  [/identity\.look_up: .*under identity\.jwt/, { identity: { store_id: "org_id" } }],
  [/JWT_SECRET: is not set/, { jwt: { jwks_url: undefined } }],
  [/JWT_SECRET: must have at least 32 bytes/, { vars: { JWT_SECRET: JWT_SECRET.slice(1) } }],
]) {
  test(`a configuration error matches ${expectedMessage}`, async (t) => {
    const environment = await createEnvironment(t, buildOptions(settings));
    // Without a token, so that a missing check cannot cause a fetch of `jwks_url`.
    assertRejection(await environment.createAnonymousCaller().get(), 500, "server_error", expectedMessage);
  });
}

test("no token and no JWT_SECRET reaches storage or the log", async (t) => {
  const environment = await createEnvironment(t, buildOptions({ vars: { JWT_SECRET } }));
  jwks.handler = respondWith(500);
  const secrets = [JWT_SECRET];
  for (const [options, expectedStatus] of [
    [{ key: SECRET_KEY }, 201],
    [{ key: SECRET_KEY, claims: { sub: undefined } }, 201],
    [{ key: SECRET_KEY, claims: { exp: 1 } }, 401],
    [{ key: KEYS.ES256 }, 502],
  ]) {
    const caller = await createJwtCaller({ environment, ...options });
    const { status, headers } = await caller.postOrder("k", { origin: respondWith(201, "recorded-body") });
    assert.equal(status, expectedStatus);
    await waitUntil(() => environment.logs.some(({ message }) => message.includes(headers["x-request-id"])));
    secrets.push(...caller.token.split(".").slice(1));
  }
  const output = await readPersistedBytes(environment);
  assert.ok(output.includes("recorded-body"));
  assert.deepEqual(
    secrets.filter((secret) => output.includes(secret)),
    [],
  );
});
