// `usage_path`, at which a caller reads its own limits.
import assert from "node:assert/strict";
import { test } from "node:test";
import { createAdminClient, formatTimestamp } from "../support/admin.js";
import { countStatuses, runPooled } from "../support/client.js";
import { assertRejection, createSharedEnvironment, getRemaining, MINUTE, SECOND } from "../support/environment.js";

const environment = await createSharedEnvironment({
  policy: (policy) => {
    policy.usage_path = "/v1/usage";
    policy.limits.rules = { daily: { routes: ["GET /v1/search"], per: "key", window: "day", requests: 50 } };
  },
});
const admin = createAdminClient(environment);

async function readOwnUsage(caller, path = "/v1/usage") {
  const { status, json, text } = await caller.get(path);
  assert.equal(status, 200, text);
  const windows = json.data.limits.filter(({ window }) => window !== null);
  return Object.fromEntries(windows.map(({ name, used, limit }) => [name, `${used}/${limit}`]));
}

test("a caller gets its limits, usage and reset times, and spends nothing", async () => {
  const app = environment.createInstall();
  await app.get();
  const [{ json, headers }] = await runPooled(10, 1, () => app.get("/v1/usage"));
  assert.deepEqual([json.data.plan, headers["cache-control"]], ["enterprise", "no-store"]);
  assert.deepEqual(json.data.limits[0], {
    name: "install",
    window: "minute",
    limit: 120,
    used: 1,
    remaining: 119,
    resets_at: formatTimestamp(environment.now + MINUTE),
  });
  assert.deepEqual(getRemaining(await app.get()), { install: 118, ceiling: 598, store: 598 });
  assert.deepEqual([(await readOwnUsage(app, "/api/v1/usage/")).month, app.seen.length], ["2/null", 2]);
});

test("it shows the caller's own counters and overrides, and nothing of other callers", async () => {
  const app = environment.createInstall();
  const neighbour = environment.createInstall({ store: app.store, install: "neighbour" });
  const key = environment.createMerchant({ store: app.store, plan: "pro" });
  await admin.patch(`/stores/${app.store}/installs/${app.install}/limits`, { requests_per_minute: 7, reason: "vip" });
  await app.get("/v1/search");
  await runPooled(5, 1, () => neighbour.get("/v1/search"));
  await environment.createInstall().get("/v1/search");

  const selectCounts = ({ install, daily, store }) => [install, daily, store];
  assert.deepEqual(selectCounts(await readOwnUsage(app)), ["1/7", "1/50", "6/600"]);
  assert.deepEqual(selectCounts(await readOwnUsage(neighbour)), ["5/120", "5/50", "6/600"]);
  assert.deepEqual(selectCounts(await readOwnUsage(key)), [undefined, "0/50", "6/300"]);
  assert.doesNotMatch((await app.get("/v1/usage?install=neighbour")).text, /neighbour|vip/);
});

test("it responds to a caller whose window is full, but not to a blocked, revoked or anonymous one", async () => {
  const app = environment.createInstall();
  await admin.patch(`/stores/${app.store}/limits`, { requests_per_minute: 1 });
  assert.deepEqual(countStatuses([await app.get(), await app.get()]), { 200: 1, 429: 1 });
  assert.equal((await readOwnUsage(app)).store, "1/1");
  await admin.patch(`/stores/${app.store}/limits`, { blocked: true });
  assertRejection(await app.get("/v1/usage"), 403, "blocked");
  app.setIdentity(undefined);
  await environment.advance(6 * SECOND);
  assert.equal((await app.get("/v1/usage")).status, 401);
  assertRejection(await environment.createAnonymousCaller().get("/v1/usage"), 401, "unauthorized");
});

test("a caller that polls it gets 429 after 20 requests in a second", async () => {
  const app = environment.createInstall();
  assert.deepEqual(countStatuses(await runPooled(25, 1, () => app.get("/v1/usage"))), { 200: 20, 429: 5 });
  assert.equal((await app.get()).status, 200);
  await environment.advance(2 * SECOND);
  assert.equal((await readOwnUsage(app)).install, "1/120");
});

test("other methods and longer paths go to the origin", async () => {
  const app = environment.createInstall();
  await app.post("/v1/usage");
  await app.get("/v1/usage/2040");
  assert.deepEqual(
    app.seen.map(({ method, url }) => `${method} ${url}`),
    ["POST /v1/usage", "GET /v1/usage/2040"],
  );
});
