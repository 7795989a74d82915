// The options for putting the gateway in front of a live API.
import assert from "node:assert/strict";
import { test } from "node:test";
import {
  allowConnectionReset,
  countStatuses,
  runConcurrently,
  runPooled,
  waitUntil,
  withTimeout,
} from "../support/client.js";
import { assertRejection, createEnvironment, DAY, getRemaining, isReplay, SECOND } from "../support/environment.js";
import { createGate, respondWith } from "../support/origin.js";

const createEnvironmentWithPolicy = (t, table, fields) =>
  createEnvironment(t, { policy: (policy) => Object.assign(policy[table], fields) });
const formatShadowStatus = ({ status, headers }) => `${status} ${headers["x-ratelimit-shadow"] ?? "-"}`;
const resetConnection = (response) => response.destroy();

test("in shadow, every budget counts, says that it would have rejected, and forwards", async (t) => {
  const environment = await createEnvironment(t, {
    policy: ({ limits, anonymous }) => {
      limits.shadow = true;
      limits.install.requests = 12;
      limits.ceiling.requests = 20;
      anonymous.requests = 1;
    },
  });
  const getLastShadowStatus = async (count, request) => formatShadowStatus((await runPooled(count, 1, request)).at(-1));
  const [app, key, small, overQuota, courier] = [
    environment.createInstall(),
    ...(await runConcurrently(4, () => environment.createMerchant())),
  ];
  await environment.sendAdmin("PUT", `/stores/${small.store}/limits`, { requests_per_minute: 2 });
  await environment.sendAdmin("PUT", `/stores/${overQuota.store}/limits`, { requests_per_month: 2 });
  for (const [budget, limit, request] of [
    ["install", 12, () => app.get()],
    ["ceiling", 20, () => key.get()],
    ["store", 2, () => small.get()],
    ["month", 2, () => overQuota.get()],
    ["courier", 6, () => courier.post("/v1/shipping/rates/sync", { origin: respondWith(200) })],
  ]) {
    assert.deepEqual(
      [await getLastShadowStatus(limit, request), await getLastShadowStatus(2, request)],
      ["200 -", `200 ${budget}`],
    );
  }
  assert.deepEqual(countStatuses(await runConcurrently(3, () => environment.createAnonymousCaller().get("/v1/ping"))), {
    200: 3,
  });

  assert.equal(getRemaining(await app.get()).install, 0);
  const { budgets } = (await environment.sendAdmin("GET", `/stores/${app.store}/installs/${app.install}/usage`)).json;
  assert.deepEqual(budgets, [{ name: "install", used: 15, limit: 12, shadow: true }]);

  const [uploader, origin] = [environment.createInstall(), createGate()];
  const uploads = runConcurrently(4, () => uploader.post("/v1/products/1/images", { origin }));
  await waitUntil(() => origin.waiting.length === 4);
  origin.release();
  assert.deepEqual((await uploads).map(formatShadowStatus).sort(), ["201 -", "201 -", "201 -", "201 product-images"]);
});

for (const [lookupStatus, expectedStatus] of [
  [500, 502],
  [429, 429],
]) {
  test(`in shadow, a lookup's ${lookupStatus} stops a keyed write, which may have a record, and no other request`, async (t) => {
    const environment = await createEnvironmentWithPolicy(t, "limits", { shadow: true });
    const app = environment.createInstall();
    const identity = environment.origin.identities.get(app.token);
    await app.postOrder("k");
    await environment.advance(61 * SECOND);
    app.setIdentity(respondWith(lookupStatus));
    assert.deepEqual([(await app.postOrder("k")).status, app.seen.length], [expectedStatus, 1]);
    const unrecorded = [app.get(), app.postOrder(undefined), app.postOrder("not a key"), app.post("/v1/keys")];
    assert.deepEqual(countStatuses(await Promise.all(unrecorded)), { 200: 1, 201: 3 });
    app.setIdentity(identity);
    await environment.advance(5 * SECOND);
    assert.ok(isReplay(await app.postOrder("k")));
  });
}

test("with one budget in shadow, the others still reject and writes still replay", async (t) => {
  const app = (await createEnvironmentWithPolicy(t, "limits", { shadow: ["install"] })).createInstall();
  await app.postOrder("k");
  assert.deepEqual(countStatuses(await runPooled(598, 8, () => app.get())), { 200: 598 });
  const repeat = await app.postOrder("k");
  assert.deepEqual([formatShadowStatus(repeat), isReplay(repeat)], ["201 install", true]);
  assertRejection(await app.get(), 429, "rate_limited", "Per-minute API limit exceeded for this key");
});

test("where the key is optional, a write without one runs every time, and one with it replays", async (t) => {
  for (const [key_optional, otherRouteStatus] of [
    [true, 201],
    [["POST /v1/orders/**"], 400],
  ]) {
    const app = (await createEnvironmentWithPolicy(t, "idempotency", { key_optional })).createInstall();
    assert.notEqual((await app.postOrder(undefined)).json.data.id, (await app.postOrder(undefined)).json.data.id);
    await app.postOrder("k");
    assert.ok(isReplay(await app.postOrder("k")));
    assertRejection(await app.postOrder("not a key"), 400, "bad_request");
    assert.equal((await app.post("/v1/products", { key: undefined })).status, otherRouteStatus);
  }
});

test("with the query compared, another query gets 422, and the query is not stored", async (t) => {
  const environment = await createEnvironmentWithPolicy(t, "idempotency", { compare_query: true });
  const app = environment.createInstall();
  const post = (query) => app.post(`/v1/orders${query}`, { key: "k" });
  await post("?coupon=private");
  assert.ok(isReplay(await post("?coupon=private")));
  for (const query of ["?coupon=other", ""]) assertRejection(await post(query), 422, "idempotency_key_reuse");
  assert.doesNotMatch(
    JSON.stringify(await environment.callObject(app.object, "sql", "SELECT * FROM records")),
    /private/,
  );
});

test("switching the comparison of the query on or off leaves earlier keys replaying", async (t) => {
  const environment = await createEnvironment(t);
  const app = environment.createInstall();
  for (const [compare_query, key] of [
    [true, "a"],
    [false, "b"],
  ]) {
    await app.post("/v1/orders?x=1", { key });
    await environment.redeploy(({ idempotency }) => Object.assign(idempotency, { compare_query }));
    assert.ok(isReplay(await app.post("/v1/orders?x=1", { key })));
  }
});

test("with fail_open_reads, an unreachable object lets reads through uncounted, and never a write", async (t) => {
  const environment = await createEnvironmentWithPolicy(t, "limits", { fail_open_reads: true });
  for (const [caller, call] of [
    [environment.createInstall(), "Install.Admit"],
    [environment.createInstall(), "Store.Admit"],
    [environment.createMerchant(), "Store.Admit"],
  ]) {
    await environment.injectFault(call, "reject");
    const response = await caller.get();
    assert.deepEqual([response.status, response.headers.ratelimit], [200, undefined]);
    for (const write of [caller.post(), caller.post("/v1/keys"), caller.send("PUT", "/v1/orders/1")]) {
      assertRejection(await write, 503, "server_error");
    }
    assert.equal(caller.seen.length, 1);
  }
  assert.equal((await environment.createCaller(undefined).get()).status, 401);
});

test("at most once: after a reset, a 500, a timeout or a lost request, the key gets 409 until it expires", async (t) => {
  const environment = await createEnvironmentWithPolicy(t, "idempotency", { at_most_once: true });
  const startHeldWrite = async (app) => {
    const origin = createGate();
    const response = allowConnectionReset(app.postOrder("k", { origin }));
    await waitUntil(() => origin.waiting.length === 1);
    return { response };
  };
  for (const loseOutcome of [
    async (app) => assert.equal((await app.postOrder("k", { origin: resetConnection })).status, 502),
    async (app) => assert.equal((await app.postOrder("k", { origin: respondWith(500) })).status, 500),
    async (app) => assert.equal((await app.postOrder("k", { origin: respondWith(504) })).status, 504),
    async (app) => {
      const { response } = await startHeldWrite(app);
      await environment.advance(100 * SECOND);
      assert.equal((await withTimeout(response)).status, 504);
    },
    async (app) => {
      await startHeldWrite(app);
      await environment.restart();
      await environment.advance(115 * SECOND);
    },
  ]) {
    const app = environment.createInstall();
    await loseOutcome(app);
    assertRejection(await app.postOrder("k"), 409, "outcome_unknown", /Check whether it did.*new key.*release/);
    assertRejection(await app.postOrder("k", { body: "other" }), 422, "idempotency_key_reuse");
    await environment.advance(DAY - 120 * SECOND);
    await environment.triggerDueAlarms(app.object);
    assert.deepEqual([(await app.postOrder("k")).status, app.seen.length], [409, 1]);
    await environment.advance(240 * SECOND);
    assert.equal((await app.postOrder("k")).status, 201);
  }
});

test("at most once is the default", async (t) => {
  const app = (await createEnvironment(t, { policy: (policy) => delete policy.idempotency })).createInstall();
  assert.equal((await app.postOrder("k", { origin: respondWith(500) })).status, 500);
  assertRejection(await app.postOrder("k"), 409, "outcome_unknown");
});

test("at most once: a waiting duplicate gets 409 too, and does not run instead of the first", async (t) => {
  const environment = await createEnvironmentWithPolicy(t, "idempotency", { at_most_once: true });
  const [app, origin] = [environment.createInstall(), createGate()];
  const pendingResponses = runConcurrently(3, () => app.postOrder("k", { origin }));
  await waitUntil(
    async () => origin.waiting.length === 1 && (await environment.sendControl()).counts["Store.Admit"] === 3,
  );
  resetConnection(origin.waiting[0]);
  assert.deepEqual([countStatuses(await pendingResponses), app.seen.length], [{ 409: 2, 502: 1 }, 1]);
});

test("at most once by route leaves other routes, and outcomes that are known, free to run again", async (t) => {
  const app = (
    await createEnvironmentWithPolicy(t, "idempotency", { at_most_once: ["POST /v1/payments"] })
  ).createInstall();
  for (const [index, [path, origin, expectedStatus]] of [
    ["/v1//Payments/", resetConnection, 409],
    ["/v1/orders", resetConnection, 201],
    ["/v1/payments", respondWith(501), 201],
    ["/v1/payments", respondWith(503), 201],
    ["/v1/payments", respondWith(429), 201],
  ].entries()) {
    await app.post(path, { key: `k${index}`, origin });
    assert.equal((await app.post(path, { key: `k${index}` })).status, expectedStatus, `case ${index}`);
  }
});

test("the origin may be another Worker, through a service binding", async (t) => {
  const script = `
    let orders = 0;
    export default {
      async fetch(request) {
        if (request.url.endsWith("/whoami")) return Response.json({ data: { key_id: "k", store_id: 1 } });
        const store = request.headers.get("x-gateway-store");
        return Response.json({ id: ++orders, url: request.url, store, body: await request.text() }, { status: 201 });
      },
    };`;
  const environment = await createEnvironment(t, {
    worker: { serviceBindings: { ORIGIN: "api" } },
    workers: [{ name: "api", modules: true, script, compatibilityDate: "2026-12-01" }],
  });
  const caller = environment.createCaller(undefined);
  const order = { id: 1, url: `${environment.origin.url}/v1/orders`, store: "1", body: "tea" };
  for (const replayed of [false, true]) {
    const response = await caller.postOrder("k", { body: "tea" });
    assert.deepEqual([response.json, isReplay(response)], [order, replayed]);
  }
  assert.equal((await caller.send("PUT", "/v1/orders/1", { body: "streamed" })).json.body, "streamed");
  assert.equal((await environment.sendAdmin("GET", "/health")).status, 200);
  assert.deepEqual([environment.origin.seen, environment.origin.lookups], [[], []]);
});
