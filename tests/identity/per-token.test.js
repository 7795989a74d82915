// `identity.per_token`: each token is its own store, and only the origin validates it.
import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { test } from "node:test";
import { createAdminClient } from "../support/admin.js";
import { countStatuses, runPooled } from "../support/client.js";
import {
  assertRejection,
  createEnvironment,
  createSharedEnvironment,
  getRemaining,
  HOUR,
  isReplay,
  MINUTE,
  SECOND,
} from "../support/environment.js";
import { respondWith } from "../support/origin.js";
import { STARTER } from "../support/scenarios.js";

const environment = await createSharedEnvironment({
  toml: STARTER,
  policy(policy) {
    policy.identity = { per_token: true };
    policy.limits.plans.standard.requests = 5;
    policy.guard = { bad_tokens_per_minute: 3, look_ups_per_second: 2 };
  },
});
const rejectToken = respondWith(401, "invalid token");

test("each token is its own store, named by a hash, and none is looked up", async () => {
  const [caller, other] = [environment.createCaller(), environment.createCaller()];
  assert.deepEqual(countStatuses(await runPooled(7, 1, () => caller.get())), { 200: 5, 429: 2 });
  assert.equal(getRemaining(await other.get()).store, 4);
  const [storeId, otherStoreId] = [caller, other].map(({ seen }) => seen[0].headers["x-gateway-store"]);
  assert.match(storeId, /^token_[0-9a-f]{32}$/);
  assert.notEqual(storeId, otherStoreId);
  assert.deepEqual(environment.origin.lookups, []);
});

test("a token has one budget, one ID and one set of records under every scheme", async () => {
  const caller = environment.createCaller();
  const authorizations = ["Bearer ", "Token ", "A ", "", "bearer  ", "B "].map((scheme) => scheme + caller.token);
  const send = (index) => caller.postOrder("k", { headers: { authorization: authorizations[index] } });
  const responses = await runPooled(6, 1, send);
  assert.deepEqual([countStatuses(responses), responses.filter(isReplay).length], [{ 201: 5, 429: 1 }, 4]);
  const hash = createHash("sha256").update(`bearer ${caller.token}`).digest("hex");
  assert.equal(caller.seen[0].headers["x-gateway-store"], `token_${hash.slice(0, 32)}`);
});

test("a request without a token gets 401", async () => {
  assertRejection(await environment.createAnonymousCaller().get(), 401, "unauthorized");
});

test("a retry replays for the same token only, also after a restart", async () => {
  const [caller, other] = [environment.createCaller(), environment.createCaller()];
  const first = await caller.postOrder("k");
  await environment.restart();
  const retry = await caller.postOrder("k");
  assert.deepEqual([isReplay(retry), retry.text, caller.seen.length], [true, first.text, 1]);
  assert.deepEqual([isReplay(await other.postOrder("k")), other.seen.length], [false, 1]);
});

test("a revoked token gets the origin's 401, but still replays its own responses", async () => {
  const caller = environment.createCaller();
  await caller.postOrder("k");
  await environment.advance(HOUR);
  const rejected = await caller.postOrder("other", { origin: rejectToken });
  assert.deepEqual([rejected.status, rejected.text], [401, "invalid token"]);
  assert.ok(isReplay(await caller.postOrder("k", { origin: rejectToken })));
});

test("the origin's 401s throttle new tokens from that IP address until the next minute", async () => {
  const headers = { "cf-connecting-ip": "203.0.113.1" };
  const sendInvalidToken = () => environment.createCaller().get("/v1/orders", { headers, origin: rejectToken });
  const known = environment.createCaller();
  await known.get("/v1/orders", { headers });
  const responses = await runPooled(7, 1, sendInvalidToken);
  assert.deepEqual(countStatuses(responses), { 401: 5, 429: 2 });
  assertRejection(responses.at(-1), 429, "rate_limited", "Too many invalid tokens from this address");

  assert.equal((await known.get("/v1/orders", { headers })).status, 200);
  const otherAddress = { headers: { "cf-connecting-ip": "203.0.113.2" } };
  assert.equal((await environment.createCaller().get("/v1/orders", otherAddress)).status, 200);
  await environment.advanceToNextWindow();
  assert.deepEqual(countStatuses(await runPooled(3, 1, sendInvalidToken)), { 401: 3 });
});

test("an invalid token is in no list, and its objects' storage is deleted within hours", async (t) => {
  const environment = await createEnvironment(t, {
    toml: STARTER,
    policy(policy) {
      policy.identity = { per_token: true };
      policy.limits.rules = { credits: { window: "month", requests: 100, cost: { "POST /v1/orders": 5 } } };
    },
  });
  const [valid, ...invalid] = Array.from({ length: 13 }, () => environment.createCaller());
  for (const [index, caller] of invalid.entries()) {
    await runPooled(1 + (index % 3) * 4, 1, () =>
      caller[index % 2 ? "get" : "post"]("/v1/orders", { origin: rejectToken }),
    );
  }
  await valid.post("/v1/orders", { origin: rejectToken });
  await valid.post();
  const getId = ({ seen }) => seen[0].headers["x-gateway-store"];
  const getObjects = (caller) => [`store/${getId(caller)}`, `key/${getId(caller)}/${getId(caller)}`];
  await environment.advance(2 * SECOND);
  await environment.waitUntilIdle();
  for (const duration of [MINUTE, HOUR, HOUR]) {
    await environment.advance(duration);
    for (const object of [valid, ...invalid].flatMap(getObjects)) await environment.triggerDueAlarms(object);
  }
  const admin = createAdminClient(environment);
  assert.deepEqual((await admin.read("/usage")).stores, [{ id: getId(valid), requests: 1, costs: { credits: 5 } }]);
  assert.deepEqual(
    (await admin.read("/stores")).stores.map(({ id }) => id),
    [getId(valid)],
  );
  for (const object of invalid.flatMap(getObjects)) {
    assert.deepEqual(await environment.callObject(object, "inspect"), { tables: [], alarm: null }, object);
  }
});

for (const [expectedMessage, identity] of [
  [/identity\.per_token: cannot be used with `look_up`/, { per_token: true, look_up: "/me", store_id: "id" }],
  [/identity: needs `look_up`, `jwt` or `per_token = true`/, { per_token: false }],
]) {
  test(`a configuration error matches ${expectedMessage}`, async (t) => {
    const invalid = await createEnvironment(t, {
      toml: STARTER,
      policy: (policy) => Object.assign(policy, { identity }),
    });
    assertRejection(await invalid.createCaller().get(), 500, "server_error", expectedMessage);
  });
}
