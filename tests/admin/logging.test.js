// Errors that happen after a response has begun. The shipped policy logs nothing but errors.
import assert from "node:assert/strict";
import { test } from "node:test";
import { createSharedEnvironment } from "../support/environment.js";
import { respondWith } from "../support/origin.js";
import { advanceUntil, createStream, KIB, startRequest, waitBriefly } from "../support/scenarios.js";

const environment = await createSharedEnvironment();
const COURIER = "/v1/shipping/providers/3";
const EVENT_STREAM = { "content-type": "text/event-stream" };

const findLogs = ({ headers }) =>
  environment.logs.map(({ message }) => message).filter((message) => message.includes(headers["x-request-id"]));

/** Waits for `call` to end and for its error in the log, while the clock advances. Returns the response. */
async function assertErrorLogged(call) {
  let response;
  call.done.then((value) => {
    response = value;
  });
  await advanceUntil(environment, () => response && findLogs(response).length > 0);
  const logged = findLogs(response).join("\n");
  assert.match(logged, /request_id/);
  assert.match(logged, /\berror\W+\w/);
  assert.doesNotMatch(JSON.stringify(environment.logs), /card=|secret-token/);
  return response;
}

for (const [description, path, key] of [
  ["an unrecorded response", "/v1/orders"],
  ["a response that holds a slot", COURIER],
  ["a recorded response", "/v1/orders", "k"],
]) {
  test(`the log has an error when the origin resets in the middle of ${description}`, async () => {
    const origin = createStream("first\n", EVENT_STREAM);
    const call = startRequest(environment.createInstall(), "PUT", `${path}?card=4111`, { key, origin });
    await waitBriefly(() => call.received() === "first\n");
    origin.destroy();
    assert.equal((await assertErrorLogged(call)).complete, false);
  });
}

for (const [description, failingCall, key, size] of [
  ["the slot release of an unkeyed write", "Store.ReleaseSlot", undefined, 10],
  ["the slot release of a keyed write", "Store.ReleaseSlot", "k", 10],
  ["recording a small response", "Install.Settle", "k", 10],
  ["recording a large response", "Install.Settle", "k", 2048 * KIB],
  ["storing a part of a large response", "Install.PutPart", "k", 2048 * KIB],
]) {
  test(`when ${description} fails, the client gets its whole response and the log an error`, async () => {
    await environment.injectFault(failingCall, "reject");
    const origin = respondWith(200, Buffer.alloc(size));
    const call = startRequest(environment.createInstall(), "PUT", `${COURIER}?card=4111`, { key, origin });
    const { status, complete, body } = await assertErrorLogged(call);
    assert.deepEqual([status, complete, body.length], [200, true, size]);
  });
}

test("the log has an error when a part of a replay cannot be read", async () => {
  const caller = environment.createInstall();
  await caller.postOrder("k", { origin: respondWith(201, Buffer.alloc(2048 * KIB)) });
  await environment.injectFault("Install.GetPart", "reject");
  const logCount = environment.logs.length;
  // The connection may close before the headers, and so the request ID, reach the client.
  caller.postOrder("k").catch(() => {});
  await advanceUntil(environment, () =>
    environment.logs.slice(logCount).some(({ message }) => /request_id/.test(message)),
  );
  assert.match(JSON.stringify(environment.logs.slice(logCount)), /injected/);
});

test("a stream that ends normally is not logged", async () => {
  const [caller, origin] = [environment.createInstall(), createStream("first\n", EVENT_STREAM)];
  const call = startRequest(caller, "PUT", COURIER, { key: "k", origin });
  await waitBriefly(() => call.received() === "first\n");
  origin.end();
  const succeeded = await call.done;
  const failed = await caller.get("/v1/orders", { origin: (response) => response.destroy() });
  await waitBriefly(() => findLogs(failed).length > 0);
  assert.deepEqual(findLogs(succeeded), []);
});
