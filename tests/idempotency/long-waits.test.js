// A limit whose wait would outlast a write's record does not reject that write's retry, which would then run again.
import assert from "node:assert/strict";
import { test } from "node:test";
import { countStatuses, runConcurrently, waitUntil } from "../support/client.js";
import {
  assertRejection,
  createEnvironment,
  createSharedEnvironment,
  DAY,
  HOUR,
  isReplay,
} from "../support/environment.js";
import { createGate, respondWith } from "../support/origin.js";
import { collectStatuses, createRuleCaller, fromAddress, replacePolicy } from "../support/rules.js";

const LONG_RULES = {
  window: { window: "30d", requests: 1 },
  bucket: { window: "30d", requests: 1, burst: 1 },
  ip: { window: "30d", requests: 1, per: "ip" },
};
const rules = {
  ...Object.fromEntries(
    Object.entries(LONG_RULES).map(([name, rule]) => [name, { ...rule, routes: [`ANY /${name}/**`] }]),
  ),
  daily: { routes: ["ANY /daily"], window: "day", requests: 1 },
  short: { routes: ["ANY /window/short"], requests: 2 },
  "short-ip": { routes: ["ANY /ip/short"], requests: 2, per: "ip" },
};
const environment = await createSharedEnvironment({ policy: replacePolicy({ rules }) });
let addressCount = 0;

/** A new caller at a new address, at the start of a 30-day window. */
async function createWriter(path) {
  await environment.advanceToNextWindow(30 * DAY);
  const [caller, address] = [createRuleCaller(environment), fromAddress(`192.0.2.${++addressCount}`)];
  return { caller, write: (key, options) => caller.post(path, { key, ...address, ...options }) };
}

for (const name of Object.keys(LONG_RULES)) {
  test(`${name}: a full limit of 30 days rejects a new write, and replays a stored one`, async () => {
    const { caller, write } = await createWriter(`/${name}`);
    const first = await write("k");
    // The rejection is cached, and must not be repeated to the retry.
    for (let round = 0; round < 2; round++) {
      assertRejection(await write("new"), 429, "rate_limited");
      const retry = await write("k");
      assert.deepEqual([retry.status, retry.text, isReplay(retry)], [201, first.text, true]);
    }
    await environment.advance(DAY);
    assertRejection(await write("k"), 429, "rate_limited");
    assert.equal(caller.seen.length, 1);
  });

  test(`${name}: an unknown outcome gets 409`, async () => {
    const { write } = await createWriter(`/${name}`);
    await write("k", { origin: respondWith(500) });
    assertRejection(await write("k"), 409, "outcome_unknown");
  });

  for (const [status, expectedCounts] of [
    [201, { 201: 3 }],
    [503, { 429: 3 }],
  ]) {
    test(`${name}: duplicates wait for a first write that ends with ${status}, and none runs past the limit`, async () => {
      const [{ caller, write }, origin] = [await createWriter(`/${name}`), createGate()];
      const first = write("k", { origin });
      await waitUntil(() => origin.waiting.length === 1);
      const countAdmissions = async () => (await environment.sendControl()).counts["Store.Admit"];
      const initialCount = await countAdmissions();
      const duplicates = runConcurrently(3, () => write("k"));
      await waitUntil(async () => (await countAdmissions()) > initialCount);
      origin.release(status);
      assert.deepEqual(
        [(await first).status, countStatuses(await duplicates), caller.seen.length],
        [status, expectedCounts, 1],
      );
    });
  }
}

test("a limit with a short wait still rejects the retry", async () => {
  const { write } = await createWriter("/window/short");
  assert.deepEqual(await collectStatuses(2, () => write("k")), [201, 201]);
  const rejection = await write("k");
  assertRejection(rejection, 429, "rate_limited", /short/);
  assert.equal(rejection.headers["retry-after"], "60");
  assertRejection(await write("new"), 429, "rate_limited", /window/);
});

test("a daily limit rejects a retry only while the record outlasts the wait", async () => {
  const { write } = await createWriter("/daily");
  await environment.advance(23 * HOUR);
  await write("k");
  assertRejection(await write("k"), 429, "rate_limited");
  await environment.advance(2 * HOUR);
  await write("other");
  assert.ok(isReplay(await write("k")));
});

test("the cached rejection of an install or a merchant key does not reject a replay, but a block does", async (t) => {
  const environment = await createEnvironment(t, {
    policy({ limits }) {
      Object.assign(limits, { window: "30d", install: { requests: 1 } });
      limits.plans.pro.requests = 1;
    },
  });
  await environment.advanceToNextWindow(30 * DAY);
  for (const caller of [environment.createInstall(), environment.createMerchant({ plan: "pro" })]) {
    await caller.postOrder("k");
    assert.deepEqual(await collectStatuses(2, () => caller.get()), [429, 429]);
    assert.ok(isReplay(await caller.postOrder("k")));
    await environment.sendAdmin("PATCH", `/stores/${caller.store}/limits`, { blocked: true });
    await environment.advance(HOUR);
    assertRejection(await caller.postOrder("k"), 403, "blocked");
  }
});

test("a repeat for which an IP rule is waived still meets the other IP rules", async () => {
  const { write } = await createWriter("/ip/short");
  await write("k");
  assert.ok(isReplay(await write("k")));
  const rejection = await write("k");
  assertRejection(rejection, 429, "rate_limited");
  assert.ok(Number(rejection.headers["retry-after"]) <= 60);
});
