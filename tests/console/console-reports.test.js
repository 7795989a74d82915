// What the console reports, over several isolates: the overview, rejections, the audit log and usage.
import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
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
import { countStatuses, runPooled, waitUntil } from "../support/client.js";
import { createEnvironment, createSharedEnvironment, DAY, MINUTE, SECOND } from "../support/environment.js";
import { createGate } from "../support/origin.js";
import { createRuleCaller, replacePolicy } from "../support/rules.js";

const ISOLATE_COUNT = 3;
const environment = await createSharedEnvironment({ isolateCount: ISOLATE_COUNT });
const openConsole = await createConsoleOpener(environment);

const changeLimits = (path, change) => environment.sendAdmin("PATCH", `/stores/${path}/limits`, change);
const getTime = () => new Date(environment.now).toISOString().slice(11, 19);

/** Sends `count` requests in turn from each isolate, and returns how many got 429. */
async function sendFromAllIsolates(caller, count) {
  const responses = await runPooled(count, 1, (index) => caller.get("/v1/orders", { isolate: index % ISOLATE_COUNT }));
  return countStatuses(responses)[429] ?? 0;
}

/** A jump of the clock would forfeit the leases that are still out, so this lets them expire and return first. */
async function waitForLeaseReturns({ store }, forwardedCount) {
  await environment.advance(SECOND);
  await waitUntil(async () => {
    const { month, last_hour } = (await environment.sendAdmin("GET", `/stores/${store}/usage`)).json;
    return month.used === forwardedCount && last_hour.at(-1).admitted === forwardedCount;
  });
}

/** Cached rejections are reported in the background. */
function waitForRejections({ store }, count) {
  return waitUntil(async () => {
    const { rejections } = (await environment.sendAdmin("GET", `/stores/${store}/usage`)).json;
    return rejections.reduce((sum, rejection) => sum + rejection.count, 0) === count;
  });
}

/** Lets the alarms publish what the stores have batched. */
async function publishStores(stores) {
  await environment.advance(MINUTE);
  for (const store of stores) await environment.triggerDueAlarms(`store/${store}`);
}

test("the overview lists the most rejected store first, searches, and shows overrides and blocks", async (t) => {
  const stores = ["shop-quiet", "shop-limited", "other"];
  const [quiet, limited, other] = stores.map((store) => environment.createInstall({ store, install: 1 }));
  await changeLimits("shop-limited", { requests_per_minute: 4, reason: "Trial" });
  await sendFromAllIsolates(quiet, 20);
  await waitForLeaseReturns(quiet, 20);
  await waitForRejections(limited, await sendFromAllIsolates(limited, 13));
  await other.get();
  await changeLimits("other/installs/1", { blocked: true, reason: "Abuse" });
  await publishStores(stores);

  const page = await openConsole(t);
  await assertRows(page, "Active stores", [/^shop-limited \| 9 \| 4 /, /^other \| 0 \| 1 /, /^shop-quiet \| 0 \| 20 /]);
  await assertRows(page, "Overrides and blocks", [
    "other install 1 | Blocked | Never | Abuse",
    "shop-limited | store: 4 per minute | Never | Trial",
  ]);
  await fillFields(page, { search: "SHOP" });
  await assertRows(page, "Active stores", [/^shop-limited/, /^shop-quiet/]);
  await page.getByRole("link", { name: "shop-quiet" }).click();
  await assertTexts(page.locator("h1"), ["Store shop-quiet"]);
});

test("a store that is not listed opens by its ID, and an unseen store or install is named as such", async (t) => {
  const page = await openConsole(t);
  await fillFields(page, { search: "typo" });
  await page.getByRole("link", { name: "typo" }).click();
  await assertTexts(page.locator(".warning"), [/^This store has never been seen/]);

  const app = environment.createInstall({ store: "typo" });
  await app.get();
  await assertTexts(page.locator(".warning"), []);
  await page.goto(`${environment.url}/_gateway/${getInstallHash({ ...app, install: "absent" })}`);
  await assertTexts(page.locator(".warning"), [/^This install has never been seen/]);
});

test("an install's rejections from every isolate stay listed after its window and after 25 healthy installs", async (t) => {
  const app = environment.createInstall();
  const firstTime = getTime();
  assert.equal(await sendFromAllIsolates(app, 150), 30);
  await waitForRejections(app, 30);
  await waitForLeaseReturns(app, 120);
  await environment.advance(10 * MINUTE);
  await runPooled(25, 4, () => environment.createInstall({ store: app.store }).get());

  const page = await openConsole(t, getStoreHash(app));
  const row = `install ${app.install} | install | 30 | ${firstTime} | ${firstTime}`;
  await assertRows(page, "Rejections", [row]);
  await page.getByRole("img", { name: "145 admitted, 30 rejected" }).waitFor();
  await assertTexts(getCard(page, "Installs").locator("li").first(), [`install ${app.install} rejected`]);
  await getCard(page, "Rejections").getByRole("link").click();
  await assertTexts(page.locator("h1"), [/^Install/]);
  await assertRows(page, "Rejections", [row]);
});

test("a gauge is marked while one plan's callers are rejected, and for 5 minutes afterwards", async (t) => {
  const merchant = environment.createMerchant({ plan: "pro" });
  const app = environment.createInstall({ store: merchant.store });
  const rejectionCount = await sendFromAllIsolates(merchant, 310);
  await waitForRejections(merchant, rejectionCount);
  assert.equal((await app.get()).status, 200);

  const page = await openConsole(t, getStoreHash(app));
  const [markedGauges, note] = [page.locator(".gauges .limited"), `Last rejection at ${getTime()}`];
  await assertTexts(markedGauges, [new RegExp(`^store per minute Full: \\d+ of 300 ${note}$`)]);
  await assertRows(page, "Rejections", [
    new RegExp(`^merchant key ${merchant.keyId} \\| store \\| ${rejectionCount} `),
  ]);

  await environment.advance(MINUTE);
  await app.get();
  await assertTexts(markedGauges, [`store per minute 1 of 600 ${note}`]);
  await environment.advance(5 * MINUTE);
  await assertTexts(markedGauges, []);
});

test("an install's page says when its store's budget rejects it", async (t) => {
  const app = environment.createInstall();
  await changeLimits(app.store, { requests_per_minute: 2 });
  await sendFromAllIsolates(app, 3);
  const page = await openConsole(t, getInstallHash(app));
  await assertTexts(page.locator(".notice:not(:empty)"), [/recently rejected by "store"/]);
});

test("a rejection by the monthly quota or by a concurrency limit marks its gauge", async (t) => {
  const [app, origin] = [environment.createInstall(), createGate()];
  await changeLimits(app.store, { requests_per_month: 2 });
  const syncRates = () => app.post("/v1/shipping/rates/sync", { origin });
  const pending = [syncRates(), syncRates()];
  await waitUntil(() => origin.waiting.length === 2);
  assert.match((await app.get()).text, /Monthly/);
  await changeLimits(app.store, { requests_per_month: 100 });
  assert.equal((await syncRates()).status, 429);

  const page = await openConsole(t, getStoreHash(app));
  await assertTexts(page.locator(".gauges .limited"), [
    /^courier per minute · 2 of 2 concurrent \d of 6 Last rejection/,
    /^month .* 2 of 100 Last rejection/,
  ]);
  origin.release();
  await Promise.all(pending);
});

test("under a policy of rules, a rule without a gauge is named in rejections, and costs are listed", async (t) => {
  const rules = {
    "per-user": { per: "user", requests: 1, window: "hour" },
    tokens: { requests: 1000, window: "month", cost: { "GET /v1/orders": 5 } },
    uploads: { at_once: 4 },
  };
  const gateway = await createEnvironment(t, { policy: replacePolicy({ rules }) });
  const caller = createRuleCaller(gateway, { store_id: "acme", key_id: "k1", user_id: "u1" });
  assert.deepEqual([(await caller.get()).status, (await caller.get()).status], [200, 429]);

  const page = await openConsole(t, "#/stores/acme", { url: gateway.url });
  await assertRows(page, "Rejections", [/^merchant key k1 \| per-user \| 1 /]);
  await assertTexts(page.locator(".gauges li"), [
    "store per minute 1, no limit",
    "tokens per month 5 of 1,000",
    "uploads concurrent 0 of 4",
    /^month .* 1, no limit$/,
  ]);
  assert.equal(await getCard(page, "Installs").count(), 0);
  await clickButton(page, "Add override");
  assert.equal(await submitDialog(page, { field: "per-user, per hour", limit: 5 }), null);
  await page.getByRole("link", { name: "Usage" }).click();
  await assertRows(page, "By store", ["acme | 1 | 5"]);
  assert.equal((await caller.get()).status, 200);
});

test("the audit log shows each store's changes, latest first, and more on request", async (t) => {
  await environment.advance(91 * DAY);
  for (let limit = 1; limit <= 30; limit++) await changeLimits(`audit-${limit % 2}`, { rules: { courier: limit } });
  await environment.advance(MINUTE);
  await changeLimits("audit-0/installs/7", { blocked: true, reason: "Abuse" });
  const page = await openConsole(t, "#/audit");
  const latest = /^\S+ \S+ \| admin \| audit-0 install 7 \| Changed overrides blocked: no → yes \| Abuse$/;
  await assertRows(page, "Changes", [latest, ...Array(24).fill(/courier: \w+ → \d+/)]);
  await clickButton(page, "Show more");
  await assertRows(page, "Changes", [latest, ...Array(30).fill(/courier: \w+ → \d+/)]);
  assert.equal(await page.getByRole("button", { name: "Show more" }).count(), 0);
});

test("a past month's usage is shown and downloaded", async (t) => {
  await environment.setClock(Date.UTC(2041, 2, 10));
  await sendFromAllIsolates(environment.createInstall({ store: "billed" }), 7);
  await waitForLeaseReturns({ store: "billed" }, 7);
  await publishStores(["billed"]);
  await environment.setClock(Date.UTC(2041, 3, 2));

  const page = await openConsole(t, "#/usage");
  await assertTexts(page.locator(".empty"), ["No usage in this month."]);
  await fillFields(page, { month: "2041-03" });
  await assertRows(page, "By store", ["billed | 7"]);
  const [download] = await Promise.all([page.waitForEvent("download"), clickButton(page, "Download CSV")]);
  assert.equal(download.suggestedFilename(), "usage-2041-03.csv");
  assert.equal(await readFile(await download.path(), "utf8"), 'month,store,requests\r\n2041-03,"billed",7\r\n');
});
