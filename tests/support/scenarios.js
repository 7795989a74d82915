// Building blocks for tests of long-lived transfers, the starter policy and persisted files.
import { once } from "node:events";
import { readdirSync, readFileSync } from "node:fs";
import http from "node:http";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { send, waitUntil } from "./client.js";
import { SECOND } from "./environment.js";

export const STARTER = "cli/templates/starter.jsonc";
export const KIB = 1024;
const WAIT_TIMEOUT = 6 * SECOND;
const POLL_INTERVAL_MS = 80;

/** `waitUntil` with a timeout that suits a condition which needs no bulk transfer. */
export const waitBriefly = (condition) => waitUntil(condition, condition.toString(), WAIT_TIMEOUT);

/** Resolves as `promise` does, or rejects after `timeout` ms of real time. */
export function withTimeout(promise, description, timeout = WAIT_TIMEOUT) {
  let timer;
  const expired = new Promise((_, reject) => {
    timer = setTimeout(() => reject(new Error(`${description} timed out after ${timeout} ms`)), timeout);
  });
  return Promise.race([promise, expired]).finally(() => clearTimeout(timer));
}

/** An origin script that sends the headers and `firstChunk`, and leaves the rest of each body to the test. */
export function createStream(firstChunk, headers = {}, status = 200) {
  const script = (response) => {
    script.responses.push(response);
    response.writeHead(status, headers).write(firstChunk);
  };
  script.responses = [];
  for (const method of ["write", "end", "destroy"]) {
    script[method] = (chunk) => {
      for (const response of script.responses) response[method](chunk);
    };
  }
  return script;
}

/** An origin script whose response body is truncated after its first bytes. */
export const truncateResponse = (status) => (response) =>
  response.writeHead(status, { "content-length": 100 }).write("partial", () => response.socket.end());

/** Sends a whole request and returns the call, so that its response can be observed as it arrives. */
export function startRequest(caller, method, path, options) {
  const call = caller.open(method, path, options);
  call.request.end("{}");
  return call;
}

/** Advances the clock by 30 s, and waits for the renewals of claims and slots that are then due. */
export async function advanceOneStep(environment) {
  await environment.advance(30 * SECOND);
  await environment.waitUntilIdle();
}

/** Advances the clock by up to 60 s, a second at a time, until `condition` holds. Fires the gateway's retry timers. */
export async function advanceUntil(environment, condition) {
  for (let stepCount = 0; stepCount < 60; stepCount++) {
    await sleep(POLL_INTERVAL_MS);
    if (condition()) return;
    await environment.advance(SECOND);
  }
  await waitUntil(condition, condition.toString(), SECOND);
}

/** Restarts the runtime, and returns every persisted file and the log in one buffer. */
export async function readPersistedBytes(environment) {
  await environment.restart();
  const files = readdirSync(environment.directory, { recursive: true, withFileTypes: true })
    .filter((entry) => entry.isFile())
    .map((entry) => readFileSync(join(entry.parentPath, entry.name)));
  return Buffer.concat([...files, Buffer.from(JSON.stringify(environment.logs))]);
}

/** A proxy in front of the gateway that resets the connection in place of the first response. */
export async function startLossyProxy(t, environment) {
  const statuses = [];
  const server = http.createServer(async (request, response) => {
    const { method, url, headers } = request;
    const upstream = await send(environment.url, url, {
      method,
      headers,
      body: Buffer.concat(await request.toArray()),
    });
    if (statuses.push(upstream.status) === 1) response.destroy();
    else response.writeHead(upstream.status, upstream.headers).end(upstream.body);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
  return { url: `http://127.0.0.1:${server.address().port}`, statuses };
}
