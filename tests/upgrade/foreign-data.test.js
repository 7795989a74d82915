// No object deletes data that it does not recognise, whether after a rollback or when it is woken without its name.
import assert from "node:assert/strict";
import { test } from "node:test";
import { createAdminClient, DIRECTORY_SHARDS, waitForValue } from "../support/admin.js";
import { assertRejection, createEnvironment, DAY, HOUR } from "../support/environment.js";

/** An environment with one store that has usage, an override and an audit entry, and the shard that lists them. */
async function createPublishedStore(t) {
  const environment = await createEnvironment(t, { bare: true });
  const [app, admin] = [environment.createInstall(), createAdminClient(environment)];
  await app.post();
  await admin.patch(`/stores/${app.store}/limits`, { requests_per_minute: 77 });
  const shards = await Promise.all(DIRECTORY_SHARDS.map((name) => environment.callObject(name, "inspect")));
  const shard = DIRECTORY_SHARDS[shards.findIndex(({ tables }) => tables.includes("audit"))];
  const readLists = () => Promise.all(["/usage", "/audit", "/overrides"].map(admin.read));
  return { environment, app, admin, shard, readLists };
}

/** Restarts the runtime, and returns the address of `object` once it is in memory without its name. */
async function wakeWithoutName(environment, object) {
  await environment.restart();
  assert.equal(await environment.callObject(`${object}#id`, "getName"), null);
  return `${object}#id`;
}

test("a directory shard that is woken without its name keeps its rows, serves them, and sweeps daily", async (t) => {
  const { environment, shard, readLists } = await createPublishedStore(t);
  const expectedLists = await readLists();
  const unnamed = await wakeWithoutName(environment, shard);
  await environment.advance(DAY);
  await environment.callObject(unnamed, "runAlarmHandler");
  assert.equal((await environment.callObject(unnamed, "inspect")).alarm, environment.now + DAY);
  assert.deepEqual(await readLists(), expectedLists);
});

test("a store that is woken without its name keeps what it has not published, and its alarm does not loop", async (t) => {
  const { environment, app, admin } = await createPublishedStore(t);
  await app.get();
  const unnamed = await wakeWithoutName(environment, `store/${app.store}`);
  const month = new Date(environment.now).toISOString().slice(0, 7);
  await environment.advance(100 * DAY);
  assert.equal(await environment.callObject(unnamed, "triggerAlarm"), true);
  assert.equal((await environment.callObject(unnamed, "inspect")).alarm, null);
  await app.get();
  await waitForValue(async () => (await admin.read(`/usage?month=${month}`)).stores[0].requests, 2);
  assert.equal(await environment.callObject(unnamed, "getName"), null);
});

test("a shard has state of a version that no release reads as a store's, also one that 0.2.0 created", async (t) => {
  const { environment, shard } = await createPublishedStore(t);
  assert.equal((await environment.callObject(shard, "inspect")).state, "80");
  await environment.callObject(shard, "setState", null);
  await environment.callObject(shard, "runAlarmHandler");
  assert.equal((await environment.callObject(shard, "inspect")).state, "80");

  await environment.callObject(shard, "setState", "81");
  assertRejection(await environment.sendAdmin("GET", "/audit"), 503, "server_error");
  await environment.advance(500 * DAY);
  await environment.callObject(shard, "runAlarmHandler");
  assert.deepEqual(await environment.callObject(shard, "sql", "SELECT count(*) AS n FROM audit"), [{ n: 1 }]);
});

test("an idle object keeps a table that it did not create", async (t) => {
  const { environment, app, admin, shard } = await createPublishedStore(t);
  await admin.call("DELETE", `/stores/${app.store}/limits`);
  const objects = [app.object, `store/${app.store}`, shard];
  for (const object of objects) await environment.callObject(object, "sql", "CREATE TABLE later AS SELECT 7 AS n");
  for (const duration of [500 * DAY, 2 * HOUR]) {
    await environment.advance(duration);
    for (const object of objects) await environment.triggerDueAlarms(object);
  }
  for (const object of objects) {
    assert.deepEqual(await environment.callObject(object, "sql", "SELECT n FROM later"), [{ n: 7 }], object);
  }
  assert.equal((await app.post()).status, 201);
});
