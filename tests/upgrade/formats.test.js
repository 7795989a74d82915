// Version 1 of what objects store, byte for byte, and versions that this release does not know.
// upgrades.test.js opens database files that the first release wrote.
import assert from "node:assert/strict";
import { test } from "node:test";
import { assertRejection, createEnvironment, DAY, getRemaining, isReplay } from "../support/environment.js";

// Install 7 of store 42 at the start of 2 January 2040: two requests, overrides, and a slot held.
const STATE = {
  "install/42/7": "01e0d495b9a5401501c801000180b8abe2a54000000180ddedbaa540",
  "store/42":
    "01e0d495b9a5400202010e70726f647563742d696d6167657301010e70726f647563742d696d616765736f6aa53a0591d019b88299b9a5" +
    "4080908d8daf400201b0090001d0860301e0d495b9a5400200010137808092b9a54001d804000001e0b1f1baa540",
};
const EMPTY_JSON = "44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a";
const RECORDS = `
CREATE TABLE records (
  id INTEGER PRIMARY KEY, version INTEGER, expires_at INTEGER, parts_length INTEGER,
  state TEXT, held_until INTEGER, owner TEXT, key_id TEXT, key TEXT,
  method TEXT, path TEXT, body_hash TEXT, query_hash TEXT, status INTEGER, headers TEXT, body BLOB);
CREATE TABLE parts (record INTEGER, number INTEGER, bytes BLOB, PRIMARY KEY (record, number));
INSERT INTO records VALUES
  (1350582228874374441, 1, 2209161600000, 0, 'inline', 0, 'b842ac00c864682e', 'key', 'small',
   'POST', '/orders', '${EMPTY_JSON}', '', 201, 'etag:"1"\n', CAST('made' AS BLOB)),
  (3086191820987620480, 1, 2209161600000, 0, 'claimed', 2209075315000, '6f6aa53a0591d019', 'key', 'running',
   'POST', '/products/9/images', '${EMPTY_JSON}', '', 0, '', NULL),
  (2371239179827186610, 1, 2209161600000, 8, 'parts', 0, '0000000000000001', 'key', 'large',
   'POST', '/orders', '${EMPTY_JSON}', '', 200, '', NULL),
  (4716293185947684883, 1, 2209161600000, 0, 'omitted', 0, '0000000000000002', 'key', 'huge',
   'POST', '/orders', '${EMPTY_JSON}', '', 200, '', NULL),
  (218664095643927540, 1, 2209161600000, 0, 'claimed_once', 0, '0000000000000003', 'key', 'lost',
   'POST', '/orders', '${EMPTY_JSON}', '', 0, '', NULL);
INSERT INTO parts VALUES (2371239179827186610, 0, CAST('one ' AS BLOB)), (2371239179827186610, 1, CAST('more' AS BLOB))`;

async function createEnvironmentWithState(t, states) {
  const environment = await createEnvironment(t);
  await environment.callObject("install/42/7", "sql", RECORDS);
  for (const [object, state] of Object.entries(states)) await environment.callObject(object, "setState", state);
  await environment.restart();
  return [environment, environment.createInstall({ store: 42, install: 7, keyId: "key" })];
}

test("counts, overrides, slots and records of version 1 open whole", async (t) => {
  const [environment, app] = await createEnvironmentWithState(t, STATE);
  const usage = (await environment.sendAdmin("GET", "/stores/42/usage")).json;
  assert.deepEqual(usage.overrides, { requests_per_minute: 1200, requests_per_month: 50000 });
  assert.deepEqual([usage.month.used, usage.slots[2].used, usage.budgets[4].used], [2, 1, 1]);
  assert.deepEqual([usage.installs[0].id, usage.last_hour.at(-1).admitted], ["7", 2]);

  const small = await app.postOrder("small");
  assert.deepEqual([small.status, small.text, small.headers.etag, isReplay(small)], [201, "made", '"1"', true]);
  assert.deepEqual(getRemaining(small), { install: 178, ceiling: 597, store: 1197 });
  assert.equal((await app.postOrder("large")).text, "one more");
  assert.equal((await app.postOrder("huge")).headers["idempotency-body"], "omitted");
  assertRejection(await app.postOrder("lost"), 409, "outcome_unknown");
  assert.equal(
    (await environment.sendAdmin("GET", "/stores/42/installs/7/keys/key/records/running")).json.state,
    "running",
  );
  assert.equal(app.seen.length, 0);
});

test("under a billing day, the month of version 1 ends on that day, whenever it is first opened", async (t) => {
  for (const daysBefore of [[10], []]) {
    const [environment, app] = await createEnvironmentWithState(t, STATE);
    await environment.redeploy(({ identity }) => Object.assign(identity, { billing_day: "day" }));
    app.setIdentity({ ...environment.origin.identities.get(app.token), day: 15 });
    const readMonthAfterRequest = async (day) => {
      await environment.setClock(Date.UTC(2040, 0, day, 1));
      await app.get();
      return (await environment.sendAdmin("GET", "/stores/42/usage")).json.month.used;
    };
    for (const day of daysBefore) assert.equal(await readMonthAfterRequest(day), 3);
    assert.equal(await readMonthAfterRequest(15), 1);
  }
});

test("state of a later version is rejected, and neither read nor overwritten", async (t) => {
  for (const [object, state] of Object.entries(STATE)) {
    const later = state.replace(/^01/, "03");
    const [environment, app] = await createEnvironmentWithState(t, { ...STATE, [object]: later });
    for (const response of [await app.get(), await app.postOrder("new")])
      assertRejection(response, 503, "server_error");
    const path = object.startsWith("store") ? "/stores/42/limits" : "/stores/42/installs/7/limits";
    assertRejection(await environment.sendAdmin("DELETE", path), 503, "server_error");
    await environment.advance(400 * DAY);
    await environment.callObject(object, "runAlarmHandler");
    assert.deepEqual([(await environment.callObject(object, "inspect")).state, app.seen.length], [later, 0]);
  }
});

test("a record of a later version is rejected, and neither run again nor swept", async (t) => {
  const [environment, app] = await createEnvironmentWithState(t, STATE);
  await environment.callObject(app.object, "sql", "UPDATE records SET version = 2 WHERE key = 'small'");
  assertRejection(await app.postOrder("small"), 503, "server_error");
  await environment.advance(2 * DAY);
  await environment.callObject(app.object, "runAlarmHandler");
  assertRejection(await app.postOrder("small"), 503, "server_error");
  assert.deepEqual(await environment.callObject(app.object, "sql", "SELECT key, body FROM records"), [
    { key: "small", body: "made" },
  ]);
});
