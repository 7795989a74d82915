import assert from "node:assert/strict";
import { test } from "node:test";
import { countStatuses, runConcurrently, waitUntil, withTimeout } from "../support/client.js";
import { assertRejection, createSharedEnvironment, getRemaining, isReplay, SECOND } from "../support/environment.js";
import { createGate } from "../support/origin.js";

const environment = await createSharedEnvironment();
const waitForStoreCount = (app, count) =>
  waitUntil(async () => {
    const { budgets } = (await environment.sendAdmin("GET", `/stores/${app.store}/usage`)).json;
    return budgets.find(({ name }) => name === "store").used === count;
  }, `the store to count ${count} requests`);

/** Starts a write and waits until the origin has it. */
async function startHeldWrite(app, path = "/v1/orders") {
  const origin = createGate();
  const call = app.open("POST", path, { key: "k", origin });
  call.request.end("{}");
  await waitUntil(() => origin.waiting.length === 1);
  return { ...call, origin };
}

test("50 simultaneous duplicates create one order, and all 50 get it", async () => {
  for (const app of [environment.createInstall(), environment.createMerchant()]) {
    const origin = createGate();
    const pendingResponses = runConcurrently(50, () => app.postOrder("k", { origin }));
    await waitForStoreCount(app, 50);
    await waitUntil(() => origin.waiting.length === 1);
    origin.release(201, { data: { id: "the one" } });
    const responses = await pendingResponses;
    assert.deepEqual(countStatuses(responses), { 201: 50 });
    assert.ok(responses.every(({ json }) => json.data.id === "the one"));
    assert.deepEqual([app.seen.length, responses.filter(isReplay).length], [1, 49]);
  }
});

test("another body under a running key gets 422 without waiting", async () => {
  const app = environment.createInstall();
  const first = await startHeldWrite(app);
  assertRejection(await app.postOrder("k", { body: "other" }), 422, "idempotency_key_reuse");
  first.origin.release();
  await first.done;
});

test("a duplicate still waiting after 25 s gets 429 too_many_concurrent", async () => {
  const app = environment.createInstall();
  const first = await startHeldWrite(app);
  let response;
  app.postOrder("k").then((value) => {
    response = value;
  });
  await waitForStoreCount(app, 2);
  await environment.advanceToJustBefore(25 * SECOND);
  // One caller's burst could wait for a lease, whose 1 ms poll never ends on a paused clock.
  await runConcurrently(20, () => environment.createInstall({ store: app.store }).get());
  assert.equal(response, undefined);
  await environment.advance(1);
  assertRejection(await waitUntil(() => response), 429, "too_many_concurrent");
  assert.equal(response.json.error.retry_after, 5);
  first.origin.release();
  assert.equal((await first.done).status, 201);
});

test("if the first ends unstored, one waiter runs instead, and is then counted by its group", async () => {
  const [app, path] = [environment.createInstall(), "/v1/products/1/images"];
  const first = await startHeldWrite(app, path);
  const waiters = runConcurrently(5, () => app.post(path, { key: "k" }));
  await waitForStoreCount(app, 6);
  first.origin.release(500);
  assert.equal((await first.done).status, 500);
  const responses = await waiters;
  assert.deepEqual([countStatuses(responses), app.seen.length], [{ 201: 5 }, 2]);
  assert.equal(getRemaining(responses.find((response) => !isReplay(response)))["product-images"], 8);
  assert.equal(getRemaining(await app.get()).store, 593, "each is counted once");
});

test("a waiter is checked against the monthly quota when it would run", async () => {
  const app = environment.createInstall();
  await environment.sendAdmin("PUT", `/stores/${app.store}/limits`, { requests_per_month: 1 });
  const first = await startHeldWrite(app);
  const waiter = app.postOrder("k");
  await waitForStoreCount(app, 2);
  first.origin.release(503);
  assertRejection(await waiter, 402, "quota_exceeded");
});

test("the gateway never resends a request on its own", async () => {
  const app = environment.createInstall();
  await app.get();
  assertRejection(await app.postOrder("k", { origin: (response) => response.destroy() }), 502, "server_error");
  assert.equal(app.seen.length, 2);
  assert.equal((await app.postOrder("k")).status, 201);
});

test("a response is durable before the client sees it", async () => {
  const app = environment.createInstall();
  await environment.injectFault("Install.Settle", "delay", 1);
  let response;
  app.postOrder("k").then((value) => {
    response = value;
  });
  await environment.waitForFault();
  // One caller's burst could wait for a lease, whose 1 ms poll never ends on a paused clock.
  await runConcurrently(20, () => environment.createInstall({ store: app.store }).get());
  assert.equal(response, undefined);
  await environment.clearFaults();
  await waitUntil(() => response);
  await environment.restart();
  assert.equal((await app.postOrder("k")).text, response.text);
});

test("a response is recorded though the client has disconnected", async () => {
  const app = environment.createInstall();
  const first = await startHeldWrite(app);
  first.request.destroy();
  await app.get();
  first.origin.release(201, "made");
  const retry = await app.postOrder("k");
  assert.deepEqual([retry.json, isReplay(retry)], ["made", true]);
});

test("a response is recorded though the object restarted meanwhile, and the claim held through it", async () => {
  const app = environment.createInstall();
  const first = await startHeldWrite(app);
  await environment.callObject(app.object, "restart");
  const duplicate = app.postOrder("k");
  await waitForStoreCount(app, 2);
  first.origin.release(201, "made");
  assert.equal((await first.done).json, "made");
  assert.deepEqual([(await duplicate).json, app.seen.length], ["made", 1]);
});

test("recording is tried again after a failed call", async () => {
  for (const faultMode of ["reject", "drop-response"]) {
    const app = environment.createInstall();
    await environment.injectFault("Install.Settle", faultMode, 2);
    const first = await app.postOrder("k");
    await environment.waitForFault(2);
    assert.equal((await app.postOrder("k")).text, first.text);
  }
});

test("if recording fails permanently, the client still gets its response, and an error is logged", async () => {
  await environment.injectFault("Install.Settle", "reject");
  const pendingResponse = environment.createInstall().postOrder("k");
  // The delay after the fourth attempt is 3 s, which elapses only on the test's clock.
  await environment.waitForFault(4);
  assert.equal((await environment.advanceUntilSettled(pendingResponse, 3 * SECOND)).status, 201);
  await waitUntil(() => environment.logs.some(({ message }) => message.includes("could not be recorded")));
});

test("a lost request's claim holds until 15 s past the origin timeout, and then a retry runs", async () => {
  const [app, start] = [environment.createInstall(), environment.now];
  await startHeldWrite(app);
  await environment.restart();
  await environment.setClock(start + 89 * SECOND);
  const early = app.postOrder("k");
  await waitForStoreCount(app, 1);
  await environment.setClock(start + 115 * SECOND - 1);
  assertRejection(await withTimeout(early), 429, "too_many_concurrent");
  await environment.advance(1);
  assert.equal((await app.postOrder("k")).status, 201);
  assert.deepEqual(
    app.seen.map(({ headers }) => headers["idempotency-key"]),
    ["k", "k"],
  );
});

test("an owner that outlived its claim cannot disturb its successor", async () => {
  for (const lateStatus of [201, 500]) {
    const app = environment.createInstall();
    await environment.injectFault("Install.Settle", "delay", 1);
    const late = await startHeldWrite(app);
    late.origin.release(lateStatus, "late");
    await environment.waitForFault();
    await environment.callObject(app.object, "sql", "UPDATE records SET held_until = 0");
    const successor = await startHeldWrite(app);
    await environment.clearFaults();
    await late.done;
    const waiter = app.postOrder("k");
    await waitForStoreCount(app, 3);
    successor.origin.release(201, "newer");
    assert.deepEqual([(await waiter).json, app.seen.length], ["newer", 2]);
  }
  await waitUntil(() => environment.logs.some(({ message }) => message.includes("its claim had expired")));
});
