// Blocks of stores and installs, over several isolates. Isolate 0 takes the admin calls.
import assert from "node:assert/strict";
import { test } from "node:test";
import { createAdminClient, formatTimestamp, waitForValue } from "../support/admin.js";
import { runPooled, waitUntil } from "../support/client.js";
import {
  assertRejection,
  createEnvironment,
  createSharedEnvironment,
  HOUR,
  isReplay,
  SECOND,
} from "../support/environment.js";
import { createGate } from "../support/origin.js";
import { createRuleCaller, replacePolicy } from "../support/rules.js";

const environment = await createSharedEnvironment({ isolateCount: 3 });
const admin = createAdminClient(environment);
const getStorePath = ({ store }) => `/stores/${store}`;
const getInstallPath = (app) => `${getStorePath(app)}/installs/${app.install}`;
const assertBlocked = (response) => assertRejection(response, 403, "blocked");

test("a store's block rejects its installs and keys, spends nothing, and is counted", async () => {
  const app = environment.createInstall();
  const key = environment.createMerchant({ store: app.store });
  await admin.patch(`${getStorePath(app)}/limits`, { blocked: true, reason: "unpaid invoice" });
  for (const caller of [app, key]) {
    for (const response of [await caller.get(), await caller.post(), await caller.get("/api/v1/orders")]) {
      assertBlocked(response);
      assert.doesNotMatch(response.text, /unpaid/);
    }
    assert.deepEqual(caller.seen, []);
  }
  assert.equal((await environment.createInstall({ install: app.install }).get()).status, 200);

  await environment.advance(SECOND);
  const readUsage = () => admin.read(`${getStorePath(app)}/usage`);
  const listRejections = async () => (await readUsage()).rejections.map(({ budget, count }) => `${budget} ${count}`);
  await waitForValue(listRejections, ["(blocked) 3", "(blocked) 3"]);
  const { blocked, budgets, month } = await readUsage();
  assert.deepEqual([blocked, month.used, budgets.filter(({ used }) => used > 0)], [true, 0, []]);
  assert.equal((await admin.read(`${getInstallPath(app)}/usage`)).blocked, true);
});

test("an install's block follows it to a new token, and spares the rest of its store", async () => {
  const app = environment.createInstall();
  await admin.patch(`${getInstallPath(app)}/limits`, { blocked: true });
  await environment.restart();
  assertBlocked(await environment.createInstall({ store: app.store, install: app.install }).get());
  assert.equal((await environment.createInstall({ store: app.store }).get()).status, 200);
  assert.equal((await environment.createMerchant({ store: app.store }).get()).status, 200);
  assert.equal((await admin.read(`${getStorePath(app)}/usage`)).blocked, false);
});

for (const [subject, getPath] of Object.entries({ store: getStorePath, install: getInstallPath })) {
  test(`a block of the ${subject} applies to the next request of an isolate that held a lease`, async () => {
    const app = environment.createInstall();
    await app.postOrder("done");
    await environment.holdLongTimers();
    const cost = await environment.measureCost(() =>
      runPooled(16, 1, (index) => app.get("/v1/orders", { isolate: 1 + (index % 2) })),
    );
    assert.ok(cost["Store.Lease"] >= 2);
    await environment.advanceUntilSettled(admin.patch(`${getPath(app)}/limits`, { blocked: true }), SECOND / 2);
    for (const isolate of [1, 2]) {
      assertBlocked(await app.get("/v1/orders", { isolate }));
      assertBlocked(await app.postOrder("new", { isolate }));
      assertBlocked(await app.postOrder("done", { isolate }));
    }
    assert.equal(app.seen.length, 17);
  });

  test(`a block of the ${subject} keeps its records, and leaves a rejected key free`, async () => {
    const [app, origin] = [environment.createInstall(), createGate()];
    const running = app.postOrder("running", { origin });
    await waitUntil(() => origin.waiting.length === 1);
    await admin.patch(`${getPath(app)}/limits`, { blocked: true });
    origin.release();
    assert.equal((await running).status, 201);
    for (const key of ["running", "rejected"]) assertBlocked(await app.postOrder(key, { isolate: 1 }));

    await admin.patch(`${getPath(app)}/limits`, { blocked: false });
    await environment.advance(5 * SECOND);
    assert.ok(isReplay(await app.postOrder("running", { isolate: 1 })));
    const retry = await app.postOrder("rejected", { isolate: 1 });
    assert.deepEqual([retry.status, isReplay(retry)], [201, false]);
  });

  test(`a block of the ${subject} ends at expires_at, even where it is cached`, async () => {
    const app = environment.createInstall();
    await admin.patch(`${getPath(app)}/limits`, { blocked: true, expires_at: formatTimestamp(environment.now + HOUR) });
    await environment.advance(HOUR - 1);
    assertBlocked(await app.get("/v1/orders", { isolate: 1 }));
    await environment.advance(1);
    assert.equal((await app.get("/v1/orders", { isolate: 1 })).status, 200);
  });
}

test("PUT keeps a block unless it names it, and DELETE clears it", async () => {
  const key = environment.createMerchant();
  const path = `${getStorePath(key)}/limits`;
  for (const [method, body] of [["PUT", { blocked: false }], ["PATCH", { blocked: null }], ["DELETE"]]) {
    await admin.patch(path, { blocked: true });
    await admin.call("PUT", path, { requests_per_minute: 50 });
    await admin.call("DELETE", `${getStorePath(key)}/window`);
    assertBlocked(await key.get());
    await admin.call(method, path, body);
    assert.equal((await key.get()).status, 200);
  }
});

test("a block applies in shadow mode, and to an exempt plan", async (t) => {
  const limits = { shadow: true, fail_open_reads: true, exempt_plans: ["internal"], rules: { all: { requests: 9 } } };
  const lenient = await createEnvironment(t, { policy: replacePolicy(limits) });
  for (const plan of ["free", "internal"]) {
    const caller = createRuleCaller(lenient, { plan });
    await createAdminClient(lenient).patch(`/stores/${caller.storeId}/limits`, { blocked: true });
    for (const response of [await caller.post(), await caller.get()]) assertBlocked(response);
  }
  assertRejection(await lenient.sendAdmin("GET", "/stores/1/installs/1/usage"), 404, "not_found", /no installs/);
});

test("an install can be blocked when no rule counts by install alone", async (t) => {
  const policy = (policy) => {
    delete policy.limits.install;
    policy.limits.rules = { sync: { per: ["install", "key"], requests: 9 } };
  };
  const other = await createEnvironment(t, { policy });
  const app = other.createInstall();
  await createAdminClient(other).patch(`${getInstallPath(app)}/limits`, { blocked: true });
  assertBlocked(await app.get());
});
