// The console's jobs that change limits: overrides, blocks, resetting a window and correcting a month.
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
import { assertRejection, createSharedEnvironment, DAY, getRemaining, HOUR } from "../support/environment.js";

const environment = await createSharedEnvironment();
const openConsole = await createConsoleOpener(environment);

const changeLimits = ({ store }, change) => environment.sendAdmin("PATCH", `/stores/${store}/limits`, change);
const readLimits = async ({ store }) => (await environment.sendAdmin("GET", `/stores/${store}/limits`)).json;
const formatInstant = (delay) => new Date(environment.now + delay).toISOString().slice(0, 19);

test("an override has an expiry by the gateway's clock and a reason, and the previous value then returns", async (t) => {
  const app = environment.createInstall();
  await changeLimits(app, { requests_per_minute: 40 });
  const page = await openConsole(t, getStoreHash(app));
  await clickButton(page, "Add override");
  assert.equal(await submitDialog(page, { limit: 50, expiry: "In 1 hour", reason: "Sale" }), null);
  const expiry = formatInstant(HOUR).replace("T", " ");
  await assertRows(page, "Overrides", [
    `store: 50 per minute | ${expiry} then store: 40 per minute | Sale | Edit Remove`,
  ]);
  assert.equal(getRemaining(await app.get()).store, 49);
  await assertRows(page, "Audit log", [/admin \| store \| Changed overrides .*40 → 50.* \| Sale$/, /none → 40/]);

  await environment.advance(HOUR);
  await assertRows(page, "Overrides", [/^store: 40 per minute \| Never/]);
});

test("a quota, a rule and an install's budget are each overridden without changing the others", async (t) => {
  const app = environment.createInstall();
  const page = await openConsole(t, getStoreHash(app));
  for (const [field, limit] of [
    ["month, per month", 900],
    ["courier, per minute", 9],
  ]) {
    await clickButton(page, "Add override");
    assert.equal(await submitDialog(page, { field, limit }), null);
    await getCard(page, "Overrides").getByText(`: ${limit} per`).waitFor();
  }
  await fillFields(page, { install: app.install });
  await clickButton(page, "Open");
  await page.getByRole("heading", { name: `Install ${app.install}` }).waitFor();
  await clickButton(page, "Add override");
  assert.equal(await submitDialog(page, { limit: 10 }), null);

  assert.deepEqual(await readLimits(app), {
    requests_per_minute: null,
    requests_per_month: 900,
    rules: { courier: 9 },
  });
  const { install, courier } = getRemaining(await app.post("/v1/shipping/rates/sync"));
  assert.deepEqual({ install, courier }, { install: 9, courier: 8 });
});

test("invalid input gets a message, stays in its field and changes nothing; other scripts' digits are read", async (t) => {
  const app = environment.createInstall();
  await changeLimits(app, { requests_per_minute: 40 });
  const page = await openConsole(t, getStoreHash(app));
  await clickButton(page, "Edit store: 40 per minute");
  for (const limit of ["abc", "5k", "1,5", "1.5", "1e3", "0x10", "-1", "0", "", "1 000", "5²", "1२"]) {
    assert.match(await submitDialog(page, { limit }), /^Enter a whole number/, limit);
    assert.equal(await page.inputValue("[name=limit]"), limit);
  }
  assert.match(await submitDialog(page, { limit: "9".repeat(20) }), /too large/);
  assert.match(await submitDialog(page, { limit: 50, expiry: "At a given time" }), /date and time in the future/);
  assert.match(await submitDialog(page, { time: "2039-01-01T00:00" }), /date and time in the future/);
  assert.match(await submitDialog(page, { expiry: "Never", reason: "x".repeat(501) }), /at most 500 characters/);
  assert.equal((await readLimits(app)).requests_per_minute, 40);

  assert.equal(await submitDialog(page, { limit: "١۲３", reason: "" }), null);
  assert.equal((await readLimits(app)).requests_per_minute, 123);
});

test("editing a value keeps its expiry and its reason", async (t) => {
  const app = environment.createInstall();
  const kept = { expires_at: `${formatInstant(DAY + 7000)}Z`, reason: "Migration" };
  await changeLimits(app, { requests_per_month: 40, ...kept });
  const page = await openConsole(t, getStoreHash(app));
  await clickButton(page, "Edit month: 40 per month");
  assert.equal(await submitDialog(page, { limit: 45 }), null);
  assert.deepEqual(await readLimits(app), { requests_per_minute: null, requests_per_month: 45, ...kept });
});

test("a change made while the dialog is open is reported, even after a refresh, and is not overwritten", async (t) => {
  const app = environment.createInstall();
  const page = await openConsole(t, getStoreHash(app));
  await clickButton(page, "Add override");
  await changeLimits(app, { requests_per_minute: 70, requests_per_month: 900 });
  await assertTexts(page.locator("[aria-label=Overrides] tbody tr"), [/^month: 900/, /^store: 70/]);

  assert.match(
    await submitDialog(page, { limit: 50 }),
    /nothing was saved.*month: 900 per month; store: 70 per minute/,
  );
  assert.equal((await readLimits(app)).requests_per_minute, 70);
  assert.equal(await submitDialog(page), null);
  assert.deepEqual(await readLimits(app), { requests_per_minute: 50, requests_per_month: 900 });
});

test("a failed save keeps the input and says that its result is unknown", async (t) => {
  const app = environment.createInstall();
  const page = await openConsole(t, getStoreHash(app));
  await clickButton(page, "Add override");
  await environment.injectFault("Store.Inspect", "reject");
  assert.match(await submitDialog(page, { limit: 50 }), /could not complete .* may or may not have been made/);
  await environment.clearFaults();
  assert.equal(await submitDialog(page), null);
  assert.equal((await readLimits(app)).requests_per_minute, 50);
});

test("removing an override asks first, and removes only that one, for good or for a time", async (t) => {
  const app = environment.createInstall();
  await changeLimits(app, { requests_per_minute: 70, requests_per_month: 900 });
  const page = await openConsole(t, getStoreHash(app));
  await clickButton(page, "Remove store: 70 per minute");
  await clickButton(page, "Cancel");
  assert.equal((await readLimits(app)).requests_per_minute, 70);

  await clickButton(page, "Remove store: 70 per minute");
  assert.equal(await submitDialog(page), null);
  await assertRows(page, "Overrides", [/^month: 900/]);
  await clickButton(page, "Remove month: 900 per month");
  assert.equal(await submitDialog(page, { expiry: "In 1 hour" }), null);
  await assertRows(page, "Overrides", [/^month: suspended \| .* then month: 900 per month/]);
  await environment.advance(HOUR);
  assert.deepEqual(await readLimits(app), { requests_per_minute: null, requests_per_month: 900 });
});

test("a limit above the ceiling is pointed out while it is typed, and afterwards", async (t) => {
  const page = await openConsole(t, getStoreHash(environment.createInstall()));
  const warning = "Above the ceiling of 600 per minute, which still applies.";
  await clickButton(page, "Add override");
  await fillFields(page, { limit: 600 });
  await assertTexts(page.locator(".caution"), [""]);
  await fillFields(page, { limit: 601 });
  await assertTexts(page.locator(".caution"), [warning]);
  assert.equal(await submitDialog(page), null);
  await assertTexts(page.locator("main .caution"), [warning, warning]);
});

test("a store and an install are blocked and unblocked", async (t) => {
  for (const [getHash, kind] of [
    [getStoreHash, "store"],
    [getInstallHash, "install"],
  ]) {
    const app = environment.createInstall();
    const sibling = environment.createInstall({ store: app.store });
    const page = await openConsole(t, getHash(app));
    await clickButton(page, "Block");
    assert.equal((await app.get()).status, 200);
    assert.equal(await submitDialog(page, { reason: "Abuse" }), null);
    assertRejection(await app.get(), 403, "blocked");
    assert.equal((await sibling.get()).status, kind === "store" ? 403 : 200);
    await page.getByText(`This ${kind} is blocked`).waitFor();
    await getCard(page, "Rejections").getByText("a block").first().waitFor();

    await clickButton(page, "Unblock");
    assert.equal(await submitDialog(page), null);
    assert.equal((await app.get()).status, 200);
  }
});

test("an install's page says when its store is blocked", async (t) => {
  const app = environment.createInstall();
  await app.get();
  await changeLimits(app, { blocked: true });
  const page = await openConsole(t, getInstallHash(app));
  await assertTexts(page.locator(".notice:not(:empty)"), [/^This install's store is blocked/]);
});

test("a store's window and an install's are reset separately", async (t) => {
  const app = environment.createInstall();
  await runPooled(5, 1, () => app.get());
  for (const [getHash, expected] of [
    [getStoreHash, { install: 114, ceiling: 599, store: 599 }],
    [getInstallHash, { install: 119, ceiling: 598, store: 598 }],
  ]) {
    const page = await openConsole(t, getHash(app));
    await clickButton(page, "Reset window");
    assert.equal(await submitDialog(page, { reason: "Ticket 9" }), null);
    assert.deepEqual(getRemaining(await app.get()), expected);
  }
  const { entries } = (await environment.sendAdmin("GET", `/audit?store=${app.store}`)).json;
  assert.deepEqual(
    entries.map(({ action, reason }) => `${action} ${reason}`),
    Array(2).fill("reset_window Ticket 9"),
  );
});

test("a month is corrected, after a report of the requests that were counted in the meantime", async (t) => {
  const app = environment.createInstall();
  await runPooled(5, 1, () => app.get());
  const page = await openConsole(t, getStoreHash(app));
  await clickButton(page, "Correct month");
  assert.match(await submitDialog(page, { used: "" }), /^Enter a whole number of 0 or more/);
  await app.get();
  assert.match(await submitDialog(page, { used: 2, reason: "Refund" }), /count changed to 6/);
  assert.equal(await submitDialog(page), null);
  await assertTexts(page.locator(".gauges li").last(), [/^month .* 2, no limit$/]);
  await assertRows(page, "Audit log", [/Corrected the month used: 6 → 2 \| Refund$/]);
});
