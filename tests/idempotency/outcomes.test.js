// What each response of the origin does to a key: stores a record, frees the key, or makes the outcome unknown.
import assert from "node:assert/strict";
import { test } from "node:test";
import { createEnvironment, createSharedEnvironment, DAY, HOUR, isReplay } from "../support/environment.js";
import { respondWith } from "../support/origin.js";
import {
  createStream,
  KIB,
  readPersistedBytes,
  STARTER,
  startRequest,
  truncateResponse,
  waitBriefly,
  withTimeout,
} from "../support/scenarios.js";

const starter = await createSharedEnvironment({ toml: STARTER });
const shipped = await createSharedEnvironment();

/** Sends a write that `origin` responds to, retries it, and classifies the retry. */
async function getRetryResult(environment, origin) {
  const caller = environment.createMerchant();
  await caller.postOrder("k", { origin });
  return classifyRetry(caller);
}

async function classifyRetry(caller) {
  const retry = await withTimeout(caller.postOrder("k"), "the retry");
  if (caller.seen.length === 2) return "runs";
  return isReplay(retry) ? "replays" : `${retry.status} ${retry.json.error?.code}`;
}

/** Each of `responses` is a status, or a status and headers. */
async function assertRetryResults(environment, responses, expectedResult) {
  const [actual, expected] = [{}, {}];
  for (const response of responses) {
    const [[status, headers], label] = [[response].flat(), JSON.stringify(response)];
    actual[label] = await getRetryResult(environment, respondWith(status, "{}", headers));
    expected[label] = expectedResult;
  }
  assert.deepEqual(actual, expected);
}

test("at most once: a 5xx is an unknown outcome", () =>
  assertRetryResults(starter, [500, 502, 504, 505, 507, 520, 524, 599], "409 outcome_unknown"));

test("at most once: a 503 that Cloudflare generated is an unknown outcome", () =>
  assertRetryResults(starter, [[503, { "cf-error-type": "1102" }]], "409 outcome_unknown"));

test("at most once: a reset, and a 500 with a truncated body, are unknown outcomes", async () => {
  for (const origin of [(response) => response.socket.resetAndDestroy(), truncateResponse(500)]) {
    assert.equal(await getRetryResult(starter, origin), "409 outcome_unknown");
  }
});

test("at most once: the first caller gets the origin's 500 unchanged", async () => {
  const response = await starter.createMerchant().postOrder("k", { origin: respondWith(500, "stack trace") });
  assert.deepEqual([response.status, response.text], [500, "stack trace"]);
});

test("at most once: the origin's own 501 and 503 leave the key free", () =>
  assertRetryResults(starter, [501, 503, [503, { "retry-after": "5" }]], "runs"));

// workerd throws the same error for a refused connection as for a reset. Cloudflare reports one with a status.
test("at most once: the retry runs when Cloudflare reports that it could not connect", () =>
  assertRetryResults(
    starter,
    [521, 523, 525, 526, 530].map((status) => [status, { "cf-error-type": `${status}` }]),
    "runs",
  ));

test("at most once: the retry runs when admission failed, because nothing was forwarded", async () => {
  for (const call of ["Install.Admit", "Store.Admit"]) {
    for (const mode of ["reject", "drop-response"]) {
      const caller = starter.createMerchant();
      await starter.injectFault(call, mode);
      assert.deepEqual([(await caller.postOrder("k")).status, caller.seen.length], [503, 0], `${call} ${mode}`);
      await starter.clearFaults();
      const retry = await withTimeout(caller.postOrder("k"), `the retry after ${call} ${mode}`);
      assert.deepEqual([retry.status, caller.seen.length], [201, 1], `${call} ${mode}`);
    }
  }
});

test("without at_most_once, the retry of a 5xx runs", () => assertRetryResults(shipped, [500, 502, 507], "runs"));

test("by default, 409 and 423 leave the key free", () => assertRetryResults(starter, [409, 423], "runs"));

test("the shipped policy stores 409 and 423", () => assertRetryResults(shipped, [409, 423], "replays"));

test("unstored_statuses replaces the default list", async (t) => {
  const environment = await createEnvironment(t, {
    toml: STARTER,
    policy: ({ idempotency }) => Object.assign(idempotency, { unstored_statuses: [404, 412] }),
  });
  await assertRetryResults(environment, [404, 412, 425], "runs");
  await assertRetryResults(environment, [400, 409, 423], "replays");
});

for (const [name, environment] of Object.entries({ starter, shipped })) {
  test(`${name}: 425, a 4xx with Retry-After and a 4xx that Cloudflare generated leave the key free`, () =>
    assertRetryResults(
      environment,
      [
        425,
        [400, { "retry-after": "0" }],
        [409, { "retry-after": "1" }],
        [403, { "retry-after": "Wed, 21 Oct 2043 07:28:00 GMT" }],
        [403, { "cf-mitigated": "challenge" }],
        [413, { "cf-error-type": "413" }],
      ],
      "runs",
    ));

  test(`${name}: those headers do not stop a 2xx or a 3xx from being stored`, () =>
    assertRetryResults(
      environment,
      [
        [202, { "retry-after": "5" }],
        [303, { "retry-after": "5", location: "/v1/jobs/1" }],
        [201, { "cf-mitigated": "challenge" }],
      ],
      "replays",
    ));
}

test("unstored_codes is matched whatever the error's other fields hold", async () => {
  for (const value of ['"Shop \\ud83d"', '"\xff\xfe"', "1e999", `${"[".repeat(500)}${"]".repeat(500)}`]) {
    const createOrigin = (code) =>
      respondWith(402, Buffer.from(`{"a":${value},"error":{"name":${value},"code":"${code}"}}`, "latin1"));
    assert.equal(await getRetryResult(shipped, createOrigin("quota_exceeded")), "runs", value);
    assert.equal(await getRetryResult(shipped, createOrigin("no_credit")), "replays", value);
  }
});

test("unstored_codes is matched in an error body that arrives slowly", async () => {
  const [caller, firstChunk] = [shipped.createMerchant(), '{"error":{"code":"quota_'];
  const origin = createStream(firstChunk, { "content-type": "application/json" }, 402);
  const call = startRequest(caller, "POST", "/v1/orders", { key: "k", origin });
  await waitBriefly(() => call.received() === firstChunk);
  origin.end('exceeded"}}');
  await call.done;
  assert.equal(await classifyRetry(caller), "runs");
});

test("a response with X-Gateway-No-Store runs every time and is in no file", async (t) => {
  const environment = await createEnvironment(t, { toml: STARTER });
  const caller = environment.createMerchant();
  for (const [status, body] of [
    [201, "shown-only-once"],
    [400, "shown-only-once"],
    [200, "shown-only-once".repeat(50 * KIB)],
  ]) {
    const origin = respondWith(status, body, { "X-Gateway-No-Store": "1" });
    for (let attempt = 0; attempt < 2; attempt++) {
      const response = await caller.postOrder(`key-${status}`, { origin });
      assert.deepEqual([response.status, response.text === body, isReplay(response)], [status, true, false]);
    }
  }
  await caller.postOrder("k", { origin: respondWith(201, "recorded-body") });
  const persisted = await readPersistedBytes(environment);
  assert.deepEqual([persisted.includes("recorded-body"), persisted.includes("shown-only-once")], [true, false]);
});

test("no client sees X-Gateway-No-Store", async () => {
  const [caller, origin] = [shipped.createMerchant(), respondWith(200, "", { "x-gateway-no-store": "1" })];
  for (const response of [
    await caller.postOrder("k", { origin }),
    await caller.post("/v1/keys", { origin }),
    await caller.get("/v1/orders", { origin }),
    await shipped.createAnonymousCaller().get("/v1/ping", { origin }),
  ]) {
    assert.deepEqual([response.status, response.headers["x-gateway-no-store"]], [200, undefined]);
  }
});

test("a client's own X-Gateway-No-Store does not stop a record", async () => {
  const [caller, headers] = [shipped.createMerchant(), { "x-gateway-no-store": "1" }];
  await caller.postOrder("k", { headers });
  assert.ok(isReplay(await caller.postOrder("k", { headers })));
});

test("after keep_seconds is lowered, a record is deleted on time though an older one outlives it", async (t) => {
  const environment = await createEnvironment(t);
  const caller = environment.createInstall();
  await caller.postOrder("older");
  await environment.redeploy(({ idempotency }) => Object.assign(idempotency, { keep_seconds: 600 }));
  await caller.postOrder("newer");
  const countRecords = async () =>
    (await environment.callObject(caller.object, "sql", "SELECT key FROM records WHERE key = 'newer'")).length ?? 0;
  assert.equal(await countRecords(), 1);
  await environment.advance(3 * HOUR);
  await environment.triggerDueAlarms(caller.object);
  assert.equal(await countRecords(), 0);
  await environment.advance(DAY);
  await environment.triggerDueAlarms(caller.object);
  assert.deepEqual(await environment.callObject(caller.object, "inspect"), { tables: [], alarm: null });
});
