import assert from "node:assert/strict";
import { test } from "node:test";
import { runPooled, send } from "../support/client.js";
import { ADMIN_TOKEN, assertRejection, createSharedEnvironment, SECOND } from "../support/environment.js";

const environment = await createSharedEnvironment();
const NONE = { requests_per_minute: null, requests_per_month: null };

test("PUT replaces a store's overrides, GET reads them and DELETE clears them", async () => {
  const path = "/stores/42/limits";
  assert.deepEqual((await environment.sendAdmin("GET", path)).json, NONE);
  for (const limits of [
    { requests_per_minute: 1200, requests_per_month: 50000 },
    { requests_per_month: 7 },
    { requests_per_minute: 5, requests_per_month: null },
  ]) {
    assert.deepEqual((await environment.sendAdmin("PUT", path, limits)).json, { ...NONE, ...limits });
    assert.deepEqual((await environment.sendAdmin("GET", path)).json, { ...NONE, ...limits });
  }
  await environment.restart();
  assert.equal((await environment.sendAdmin("GET", path)).json.requests_per_minute, 5);
  assert.equal((await environment.sendAdmin("DELETE", path)).status, 200);
  assert.deepEqual((await environment.sendAdmin("GET", path)).json, NONE);
});

test("an override applies to the next request, for any id", async () => {
  for (const store of [77, "a/b c", "متجر"]) {
    const key = environment.createMerchant({ store });
    await key.get();
    await environment.sendAdmin("PUT", `/stores/${encodeURIComponent(store)}/limits`, { requests_per_minute: 1 });
    assertRejection(await key.get(), 429, "rate_limited");
  }
});

test("a caller already rejected is checked again within 5 s", async () => {
  const key = environment.createMerchant({ plan: "pro" });
  await runPooled(301, 16, () => key.get());
  await environment.callObject(`store/${key.store}`, "deleteAllAndRestart");
  assert.equal((await key.get()).status, 429);
  await environment.advance(5 * SECOND);
  assert.equal((await key.get()).status, 200);
});

test("an unknown field or an impossible value gets 400 and changes nothing", async () => {
  const path = "/stores/strict/limits";
  await environment.sendAdmin("PUT", path, `\ufeff{"requests_per_minute": 9}\r\n`);
  for (const [body, cause] of [
    [{ requests_per_min: 5 }, /Unknown field requests_per_min; use requests_per_minute/],
    ...[0, -1, 1.5, "5", 1e30, true].map((value) => [{ requests_per_minute: value }, /requests_per_minute must be/]),
    ...["", "[]", "{", "null"].map((text) => [text, /JSON object/]),
  ]) {
    assertRejection(await environment.sendAdmin("PUT", path, body), 400, "bad_request", cause);
  }
  assertRejection(await environment.sendAdmin("PUT", path, " ".repeat(5000)), 413, "payload_too_large");
  assertRejection(await environment.sendAdmin("POST", path, {}), 405, "method_not_allowed");
  assert.equal((await environment.sendAdmin("GET", path)).json.requests_per_minute, 9);
});

test("a missing or wrong admin token gets 401", async () => {
  const wrong = ["x", ADMIN_TOKEN.slice(0, -1), `${ADMIN_TOKEN}x`, environment.createInstall().token].map(
    (token) => `Bearer ${token}`,
  );
  for (const authorization of [undefined, "Bearer", ADMIN_TOKEN, ...wrong]) {
    const response = await send(environment.url, "/_gateway/stores/1/limits", {
      method: "PUT",
      body: "{}",
      headers: { authorization },
    });
    assertRejection(response, 401, "unauthorized");
  }
});
