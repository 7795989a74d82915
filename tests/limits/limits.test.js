import assert from "node:assert/strict";
import { test } from "node:test";
import { countStatuses, runConcurrently, runPooled } from "../support/client.js";
import {
  assertRejection,
  createSharedEnvironment,
  getRemaining,
  isReplay,
  MINUTE,
  SECOND,
} from "../support/environment.js";
import { respondWith } from "../support/origin.js";

const environment = await createSharedEnvironment({
  policy: ({ limits }) => {
    limits.plans.metered = { requests: 400, per_month: 3 };
  },
});
const sendReads = (caller, count, path) => runPooled(count, 16, () => caller.get(path));
const setLimits = (store, limits) => environment.sendAdmin("PUT", `/stores/${store}/limits`, limits);

test("300 parallel requests of one install reach the origin exactly 120 times", async () => {
  const app = environment.createInstall();
  const responses = await runConcurrently(300, () => app.get());
  assert.deepEqual(countStatuses(responses), { 200: 120, 429: 180 });
  assert.equal(app.seen.length, 120);
  assertRejection(await app.get(), 429, "rate_limited", "Per-minute API limit exceeded for this app install");
});

test("a window is fixed to the UTC minute, and Retry-After is the time left, rounded up", async () => {
  const [app, start] = [environment.createInstall(), environment.now];
  await sendReads(app, 120);
  for (const [offset, retryAfter] of [
    [0, 60],
    [37_000, 23],
    [37_001, 23],
    [59_999, 1],
  ]) {
    await environment.setClock(start + offset);
    assert.equal((await app.get()).json.error.retry_after, retryAfter);
  }
  await environment.setClock(start + MINUTE);
  assert.equal(getRemaining(await app.get()).install, 119);
});

test("an install counts failed, replayed and rejected requests", async () => {
  const app = environment.createInstall();
  await app.get("/v1/orders", { origin: respondWith(500) });
  await app.postOrder("a");
  assert.ok(isReplay(await app.postOrder("a")));
  assert.equal((await app.postOrder("a", { body: "other" })).status, 422);
  assert.equal((await app.postOrder(undefined)).status, 400);
  assert.deepEqual(getRemaining(await app.get()), { install: 114, ceiling: 594, store: 594 });

  await setLimits(app.store, { requests_per_minute: 6 });
  const rejected = await app.get();
  assert.equal(rejected.status, 429);
  assert.deepEqual(getRemaining(rejected), { install: 113, ceiling: 594, store: 0 });
});

test("a full window responds before a malformed request does", async () => {
  const app = environment.createInstall();
  await sendReads(app, 120);
  assertRejection(await app.postOrder("not a key"), 429, "rate_limited");
});

test("an install's count survives a reinstall with a new token", async () => {
  const app = environment.createInstall();
  await sendReads(app, 120);
  const reinstalled = environment.createInstall({ store: app.store, install: app.install });
  assertRejection(await reinstalled.get(), 429, "rate_limited", /app install/);
});

test("a looping install spends no more of its store than its own limit", async () => {
  const app = environment.createInstall();
  await sendReads(app, 200);
  assert.deepEqual(getRemaining(await environment.createMerchant({ store: app.store }).get()), {
    ceiling: 479,
    store: 479,
  });
});

test("a looping key on a small plan spends no more of the ceiling than its own limit", async () => {
  const key = environment.createMerchant({ plan: "pro" });
  assert.deepEqual(countStatuses(await sendReads(key, 400)), { 200: 300, 429: 100 });
  assertRejection(await key.get(), 429, "rate_limited", "Per-minute API limit exceeded for this store");
  const app = environment.createInstall({ store: key.store, plan: "pro" });
  assert.deepEqual(getRemaining(await app.get()), { install: 119, ceiling: 299, store: 299 });
});

test("the ceiling ignores overrides and holds on the gateway address only", async () => {
  const key = environment.createMerchant();
  await setLimits(key.store, { requests_per_minute: 610 });
  assert.deepEqual(countStatuses(await sendReads(key, 605)), { 200: 600, 429: 5 });
  const rejected = await key.get();
  assertRejection(rejected, 429, "rate_limited", "Per-minute API limit exceeded for this key");
  assert.deepEqual(getRemaining(rejected), { ceiling: 0 });
  assert.deepEqual(countStatuses(await sendReads(key, 15, "/api/v1/orders")), { 200: 10, 429: 5 });
});

test("a store's limit is its override, else enterprise for an install, else the key's plan or the lowest", async () => {
  const getStoreLimit = async (caller) =>
    (await caller.get("/api/v1/x")).headers["ratelimit-policy"].match(/"store";q=(\d+)/)[1];
  assert.equal(await getStoreLimit(environment.createInstall({ plan: "pro" })), "600");
  assert.equal(await getStoreLimit(environment.createMerchant({ plan: "enterprise" })), "600");
  for (const plan of ["pro", "unheard-of", null])
    assert.equal(await getStoreLimit(environment.createMerchant({ plan })), "300");
  const app = environment.createInstall();
  await setLimits(app.store, { requests_per_minute: 1200 });
  assert.equal(await getStoreLimit(app), "1200");
});

test("limit headers list each window reached, and replace the origin's", async () => {
  const app = environment.createInstall();
  await environment.advance(37 * SECOND);
  const { headers } = await app.get("/api/v1/x", {
    origin: respondWith(200, "", { ratelimit: "theirs", "x-ratelimit-limit": "9" }),
  });
  assert.equal(headers["ratelimit-policy"], '"install";q=120;w=60, "store";q=600;w=60');
  assert.equal(headers.ratelimit, '"install";a=119;w=23;r=119;t=23, "store";a=599;w=23;r=599;t=23');
  const getLegacyHeaders = ({ headers }) =>
    ["limit", "remaining", "reset"].map((name) => Number(headers[`x-ratelimit-${name}`]));
  assert.deepEqual(getLegacyHeaders({ headers }), [120, 119, environment.now / 1000 + 23]);

  await setLimits(app.store, { requests_per_minute: 5 });
  assert.deepEqual(getLegacyHeaders(await app.get()).slice(0, 2), [5, 3]);
  await setLimits(app.store, { requests_per_minute: 1 });
  assert.deepEqual(getLegacyHeaders(await app.get()).slice(0, 2), [1, 0]);
});

test("the origin's 402 no_credit reaches the client unchanged", async () => {
  const body = '{"error":{"code":"no_credit"}}';
  const response = await environment.createInstall().post("/v1/whatsapp/send", { origin: respondWith(402, body) });
  assert.deepEqual([response.status, response.text], [402, body]);
});

test("the month counts only what is forwarded, and counts before there is a quota", async () => {
  const app = environment.createInstall();
  await app.postOrder("a");
  await app.postOrder("a");
  await app.postOrder("a", { body: "other" });
  await app.get();
  await setLimits(app.store, { requests_per_month: 3 });
  assert.equal((await app.get()).status, 200);
  const rejected = await app.postOrder("b");
  assertRejection(rejected, 402, "quota_exceeded");
  assert.equal(rejected.headers["retry-after"], undefined);
  assert.ok(isReplay(await app.postOrder("a")), "a replay goes no further than the idempotency rules");

  await environment.sendAdmin("DELETE", `/stores/${app.store}/limits`);
  const retried = await app.postOrder("b");
  assert.deepEqual([retried.status, isReplay(retried)], [201, false]);
});

test("a plan's quota holds until the UTC month ends", async () => {
  await environment.setClock(Date.UTC(2040, 1, 1));
  const key = environment.createMerchant({ plan: "metered" });
  assert.deepEqual(countStatuses(await sendReads(key, 5)), { 200: 3, 402: 2 });
  await environment.setClock(Date.UTC(2040, 2, 1) - 1);
  assertRejection(await key.get(), 402, "quota_exceeded");
  await environment.advance(1);
  assert.equal((await key.get()).status, 200);
});
