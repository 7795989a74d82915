import assert from "node:assert/strict";
import { test } from "node:test";
import { createSharedEnvironment, DAY, HOUR, isReplay, MIB } from "../support/environment.js";
import { respondWith } from "../support/origin.js";

const environment = await createSharedEnvironment();
const EMPTY_STORAGE = { tables: [], alarm: null };
const countRows = async (app, table) =>
  (await environment.callObject(app.object, "sql", `SELECT count(*) AS n FROM ${table}`))[0].n;

async function advanceAndTriggerAlarms(duration, ...objects) {
  await environment.advance(duration);
  for (const object of objects) await environment.triggerDueAlarms(object);
}

test("expired records are deleted without new traffic, and the rest stay", async () => {
  const app = environment.createInstall();
  await app.postOrder("old", { origin: respondWith(200, Buffer.alloc(MIB)) });
  await advanceAndTriggerAlarms(12 * HOUR, app.object);
  await app.postOrder("new");
  await advanceAndTriggerAlarms(12 * HOUR, app.object);
  assert.deepEqual([await countRows(app, "records"), await countRows(app, "parts")], [1, 0]);
  assert.ok(isReplay(await app.postOrder("new")));
  await advanceAndTriggerAlarms(13 * HOUR, app.object);
  assert.deepEqual(await environment.callObject(app.object, "inspect"), EMPTY_STORAGE);
  assert.equal((await app.postOrder("new")).status, 201, "and the object works afterwards");
  assert.ok(isReplay(await app.postOrder("new")));
});

test("an idle install that only read ends with no storage", async () => {
  const app = environment.createInstall();
  await app.get();
  await advanceAndTriggerAlarms(HOUR, app.object);
  assert.deepEqual(await environment.callObject(app.object, "inspect"), EMPTY_STORAGE);
});

test("an idle store keeps its month until 35 days after that ends, and then nothing", async () => {
  const app = environment.createInstall();
  const store = `store/${app.store}`;
  await app.post("/v1/products/1/images");
  await advanceAndTriggerAlarms(DAY, store);
  assert.equal((await environment.sendAdmin("GET", `/stores/${app.store}/usage`)).json.month.used, 1);
  await advanceAndTriggerAlarms(66 * DAY, store);
  assert.deepEqual(await environment.callObject(store, "inspect"), EMPTY_STORAGE);
});

test("overrides outlast any idleness, and need no alarm", async () => {
  const app = environment.createInstall();
  const store = `store/${app.store}`;
  await environment.sendAdmin("PUT", `/stores/${app.store}/limits`, { requests_per_minute: 9 });
  await app.get();
  await advanceAndTriggerAlarms(400 * DAY, store);
  assert.equal((await environment.callObject(store, "inspect")).alarm, null);
  assert.match((await app.get()).headers["ratelimit-policy"], /"store";q=9;/);
});

test("reading a store that never called stores nothing", async () => {
  await environment.sendAdmin("GET", "/stores/never/limits");
  await environment.sendAdmin("DELETE", "/stores/never/limits");
  assert.deepEqual(await environment.callObject("store/never", "inspect"), EMPTY_STORAGE);
});
