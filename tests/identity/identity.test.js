import assert from "node:assert/strict";
import { test } from "node:test";
import { countStatuses, runPooled, waitUntil, withTimeout } from "../support/client.js";
import { assertRejection, createSharedEnvironment, getRemaining, isReplay, SECOND } from "../support/environment.js";
import { respondWith, sendJson } from "../support/origin.js";

const environment = await createSharedEnvironment();
const withClientAddress = (address) => ({ headers: { "cf-connecting-ip": address } });

test("a lookup response with `app` is an install; with none or null, a merchant key", async () => {
  const data = { key_id: "k", store_id: "kinds" };
  const getBudgetNames = async (extra) =>
    Object.keys(getRemaining(await environment.createCaller({ data: { ...data, ...extra } }).get()));
  assert.deepEqual(await getBudgetNames({ app: { install_id: 7 } }), ["install", "ceiling", "store"]);
  assert.deepEqual(await getBudgetNames({ app: null }), ["ceiling", "store"]);
  assert.deepEqual(await getBudgetNames({}), ["ceiling", "store"]);
});

test("no header of the client's decides identity", async () => {
  const app = environment.createInstall();
  await app.get("/v1/x", { headers: { "x-gateway-store": "other", "x-gateway-install": "other" } });
  assert.equal(app.seen[0].headers["x-gateway-store"], String(app.store));
  assert.equal(getRemaining(await app.get()).install, 118);
});

test('42 and "42" are one id, and no two ids share an object', async () => {
  await environment.createInstall({ store: 424242, install: 7 }).get();
  assert.deepEqual(getRemaining(await environment.createInstall({ store: "424242", install: "7" }).get()), {
    install: 118,
    ceiling: 598,
    store: 598,
  });
  for (const [store, install] of [
    ["a/b", "c"],
    ["a", "b/c"],
    ["a%2Fb", "c"],
    ["a:b", "c"],
    ["a", "b:c"],
    ["متجر\r\nX: 1", "c"],
  ]) {
    assert.equal(getRemaining(await environment.createInstall({ store, install }).get()).install, 119, store);
  }
  assert.equal(decodeURIComponent(environment.origin.seen.at(-1).headers["x-gateway-store"]), "متجر\r\nX: 1");
});

test("an identity is cached for 60 s", async () => {
  const [early, late] = [environment.createInstall(), environment.createInstall()];
  for (const app of [early, late]) {
    await app.get();
    app.setIdentity(undefined);
  }
  await environment.advance(60 * SECOND - 1);
  assert.equal((await early.get()).status, 200);
  await environment.advance(1);
  assert.equal((await late.get()).status, 401);
  assert.equal(late.lookups.length, 2);
});

test("an identity is refreshed from 50 s, and a failed refresh does not shorten its 60 s", async () => {
  const app = environment.createInstall();
  await app.get();
  app.setIdentity(respondWith(500));
  await environment.advance(50 * SECOND - 1);
  await app.get();
  assert.equal(app.lookups.length, 1);
  await environment.advance(1);
  await app.get();
  await waitUntil(() => app.lookups.length === 2);
  await app.lookups[1].closed;
  await environment.advance(10 * SECOND - 1);
  assert.equal((await app.get()).status, 200);
  await environment.advance(1);
  assertRejection(await app.get(), 502, "server_error");
});

test("a 401 from the origin evicts an identity immediately", async () => {
  const app = environment.createInstall();
  await app.postOrder("a");
  app.setIdentity(undefined);
  assert.equal((await app.get("/v1/x", { origin: respondWith(401) })).status, 401);
  assert.equal((await app.postOrder("a")).status, 401);
  assert.deepEqual([app.lookups.length, app.seen.length], [2, 2]);
});

test("a replay is given only to an identity confirmed in the last 5 s", async () => {
  const app = environment.createInstall();
  await app.postOrder("a");
  await environment.advance(5 * SECOND - 1);
  assert.ok(isReplay(await app.postOrder("a")));
  assert.equal(app.lookups.length, 1);
  await environment.advance(1);
  assert.ok(isReplay(await app.postOrder("a")));
  assert.equal(app.lookups.length, 2);
  app.setIdentity(undefined);
  await environment.advance(5 * SECOND);
  const revoked = await app.postOrder("a");
  assert.deepEqual([revoked.status, isReplay(revoked), revoked.json.data], [401, false, undefined]);
});

test("no Bearer token, or one that is not visible ASCII, gets 401 and no lookup", async () => {
  const before = environment.origin.lookups.length;
  for (const authorization of [
    undefined,
    "",
    "Bearer",
    "Bearer ",
    "Basic abc",
    "Bearer a b",
    "Bearer caf\xe9",
    ["Bearer a", "Bearer b"],
  ]) {
    assertRejection(
      await environment.createAnonymousCaller().get("/v1/orders", { headers: { authorization } }),
      401,
      "unauthorized",
    );
  }
  assert.equal(environment.origin.lookups.length, before);
});

test("`bearer` is read in any case", async () => {
  const app = environment.createInstall();
  for (const scheme of ["bearer", "BEARER", "Bearer "]) {
    assert.equal((await app.get("/v1/x", { headers: { authorization: `${scheme} ${app.token}` } })).status, 200);
  }
  assert.equal(app.lookups.length, 1);
});

test("the lookup's own 401, 403 and 429 reach the client unchanged", async () => {
  for (const status of [401, 403, 429]) {
    const app = environment.createCaller(
      respondWith(status, "origin message", { "retry-after": "7", "www-authenticate": "Bearer" }),
    );
    const response = await app.get();
    const { headers } = response;
    assert.deepEqual(
      [response.status, response.text, headers["retry-after"], headers["www-authenticate"]],
      [status, "origin message", "7", "Bearer"],
    );
    assert.equal(app.seen.length, 0);
  }
});

test("any other failure of the lookup is a 502, never a 401", async () => {
  for (const failure of [
    (response) => response.destroy(),
    respondWith(500),
    respondWith(404),
    respondWith(302, "", { location: "/login" }),
    respondWith(200, "<html>"),
    { data: { store_id: 1 } },
    { data: { key_id: "k" } },
    { data: { key_id: "", store_id: 1 } },
    { data: { key_id: "k", store_id: 1, app: {} } },
    { data: { key_id: "k", store_id: 1e30 } },
  ]) {
    assertRejection(
      await environment.createCaller(failure).get(),
      502,
      "server_error",
      "Key lookup failed, retry shortly",
    );
  }
});

test("a lookup times out after 10 s", async () => {
  const waiting = [];
  const [quick, slow] = [0, 1].map(() => environment.createCaller((response) => waiting.push(response)));
  const inTime = quick.get();
  await waitUntil(() => waiting.length === 1);
  const late = slow.get();
  await waitUntil(() => waiting.length === 2);
  await environment.advanceToJustBefore(10 * SECOND);
  sendJson(waiting[0], 200, { data: { key_id: "k", store_id: "slow" } });
  assert.equal((await inTime).status, 200);
  await environment.advance(1);
  assertRejection(await withTimeout(late), 502, "server_error", "Key lookup failed, retry shortly");
});

test("three routes take callers with no token or a rejected one, and create no object", async () => {
  const anonymous = environment.createAnonymousCaller();
  const cost = await environment.measureCost(async () => {
    assert.equal((await anonymous.get("/v1/ping")).status, 200);
    assert.equal((await anonymous.post("/api/v1/signups", { headers: { authorization: "Signed abc" } })).status, 201);
    assert.equal((await anonymous.post("/v1/events")).status, 201);
    assertRejection(await anonymous.post("/v1/events", { key: undefined }), 400, "bad_request");
    assertRejection(await anonymous.post("/v1/ping"), 401, "unauthorized");
    assertRejection(await anonymous.get("/v1/pi%2Fng"), 401, "unauthorized");
  });
  assert.equal(cost.trips, 0);
  assert.equal(environment.origin.seen.at(-1).headers["x-gateway-store"], undefined);
  assert.equal(getRemaining(await environment.createInstall().get("/v1/ping")).install, 119);
  assert.equal((await environment.createCaller(undefined).get("/v1/ping")).status, 200);
});

test("callers with no token get 600 a minute per address, IPv6 by /64, and one bucket without an address", async () => {
  const sendPing = (address) => environment.createAnonymousCaller().get("/v1/ping", withClientAddress(address));
  assert.deepEqual(countStatuses(await runPooled(605, 16, (n) => sendPing(`2001:db8::${n.toString(16)}`))), {
    200: 600,
    429: 5,
  });
  const rejected = await sendPing("2001:db8:0:0:ffff::1");
  assertRejection(rejected, 429, "rate_limited");
  assert.equal(rejected.json.error.retry_after, 60);
  assert.equal((await sendPing("2001:db8:0:1::1")).status, 200);
  assert.deepEqual(countStatuses(await runPooled(601, 16, () => sendPing(undefined))), { 200: 600, 429: 1 });
  await environment.advanceToNextWindow();
  assert.equal((await sendPing("2001:db8::1")).status, 200);
});

for (const [lookupStatus, expectedStatus, cacheSeconds] of [
  [401, 401, 5],
  [403, 403, 5],
  [429, 429, 5],
  [500, 502, 1],
]) {
  test(`a lookup's ${lookupStatus} is cached for ${cacheSeconds} s`, async () => {
    const caller = environment.createCaller(respondWith(lookupStatus, "origin message"));
    await caller.get();
    await environment.advance(cacheSeconds * SECOND - 1);
    const cached = await caller.get();
    if (expectedStatus === 502) assertRejection(cached, 502, "server_error", "Key lookup failed, retry shortly");
    else assert.deepEqual([cached.status, cached.text], [expectedStatus, "origin message"]);
    assert.equal(caller.lookups.length, 1);
    caller.setIdentity({ data: { key_id: "k", store_id: "restored" } });
    await environment.advance(1);
    assert.equal((await caller.get()).status, 200);
  });
}

test("a flood of unknown tokens gets five lookups a second after 600, and creates no object", async () => {
  const [address, confirmedCaller] = [withClientAddress("203.0.113.9"), environment.createInstall()];
  await confirmedCaller.get("/v1/x", address);
  await environment.advanceToNextWindow();
  const sendUnknownToken = () => environment.createCaller(undefined).get("/v1/x", address);
  const before = environment.origin.lookups.length;
  const cost = await environment.measureCost(async () => {
    assert.deepEqual(countStatuses(await runPooled(600, 16, sendUnknownToken)), { 401: 600 });
    assert.deepEqual(countStatuses(await runPooled(1000, 16, sendUnknownToken)), { 401: 5, 429: 995 });
    await environment.advance(SECOND);
    assert.deepEqual(countStatuses(await runPooled(20, 1, sendUnknownToken)), { 401: 5, 429: 15 });
  });
  assert.deepEqual([cost.trips, environment.origin.lookups.length - before], [0, 610]);
  assert.equal(
    (await confirmedCaller.get("/v1/x", address)).status,
    200,
    "a token that was once confirmed is looked up",
  );
  assert.equal((await environment.createInstall().get("/v1/x", withClientAddress("203.0.113.10"))).status, 200);
});
