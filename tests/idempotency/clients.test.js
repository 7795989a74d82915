// Third-party HTTP clients, each with its own retry logic, and the documented retry loop.
import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import http from "node:http";
import { test } from "node:test";
import got from "got";
import ky from "ky";
import { parseList } from "structured-headers";
import { runConcurrently, send, waitUntil } from "../support/client.js";
import { getCodeBlocks } from "../support/docs.js";
import { createSharedEnvironment, MINUTE, SECOND } from "../support/environment.js";
import { sendJson } from "../support/origin.js";
import { createTempDirectory, runCommand } from "../support/process.js";

const environment = await createSharedEnvironment();
const ORDER = '{"sku":"tea"}';
const sendOnce = new Function(`return ${getCodeBlocks("docs/clients.md", "js")[0]}`)();

/** Each posts one order and returns the response's JSON. Their backoff is shortened, but not `Retry-After`. */
const CLIENTS = {
  got: (url, headers) =>
    got.post(url, { headers, body: ORDER, retry: { limit: 5, methods: ["POST"], backoffLimit: 50 } }).json(),
  ky: (url, headers) =>
    ky
      .post(url, {
        headers,
        body: ORDER,
        retry: { limit: 5, methods: ["post"], afterStatusCodes: [429], backoffLimit: 50 },
      })
      .json(),
  async curl(url, headers, cwd) {
    const options = Object.entries(headers).map(([name, value]) => `-H '${name}: ${value}'`);
    const retry = "--retry 5 --retry-all-errors -o response.json --retry-delay 1";
    const { code, output } = await runCommand(`curl -sS ${url} ${options.join(" ")} -d '${ORDER}' ${retry}`, { cwd });
    assert.equal(code, 0, output);
    return JSON.parse(readFileSync(`${cwd}/response.json`));
  },
  async "the documented loop"(url, { "idempotency-key": key, ...headers }) {
    return JSON.parse((await sendOnce(url, key, { method: "POST", headers, body: ORDER })).body);
  },
};

/** A proxy in front of the gateway. `responseHandlers` handle the first responses in order; the rest are delivered. */
async function startProxy(t, responseHandlers) {
  const attempts = [];
  const server = http.createServer(async (request, response) => {
    const { method, url, headers } = request;
    const attempt = { at: performance.now() };
    const handleResponse = responseHandlers[attempts.length] ?? deliverResponse;
    attempts.push(attempt);
    const upstreamResponse = await send(environment.url, url, {
      method,
      headers,
      body: Buffer.concat(await request.toArray()),
    });
    attempt.status = upstreamResponse.status;
    await handleResponse(response, upstreamResponse);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
  return { url: `http://127.0.0.1:${server.address().port}/v1/orders`, attempts };
}

const deliverResponse = (response, { status, headers, body }) => response.writeHead(status, headers).end(body);
const resetConnection = (response) => response.destroy();
const truncateBody = (response, { status, headers, body }) =>
  response.writeHead(status, headers).write(body.subarray(0, 5), () => response.socket.end());
async function deliverAtWindowEnd(response, upstreamResponse) {
  await environment.advanceToNextWindow();
  deliverResponse(response, upstreamResponse);
}

for (const [name, post] of Object.entries(CLIENTS)) {
  test(`${name} creates one order through a 429, a 503 before the commit, and resets after it`, async (t) => {
    const app = environment.createInstall();
    await runConcurrently(120, () => app.get());
    await environment.advance(MINUTE - SECOND);

    const [orders, failures] = [[], [503]];
    environment.origin.scripts.set(name, (response, { body }) => {
      if (failures.length > 0) return sendJson(response, failures.pop(), {});
      orders.push(`${body}`);
      sendJson(response, 201, { id: orders.length });
    });
    // The two libraries do not retry a truncated body.
    const connectionFaults = [resetConnection, name === "got" || name === "ky" ? resetConnection : truncateBody];
    const { url, attempts } = await startProxy(t, [deliverAtWindowEnd, deliverResponse, ...connectionFaults]);
    const headers = { authorization: `Bearer ${app.token}`, "idempotency-key": crypto.randomUUID(), "x-script": name };

    assert.deepEqual(await post(url, headers, createTempDirectory(t)), { id: 1 });
    assert.deepEqual(orders, [ORDER]);
    assert.deepEqual(
      attempts.map(({ status }) => status),
      [429, 503, 201, 201, 201],
    );
    assert.ok(attempts[1].at - attempts[0].at >= 0.99 * SECOND, "it obeyed Retry-After");
  });
}

test("a client that times out and retries while its order is running gets that order", async () => {
  const app = environment.createInstall();
  const waiting = [];
  environment.origin.scripts.set("slow", (response) => waiting.push(response));
  let retries = 0;
  const order = got.post(`${environment.url}/v1/orders`, {
    headers: { authorization: `Bearer ${app.token}`, "idempotency-key": "timed-out", "x-script": "slow" },
    body: ORDER,
    timeout: { request: 300 },
    retry: { limit: 100, methods: ["POST"], backoffLimit: 10, noise: 0, maxRetryAfter: MINUTE },
    hooks: { beforeRetry: [() => void retries++] },
  });
  await waitUntil(() => retries >= 2 && waiting.length > 0);
  sendJson(waiting[0], 201, { id: 7 });
  assert.deepEqual(await order.json(), { id: 7 });
  assert.equal(app.seen.length, 1);
});

test("an independent parser reads the RateLimit headers as RFC 9651 lists", async () => {
  await environment.advance(37 * SECOND);
  const { headers } = await environment.createInstall().post("/v1/products/1/images");
  const parseItems = (text) => parseList(text).map(([name, parameters]) => [name, Object.fromEntries(parameters)]);
  const limits = Object.entries({ install: 120, ceiling: 600, store: 600, "product-images": 10 });
  assert.deepEqual(
    parseItems(headers["ratelimit-policy"]),
    limits.map(([name, q]) => [name, { q, w: 60 }]),
  );
  assert.deepEqual(
    parseItems(headers.ratelimit),
    limits.map(([name, q]) => [name, { a: q - 1, w: 23, r: q - 1, t: 23 }]),
  );
});
