// What a deploy does to the live counters of a rule that it keeps, changes, renames or removes.
import assert from "node:assert/strict";
import { test } from "node:test";
import { createEnvironment, DAY, getRemaining, MINUTE, SECOND } from "../support/environment.js";
import { collectStatuses, createRuleCaller, replacePolicy } from "../support/rules.js";

/** By rule: its fields before and after the deploy, and how many of 6 requests it then admits. */
const CHANGES = {
  kept: [{}, {}, 1],
  raised: [{}, { requests: 5 }, 3],
  lowered: [{}, { requests: 1 }, 0],
  "longer-window": [{}, { window: "day" }, 1],
  "shorter-window": [{}, { window: "15m" }, 1],
  "window-after-last-request": [{}, { window: "minute" }, 3],
  "new-algorithm": [{}, { burst: 3 }, 3],
  "new-per": [{}, { per: "key" }, 3],
  "reordered-per": [{ per: ["key", "user"] }, { per: ["user", "key"] }, 1],
  "kept-bucket": [{ burst: 3 }, {}, 1],
  "raised-burst": [{ burst: 3 }, { burst: 5 }, 3],
};
const createRule = (name, fields) => ({ routes: [`GET /${name}`], window: "hour", requests: 3, ...fields });

test("a counter is keyed by its rule's name, algorithm and per", async (t) => {
  const rules = Object.fromEntries(Object.entries(CHANGES).map(([name, [fields]]) => [name, createRule(name, fields)]));
  const environment = await createEnvironment(t, { policy: replacePolicy({ rules }) });
  const caller = createRuleCaller(environment);
  for (const name of Object.keys(CHANGES)) await collectStatuses(2, () => caller.get(`/${name}`));
  await environment.advance(2 * MINUTE);
  await environment.redeploy(({ limits }) => {
    for (const [name, [, fields]] of Object.entries(CHANGES)) Object.assign(limits.rules[name], fields);
  });
  for (const [name, [, , admittedCount]] of Object.entries(CHANGES)) {
    const statuses = await collectStatuses(6, () => caller.get(`/${name}`));
    assert.equal(statuses.indexOf(429), admittedCount, name);
  }
});

test("a renamed rule starts at zero, and a removed rule's counters stay until they expire", async (t) => {
  const rules = Object.fromEntries(["kept", "old", "removed"].map((name) => [name, createRule("orders")]));
  const environment = await createEnvironment(t, { policy: replacePolicy({ rules }) });
  const caller = createRuleCaller(environment);
  assert.deepEqual(getRemaining(await caller.get("/orders")), { kept: 2, old: 2, removed: 2 });
  await environment.advance(2 * SECOND);

  await environment.redeploy(replacePolicy({ rules: { added: rules.old, kept: rules.kept } }));
  assert.deepEqual(getRemaining(await caller.get("/orders")), { added: 2, kept: 1 });
  await environment.advance(2 * SECOND);
  await environment.redeploy(replacePolicy({ rules }));
  assert.deepEqual(getRemaining(await caller.get("/orders")), { kept: 0, old: 1, removed: 1 });

  // The month's usage total is the last counter to expire.
  await environment.advance(70 * DAY);
  await environment.triggerDueAlarms(caller.storeObject);
  assert.deepEqual(await environment.callObject(caller.storeObject, "inspect"), { tables: [], alarm: null });
});
