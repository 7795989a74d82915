// The audit log: its entries, their retention, and their delivery when the directory fails.
import assert from "node:assert/strict";
import { test } from "node:test";
import { createAdminClient, DIRECTORY_SHARDS, formatTimestamp, waitForValue } from "../support/admin.js";
import { runConcurrently, runPooled, withTimeout } from "../support/client.js";
import { assertRejection, createSharedEnvironment, DAY, isReplay, SECOND } from "../support/environment.js";

const TOKEN = "token-of-the-support-team";
const environment = await createSharedEnvironment({
  policy: ({ idempotency }) => Object.assign(idempotency, { at_most_once: true }),
  vars: { ADMIN_TOKENS: `amina@example.com:write:${TOKEN}` },
});
const admin = createAdminClient(environment);
const readEntries = async (store) => (await admin.readPages(`/audit?store=${store}`, "entries")).flat();
const readNewRates = async (store) => (await readEntries(store)).map((entry) => entry.new.requests_per_minute);
const setRate = (store, rate) => admin.patch(`/stores/${store}/limits`, { requests_per_minute: rate });

test("an entry says who changed what, when and why, with the old and new values", async () => {
  await setRate("full", 5);
  await environment.advance(SECOND);
  const body = { requests_per_month: 9, reason: " عقد جديد " };
  const response = await environment.sendAdmin("PATCH", "/stores/full/limits", body, {
    authorization: `Bearer ${TOKEN}`,
  });
  const [latest, first] = await readEntries("full");
  assert.deepEqual(latest, {
    at: formatTimestamp(environment.now),
    actor: "amina@example.com",
    action: "change_limits",
    store: "full",
    install: null,
    key_id: null,
    record: null,
    old: { requests_per_minute: 5, requests_per_month: null },
    new: { requests_per_minute: 5, requests_per_month: 9 },
    reason: "عقد جديد",
    request_id: response.headers["x-request-id"],
  });
  assert.deepEqual([first.actor, first.reason], ["admin", null]);
});

test("every kind of change is logged, and no read or rejected change is", async () => {
  const app = environment.createInstall({ store: "kinds", install: 7, keyId: "k1" });
  const [store, install] = ["/stores/kinds", "/stores/kinds/installs/7"];
  await app.postOrder("lost", { origin: (response) => response.destroy() });
  await app.postOrder("done");
  await admin.read(`${install}/keys/k1/records/done`);
  assert.equal((await environment.sendAdmin("POST", `${install}/keys/k1/records/done/release`)).status, 409);
  assert.equal((await environment.sendAdmin("DELETE", `${install}/keys/k1/records/absent`)).status, 404);
  assert.equal((await environment.sendAdmin("DELETE", `${store}/limits`, "", { "if-match": '"old"' })).status, 412);

  const unset = { requests_per_minute: null };
  const changes = [
    [["DELETE", `${install}/window`], "reset_window", { install: 2 }, { install: 0 }],
    [["DELETE", `${store}/window`], "reset_window", { ceiling: 2, store: 2 }, { ceiling: 0, store: 0 }],
    [["PUT", `${store}/month`, { used: 40 }], "correct_month", { used: 2 }, { used: 40 }],
    [["POST", `${install}/keys/k1/records/lost/release`], "release_record", { state: "outcome_unknown" }, null],
    [["DELETE", `${install}/keys/k1/records/done`], "delete_record", { state: "answered" }, null],
    [["DELETE", `${store}/keys/k2/records`], "erase_records", null, null],
    [["DELETE", `${install}/limits`], "change_limits", unset, unset],
  ];
  for (const [index, [[method, path, body]]] of changes.entries()) {
    await admin.call(method, `${path}?reason=ticket+${index}`, body);
  }
  const entries = (await readEntries("kinds")).toReversed();
  assert.deepEqual(
    entries.map((entry) => [entry.reason, entry.action, entry.old, entry.new]),
    changes.map(([, ...expected], index) => [`ticket ${index}`, ...expected]),
  );
  assert.deepEqual([entries[3].install, entries[3].record], ["7", { key_id: "k1", key: "lost", scope: null }]);
  assert.deepEqual([entries[5].install, entries[5].key_id], [null, "k2"]);
});

test("the log of all stores is latest first, across its pages", async () => {
  for (let index = 0; index < 12; index++) {
    await environment.advance(SECOND);
    await setRate(`paged-${index % 6}`, index + 1);
  }
  const entries = (await admin.readPages("/audit?limit=5", "entries")).flat();
  assert.deepEqual(
    entries.slice(0, 12).map((entry) => entry.new.requests_per_minute),
    [12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1],
  );
  assert.equal(new Set(entries.map(({ request_id }) => request_id)).size, entries.length);
});

test("a hundred concurrent edits of one store all apply and are logged, even if the directory is slow", async () => {
  await environment.injectFault("Directory.Publish", "delay");
  const edits = runConcurrently(100, (index) =>
    admin.patch(`/stores/bulk/installs/${index}/limits`, { blocked: true }),
  );
  Promise.allSettled([edits]);
  await environment.waitForFault(20);
  await environment.clearFaults();
  await edits;
  assert.equal(new Set((await readEntries("bulk")).map(({ install }) => install)).size, 100);
  const overrides = (await admin.readPages("/overrides?limit=1000", "overrides")).flat();
  assert.equal(overrides.filter(({ store }) => store === "bulk").length, 100);
});

for (const mode of ["reject", "drop-response", "repeat"]) {
  test(`a publication with the fault "${mode}" loses and duplicates no entry, across a restart`, async () => {
    await environment.injectFault("Directory.Publish", mode);
    for (const rate of [1, 2, 3]) await setRate(mode, rate);
    await admin.publishStores(mode);
    await environment.restart();
    await admin.publishStores(mode);
    assert.deepEqual(await readNewRates(mode), [3, 2, 1]);
  });
}

test("a late publication replaces no newer override", async () => {
  const countDeliveries = async () => (await environment.sendControl()).counts.lateDeliveries;
  await environment.injectFault("Directory.Publish", "reject-then-deliver", 1);
  await setRate("late", 1);
  await setRate("late", 2);
  await environment.clearFaults();
  await waitForValue(countDeliveries, 1);
  assert.deepEqual(await readNewRates("late"), [2, 1]);
  const overrides = (await admin.readPages("/overrides?limit=1000", "overrides")).flat();
  assert.equal(overrides.find(({ store }) => store === "late").value, 2);
});

test("an edit succeeds while the directory hangs, a read does not wait, and the entry follows", async () => {
  await environment.injectFault("Directory.Publish", "hang");
  const edit = setRate("hanging", 1);
  await environment.waitForFault();
  assert.equal((await withTimeout(admin.read("/stores/hanging/limits"), 1000)).requests_per_minute, 1);
  await environment.advance(5 * SECOND);
  await edit;
  await environment.clearFaults();
  await admin.publishStores("hanging");
  assert.deepEqual(await readNewRates("hanging"), [1]);
});

test("a change that could not be logged gets 503 and is not made", async () => {
  const key = environment.createMerchant({ store: "backlog", keyId: "k" });
  await key.postOrder("kept");
  const assertEditsFail = async () => {
    for (const path of ["limits", "keys/k/records/kept", "keys/k/records"]) {
      assertRejection(await environment.sendAdmin("DELETE", `/stores/backlog/${path}`), 503, "server_error");
    }
    assert.ok(isReplay(await key.postOrder("kept")));
  };
  await environment.injectFault("Directory.Publish", "reject");
  await runPooled(20, 1, (index) => setRate("backlog", 100 + index));
  await assertEditsFail();

  await environment.clearFaults();
  await setRate("backlog", 500);
  assert.equal((await readEntries("backlog")).length, 21);
});

test("a record's deletion is logged once, even if the first call to its store fails", async () => {
  await environment.createMerchant({ store: "retried", keyId: "k" }).postOrder("a");
  await environment.injectFault("Store.Inspect", "reject", 1);
  await admin.call("DELETE", "/stores/retried/keys/k/records/a");
  await environment.injectFault("Store.Inspect", "drop-response", 1);
  await admin.call("DELETE", "/stores/retried/keys/k/records");
  assert.deepEqual(
    (await readEntries("retried")).map(({ action }) => action),
    ["erase_records", "delete_record"],
  );
});

test("an entry is listed for 90 days, and then deleted", async () => {
  await setRate("retained", 1);
  const sweepDirectory = () => Promise.all(DIRECTORY_SHARDS.map((shard) => environment.triggerDueAlarms(shard)));
  await environment.advance(90 * DAY - 1);
  await sweepDirectory();
  assert.deepEqual(await readNewRates("retained"), [1]);
  await environment.advance(1);
  assert.deepEqual(await readNewRates("retained"), []);

  await environment.advance(DAY);
  await sweepDirectory();
  for (const shard of DIRECTORY_SHARDS) {
    const { tables } = await environment.callObject(shard, "inspect");
    if (tables.includes("audit"))
      assert.deepEqual(await environment.callObject(shard, "sql", "SELECT 1 FROM audit"), []);
  }
});
