// One caller's slow, stalled or huge transfers do not affect another caller or exhaust the isolate's memory.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { createStream, KIB, startRequest, waitBriefly, withTimeout } from "./helpers/scenarios.js";
import { runConcurrently, waitUntil } from "./support/client.js";
import {
  assertRejection,
  createEnvironment,
  createSharedEnvironment,
  isReplay,
  MIB,
  SECOND,
} from "./support/environment.js";
import { measurePeakMemory } from "./support/memory.js";
import { respondWith } from "./support/origin.js";

const environment = await createSharedEnvironment();
const noise = randomBytes(20 * MIB);
const TRANSFER_TIMEOUT = 12 * SECOND;

const createCallers = (environment, count, options) =>
  Array.from({ length: count }, () => environment.createInstall(options));

/** Disconnects `calls` at the end of the test `t`, and lets the gateway's timeouts release what they held. */
function disconnectAfter(t, calls) {
  t.after(async () => {
    for (const { request } of calls) request.destroy();
    await environment.advance(200 * SECOND);
    await sleep(200);
  });
}

/** Opens `connectionCount` keyed uploads for each of `callers`, which stall after `sentLength` bytes. */
async function stallUploads(t, callers, { connectionCount, declaredLength, sentLength }) {
  const headers = { "content-length": declaredLength };
  const calls = callers.flatMap((caller) =>
    Array.from({ length: connectionCount }, (_, index) => caller.open("POST", "/v1/x", { key: `k${index}`, headers })),
  );
  disconnectAfter(t, calls);
  for (const { request } of calls) request.write(noise.subarray(0, sentLength));
  await waitBriefly(() => callers.every((caller) => caller.lookups.length > 0));
  await sleep(600);
}

/** Sends a write under the key "k", and stops reading its response after the headers. */
async function stallDownload(caller, origin) {
  const call = startRequest(caller, "POST", "/v1/orders", { key: "k", origin });
  (await withTimeout(call.head, "the response headers")).pause();
  return call;
}

async function assertRecordedWhole(caller, body) {
  for (const isRetry of [false, true]) {
    const sent = caller.postOrder("k", { origin: respondWith(201, body) });
    const response = await withTimeout(sent, `a ${body.length}-byte response`, TRANSFER_TIMEOUT);
    assert.deepEqual([response.status, isReplay(response), response.body.equals(body)], [201, isRetry, true]);
  }
}

for (const [callerCount, uploads] of [
  [2, { connectionCount: 32, declaredLength: 128 * KIB, sentLength: 1 }],
  [50, { connectionCount: 4, declaredLength: 128 * KIB, sentLength: 128 * KIB - 1 }],
  [10, { connectionCount: 60, declaredLength: 16 * KIB, sentLength: 16 * KIB - 1 }],
  [50, { connectionCount: 1, declaredLength: 2 * MIB, sentLength: 2 * MIB - 1 }],
]) {
  const { connectionCount, sentLength } = uploads;
  test(`${callerCount} callers with ${connectionCount} uploads stalled at ${sentLength} bytes block no other`, async (t) => {
    const callers = createCallers(environment, callerCount);
    await stallUploads(t, callers, uploads);
    for (const caller of [environment.createInstall(), environment.createInstall({ store: callers[0].store })]) {
      for (const body of ["{}", noise.subarray(0, 16 * KIB)]) {
        const response = await withTimeout(caller.post("/v1/orders", { body }), "a small write");
        assert.equal(response.status, 201, response.text);
      }
    }
    await assertRecordedWhole(environment.createInstall(), noise.subarray(0, MIB));
  });
}

test("a declared length reserves no memory", async (t) => {
  const callers = createCallers(environment, 4);
  await stallUploads(t, callers, { connectionCount: 2, declaredLength: 30 * MIB, sentLength: 1 });
  for (const caller of [environment.createInstall(), callers[0]]) {
    const response = await caller.postOrder("large", { body: noise });
    assert.equal(response.status, 201, response.text);
  }
});

test("an upload that averages under 4 KiB/s after 30 s gets 408, and a faster one succeeds", async (t) => {
  const uploads = [1, 40 * KIB, 120 * KIB].map((chunkLength) => {
    const [caller, headers] = [environment.createInstall(), { "content-length": 4 * chunkLength }];
    return { ...caller.open("POST", "/v1/orders", { key: "k", headers }), caller, chunkLength };
  });
  disconnectAfter(t, uploads);
  for (let index = 0; index < 4; index++) {
    for (const { request, chunkLength } of uploads) request.write(noise.subarray(0, chunkLength));
    await waitUntil(() => uploads.every(({ caller }) => caller.lookups.length > 0), "the lookups");
    await sleep(300);
    if (index < 3) await environment.advance(20 * SECOND);
  }
  assert.equal((await withTimeout(uploads[2].done, "the fast upload")).status, 201);
  for (const { done, caller } of uploads.slice(0, 2)) {
    assertRejection(await withTimeout(done, "the slow upload"), 408, "request_timeout");
    assert.equal(caller.seen.length, 0);
  }
});

test("clients that stop reading 15 MiB responses delay no record, their own included", async (t) => {
  const [callers, body, calls] = [createCallers(environment, 2), noise.subarray(0, 15 * MIB), []];
  disconnectAfter(t, calls);
  for (const caller of callers) calls.push(await stallDownload(caller, respondWith(201, body)));
  await assertRecordedWhole(environment.createInstall(), noise.subarray(1, 5 * MIB));

  const retry = await withTimeout(callers[0].postOrder("k"), "the replay", TRANSFER_TIMEOUT);
  assert.deepEqual([isReplay(retry), retry.body.equals(body)], [true, true]);
  (await calls[0].head).resume();
  assert.ok((await withTimeout(calls[0].done, "the resumed response", TRANSFER_TIMEOUT)).body.equals(body));
});

test("clients that stop reading replays do not affect another caller's record or replay", async (t) => {
  const [callers, calls] = [createCallers(environment, 3), []];
  disconnectAfter(t, calls);
  for (const caller of callers) await caller.postOrder("k", { origin: respondWith(201, noise.subarray(0, 12 * MIB)) });
  for (const caller of callers) calls.push(...(await runConcurrently(6, () => stallDownload(caller))));
  await assertRecordedWhole(environment.createInstall(), noise.subarray(1, 5 * MIB));
});

test("50 responses that stall at the origin do not affect another caller's record", async (t) => {
  const origin = createStream(noise.subarray(0, 500 * KIB));
  t.after(() => origin.destroy());
  const calls = createCallers(environment, 50).map((caller) =>
    startRequest(caller, "POST", "/v1/orders", { key: "k", origin }),
  );
  disconnectAfter(t, calls);
  await waitBriefly(() => origin.responses.length === calls.length);
  await sleep(500);
  await assertRecordedWhole(environment.createInstall(), noise.subarray(1, 5 * MIB));
});

/** Asserts that the requests that `openRequests` returns add under 32 MiB to the live memory of a new isolate. */
async function assertMemoryBounded(t, openRequests) {
  const environment = await createEnvironment(t, { inspect: true });
  await environment.createInstall().post();
  const baseline = await measurePeakMemory(environment, async () => {});
  const calls = await openRequests(environment);
  const growth = (await measurePeakMemory(environment, () => sleep(300))) - baseline;
  for (const { request } of calls) request.destroy();
  t.diagnostic(`live memory grew by ${Math.round(growth / MIB)} MiB`);
  assert.ok(growth < 32 * MIB);
}

for (const [description, createCaller, key] of [
  ["have no token", (environment) => environment.createAnonymousCaller(), "k"],
  ["have a malformed key", (environment) => environment.createInstall(), "not a key"],
]) {
  test(`300 POSTs that ${description}, declare 1 MiB and send nothing hold little memory`, (t) =>
    assertMemoryBounded(t, async (environment) => {
      // The paused clock keeps each rejected request waiting for the rest of its body.
      await environment.setClock(environment.now, true);
      const [caller, headers] = [createCaller(environment), { "content-length": MIB }];
      const calls = Array.from({ length: 300 }, () => caller.open("POST", "/v1/orders", { key, headers }));
      for (const { request } of calls) request.flushHeaders();
      await sleep(1500);
      return calls;
    }));
}

test("590 keyed event streams hold little memory", (t) =>
  assertMemoryBounded(t, async (environment) => {
    const origin = createStream("data: 1\n\n", { "content-type": "text/event-stream" });
    const calls = createCallers(environment, 10).flatMap((caller) =>
      Array.from({ length: 59 }, (_, index) => startRequest(caller, "POST", "/v1/chat", { key: `k${index}`, origin })),
    );
    await waitUntil(() => calls.every((call) => call.received() === "data: 1\n\n"));
    return calls;
  }));
