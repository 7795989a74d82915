// The console's jobs on idempotency records.
import assert from "node:assert/strict";
import { test } from "node:test";
import {
  assertRows,
  assertTexts,
  clickButton,
  createConsoleOpener,
  fillFields,
  getCard,
  getInstallHash,
  getStoreHash,
  submitDialog,
} from "../support/browser.js";
import { runPooled } from "../support/client.js";
import { createSharedEnvironment, isReplay } from "../support/environment.js";

const environment = await createSharedEnvironment({
  policy(policy) {
    policy.idempotency.at_most_once = true;
  },
});
const openConsole = await createConsoleOpener(environment);

const dropConnection = (response) => response.destroy();

async function findRecords(page, fields) {
  await fillFields(getCard(page, "Records"), fields);
  await clickButton(page, "Find");
}

test("a key alone finds its record under each caller, and deleting one leaves the others", async (t) => {
  const app = environment.createInstall();
  const merchant = environment.createMerchant({ store: app.store });
  const scoped = { headers: { "x-dz-store": "branch" } };
  await merchant.postOrder("order:1");
  await app.postOrder("order:1", scoped);
  const page = await openConsole(t, getStoreHash(app));
  await findRecords(page, { key: "order:1" });
  const merchantRow = new RegExp(`^order:1 \\| merchant key ${merchant.keyId} \\| POST /orders .* Completed: 201`);
  await assertRows(page, "Records", [new RegExp(`^order:1 scope \\S+ \\| install ${app.install} `), merchantRow]);

  await page.getByRole("button", { name: "Delete order:1" }).first().click();
  assert.equal(await submitDialog(page, { reason: "Lost order" }), null);
  await assertRows(page, "Records", [merchantRow]);
  await assertRows(page, "Audit log", [/Deleted a record key: order:1 .* \| Lost order$/]);
  assert.equal(isReplay(await app.postOrder("order:1", scoped)), false);
  assert.equal(isReplay(await merchant.postOrder("order:1")), true);
});

test("a search continues past pages without a match", async (t) => {
  const { store } = environment.createInstall();
  await runPooled(205, 8, (index) => environment.createInstall({ store, install: `a${index}` }).get());
  await environment.createInstall({ store, install: "z" }).postOrder("last");
  const page = await openConsole(t, getStoreHash({ store }));
  await findRecords(page, { key: "last" });
  await assertRows(page, "Records", [/^last \| install z /]);
});

test("a search without a match or without input says so", async (t) => {
  const page = await openConsole(t, getStoreHash(environment.createInstall()));
  await findRecords(page, {});
  await assertTexts(getCard(page, "Records").getByRole("alert"), ["Enter a key or select a state."]);
  await findRecords(page, { key: "absent" });
  await assertTexts(getCard(page, "Records").locator(".empty"), [/^No record has the key "absent"/]);
});

test("unknown outcomes are listed, and a released key runs again", async (t) => {
  const app = environment.createInstall();
  await app.postOrder("completed");
  await app.postOrder("lost", { origin: dropConnection });
  const page = await openConsole(t, getStoreHash(app));
  await findRecords(page, { state: "Outcome unknown" });
  await assertRows(page, "Records", [/^lost .* Outcome unknown .* Release Delete$/]);

  await clickButton(page, "Release lost");
  assert.equal((await app.postOrder("lost")).status, 409);
  assert.equal(await submitDialog(page), null);
  await assertRows(page, "Records", []);
  assert.equal((await app.postOrder("lost")).status, 201);
});

test("a record that was replaced after the search is not deleted", async (t) => {
  const app = environment.createInstall();
  await app.postOrder("k", { origin: dropConnection });
  const page = await openConsole(t, getInstallHash(app));
  await findRecords(page, { key: "k" });
  await clickButton(page, "Delete k");
  await environment.sendAdmin(
    "POST",
    `/stores/${app.store}/installs/${app.install}/keys/${app.keyId}/records/k/release`,
  );
  await app.postOrder("k");
  assert.match(await submitDialog(page), /changed after it was listed/);
  assert.equal(isReplay(await app.postOrder("k")), true);
});

test("a record whose key is .. is found, and its deletion is rejected", async (t) => {
  const app = environment.createInstall();
  await app.postOrder("..");
  const page = await openConsole(t, getStoreHash(app));
  await findRecords(page, { key: ".." });
  await clickButton(page, "Delete ..");
  assert.match(await submitDialog(page), /cannot be used as an ID or a key/);
  assert.equal(isReplay(await app.postOrder("..")), true);
});

test("an install's records are erased, and a merchant key's", async (t) => {
  const app = environment.createInstall();
  const merchant = environment.createMerchant({ store: app.store });
  const getReplays = () => Promise.all([app, merchant].map(async (caller) => isReplay(await caller.postOrder("k"))));
  await getReplays();
  for (const [getHash, fields, expected] of [
    [getInstallHash, {}, [false, true]],
    [getStoreHash, { keyId: merchant.keyId }, [true, false]],
  ]) {
    const page = await openConsole(t, getHash(app));
    await clickButton(page, "Erase records");
    assert.equal(await submitDialog(page, fields), null);
    assert.deepEqual(await getReplays(), expected);
  }
});
