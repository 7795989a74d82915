import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { Readable } from "node:stream";
import { pipeline } from "node:stream/promises";
import { test } from "node:test";
import { countStatuses, runConcurrently, runPooled, waitUntil } from "../support/client.js";
import {
  assertRejection,
  createEnvironment,
  createSharedEnvironment,
  DAY,
  isReplay,
  MIB,
} from "../support/environment.js";
import { measurePeakMemory } from "../support/memory.js";
import { createGate, respondWith, sendJson } from "../support/origin.js";

const environment = await createSharedEnvironment({ inspect: true });
const randomBody = randomBytes(30 * MIB);

/** Runs `action` beside small writes that must all succeed, and asserts that peak memory is under `limit` bytes. */
async function assertBounded(t, action, limit = 128e6) {
  const peak = await measurePeakMemory(environment, async () => {
    let running = true;
    const sendSmallWrites = async () => {
      const key = environment.createMerchant();
      await environment.sendAdmin("PUT", `/stores/${key.store}/limits`, { requests_per_minute: 1e9 });
      while (running) assert.equal((await key.post("/api/v1/orders")).status, 201);
    };
    const pendingAction = action().finally(() => {
      running = false;
    });
    await Promise.all([pendingAction, sendSmallWrites()]);
  });
  t.diagnostic(`${Math.round(peak / 1e6)} MB at most`);
  assert.ok(peak < limit);
}

/** Sends until the response is not a retryable rejection. */
async function sendWithRetry(send) {
  for (;;) {
    const response = await send();
    if (response.status !== 429) return response;
    assertRejection(response, 429, "too_many_concurrent");
    await environment.advanceToNextWindow();
  }
}

test("eight 30 MiB keyed uploads sent concurrently each finish or get a retryable rejection", (t) =>
  assertBounded(t, async () => {
    // A rejected upload is then drained for as long as it takes, so its client reads the response.
    await environment.holdLongTimers();
    const apps = Array.from({ length: 8 }, () => environment.createInstall());
    const responses = await runConcurrently(8, (index) => apps[index].postOrder("k", { body: randomBody }));
    // Memory is reserved as bytes arrive, so all eight compete for it until some are rejected.
    assert.ok(countStatuses(responses)[201] >= 1);
    for (const [index, response] of responses.entries()) {
      if (response.status !== 201) assertRejection(response, 429, "too_many_concurrent");
      assert.equal((await apps[index].postOrder("k", { body: randomBody })).status, 201);
      assert.ok(apps[index].seen.length === 1 && apps[index].seen[0].body.equals(randomBody));
    }
  }));

test("eight 15 MiB responses are recorded concurrently and then replayed concurrently, beside full uploads", async (t) => {
  const [apps, body] = [Array.from({ length: 8 }, () => environment.createInstall()), randomBody.subarray(0, 15 * MIB)];
  const uploads = [1, 2].map(() =>
    environment
      .createInstall()
      .open("POST", "/v1/x", { key: "k", headers: { "content-length": randomBody.length + 1 } }),
  );
  await runConcurrently(2, (index) => new Promise((resolve) => uploads[index].request.write(randomBody, resolve)));
  await assertBounded(t, async () => {
    const first = await runConcurrently(8, (index) => apps[index].postOrder("k", { origin: respondWith(200, body) }));
    const retryResponse = await runConcurrently(8, (index) => sendWithRetry(() => apps[index].postOrder("k")));
    assert.ok(
      [...first, ...retryResponse].every((response) => response.body.equals(body)) && retryResponse.every(isReplay),
    );
  });
  for (const { request, done } of uploads) {
    request.end("!");
    assert.equal((await done).status, 201);
  }
});

test("unkeyed bodies of 200 MiB stream in constant memory, both ways, with or without a slot", async (t) => {
  const createLargeStream = () => Readable.from(Array(200).fill(randomBody.subarray(0, MIB)));
  const countBytes = (stream) => stream.reduce((sum, chunk) => sum + chunk.length, 0);
  const respondWithByteCount = async (response, _, request) =>
    pipeline(createLargeStream(), response.writeHead(200, { got: await countBytes(request) }));
  const action = async () => {
    for (const path of ["/v1/x", "/v1/store/home-sections"]) {
      const call = environment
        .createInstall()
        .open("PUT", path, { origin: Object.assign(respondWithByteCount, { respondsEarly: true }) });
      await pipeline(createLargeStream(), call.request);
      const response = await call.done;
      assert.deepEqual([Number(response.headers.got), response.body.length], [200 * MIB, 200 * MIB]);
    }
  };
  await assertBounded(t, action, 50e6);
});

test("1,000 duplicates may wait on one object, and any more get 429", async () => {
  const [merchant, origin] = [environment.createMerchant(), createGate()];
  await environment.sendAdmin("PUT", `/stores/${merchant.store}/limits`, { requests_per_minute: 5000 });
  let rejectedCount = 0;
  const pendingResponses = runConcurrently(1010, async () => {
    const response = await merchant.post("/api/v1/orders", { key: "k", origin });
    if (response.status === 429) rejectedCount++;
    return response;
  });
  await waitUntil(async () => {
    const { budgets } = (await environment.sendAdmin("GET", `/stores/${merchant.store}/usage`)).json;
    return budgets.find(({ name }) => name === "store").used === 1010;
  });
  await waitUntil(() => rejectedCount >= 9 && origin.waiting.length === 1);
  origin.release();
  const responses = await pendingResponses;
  assert.deepEqual([countStatuses(responses), merchant.seen.length], [{ 201: 1001, 429: 9 }, 1]);
  for (const response of responses.filter(({ status }) => status === 429)) {
    assertRejection(response, 429, "too_many_concurrent");
  }
});

for (const [kind, records] of [
  ["install", 172_800],
  ["merchant", 864_000],
]) {
  test(`with a full day of ${records} records, an object does the same work and is cleaned in batches`, async () => {
    const caller = kind === "install" ? environment.createInstall() : environment.createMerchant();
    const measureRows = async (key) => {
      await environment.advanceToNextWindow();
      const cost = await environment.measureCost(async () =>
        assert.ok(!isReplay(await caller.postOrder(key)) && isReplay(await caller.postOrder(key))),
      );
      return [cost["Install.rowsRead"], cost["Install.rows"]];
    };
    await caller.postOrder("first");
    const rowsWhenEmpty = await measureRows("a");
    await environment.callObject(caller.object, "insertRecordCopies", records);
    assert.deepEqual(await measureRows("b"), rowsWhenEmpty);

    await environment.advance(2 * DAY);
    const batch = await environment.measureCost(() => environment.callObject(caller.object, "triggerAlarm"));
    assert.ok(batch["Install.rows"] > 0 && batch["Install.rows"] <= 2001, `${batch["Install.rows"]} rows`);
    await environment.triggerDueAlarms(caller.object);
    assert.deepEqual(await environment.callObject(caller.object, "inspect"), { tables: [], alarm: null });
  });
}

test("a full database rejects new writes clearly, still replays, and has capacity again once records expire", async (t) => {
  const environment = await createEnvironment(t, {
    policy: (policy) => Object.assign(policy, { sizes: { storage_bytes: MIB } }),
  });
  const app = environment.createInstall();
  await app.postOrder("small", { origin: (response) => sendJson(response, 201, "made") });
  await app.postOrder("large", { origin: respondWith(201, randomBody.subarray(0, MIB)) });
  const rejected = await app.postOrder("next");
  assertRejection(rejected, 503, "storage_full", /Nothing was run/);
  assert.deepEqual([app.seen.length, (await app.postOrder("small")).json, (await app.get()).status], [2, "made", 200]);
  await environment.advance(DAY);
  await environment.triggerDueAlarms(app.object);
  assert.equal((await app.postOrder("next")).status, 201);
});

test("evicted objects leave nothing behind in the isolate", async (t) => {
  const environment = await createEnvironment(t, { inspect: true });
  const measureHeapAfterRound = async () => {
    await runPooled(300, 16, async () => {
      const app = environment.createInstall();
      await app.postOrder("k");
      for (const object of [app.object, `store/${app.store}`]) await environment.callObject(object, "restart");
    });
    await environment.sendControl({ collectGarbage: true });
    return measurePeakMemory(environment, async () => {});
  };
  const heapSizes = [await measureHeapAfterRound(), await measureHeapAfterRound(), await measureHeapAfterRound()];
  assert.ok(heapSizes[2] - heapSizes[1] < 500_000, `${heapSizes}`);
});
