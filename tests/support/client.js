// A raw HTTP client: it decodes no body, follows no redirect and normalizes no path.
import http from "node:http";
import net from "node:net";
import { setTimeout as sleep } from "node:timers/promises";

const agent = new http.Agent({ keepAlive: true, timeout: 3000 });

/**
 * Starts a request and leaves its body open. `head` resolves at the headers and `done` at the
 * end, with `complete: false` if the body was truncated.
 */
export function open(url, path, { method = "GET", headers = {}, ...options } = {}) {
  const { hostname, port } = new URL(url);
  const definedHeaders = Object.fromEntries(Object.entries(headers).filter(([, value]) => value !== undefined));
  const request = http.request({ hostname, port, path, method, headers: definedHeaders, agent, ...options });
  const chunks = [];
  const head = new Promise((resolve, reject) => request.on("response", resolve).on("error", reject));
  const done = head.then(async (response) => {
    // An error after the headers is a truncated body, which `complete` reports.
    response.on("data", (chunk) => chunks.push(chunk)).on("error", () => {});
    await new Promise((resolve) => response.on("close", resolve));
    const body = Buffer.concat(chunks);
    return {
      status: response.statusCode,
      headers: response.headers,
      rawHeaders: response.rawHeaders,
      complete: response.complete,
      body,
      get text() {
        return body.toString();
      },
      get json() {
        return JSON.parse(body);
      },
    };
  });
  // A test may abandon `done`. One that awaits it still gets the rejection.
  Promise.allSettled([done]);
  return { request, head, done, received: () => Buffer.concat(chunks).toString() };
}

export function send(url, path, { body, ...options } = {}) {
  const headers = { ...(body !== undefined && { "content-length": Buffer.byteLength(body) }), ...options.headers };
  const { request, done } = open(url, path, { ...options, headers });
  request.end(body);
  return done;
}

/** Sends bytes that Node's client would reject, and returns the whole response. */
export async function sendRaw(url, text) {
  const socket = net.connect(new URL(url).port, "127.0.0.1");
  socket.write(Buffer.from(text, "latin1"));
  return Buffer.concat(await socket.toArray()).toString("latin1");
}

export async function waitUntil(condition, description = condition.toString(), timeout = 30_000) {
  for (let waited = 0; waited < timeout; waited += 10) {
    const value = await condition();
    if (value) return value;
    await sleep(10);
  }
  throw new Error(`timed out after ${timeout} ms waiting for ${description}`);
}

/** Rejects if `promise` is still pending after `timeout` ms of real time. */
export async function withTimeout(promise, timeout = 10_000) {
  const { promise: expiry, reject } = Promise.withResolvers();
  const timer = setTimeout(reject, timeout, new Error(`the promise was still pending after ${timeout} ms`));
  try {
    return await Promise.race([promise, expiry]);
  } finally {
    clearTimeout(timer);
  }
}

export const isConnectionReset = (error) => ["ECONNRESET", "EPIPE"].includes(error.code);

/** Maps a connection reset before the headers to an incomplete response. Any other error is rethrown. */
export async function allowConnectionReset(pendingResponse) {
  try {
    return await pendingResponse;
  } catch (error) {
    if (!isConnectionReset(error)) throw error;
    return { complete: false };
  }
}

export const runConcurrently = (count, action) =>
  Promise.all(Array.from({ length: count }, (_, index) => action(index)));

/** Runs `action` `count` times, `concurrency` at a time. */
export async function runPooled(count, concurrency, action) {
  const results = [];
  let nextIndex = 0;
  await runConcurrently(concurrency, async () => {
    while (nextIndex < count) {
      const index = nextIndex++;
      results[index] = await action(index);
    }
  });
  return results;
}

/** Returns the number of responses with each status. */
export function countStatuses(responses) {
  const counts = {};
  for (const { status } of responses) counts[status] = (counts[status] ?? 0) + 1;
  return counts;
}
