// The bound on the number of counters that one caller creates.
import assert from "node:assert/strict";
import { test } from "node:test";
import { countStatuses, runPooled } from "../support/client.js";
import { assertRejection, createEnvironment, MINUTE, SECOND } from "../support/environment.js";
import { respondWith } from "../support/origin.js";
import { collectStatuses, createRuleCaller, replacePolicy } from "../support/rules.js";

/** The varints that precede a window counter's count: three tags, its window's length and three timestamps. */
const COUNT_FIELD_INDEX = 7;

/** Adds `increment` to the stored count of `counterKey`, which must be under 128 and end under 16,384. */
async function increaseStoredCount(environment, object, counterKey, increment) {
  const state = Buffer.from((await environment.callObject(object, "inspect")).state, "hex");
  assert.ok(state.includes(counterKey), counterKey);
  let offset = state.indexOf(counterKey) + counterKey.length;
  for (let fieldIndex = 0; fieldIndex < COUNT_FIELD_INDEX; offset++) if (state[offset] < 0x80) fieldIndex++;
  const count = state[offset] + increment;
  const varint = Buffer.from([(count & 0x7f) | 0x80, count >> 7]);
  const updated = Buffer.concat([state.subarray(0, offset), varint, state.subarray(offset + 1)]);
  await environment.callObject(object, "setState", updated.toString("hex"));
  await environment.callObject(object, "restart");
}

test("a shadow rule creates no counter past 10,000 values either, and rejects nothing", async (t) => {
  const rules = { model: { per: "header.X-Model", requests: 100, cost_header: "X-Cost" } };
  const environment = await createEnvironment(t, { policy: replacePolicy({ rules, shadow: true }) });
  const [caller, origin] = [createRuleCaller(environment, { key_id: "a" }), respondWith(200, "", { "x-cost": 3 })];
  const sendValue = (value) => caller.get("/chat", { headers: { "x-model": value }, origin });
  await sendValue("first");
  await increaseStoredCount(environment, caller.storeObject, "partitions:model:key/a", 9990);
  const responses = await runPooled(30, 1, sendValue);
  assert.deepEqual(countStatuses(responses), { 200: 30 });
  assert.equal(responses.filter(({ headers }) => headers["x-ratelimit-shadow"] === "model").length, 21);
  const { state } = await environment.callObject(caller.storeObject, "inspect");
  assert.equal(
    Buffer.from(state, "hex")
      .toString("latin1")
      .match(/window:model:/g).length,
    10,
  );
});

test("after 10,000 new values in a window, only that caller's new values are rejected", async (t) => {
  const project = { routes: ["GET /projects/{id}"], per: "path.id", requests: 2 };
  const rules = { project, refilled: { ...project, requests: 600, burst: 10 } };
  const environment = await createEnvironment(t, { policy: replacePolicy({ rules }) });
  const [caller, otherCaller] = ["a", "b"].map((key_id) => createRuleCaller(environment, { store_id: "s", key_id }));
  // A value whose token bucket has refilled is not new.
  await caller.get("/projects/repeated");
  await environment.advance(2 * SECOND);
  await caller.get("/projects/repeated");
  // Stands in for 9,970 requests, which take half a minute.
  for (const name of Object.keys(rules)) {
    await increaseStoredCount(environment, caller.storeObject, `partitions:${name}:key/a`, 9970);
  }
  const responses = await runPooled(39, 8, (index) => caller.get(`/projects/${index}`));
  assert.deepEqual(countStatuses(responses), { 200: 29, 429: 10 });

  const rejection = await caller.get("/projects/new");
  assertRejection(rejection, 429, "rate_limited", "This caller has used too many distinct values for project");
  assert.equal(rejection.headers["retry-after"], "58");
  assert.deepEqual(await collectStatuses(2, () => caller.get("/projects/0")), [200, 429]);
  assert.deepEqual(await collectStatuses(3, () => otherCaller.get("/projects/new")), [200, 200, 429]);
  await environment.advance(MINUTE);
  assert.equal((await caller.get("/projects/newer")).status, 200);
});
