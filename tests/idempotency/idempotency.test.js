import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import {
  assertRejection,
  createSharedEnvironment,
  DAY,
  getRemaining,
  isReplay,
  SECOND,
} from "../support/environment.js";
import { respondWith } from "../support/origin.js";

const environment = await createSharedEnvironment();

test("POST, PATCH and DELETE need a key, and replay by it", async () => {
  const app = environment.createInstall();
  for (const method of ["POST", "PATCH", "DELETE"]) {
    assertRejection(await app.send(method, "/v1/orders/1"), 400, "bad_request", /Idempotency-Key.*required/);
    const [first, second] = [
      await app.send(method, "/v1/orders/1", { key: method }),
      await app.send(method, "/v1/orders/1", { key: method }),
    ];
    assert.deepEqual([isReplay(first), isReplay(second), second.text], [false, true, first.text]);
  }
  assert.equal(app.seen.length, 3);
});

test("PUT runs every time without a key, and once with one; other methods ignore the header", async () => {
  const app = environment.createInstall();
  for (const key of [undefined, undefined, "k", "k"]) await app.send("PUT", "/v1/x", { key, body: "{}" });
  assert.equal(app.seen.length, 3);
  assertRejection(await app.send("PUT", "/v1/x", { key: "not a key" }), 400, "bad_request");
  for (const method of ["GET", "HEAD", "OPTIONS", "PROPFIND"]) {
    for (const key of ["k", "not a key"]) assert.equal((await app.send(method, "/v1/x", { key })).status, 200);
  }
  assert.equal(app.seen.length, 11);
});

test("a key is 1 to 64 of the allowed characters, and a 400 names the cause", async () => {
  const app = environment.createInstall();
  for (const key of ["a", "Az09_-:.", "k".repeat(64)]) assert.equal((await app.postOrder(key)).status, 201);
  for (const [key, cause] of [
    ["", /empty/],
    ["k".repeat(65), /too long/],
    ["a b", /character ' '/],
    ['"a"', /character '"'/],
    ["\xe9", /character/],
    [["a", "b"], /character ','/],
  ]) {
    assertRejection(await app.postOrder(key), 400, "bad_request", cause);
  }
  assert.equal(app.seen.length, 3);
});

test("a key belongs to one key_id, even in one store or install", async () => {
  const app = environment.createInstall();
  const callers = [
    app,
    environment.createInstall({ store: app.store, install: app.install }),
    environment.createMerchant({ store: app.store }),
  ];
  for (const caller of callers) assert.equal(isReplay(await caller.postOrder("shared")), false);
  for (const caller of callers) assert.equal(isReplay(await caller.postOrder("shared")), true);
  assert.equal(isReplay(await app.postOrder("SHARED")), false);
});

test("a key is bound to its method, path and body, but not to its query or address", async () => {
  const [app, body] = [environment.createInstall(), '{"a":1}'];
  await app.post("/v1/orders?x=1", { key: "k", body });
  for (const [method, path, other] of [
    ["PATCH", "/v1/orders", body],
    ["POST", "/v1/orders/", body],
    ["POST", "/v1/Orders", body],
    ["POST", "/v1/orders", '{"a": 1}'],
    ["POST", "/v1/orders", ""],
  ]) {
    assertRejection(await app.send(method, path, { key: "k", body: other }), 422, "idempotency_key_reuse");
  }
  assert.ok(isReplay(await app.post("/api/v1/orders?x=2", { key: "k", body })));
  assert.equal(app.seen.length, 1);
});

test("a record keeps key_id, method, path, body hash, status and expiry as separate fields", async () => {
  const app = environment.createInstall();
  for (const body of ["small", "large".repeat(200_000)]) {
    await app.postOrder(body.slice(0, 5), { body });
    const query = "SELECT key_id, method, path, body_hash, status, expires_at FROM records WHERE key = ?";
    const body_hash = createHash("sha256").update(body).digest("hex");
    assert.deepEqual(await environment.callObject(app.object, "sql", query, body.slice(0, 5)), [
      { key_id: app.keyId, method: "POST", path: "/orders", body_hash, status: 201, expires_at: environment.now + DAY },
    ]);
  }
});

test("a replay has the stored headers but no cookies, and fresh limit headers and id", async () => {
  const app = environment.createInstall();
  const headers = {
    "set-cookie": ["a=1; Expires=Wed, 21 Oct 2043 07:28:00 GMT", "b=2"],
    etag: '"v1,2"',
    link: "<a>; rel=x, <b>; rel=y",
    location: `${environment.origin.url}/v1/orders/5`,
  };
  const first = await app.postOrder("k", { origin: respondWith(201, "made", headers) });
  assert.deepEqual(first.headers["set-cookie"], headers["set-cookie"]);
  const retryResponse = await app.post("/api/v1/orders", { key: "k" });
  assert.deepEqual(
    [retryResponse.status, retryResponse.text, retryResponse.headers.etag, retryResponse.headers.link],
    [201, "made", headers.etag, headers.link],
  );
  assert.equal(retryResponse.headers.location, `${environment.url}/api/v1/orders/5`);
  assert.equal(retryResponse.headers["set-cookie"], undefined);
  assert.notEqual(retryResponse.headers["x-request-id"], first.headers["x-request-id"]);
  assert.deepEqual(getRemaining(retryResponse), { install: 118, store: 598 });
});

test("a record lasts 24 hours", async () => {
  const app = environment.createInstall();
  await app.postOrder("k");
  await environment.advance(DAY - 1);
  assert.ok(isReplay(await app.postOrder("k")));
  await environment.advance(1);
  const fresh = await app.postOrder("k", { body: "another" });
  assert.deepEqual([fresh.status, isReplay(fresh)], [201, false]);
});

const buildErrorBody = (code) => ({ error: { code } });

test("2xx, 3xx and the handler's 4xx are stored", async () => {
  const app = environment.createInstall();
  for (const [status, code] of [
    [200],
    [202],
    [301],
    [303],
    [400, "bad_request"],
    [402, "no_credit"],
    [403, "forbidden"],
    [404],
    [409],
    [422],
  ]) {
    await app.postOrder(`k${status}`, { origin: respondWith(status, buildErrorBody(code)) });
    const retryResponse = await app.postOrder(`k${status}`);
    assert.deepEqual(
      [retryResponse.status, retryResponse.text, isReplay(retryResponse)],
      [status, JSON.stringify(buildErrorBody(code)), true],
    );
  }
});

test("5xx, 429, 401, 408, 307, 308 and rejections from before the handler leave the key free", async () => {
  const app = environment.createInstall();
  const preHandlerErrors = ["app_uninstalled", "app_suspended", "app_not_approved", "app_plan_required"].map((code) => [
    403,
    code,
  ]);
  for (const [status, code] of [
    [500],
    [502],
    [503],
    [504],
    [429],
    [401],
    [408],
    [307],
    [308],
    [402, "quota_exceeded"],
    [400, "app_suspended"],
    ...preHandlerErrors,
  ]) {
    const key = `k${status}${code}`;
    assert.equal((await app.postOrder(key, { origin: respondWith(status, buildErrorBody(code)) })).status, status);
    const retry = await app.postOrder(key, { body: "even another body" });
    assert.deepEqual([retry.status, isReplay(retry)], [201, false], key);
  }
});

test("a 403 is stored unless a fresh lookup rejects the caller with 401 or 403", async () => {
  for (const [lookup, expectedStatus] of [
    [respondWith(401), 201],
    [respondWith(403, buildErrorBody("forbidden")), 201],
    [respondWith(429), 403],
    [respondWith(500), 403],
    [(response) => response.destroy(), 403],
  ]) {
    const app = environment.createInstall();
    const identity = environment.origin.identities.get(app.token);
    await app.get();
    app.setIdentity(lookup);
    assert.equal((await app.postOrder("k", { origin: respondWith(403, buildErrorBody("forbidden")) })).status, 403);
    app.setIdentity(identity);
    // The failed lookup is cached for up to 5 s.
    await environment.advance(5 * SECOND);
    const retry = await app.postOrder("k");
    assert.deepEqual([retry.status, isReplay(retry)], [expectedStatus, expectedStatus === 403]);
  }
});

test("asynchronous and show-once routes need the header, run every time, and touch no record", async () => {
  const app = environment.createInstall();
  await app.postOrder("taken");
  for (const path of ["/v1/signups", "/v1/events", "/v1/keys", "/v1/webhooks"]) {
    assertRejection(await app.post(path, { key: undefined }), 400, "bad_request");
    for (const key of ["taken", "k", "k"]) {
      const response = await app.post(path, { key });
      assert.deepEqual([response.status, isReplay(response)], [201, false]);
    }
  }
  assert.equal(isReplay(await app.postOrder("k")), false);
});

test("the response to POST /v1/keys and the caller's token are nowhere in the persisted files or the log", async () => {
  const app = environment.createInstall();
  for (const path of ["/v1/keys", "/api/v1/KEYS/", "/v1//%6beys", "/v1/webhooks"]) {
    assert.equal((await app.post(path, { origin: respondWith(201, "shown-only-once") })).text, "shown-only-once");
  }
  await app.postOrder("k", { origin: respondWith(201, "an-ordinary-response") });
  await app.get("/v1/x", { origin: (response) => response.destroy() });
  await environment.restart();
  const files = readdirSync(environment.directory, { recursive: true, withFileTypes: true }).filter((entry) =>
    entry.isFile(),
  );
  const stored = Buffer.concat([
    ...files.map((file) => readFileSync(join(file.parentPath, file.name))),
    Buffer.from(JSON.stringify(environment.logs)),
  ]);
  assert.deepEqual(
    ["an-ordinary-response", "shown-only-once", "secret-token"].map((text) => stored.includes(text)),
    [true, false, false],
  );
});
