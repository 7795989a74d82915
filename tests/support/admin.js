// Admin calls that must succeed and match docs/openapi.json, and control of the directory's staleness.
import assert from "node:assert/strict";
import { waitUntil } from "./client.js";
import { MINUTE } from "./environment.js";
import { assertMatchesOpenApi } from "./openapi.js";

export const DIRECTORY_SHARDS = Array.from({ length: 8 }, (_, index) => `directory/${index}`);
export const formatTimestamp = (at) => new Date(at).toISOString().replace(".000", "");

export function createAdminClient(environment) {
  async function call(method, path, body, headers) {
    const response = await environment.sendAdmin(method, path, body, headers);
    assert.equal(response.status, 200, `${method} ${path}: ${response.text}`);
    assertMatchesOpenApi(method, path, body, response);
    return response.json;
  }

  /** Follows the cursors of `path`, which has a query, and returns each page's `field`. */
  async function readPages(path, field) {
    const pages = [];
    for (let cursor = ""; cursor !== null; ) {
      const page = await call("GET", `${path}&cursor=${cursor}`);
      pages.push(page[field]);
      cursor = page.cursor;
    }
    return pages;
  }

  /** Lets the longest allowed staleness pass, and runs the alarms that are then due in these stores. */
  async function publishStores(...storeIds) {
    await environment.advance(MINUTE);
    for (const id of storeIds) await environment.triggerDueAlarms(`store/${id}`);
  }

  return {
    call,
    readPages,
    publishStores,
    read: (path) => call("GET", path),
    patch: (path, body) => call("PATCH", path, body),
  };
}

/** Waits for background calls, such as a lease's return, to make `readValue` give `expected`. */
export async function waitForValue(readValue, expected) {
  const hasValue = async () => JSON.stringify(await readValue()) === JSON.stringify(expected);
  await waitUntil(hasValue, "the expected value", 2000).catch(async () =>
    assert.deepEqual(await readValue(), expected),
  );
}
