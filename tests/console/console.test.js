// The console as a page: signing in, URLs, failures, the keyboard and the layout.
// With SCREENSHOTS set to a directory, the first test saves each view there. docs/console.png is store-desktop.png.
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
  PHONE,
  submitDialog,
} from "../support/browser.js";
import { runPooled, send } from "../support/client.js";
import {
  ADMIN_TOKEN,
  createEnvironment,
  createSharedEnvironment,
  DAY,
  MINUTE,
  SECOND,
} from "../support/environment.js";

const READ_TOKEN = "read-only-token-of-the-tests";
const environment = await createSharedEnvironment({ vars: { ADMIN_TOKENS: `support:read:${READ_TOKEN}` } });
const openConsole = await createConsoleOpener(environment);

const changeLimits = (path, change) => environment.sendAdmin("PATCH", `/stores/${path}/limits`, change);
const hasOverflow = (page) => page.evaluate(() => document.documentElement.scrollWidth > screen.width);

/** An hour in which store 4200 and two installs exceed their limits. Returns its forwarded requests. */
async function simulateBusyHour() {
  const merchant = environment.createMerchant({ store: 4200, keyId: "key_pos" });
  const [quiet, busy] = [8, 7].map((install) => environment.createInstall({ store: 4200, install }));
  await changeLimits(4200, { requests_per_minute: 60, requests_per_month: 5000, reason: "Starter contract" });
  for (let minute = 0; minute < 59; minute++) {
    const extraRequests = minute % 23 < 19 ? minute % 7 : 60;
    await runPooled(Math.round(26 + 16 * Math.sin(minute / 6) + extraRequests), 16, () => merchant.get());
    // This returns the isolate's lease, which the jump of the clock would otherwise forfeit.
    await environment.sendAdmin("GET", "/stores/4200/usage");
    await environment.advance(MINUTE);
  }
  const expires_at = new Date(environment.now + DAY).toISOString();
  await changeLimits("4200/installs/7", { requests_per_minute: 30, expires_at, reason: "Retry loop" });
  await runPooled(11, 1, (index) => (index < 8 ? quiet.post("/v1/shipping/rates/sync") : quiet.get()));
  await busy.postOrder("order-1041");
  await environment.advance(12 * SECOND);
  await runPooled(40, 1, () => busy.get());
  await environment.createInstall({ store: 5700 }).get();
  await changeLimits(5700, { blocked: true, expires_at, reason: "Unpaid invoice" });
  return merchant.seen.length + quiet.seen.length + busy.seen.length;
}

test("each view fits a desktop and a phone, in light and dark mode", async (t) => {
  const forwardedCount = await simulateBusyHour();
  for (const [device, options] of Object.entries({
    desktop: {},
    "desktop-dark": { colorScheme: "dark" },
    "phone-dark": { ...PHONE, colorScheme: "dark" },
  })) {
    const page = await openConsole(t, "#/stores/4200", options);
    async function checkLayout(name, fullPage = true) {
      await assertTexts(page.getByText("Loading…"), []);
      assert.equal(await hasOverflow(page), false, `${name} on ${device}`);
      const directory = process.env.SCREENSHOTS;
      if (directory) await page.screenshot({ path: `${directory}/${name}-${device}.png`, fullPage });
    }
    await assertRows(page, "Rejections", [/^install 7 \| install \| 11 /, /^install 8 \| courier \| 2 /, /key_pos/]);
    const total = forwardedCount.toLocaleString("en");
    await assertTexts(page.locator(".gauges li").last(), [`month per month · until 2040-02-01 ${total} of 5,000`]);
    await page.getByRole("img", { name: `${total} admitted` }).waitFor();
    await fillFields(page, { key: "order-1041" });
    await clickButton(page, "Find");
    await assertRows(page, "Records", [/^order-1041/]);
    await checkLayout("store");
    await clickButton(page, "Add override");
    await submitDialog(page, { limit: "5k" });
    await checkLayout("dialog", false);
    await page.keyboard.press("Escape");
    for (const name of ["install 7", "Overview", "Audit log", "Usage"]) {
      await page.getByRole("link", { name }).first().click();
      await page.getByRole("heading", { level: 1, name }).waitFor();
      await checkLayout(name.split(" ")[0].toLowerCase());
    }
    const background = await page.evaluate(() => getComputedStyle(document.documentElement).backgroundColor);
    assert.equal(background.match(/\d+/)[0] < 128, options.colorScheme === "dark");
  }
});

test("the page needs no token, is small and the same for everyone, and allows only its own script and style", async () => {
  const [anonymous, authenticated] = [
    await send(environment.url, "/_gateway/"),
    await environment.sendAdmin("GET", "/"),
  ];
  const getNonce = ({ headers }) => headers["content-security-policy"].match(/'nonce-(\w{32})'/)[1];
  assert.equal(anonymous.text.replaceAll(getNonce(anonymous), getNonce(authenticated)), authenticated.text);
  assert.notEqual(getNonce(anonymous), getNonce(authenticated));
  const policy = anonymous.headers["content-security-policy"];
  assert.match(policy, /^default-src 'none';.*frame-ancestors 'none'; require-trusted-types-for 'script'/);
  assert.doesNotMatch(policy, /unsafe|\*|http/);
  assert.ok(anonymous.body.length < 80_000, `the page has ${anonymous.body.length} bytes`);
});

test("a wrong token gets a message and stays in its field", async (t) => {
  const page = await openConsole(t, "", { token: null });
  for (const [token, message] of [
    ["wrong", /does not accept this admin token/],
    ["رمز", /only ASCII/],
  ]) {
    await fillFields(page, { token });
    await clickButton(page, "Sign in");
    await assertTexts(page.getByRole("alert"), [message]);
    assert.equal(await page.getByLabel("Admin token").inputValue(), token);
  }
});

test("an install's URL survives a reload until sign-out, and storage never holds the token", async (t) => {
  const app = environment.createInstall({ install: "a/b ج%" });
  await app.get();
  const page = await openConsole(t, getStoreHash(app));
  await getCard(page, "Installs").getByRole("link").click();
  await page.getByRole("heading", { name: "Install a/b" }).waitFor();
  await page.reload();
  await assertTexts(page.locator("h1, .gauges li"), [`Install ${app.install} of store ${app.store}`, /1 of 120/]);
  assert.equal(new URL(page.url()).hash, getInstallHash(app));
  const stored = await page.evaluate(() => [...Object.values(sessionStorage), JSON.stringify(history.state)]);
  assert.equal(stored.length, 2);
  for (const part of stored) assert.notEqual(String.fromCharCode(...JSON.parse(part)), ADMIN_TOKEN);
  assert.deepEqual(await page.context().storageState(), { cookies: [], origins: [] });

  await clickButton(page, "Sign out");
  await assertTexts(page.locator("h1, .gauges li"), ["Console"]);
  await page.goBack();
  await page.reload();
  await page.getByLabel("Admin token").waitFor();
  assert.equal(await page.evaluate(() => sessionStorage.length), 0);
});

test("a read-only token sees the data and no action that changes it", async (t) => {
  const app = environment.createInstall();
  await app.postOrder("k");
  await changeLimits(app.store, { requests_per_minute: 50 });
  await changeLimits(`${app.store}/installs/${app.install}`, { blocked: true });
  for (const [hash, override, buttons] of [
    [getStoreHash(app), /^store: 50 per minute/, ["Sign out", "Open", "Find"]],
    [getInstallHash(app), /^Blocked/, ["Sign out", "Find"]],
  ]) {
    const page = await openConsole(t, hash, { token: READ_TOKEN });
    await fillFields(page, { key: "k" });
    await clickButton(page, "Find");
    await assertRows(page, "Records", [/Completed: 201/]);
    await assertRows(page, "Overrides", [override]);
    await assertTexts(page.getByRole("button"), buttons);
    assert.match(await page.innerText("header"), /support \(read-only\)/);
  }
});

test("the IDs . and .. are rejected before any call", async (t) => {
  const page = await openConsole(t, "#/stores/1");
  await fillFields(page, { install: ".." });
  await clickButton(page, "Open");
  await assertTexts(getCard(page, "Installs").getByRole("alert"), [/"\.\." cannot be used as an ID/]);

  const requests = [];
  page.on("request", (request) => requests.push(`${request.method()} ${new URL(request.url()).pathname}`));
  await clickButton(page, "Erase records");
  assert.match(await submitDialog(page, { keyId: ".." }), /cannot be used as an ID/);
  assert.match(await submitDialog(page, { keyId: "" }), /Enter an ID/);
  assert.ok(requests.every((request) => request.startsWith("GET ")));

  await page.goto(`${environment.url}/_gateway/#/stores/%ff`);
  await assertTexts(page.locator("h1"), ["Not found"]);
  for (const hash of ["#/stores/..", "#/stores/%2e", "#/stores/1/installs/%2E%2E"]) {
    requests.length = 0;
    await page.goto(`${environment.url}/_gateway/${hash}`);
    await assertTexts(page.locator("main :is(.notice, section, button)"), [/cannot be used as an ID/]);
    assert.deepEqual(requests, []);
  }
});

test("IDs, paths and reasons are shown as text, and long ones fit a phone", async (t) => {
  const markup = `<img src=x onerror="alert(1)">/?#&amp;${"w".repeat(100)}`;
  const app = environment.createInstall({ store: markup, install: markup, keyId: markup });
  await app.post("/v1/orders/&lt;b&gt;'", { key: "k" });
  const page = await openConsole(t, getInstallHash(app), PHONE);
  await clickButton(page, "Block");
  assert.equal(await submitDialog(page, { reason: markup }), null);
  await fillFields(page, { key: "k" });
  await clickButton(page, "Find");
  await assertTexts(page.locator("main bdi"), [
    ...[markup, markup, "install", markup],
    ...["k", markup, markup, "POST /orders/&lt;b&gt;'"],
  ]);
  assert.equal(await page.locator("img").count(), 0);
  assert.equal(await hasOverflow(page), false);
});

test("by keyboard alone, a store is found and overridden, and a refresh keeps the focus", async (t) => {
  const app = environment.createInstall({ store: "keyboard" });
  await app.get();
  const page = await openConsole(t);
  const { keyboard } = page;
  const readFocus = () => page.evaluate(() => document.activeElement.name || document.activeElement.textContent);
  async function tabTo(name) {
    for (let tabCount = 0; (await readFocus()) !== name; tabCount++) {
      assert.ok(tabCount < 20, `Tab never reached ${name}`);
      await keyboard.press("Tab");
    }
  }
  await tabTo("search");
  await keyboard.type("keyb");
  await assertRows(page, "Active stores", [/^keyboard/]);
  await tabTo("keyboard");
  await keyboard.press("Enter");
  await getCard(page, "Overrides").waitFor();
  await tabTo("Add override");
  await app.get();
  await getCard(page, "Last hour").getByText("2 admitted").waitFor();
  await keyboard.press("Enter");
  await tabTo("limit");
  await keyboard.type("50\n");
  await assertRows(page, "Overrides", [/^store: 50 per minute/]);
  assert.equal(await readFocus(), "Add override");
});

test("figures that cannot be refreshed stay, marked as stale, until they can", async (t) => {
  const app = environment.createInstall();
  const page = await openConsole(t, getInstallHash(app));
  await runPooled(3, 1, () => app.get());
  await page.getByText("3 of 120").waitFor();
  await environment.injectFault("Store.Inspect", "reject");
  const staleNotices = page.locator("[role=alert] .notice");
  await assertTexts(staleNotices, [/^These figures are stale: .* could not complete the call \(50\d\)/]);
  assert.ok(await page.getByText("3 of 120").isVisible());
  await environment.clearFaults();
  await assertTexts(staleNotices, []);
});

test("one failing call leaves the rest of the page working", async (t) => {
  const app = environment.createInstall();
  await app.postOrder("k");
  await changeLimits(app.store, { requests_per_minute: 50, reason: "still listed" });
  const page = await openConsole(t, "#/usage");
  await page.route("**/overrides", (route) => route.fulfill({ status: 502, body: "<html>Bad gateway</html>" }));
  await page.route(`**/stores/${app.store}/usage`, (route) => route.abort());
  await page.getByRole("link", { name: "Overview" }).click();
  await assertTexts(page.locator("main .notice:not(:empty)"), ["The gateway could not complete the call (502). Retry"]);

  await getCard(page, "Active stores")
    .getByRole("link", { name: `${app.store}`, exact: true })
    .click();
  await assertTexts(page.locator("main .notice:not(:empty)"), ["The connection to the gateway failed. Retry"]);
  await assertRows(page, "Audit log", [/still listed$/]);
  await fillFields(page, { key: "k" });
  await clickButton(page, "Find");
  await assertRows(page, "Records", [/Completed/]);
});

test("a late response for one store never appears under another", async (t) => {
  const [slow, other] = [environment.createInstall(), environment.createInstall()];
  await slow.postOrder("k");
  const page = await openConsole(t, getStoreHash(slow));
  const [requested, released, delivered] = [1, 2, 3].map(() => Promise.withResolvers());
  await page.route(`**/stores/${slow.store}/records?*`, async (route) => {
    const response = await route.fetch();
    requested.resolve();
    await released.promise;
    delivered.resolve(route.fulfill({ response }));
  });
  await fillFields(page, { key: "k" });
  await clickButton(page, "Find");
  await requested.promise;
  await clickButton(page, "Block");
  await page.goto(`${environment.url}/_gateway/${getStoreHash(other)}`);
  await page.getByText("never been seen").waitFor();
  released.resolve();
  await delivered.promise;

  assert.equal(await page.getByRole("dialog").count(), 0);
  assert.equal(await page.inputValue("[name=key]"), "");
  await assertRows(page, "Records", []);
});

test("the overview shows the health check's warnings, and sign-in names an invalid policy's field", async (t) => {
  const gateway = await createEnvironment(t, { vars: { ADMIN_TOKENS: "intern:read:short" } });
  await assertTexts((await openConsole(t, "", { url: gateway.url })).locator(".warning"), [/named intern is short/]);

  await gateway.redeploy((policy) => {
    policy.limits.window = "fortnight";
  });
  const page = await openConsole(t, "", { url: gateway.url, token: null });
  await fillFields(page, { token: ADMIN_TOKEN });
  await clickButton(page, "Sign in");
  await assertTexts(page.getByRole("alert"), [/limits\.window/]);
});
