// A real Chromium, shared by a test file, and the helpers that operate the console in it.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { after } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { isDeepStrictEqual } from "node:util";
import { chromium } from "playwright-core";
import { ADMIN_TOKEN, ROOT } from "./environment.js";

export async function createSharedBrowser() {
  const executablePath = execFileSync("bash", ["scripts/browser.sh"], { cwd: ROOT, encoding: "utf8" }).trim();
  const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
  after(() => browser.close());
  return browser;
}

export const PHONE = { viewport: { width: 360, height: 740 }, isMobile: true, hasTouch: true };

/**
 * Returns `openConsole(t, hash, options)`, which signs in unless `options.token` is null. The test fails if the page
 * throws, violates its CSP, or requests anything outside /_gateway/.
 */
export async function createConsoleOpener(environment) {
  const browser = await createSharedBrowser();
  return async (t, hash = "", { token = ADMIN_TOKEN, url = environment.url, ...options } = {}) => {
    const page = await browser.newPage({ viewport: { width: 1200, height: 900 }, ...options });
    page.setDefaultTimeout(20_000);
    const errors = [];
    page.on("pageerror", (error) => errors.push(error.message));
    page.on("console", (message) => {
      if (/Content Security|Trusted/i.test(message.text())) errors.push(message.text());
    });
    page.on("request", (request) => {
      if (!request.url().startsWith(`${url}/_gateway/`)) errors.push(request.url());
    });
    t.after(async () => {
      await page.close();
      assert.deepEqual(errors, []);
    });
    await page.goto(`${url}/_gateway/${hash}`);
    if (token !== null) {
      await page.getByLabel("Admin token").fill(token);
      await page.keyboard.press("Enter");
      await page.getByRole("navigation").waitFor();
    }
    return page;
  };
}

export const getStoreHash = ({ store }) => `#/stores/${encodeURIComponent(store)}`;
export const getInstallHash = (app) => `${getStoreHash(app)}/installs/${encodeURIComponent(app.install)}`;
export const getCard = (page, name) => page.getByRole("region", { name, exact: true });
export const clickButton = (scope, name) => scope.getByRole("button", { name, exact: true }).click();

const collapseWhitespace = (text) => text.replace(/\s+/g, " ").trim();

/** Waits until the texts of `locator` are `expected`, each a string or a pattern. Table cells are joined by " | ". */
export async function assertTexts(locator, expected) {
  let actual;
  async function hasExpectedTexts() {
    const texts = await locator.evaluateAll((elements) =>
      // biome-ignore lint/performance/useDomNodeTextContent: the assertions are about the rendered text
      elements.map((element) => [...(element.cells ?? [element])].map(({ innerText }) => innerText).join(" | ")),
    );
    actual = texts
      .map(collapseWhitespace)
      .map((text, index) => (expected[index]?.test?.(text) ? expected[index] : text));
    return isDeepStrictEqual(actual, expected);
  }
  const deadline = Date.now() + 20_000;
  while (!(await hasExpectedTexts()) && Date.now() < deadline) await sleep(50);
  assert.deepEqual(actual, expected);
}

export const assertRows = (page, card, expected) => assertTexts(getCard(page, card).locator("tbody tr"), expected);

/** Sets fields by their `name`. A select takes an option's label. */
export async function fillFields(scope, fields) {
  for (const [name, value] of Object.entries(fields)) {
    const control = scope.locator(`[name=${name}]`);
    if (await control.evaluate(({ tagName }) => tagName === "SELECT")) await control.selectOption({ label: value });
    else await control.fill(`${value}`);
  }
}

/** Fills and submits the open dialog. Returns its error message, or null once it has closed. */
export async function submitDialog(page, fields = {}) {
  await fillFields(page.getByRole("dialog"), fields);
  await page.locator("dialog .primary").click();
  await page.locator("dialog form[aria-busy]").waitFor({ state: "detached" });
  return page.evaluate(() => document.querySelector("dialog[open] [role=alert]")?.textContent ?? null);
}
