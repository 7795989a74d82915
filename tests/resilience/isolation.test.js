// One caller's slow, stalled or huge transfers do not affect another caller or exhaust the isolate's memory.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { Agent } from "node:http";
import { test } from "node:test";
import { countStatuses, runConcurrently, runPooled, waitUntil } from "../support/client.js";
import {
  assertRejection,
  createEnvironment,
  createSharedEnvironment,
  isReplay,
  MIB,
  SECOND,
} from "../support/environment.js";
import { measurePeakMemory } from "../support/memory.js";
import { createGate, respondWith } from "../support/origin.js";
import { createStream, KIB, startRequest, withTimeout } from "../support/scenarios.js";

const environment = await createSharedEnvironment();
const noise = randomBytes(32 * MIB);
const TRANSFER_TIMEOUT = 12 * SECOND;

const createCallers = (environment, count, options) =>
  Array.from({ length: count }, () => environment.createInstall(options));

/** Disconnects `calls` at the end of the test `t`, and lets the gateway's timeouts release what they held. */
function disconnectAfter(t, calls) {
  t.after(async () => {
    for (const { request } of calls) request.destroy();
    await environment.advance(200 * SECOND);
    await environment.waitUntilIdle();
  });
}

/** Opens `connectionCount` keyed uploads for each of `callers`, and waits until each has stalled after `sentLength` bytes. */
async function stallUploads(
  environment,
  callers,
  { connectionCount = 1, sentLength, declaredLength = sentLength + 1 },
) {
  // A rejected upload is then drained for as long as it takes, so every byte is read.
  await environment.holdLongTimers();
  await runPooled(callers.length, 8, (index) => callers[index].get());
  const headers = { "content-length": declaredLength };
  const calls = callers.flatMap((caller) =>
    Array.from({ length: connectionCount }, (_, index) => caller.open("POST", "/v1/x", { key: `k${index}`, headers })),
  );
  const writeBodies = () => {
    for (const { request } of calls) request.write(noise.subarray(0, sentLength));
  };
  await environment.waitForIncrement("bytesRead", writeBodies, calls.length * sentLength);
  return calls;
}

const sendWrite = (caller, length) => caller.post("/v1/orders", { body: noise.subarray(0, length) });

async function assertNoMemory(caller, length) {
  assertRejection(await sendWrite(caller, length), 429, "too_many_concurrent", /large or long requests/);
}

/** The origin holds the writes until all 30 have arrived. */
async function assertSmallWritesSucceed(caller) {
  const origin = createGate();
  const responses = runConcurrently(30, () => caller.post("/v1/orders", { body: noise.subarray(0, 16 * KIB), origin }));
  await waitUntil(() => origin.waiting.length === 30, "30 writes at the origin", TRANSFER_TIMEOUT);
  origin.release();
  assert.deepEqual(countStatuses(await responses), { 201: 30 });
}

/** Fifty stores take all the memory for uploads that they can get. */
async function fillUploadPool(environment, keyCount, smallUploads) {
  const stores = createCallers(environment, 50).map(({ store }) => store);
  const callers = stores.flatMap((store) => createCallers(environment, keyCount, { store }));
  const calls = await stallUploads(environment, [callers[0], callers.at(-1)], { sentLength: 30 * MIB });
  calls.push(...(await stallUploads(environment, callers, smallUploads)));
  await assertNoMemory(environment.createInstall(), MIB);
  return calls;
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

for (const [keyCount, uploads] of [
  [1, { sentLength: 700 * KIB }],
  [3, { connectionCount: 2, sentLength: 128 * KIB }],
]) {
  test(`50 stores that fill the pool with uploads stalled at ${uploads.sentLength} bytes block no small write`, async (t) => {
    disconnectAfter(t, await fillUploadPool(environment, keyCount, uploads));
    await assertSmallWritesSucceed(environment.createInstall());
    await assertRecordedWhole(environment.createInstall(), noise.subarray(0, MIB));
  });
}

for (const [keyCount, sentLength] of [
  [2, 32 * MIB - 1],
  [70, MIB],
]) {
  test(`${keyCount} keys that fill their store's share leave another store 30 small writes and a large one`, async (t) => {
    const { store } = environment.createInstall();
    const callers = createCallers(environment, keyCount, { store });
    disconnectAfter(t, await stallUploads(environment, callers, { sentLength }));
    // These take what the rejected uploads have released.
    disconnectAfter(t, await stallUploads(environment, createCallers(environment, 40, { store }), { sentLength: MIB }));
    await assertNoMemory(environment.createInstall({ store }), 2 * MIB);
    await assertSmallWritesSucceed(environment.createInstall());
    assert.equal((await sendWrite(environment.createInstall(), 20 * MIB)).status, 201);
  });
}

test("a key that fills its own share leaves memory to its store's other keys", async (t) => {
  const caller = environment.createInstall();
  disconnectAfter(t, await stallUploads(environment, [caller], { sentLength: 32 * MIB - 1 }));
  await assertNoMemory(caller, 2 * MIB);
  assert.equal((await sendWrite(environment.createInstall({ store: caller.store }), 2 * MIB)).status, 201);
});

test("a declared length reserves no memory", async (t) => {
  const [callers, uploads] = [
    createCallers(environment, 4),
    { connectionCount: 2, declaredLength: 30 * MIB, sentLength: 1 },
  ];
  disconnectAfter(t, await stallUploads(environment, callers, uploads));
  for (const caller of [environment.createInstall(), callers[0]]) {
    assert.equal((await sendWrite(caller, 20 * MIB)).status, 201);
  }
});

test("an upload that averages under 4 KiB/s after 30 s gets 408, and a faster one succeeds", async (t) => {
  const callers = createCallers(environment, 3);
  for (const caller of callers) await caller.get();
  const uploads = [1, 40 * KIB, 120 * KIB].map((chunkLength, index) => {
    const [caller, headers] = [callers[index], { "content-length": 4 * chunkLength }];
    return { ...caller.open("POST", "/v1/orders", { key: "k", headers }), caller, chunkLength };
  });
  disconnectAfter(t, uploads);
  for (let index = 0; index < 4; index++) {
    // The two slow uploads have timed out before their third chunk.
    for (const { request, chunkLength } of index < 2 ? uploads : uploads.slice(2)) {
      await environment.waitForIncrement("bytesRead", () => request.write(noise.subarray(0, chunkLength)), chunkLength);
    }
    if (index < 3) await environment.advance(20 * SECOND);
    if (index === 1) await withTimeout(Promise.all(uploads.slice(0, 2).map(({ done }) => done)), "the slow uploads");
  }
  assert.equal((await withTimeout(uploads[2].done, "the fast upload")).status, 201);
  for (const { done, caller } of uploads.slice(0, 2)) {
    assertRejection(await withTimeout(done, "the slow upload"), 408, "request_timeout");
    assert.equal(caller.seen.length, 1);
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
  await waitUntil(() => calls.every((call) => call.received().length > 0) && origin.responses.length === calls.length);
  await environment.waitUntilIdle();
  await assertRecordedWhole(environment.createInstall(), noise.subarray(1, 5 * MIB));
});

/** Asserts that the requests that `openRequests` returns add under `maxGrowth` bytes to a new isolate's live memory. */
async function assertMemoryBounded(t, openRequests, { maxGrowth = 32 * MIB, policy } = {}) {
  const environment = await createEnvironment(t, { inspect: true, policy });
  await environment.createInstall().post();
  const baseline = await measurePeakMemory(environment, async () => {});
  const calls = await openRequests(environment);
  const growth = (await measurePeakMemory(environment, async () => {})) - baseline;
  for (const { request } of calls) request.destroy();
  t.diagnostic(`live memory grew by ${Math.round(growth / MIB)} MiB`);
  assert.ok(growth < maxGrowth);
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
      const flushHeaders = () => {
        for (const { request } of calls) request.flushHeaders();
      };
      await environment.waitForIncrement("requests", flushHeaders, calls.length);
      await environment.waitUntilIdle();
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

test("50 stores that take all they can stay within the budget", (t) =>
  assertMemoryBounded(
    t,
    (environment) => fillUploadPool(environment, 2, { connectionCount: 16, sentLength: 16 * KIB }),
    { maxGrowth: 111 * MIB },
  ));

test("300 lookups of 500 KB that stall hold little memory, and fail no other lookup", (t) =>
  assertMemoryBounded(t, async (environment) => {
    await environment.setClock(environment.now, true);
    const lookup = createStream(" ".repeat(500_000));
    let failedCount = 0;
    const calls = Array.from({ length: 300 }, () => environment.createCaller(lookup).open("GET", "/v1/orders"));
    for (const { request, done } of calls) {
      request.end();
      done.then(
        ({ status }) => (failedCount += status === 502),
        () => {},
      );
    }
    await waitUntil(() => lookup.responses.length === 300 && failedCount >= 280);
    assert.equal((await environment.createInstall().get()).status, 200);
    return calls;
  }));

const liftLimits = ({ limits }) => Object.assign(limits, { shadow: ["install", "ceiling", "store"] });

/** One store opens `count` event streams with each of two keys. Returns the calls, and the status of each. */
async function openStreams(environment, count, buildRequest) {
  const origin = createStream("data: 1\n\n", { "content-type": "text/event-stream" });
  const [{ store }, calls] = [environment.createInstall(), []];
  const callers = createCallers(environment, 2, { store });
  const responses = await runPooled(2 * count, 50, async (index) => {
    const call = callers[index % 2].open(...buildRequest(index, origin));
    calls.push(call);
    call.request.end();
    return { status: (await call.head).statusCode };
  });
  return { calls, origin, counts: countStatuses(responses) };
}

test("one store's keyed event streams are rejected beyond its share, and another store's are not", (t) =>
  assertMemoryBounded(
    t,
    async (environment) => {
      const buildRequest = (index, origin) => ["POST", "/v1/chat", { key: `k${index}`, origin }];
      const { calls, counts } = await openStreams(environment, 1250, buildRequest);
      assert.ok(counts[200] > 2000 && counts[200] + counts[429] === 2500, JSON.stringify(counts));
      await assertSmallWritesSucceed(environment.createInstall());
      return calls;
    },
    { maxGrowth: 52 * MIB, policy: liftLimits },
  ));

test("one store's unkeyed event streams all open, hold little memory, and are visibly truncated", (t) =>
  assertMemoryBounded(
    t,
    async (environment) => {
      const { calls, counts, origin } = await openStreams(environment, 1000, (_, origin) => [
        "GET",
        "/v1/events",
        { origin },
      ]);
      assert.deepEqual(counts, { 200: 2000 });
      origin.responses.at(-1).destroy();
      assert.equal((await Promise.race(calls.map(({ done }) => done))).complete, false);
      return calls;
    },
    { maxGrowth: 12 * MIB, policy: liftLimits },
  ));

test("two stores' event streams do not truncate an early response to another store's upload", async (t) => {
  const environment = await createEnvironment(t, { bare: true, policy: liftLimits });
  const calls = [];
  for (let storeIndex = 0; storeIndex < 2; storeIndex++) {
    calls.push(...(await openStreams(environment, 66, (_, origin) => ["GET", "/v1/events", { origin }])).calls);
  }
  const [caller, body] = [environment.createInstall(), "no".repeat(100_000)];
  const head = `HTTP/1.1 413 No\r\nconnection: close\r\ncontent-length: ${body.length}\r\n\r\n`;
  const origin = Object.assign(({ socket }) => socket.write(head + body), { respondsEarly: true });
  for (let attempt = 0; attempt < 6; attempt++) {
    const response = await caller.send("PUT", "/v1/x", {
      body: noise.subarray(0, 8 * MIB),
      origin,
      agent: new Agent(),
    });
    assert.deepEqual([response.status, response.body.length], [413, body.length]);
  }
  for (const { request } of calls) request.destroy();
});
