// Named admin tokens: rotation, access, and the health check's warnings.
import assert from "node:assert/strict";
import { test } from "node:test";
import { assertRejection, createEnvironment } from "../support/environment.js";

const [OLD_TOKEN, NEW_TOKEN, READ_TOKEN] = ["old", "new:with/signs=", "read"].map((name) => name.padEnd(24, "x"));
const sendWithToken = (environment, token, method, path, body) =>
  environment.sendAdmin(method, path, body, { authorization: `Bearer ${token}` });

test("a token is rotated with no moment at which neither works, and keeps its name", async (t) => {
  const environment = await createEnvironment(t, { vars: { ADMIN_TOKEN: undefined } });
  for (const tokens of [[OLD_TOKEN], [OLD_TOKEN, NEW_TOKEN], [NEW_TOKEN]]) {
    environment.settings.ADMIN_TOKENS = tokens.map((token) => `billing:write:${token}`).join(",");
    await environment.restart();
    for (const token of [OLD_TOKEN, NEW_TOKEN, ""]) {
      const { status } = await sendWithToken(environment, token, "PATCH", "/stores/1/limits", { blocked: true });
      assert.equal(status, tokens.includes(token) ? 200 : 401);
    }
  }
  const { entries } = (await sendWithToken(environment, NEW_TOKEN, "GET", "/audit")).json;
  assert.deepEqual(
    entries.map(({ actor }) => actor),
    Array(4).fill("billing"),
  );
  assert.deepEqual((await sendWithToken(environment, NEW_TOKEN, "GET", "/health")).json.warnings, []);
});

test("entries are separated by commas or whitespace, and a token listed twice has the lesser access", async (t) => {
  const ADMIN_TOKENS = `\ufeffa:write:${OLD_TOKEN},\r\n b:WRITE:${READ_TOKEN}\tc:read:${READ_TOKEN},\n`;
  const environment = await createEnvironment(t, { vars: { ADMIN_TOKENS } });
  for (const [token, expected] of [
    [OLD_TOKEN, ["a", "write"]],
    [READ_TOKEN, ["c", "read"]],
  ]) {
    const { name, access } = (await sendWithToken(environment, token, "GET", "/session")).json;
    assert.deepEqual([name, access], expected);
  }
  assertRejection(await sendWithToken(environment, READ_TOKEN, "DELETE", "/stores/1/limits"), 403, "forbidden");
  assert.equal((await environment.sendAdmin("GET", "/session")).json.name, "admin");
});

test("health warns of a short token and a malformed entry, without quoting either", async (t) => {
  const shortToken = OLD_TOKEN.slice(1);
  const vars = { ADMIN_TOKEN: "hunter2", ADMIN_TOKENS: `ci:read:${shortToken} ops:admin:${NEW_TOKEN} empty:write:` };
  const environment = await createEnvironment(t, { vars });
  const { status, json, text } = await sendWithToken(environment, shortToken, "GET", "/health");
  assert.deepEqual([status, json.ok], [200, true]);
  assert.match(json.warnings.join("\n"), /^.*named admin is short.*\n.*named ci is short.*\nentry 2 .*\nentry 3 .*$/);
  for (const token of ["hunter2", shortToken, NEW_TOKEN]) assert.ok(!text.includes(token));
  for (const token of [NEW_TOKEN, ""]) {
    assertRejection(await sendWithToken(environment, token, "GET", "/session"), 401, "unauthorized");
  }
});
