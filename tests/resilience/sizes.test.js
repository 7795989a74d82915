import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { waitUntil, withTimeout } from "../support/client.js";
import {
  assertRejection,
  createSharedEnvironment,
  getRemaining,
  isReplay,
  MIB,
  SECOND,
} from "../support/environment.js";
import { createGate, respondWith } from "../support/origin.js";

const environment = await createSharedEnvironment();
const randomBody = randomBytes(32 * MIB + 1);
const CHUNKED = { "content-length": undefined, "transfer-encoding": "chunked" };
const respondChunked = (body) => (response) => response.write(body, () => response.end());

test("a keyed body may have 32 MiB; more gets 413 and is not forwarded", async () => {
  for (const headers of [{}, CHUNKED]) {
    const [app, body] = [environment.createInstall(), randomBody.subarray(0, 32 * MIB)];
    assertRejection(await app.postOrder("k", { body: randomBody, headers }), 413, "payload_too_large");
    assert.equal(app.seen.length, 0);
    assert.equal((await app.postOrder("k", { body, headers })).status, 201);
    assert.ok(app.seen[0].body.equals(body));
    assert.ok(isReplay(await app.postOrder("k", { body })));
    assertRejection(await app.postOrder("k", { body: randomBody.subarray(1) }), 422, "idempotency_key_reuse");
  }
});

test("a declared length past the limit is rejected before the body is sent", async () => {
  const call = environment
    .createInstall()
    .open("POST", "/v1/orders", { key: "k", headers: { "content-length": 1e12 } });
  call.request.flushHeaders();
  const response = await call.done;
  assertRejection(response, 413, "payload_too_large");
  assert.equal(getRemaining(response).install, 119);
});

test("responses up to 16 MiB replay whole, and no row is over 2 MB", async () => {
  const app = environment.createInstall();
  for (const size of [0, 1, 8192, 128 << 10, (128 << 10) + 1, 512 << 10, MIB + 1, 16 * MIB]) {
    const body = randomBody.subarray(0, size);
    for (const [key, origin] of [
      [`known-${size}`, respondWith(200, body)],
      [`chunked-${size}`, respondChunked(body)],
    ]) {
      const [first, retryResponse] = [await app.postOrder(key, { origin }), await app.postOrder(key)];
      assert.ok(first.body.equals(body) && retryResponse.body.equals(body) && isReplay(retryResponse), key);
      assert.equal(retryResponse.headers["content-length"], String(size));
    }
  }
  assert.ok((await environment.sendControl()).maxRowBytes < 2_000_000);
});

test("a larger response is delivered once, and its repeat is a success without the body", async () => {
  const [app, body] = [environment.createInstall(), randomBody.subarray(0, 16 * MIB + 1)];
  for (const [key, origin] of [
    ["known", respondWith(200, body, { "content-type": "image/png" })],
    ["chunked", respondChunked(body)],
  ]) {
    assert.ok((await app.postOrder(key, { origin })).body.equals(body));
    const { status, headers, json } = await app.postOrder(key);
    assert.deepEqual(
      [status, headers["idempotency-replay"], headers["idempotency-body"], headers["content-type"]],
      [200, "1", "omitted", "application/json"],
    );
    assert.deepEqual(json, { data: null, meta: { request_id: headers["x-request-id"], api_version: "v1" } });
  }
  assert.equal(app.seen.length, 2);
});

test("an upload holds no claim or slot, and one that stalls for 30 s gets 408", async () => {
  const [app, path] = [environment.createInstall(), "/v1/products/1/images"];
  const stalled = [1, 2, 3].map(() => app.open("POST", path, { key: "k", headers: { "content-length": 10 } }));
  for (const { request } of stalled) request.write("half");
  assert.equal((await app.post(path, { key: "k" })).status, 201);
  await environment.advanceToJustBefore(30 * SECOND);
  stalled[0].request.end(" there");
  assertRejection(await stalled[0].done, 422, "idempotency_key_reuse");
  await environment.advance(1);
  for (const { done } of stalled.slice(1)) assertRejection(await withTimeout(done), 408, "request_timeout");
});

test("one store gets at most half of the memory for bodies, and releases it", async () => {
  const [app, body] = [environment.createInstall(), randomBody.subarray(0, 20 * MIB)];
  const pendingUpload = app.open("POST", "/v1/orders", { key: "a", headers: { "content-length": body.length } });
  await new Promise((resolve) => pendingUpload.request.write(body.subarray(1), resolve));
  const rejected = await app.postOrder("b", { body });
  assertRejection(rejected, 429, "too_many_concurrent");
  assert.equal((await app.postOrder("small")).status, 201);
  assert.equal((await environment.createInstall().postOrder("b", { body })).status, 201);
  pendingUpload.request.end("!");
  assert.equal((await pendingUpload.done).status, 201);
  assert.equal((await app.postOrder("b", { body })).status, 201);
});

test("a declared length reserves no memory", async () => {
  const [app, body] = [environment.createInstall(), randomBody.subarray(0, 20 * MIB)];
  const stalledUpload = app.open("POST", "/v1/orders", { key: "a", headers: { "content-length": body.length } });
  stalledUpload.request.write(body.subarray(0, 1));
  await waitUntil(() => app.lookups.length === 1);
  assert.equal((await app.postOrder("b", { body })).status, 201);
  stalledUpload.request.end(body.subarray(1));
  assert.equal((await stalledUpload.done).status, 201);
});

test("a body is freed once the origin has it, so a slow origin holds no memory", async () => {
  const [app, origin, body] = [environment.createInstall(), createGate(), randomBody.subarray(0, 20 * MIB)];
  const slow = app.postOrder("a", { body, origin });
  await waitUntil(() => origin.waiting.length === 1);
  assert.equal((await app.postOrder("b", { body })).status, 201);
  origin.release();
  await slow;
});
