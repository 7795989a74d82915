// An API unlike the shipped one, fronted by the same build with examples/mail-api.toml.
import assert from "node:assert/strict";
import { test } from "node:test";
import { countStatuses, runConcurrently } from "../support/client.js";
import { createSharedEnvironment, getRemaining, HOUR, isReplay, MINUTE } from "../support/environment.js";

const environment = await createSharedEnvironment({ toml: "examples/mail-api.toml" });
let serial = 0;

function createCredential({ slug = `workspace-${++serial}`, tier = "team" } = {}) {
  return Object.assign(
    environment.createCaller({ credential: { id: `cred_${++serial}` }, workspace: { slug, tier } }),
    { slug },
  );
}

function assertProblem(response, status, title, code, detail) {
  assert.equal(response.status, status, response.text);
  assert.equal(response.headers["content-type"], "application/problem+json");
  const { detail: actualDetail, retry_after, ...rest } = response.json;
  assert.deepEqual(rest, { type: "about:blank", title, status, code, request_id: response.headers["x-request-id"] });
  assert.match(actualDetail, detail);
  assert.equal(retry_after?.toString(), response.headers["retry-after"]);
}

test("the credential is read from X-API-Key, and every path goes to the origin as it is", async () => {
  const app = createCredential({ slug: "café/nord" });
  for (const path of ["/", "/messages?page=2", "/api/v1/messages"]) assert.equal((await app.get(path)).status, 200);
  assert.deepEqual(
    app.seen.map(({ url }) => url),
    ["/", "/messages?page=2", "/api/v1/messages"],
  );
  const [{ url, headers }] = app.lookups;
  assert.deepEqual([url, headers["x-api-key"], headers.authorization], ["/account/me", app.token, undefined]);
  assert.equal(app.seen[0].headers["x-gateway-store"], "caf%C3%A9%2Fnord");
  assert.equal(app.seen[0].headers["x-gateway-install"], undefined);
});

test("a Bearer token is no credential here", async () => {
  const headers = { authorization: `Bearer ${createCredential().token}` };
  assertProblem(
    await environment.createAnonymousCaller().get("/messages", { headers }),
    401,
    "Unauthorized",
    "unauthorized",
    /X-API-Key/,
  );
});

test("a workspace's credentials share one window, which lasts until the UTC hour ends", async () => {
  await environment.advanceToNextWindow(HOUR);
  const first = createCredential({ tier: "free" });
  const second = createCredential({ tier: "free", slug: first.slug });
  const response = await first.get("/messages");
  assert.equal(response.headers["ratelimit-policy"], '"store";q=50;w=3600');
  assert.deepEqual(getRemaining(response), { store: 49 });

  await environment.advance(20 * MINUTE);
  assert.deepEqual(countStatuses(await runConcurrently(60, () => second.get("/messages"))), { 200: 49, 429: 11 });
  const rejected = await first.get("/messages");
  assertProblem(rejected, 429, "Too Many Requests", "rate_limited", /^This workspace has used/);
  assert.equal(rejected.headers["retry-after"], "2400");
  assert.equal((await createCredential({ tier: "free" }).get("/messages")).status, 200);

  await environment.advance(40 * MINUTE - 1);
  assert.equal((await first.get("/messages")).status, 429);
  await environment.advance(1);
  assert.equal((await first.get("/messages")).status, 200);
});

test("a group and an override are hourly too", async () => {
  await environment.advanceToNextWindow(HOUR);
  const app = createCredential();
  for (let sent = 0; sent < 4; sent++) assert.equal((await app.post("/lists/news/campaigns")).status, 201);
  await environment.advance(MINUTE);
  assertProblem(await app.post("/lists/news/campaigns"), 429, "Too Many Requests", "rate_limited", /hour.*campaigns/);

  const limits = `/stores/${app.slug}/limits`;
  assertProblem(
    await environment.sendAdmin("PUT", limits, { requests_per_minute: 9 }),
    400,
    "Bad Request",
    "bad_request",
    /hour/,
  );
  assert.equal((await environment.sendAdmin("PUT", limits, { requests_per_hour: 9 })).status, 200);
  assert.deepEqual(getRemaining(await app.get("/messages")), { store: 3 });
});

test("a key may have 255 characters, and is the same key when it is quoted", async () => {
  const app = createCredential();
  const post = (key, body = "{}") => app.post("/messages", { key, body });
  for (const [plain, quoted] of [
    ["k".repeat(255), `"${"k".repeat(255)}"`],
    ['a"b\\c/=', '"a\\"b\\\\c/="'],
  ]) {
    const [first, retryResponse] = [await post(quoted), await post(plain)];
    assert.deepEqual([first.status, isReplay(retryResponse), retryResponse.text], [201, true, first.text]);
    assertProblem(await post(quoted, "[]"), 422, "Unprocessable Entity", "idempotency_key_reuse", /different/);
  }
  assert.equal(app.seen.length, 2);

  for (const [key, cause] of [
    ["k".repeat(256), /too long/],
    ['"open', /quoted string/],
    ['"a", "b"', /quoted string/],
    ['""', /empty/],
  ]) {
    assertProblem(await post(key), 400, "Bad Request", "bad_request", cause);
  }
});

test("a message whose outcome is unknown is not sent again, and its response lasts two days", async () => {
  const app = createCredential();
  const resetConnection = (response) => response.destroy();
  assertProblem(
    await app.post("/messages", { key: "a", origin: resetConnection }),
    502,
    "Bad Gateway",
    "server_error",
    /origin/,
  );
  assertProblem(await app.post("/messages", { key: "a" }), 409, "Conflict", "outcome_unknown", /Check whether/);

  await app.post("/messages", { key: "b" });
  await environment.advance(48 * HOUR - 1);
  assert.equal(isReplay(await app.post("/messages", { key: "b" })), true);
  await environment.advance(1);
  assert.equal(isReplay(await app.post("/messages", { key: "b" })), false);
});
