// Counts across crashes and policy changes, and the isolate's cache of full windows.
import assert from "node:assert/strict";
import { test } from "node:test";
import { countStatuses, runPooled, send } from "../support/client.js";
import { createEnvironment, DAY, getRemaining, MINUTE, SECOND } from "../support/environment.js";

const DAILY_LIMIT = 10_000;

function setLimits({ limits }, window, requests) {
  limits.window = window;
  for (const budget of [limits.install, limits.ceiling, ...Object.values(limits.plans)]) budget.requests = requests;
}

/** Asserts that each budget of `caller` has counted from `minimum` to `maximum` requests, besides this one. */
async function assertCounted(caller, minimum, maximum) {
  const response = await caller.get();
  assert.equal(response.status, 200, response.text);
  for (const budget of ["install", "ceiling", "store"]) {
    const counted = DAILY_LIMIT - 1 - getRemaining(response)[budget];
    assert.ok(counted >= minimum && counted <= maximum, `${budget} counted ${counted}`);
  }
}

test("a crash loses no more capacity than was admitted in the 2 s before it", async (t) => {
  const environment = await createEnvironment(t, { policy: (policy) => setLimits(policy, "day", DAILY_LIMIT) });
  async function crashObjects(caller) {
    for (const name of [caller.object, `store/${caller.store}`]) await environment.callObject(name, "restart");
  }

  await t.test("ten rounds of 3 requests and a crash", async () => {
    const caller = environment.createInstall();
    for (let round = 0; round < 10; round++) {
      assert.deepEqual(countStatuses(await runPooled(3, 1, () => caller.get())), { 200: 3 });
      await crashObjects(caller);
      await environment.advance(3 * SECOND);
    }
    await assertCounted(caller, 30, 60);
  });

  await t.test("an earlier burst does not enlarge the loss", async () => {
    const caller = environment.createInstall();
    await runPooled(200, 8, () => caller.get());
    await environment.advance(10 * SECOND);
    await runPooled(3, 1, () => caller.get());
    await crashObjects(caller);
    await assertCounted(caller, 203, 206);
  });

  await t.test("a restart of the whole runtime", async () => {
    const caller = environment.createInstall();
    await runPooled(5, 1, () => caller.get());
    await environment.restart();
    await assertCounted(caller, 5, 10);
  });
});

for (const [before, after] of [
  ["minute", "hour"],
  ["minute", "day"],
  ["hour", "minute"],
]) {
  test(`a change of window from ${before} to ${after} in mid-window admits no more than the limit`, async (t) => {
    const environment = await createEnvironment(t, { policy: (policy) => setLimits(policy, before, 10) });
    const callers = [environment.createInstall(), environment.createMerchant()];
    async function assertStatuses(expected) {
      for (const caller of callers)
        assert.deepEqual(countStatuses(await runPooled(10, 2, () => caller.get())), expected);
    }
    await environment.advance(80 * MINUTE + 30 * SECOND);
    await assertStatuses({ 200: 10 });
    await environment.redeploy((policy) => setLimits(policy, after, 10));
    await assertStatuses({ 429: 10 });
    await environment.advance(MINUTE);
    await assertStatuses(after === "minute" ? { 200: 10 } : { 429: 10 });
    await environment.advanceToNextWindow(DAY);
    await assertStatuses({ 200: 10 });
  });
}

test("a request to /_gateway/ without the admin token does not clear the rejection cache", async (t) => {
  const environment = await createEnvironment(t, { policy: (policy) => setLimits(policy, "minute", 2) });
  const caller = environment.createInstall();
  await runPooled(4, 1, () => caller.get());
  for (const method of ["HEAD", "GET", "OPTIONS", "POST", "DELETE"]) {
    for (const path of ["/_gateway/", "/_gateway", "/_gateway/health", `/_gateway/stores/${caller.store}/limits`]) {
      await send(environment.url, path, { method });
      const cost = await environment.measureCost(async () => assert.equal((await caller.get()).status, 429));
      assert.equal(cost.trips, 0, `${method} ${path}`);
    }
  }
});
