// Finding a store's records without their install or credential.
import assert from "node:assert/strict";
import { test } from "node:test";
import { createAdminClient } from "../support/admin.js";
import { runPooled, waitUntil } from "../support/client.js";
import { assertRejection, createSharedEnvironment, DAY, isReplay, SECOND } from "../support/environment.js";
import { createGate } from "../support/origin.js";

const environment = await createSharedEnvironment({
  policy: ({ idempotency }) => Object.assign(idempotency, { at_most_once: true }),
});
const admin = createAdminClient(environment);
const resetConnection = (response) => response.destroy();
const searchRecords = async ({ store }, query) =>
  (await admin.readPages(`/stores/${store}/records?${query}`, "records")).flat();
const searchKeys = async (caller, query) => (await searchRecords(caller, query)).map(({ key }) => key).sort();

function getRecordPath({ store }, { install, key_id, key, scope }, action = "") {
  const owner = install === null ? "" : `/installs/${encodeURIComponent(install)}`;
  return `/stores/${store}${owner}/keys/${encodeURIComponent(key_id)}/records/${key}${action}?scope=${scope ?? ""}`;
}

test("a key is found under every install, credential and scope of its store, and each result addresses it", async () => {
  const app = environment.createInstall({ install: "a/b ج", keyId: "key/1" });
  const rotated = environment.createInstall({ store: app.store, install: app.install });
  const merchant = environment.createMerchant({ store: app.store, keyId: "key 2" });
  const writes = [[app], [app, { headers: { "x-dz-store": "9" } }], [rotated], [merchant]];
  for (const [caller, options] of writes) await caller.postOrder("order:1", { body: "private", ...options });
  await Promise.all([app.postOrder("order:10"), environment.createInstall().postOrder("order:1")]);

  const records = await searchRecords(app, "key=order:1");
  assert.deepEqual(records.map(({ install, key_id, scope }) => `${install}|${key_id}|${scope !== null}`).sort(), [
    "a/b ج|key/1|false",
    "a/b ج|key/1|true",
    `a/b ج|${rotated.keyId}|false`,
    "null|key 2|false",
  ]);
  assert.doesNotMatch(JSON.stringify(records), /private/);
  assert.equal((await searchRecords(app, `key=order:1&install=${encodeURIComponent(app.install)}`)).length, 3);
  for (const record of records) {
    assert.equal((await admin.call("DELETE", getRecordPath(app, record))).request_id, record.request_id);
  }
  assert.deepEqual(await searchKeys(app, "state=answered"), ["order:10"]);
});

test("records are found by state until they are released or expire", async () => {
  const [app, origin] = [environment.createInstall(), createGate()];
  await app.postOrder("done");
  await app.postOrder("lost", { origin: resetConnection });
  const running = app.postOrder("running", { origin });
  await waitUntil(() => origin.waiting.length === 1);
  assert.deepEqual(await searchKeys(app, "state=running"), ["running"]);
  assert.deepEqual(await searchKeys(app, "state=outcome_unknown&key=done"), []);
  origin.release();
  await running;

  const [lost, ...others] = await searchRecords(app, "state=outcome_unknown");
  assert.deepEqual([lost.key, others], ["lost", []]);
  await admin.call("POST", getRecordPath(app, lost, "/release"));
  assert.deepEqual(await searchKeys(app, "state=outcome_unknown"), []);
  await environment.advance(DAY - SECOND);
  await environment.triggerDueAlarms(`store/${app.store}`);
  await environment.restart();
  assert.deepEqual(await searchKeys(app, "state=answered"), ["done", "running"]);
  await environment.advance(SECOND);
  assert.deepEqual(await searchKeys(app, "state=answered"), []);
});

test("a search pages through more callers than one call asks", async () => {
  const { store } = environment.createMerchant();
  await runPooled(230, 8, (index) => environment.createInstall({ store, install: index }).postOrder(`key-${index}`));
  assert.deepEqual(await searchKeys({ store }, "key=key-99"), ["key-99"]);
  const keys = await searchKeys({ store }, "state=answered");
  assert.deepEqual([keys.length, new Set(keys).size], [230, 230]);
});

test("a search pages through one caller's many records", async () => {
  const app = environment.createInstall();
  await app.postOrder("first");
  await environment.callObject(app.object, "insertRecordCopies", 450);
  await environment.createMerchant({ store: app.store }).postOrder("last");
  assert.deepEqual(await searchKeys(app, "key=filler-450"), ["filler-450"]);
  for (const [filter, count] of [
    ["", 452],
    [app.install, 451],
  ]) {
    const keys = await searchKeys(app, `state=answered&install=${filter}`);
    assert.deepEqual([keys.length, new Set(keys).size], [count, count]);
  }
});

test("a search without a valid filter gets 400, and one that cannot ask a caller 503", async () => {
  const app = environment.createInstall();
  const path = `/stores/${app.store}/records`;
  for (const query of ["", "key=", "install=7", "state=unknown", "key=a&cursor=%21"]) {
    assertRejection(await environment.sendAdmin("GET", `${path}?${query}`), 400, "bad_request");
  }
  await app.postOrder("a");
  await environment.injectFault("Install.FindRecords", "reject");
  assertRejection(await environment.sendAdmin("GET", `${path}?key=a`), 503, "server_error");
});

test("an edit with a parameter that it would ignore gets 400, and changes nothing", async () => {
  const app = environment.createInstall({ keyId: "k" });
  const install = `/stores/${app.store}/installs/${app.install}`;
  await app.postOrder("a");
  for (const path of [
    `${install}/records?key=b`,
    `${install}/records?state=outcome_unknown`,
    `${install}/keys/k/records/a?scop=1`,
    `/stores/${app.store}/window?install=1`,
    `/stores/${app.store}/limits?rule=courier`,
  ]) {
    assertRejection(await environment.sendAdmin("DELETE", path), 400, "bad_request", /Unknown parameter/);
  }
  assert.ok(isReplay(await app.postOrder("a")));
});
