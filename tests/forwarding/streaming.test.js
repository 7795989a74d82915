// Responses that stream while they are recorded, and the claims and slots that they hold.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { assertRejection, createSharedEnvironment, isReplay, MIB, SECOND } from "../support/environment.js";
import { respondWith } from "../support/origin.js";
import {
  advanceOneStep,
  createStream,
  KIB,
  STARTER,
  startRequest,
  truncateResponse,
  waitBriefly,
  withTimeout,
} from "../support/scenarios.js";

const environment = await createSharedEnvironment();
const starter = await createSharedEnvironment({ toml: STARTER });
const COURIER = "/v1/shipping/providers/3";
const EVENT_STREAM = { "content-type": "text/event-stream" };

/** Starts a write under the key "k", and waits until the client has the first line of its response. */
async function startKeyedStream(t, headers = EVENT_STREAM, status = 200) {
  const [caller, origin] = [environment.createInstall(), createStream("first\n", headers, status)];
  t.after(() => origin.destroy());
  const call = startRequest(caller, "POST", "/v1/orders", { key: "k", origin });
  await waitBriefly(() => call.received() === "first\n");
  return { caller, origin, call };
}

async function assertWholeReplay(caller, expectedText) {
  const retry = await withTimeout(caller.postOrder("k"), "the replay");
  assert.deepEqual(
    [isReplay(retry), retry.complete, retry.headers["idempotency-body"], retry.text, caller.seen.length],
    [true, true, undefined, expectedText, 1],
  );
  return retry;
}

for (const contentType of ["application/x-ndjson", "text/event-stream", "application/json", undefined]) {
  test(`a keyed response with Content-Type ${contentType} arrives line by line, and replays whole`, async (t) => {
    const { caller, origin, call } = await startKeyedStream(t, contentType ? { "content-type": contentType } : {});
    for (const line of ["second\n", "third\n"]) {
      origin.write(line);
      await waitBriefly(() => call.received().endsWith(line));
    }
    origin.end();
    assert.equal((await call.done).complete, true);
    const retry = await assertWholeReplay(caller, "first\nsecond\nthird\n");
    assert.equal(retry.headers["content-type"], contentType);
  });
}

test("a stream replays byte for byte, whatever its size and chunking", async () => {
  for (const size of [128 * KIB, 128 * KIB + 1, 512 * KIB, 512 * KIB + 1, 3 * MIB + 17]) {
    const [caller, body] = [environment.createInstall(), randomBytes(size)];
    const origin = createStream(body.subarray(0, 1), EVENT_STREAM);
    const call = startRequest(caller, "POST", "/v1/orders", { key: "k", origin });
    await waitBriefly(() => call.received() !== "");
    for (let offset = 1; offset < size; offset += 50_001) origin.write(body.subarray(offset, offset + 50_001));
    origin.end();
    const [first, retry] = [await call.done, await caller.postOrder("k")];
    assert.deepEqual(
      [first.body.equals(body), isReplay(retry), retry.body.equals(body)],
      [true, true, true],
      `${size}`,
    );
  }
});

test("a stream keeps its claim for as long as it lasts, and a duplicate then gets all of it", async (t) => {
  const { caller, origin, call } = await startKeyedStream(t);
  let expectedText = "first\n";
  for (let index = 0; index < 9; index++) {
    await advanceOneStep(environment);
    origin.write(`${index}\n`);
    expectedText += `${index}\n`;
    await waitBriefly(() => call.received() === expectedText);
  }
  // The Install object calls the Store object for a duplicate after it has looked up the key.
  const duplicate = await environment.waitForIncrement("Store.Admit", () => assertWholeReplay(caller, expectedText));
  origin.end();
  await duplicate.result;
  assert.equal((await call.done).complete, true);
});

test("a recorded body may be idle for 90 s, and is truncated after 100 s", async (t) => {
  const { caller, origin, call } = await startKeyedStream(t);
  for (let index = 0; index < 3; index++) await advanceOneStep(environment);
  origin.write("second\n");
  await waitBriefly(() => call.received() === "first\nsecond\n");
  await environment.waitUntilIdle();
  for (let index = 0; index < 3; index++) await advanceOneStep(environment);
  await environment.advance(10_001);
  assert.equal((await withTimeout(call.done, "the truncation")).complete, false);
  const retry = await withTimeout(caller.postOrder("k"), "the retry");
  assert.deepEqual([retry.status, retry.headers["idempotency-body"], caller.seen.length], [200, "omitted", 1]);
});

for (const [framing, headers] of [
  ["chunked", EVENT_STREAM],
  ["fixed-length", { "content-length": "first\nlast\n".length }],
]) {
  test(`a ${framing} stream is durable before the client has its end`, async (t) => {
    const { caller, origin, call } = await startKeyedStream(t, headers);
    await environment.injectFault("Install.Settle", "delay");
    origin.end("last\n");
    let hasEnded = false;
    call.done.then(() => {
      hasEnded = true;
    });
    await environment.waitForFault();
    await environment.advance(SECOND);
    await environment.runDueTimers();
    // An end that the gateway has already sent arrives before the response to a later request.
    await environment.createMerchant().get();
    assert.equal(hasEnded, false);
    await environment.clearFaults();
    assert.equal((await withTimeout(call.done, "the response")).text, "first\nlast\n");
    await environment.callObject(caller.object, "restart");
    await assertWholeReplay(caller, "first\nlast\n");
  });
}

function disconnectClient({ call }) {
  call.request.destroy();
  return call.done;
}

for (const [event, interrupt] of [
  ["the client disconnects", disconnectClient],
  ["the object restarts", ({ caller }) => environment.callObject(caller.object, "restart")],
]) {
  test(`a stream is recorded whole though ${event} in the middle of it`, async (t) => {
    const stream = await startKeyedStream(t);
    const filler = "x".repeat(600 * KIB);
    stream.origin.write(filler);
    await waitBriefly(() => stream.call.received().endsWith(filler));
    await interrupt(stream);
    await environment.runDueTimers();
    stream.origin.write(filler);
    stream.origin.end("last\n");
    const retry = await withTimeout(stream.caller.postOrder("k"), "the replay");
    assert.deepEqual([isReplay(retry), retry.text === `first\n${filler}${filler}last\n`], [true, true]);
    assert.equal(stream.caller.seen.length, 1);
  });
}

test("a streaming 4xx that is truncated is visibly incomplete, and leaves the key free", async (t) => {
  const { caller, origin, call } = await startKeyedStream(t, {}, 400);
  origin.destroy();
  assert.equal((await withTimeout(call.done, "the truncation")).complete, false);
  const retry = await withTimeout(caller.postOrder("k"), "the retry");
  assert.deepEqual([retry.status, isReplay(retry)], [201, false]);
});

for (const size of [10, MIB]) {
  test(`the record of a ${size}-byte response does not wait for a slow slot release`, async (t) => {
    const [caller, body] = [environment.createInstall(), randomBytes(size)];
    await environment.injectFault("Store.ReleaseSlot", "delay");
    t.after(() => environment.clearFaults());
    startRequest(caller, "POST", COURIER, { key: "k", origin: respondWith(201, body) });
    await waitBriefly(() => caller.seen.length === 1);
    const retry = await withTimeout(caller.post(COURIER, { key: "k" }), "the replay");
    assert.deepEqual([isReplay(retry), retry.body.equals(body), caller.seen.length], [true, true, 1]);
  });
}

for (const isKeyed of [true, false]) {
  test(`${isKeyed ? "keyed" : "unkeyed"} streams hold their slots for as long as they last`, async (t) => {
    const [caller, origin] = [environment.createInstall(), createStream(".", EVENT_STREAM)];
    t.after(() => origin.destroy());
    const calls = ["a", "b"].map((key) =>
      startRequest(caller, "PUT", COURIER, { key: isKeyed ? key : undefined, origin }),
    );
    for (let length = 1; length <= 9; length++) {
      await waitBriefly(() => calls.every((call) => call.received().length === length));
      await advanceOneStep(environment);
      if (length === 5) await environment.callObject(`store/${caller.store}`, "restart");
      assertRejection(await caller.send("PUT", COURIER), 429, "too_many_concurrent");
      origin.write(".");
    }
    origin.end();
    for (const { done } of calls) assert.equal((await done).complete, true);
    assert.equal((await caller.send("PUT", COURIER)).status, 200);
  });
}

for (const [cause, origin] of [
  ["over 16 MiB", respondWith(201, Buffer.alloc(16 * MIB + 1))],
  ["truncated", truncateResponse(201)],
]) {
  async function getRepeat(caller) {
    await caller.postOrder("k", { origin });
    const repeat = await caller.postOrder("k");
    assert.deepEqual([isReplay(repeat), repeat.headers["idempotency-body"], caller.seen.length], [true, "omitted", 1]);
    return repeat;
  }

  test(`by default, the repeat of a response that was ${cause} is 500 response_unavailable`, async () => {
    const repeat = await getRepeat(starter.createMerchant());
    assertRejection(repeat, 500, "response_unavailable", /201/);
    assert.match(repeat.json.error.message, /new (idempotency.)?key/i);
  });

  test(`under the shipped policy, the repeat of a response that was ${cause} has null data`, async () => {
    const repeat = await getRepeat(environment.createMerchant());
    assert.deepEqual([repeat.status, repeat.json.data], [201, null]);
  });
}
