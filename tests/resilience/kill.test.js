import assert from "node:assert/strict";
import { test } from "node:test";
import { isConnectionReset, runConcurrently, runPooled, waitUntil } from "../support/client.js";
import { assertRejection, createEnvironment, getRemaining, isReplay, MINUTE, SECOND } from "../support/environment.js";
import { createGate, sendJson } from "../support/origin.js";

const KILLS = Number(process.env.KILLS ?? 10);
const KILLS_PER_MINUTE = 3;
const CLAIM_DURATION = 115 * SECOND;
const LOADED_STORE = "under-load";

/** Returns a seeded generator of integers below its argument. */
function createRandom(seed) {
  return (upperBound) => {
    seed = (seed * 48271) % 0x7fffffff;
    return seed % upperBound;
  };
}

/** The response names the request that ran, so a replay can be traced to its run. */
const respondWithRequestId = (response, { headers }) => sendJson(response, 201, { run: headers["x-request-id"] });

/** The clock is frozen in each process, so `x-minute` is the window that admits the request. */
function sendRequest(environment, { caller, key, path }, origin = respondWithRequestId) {
  const headers = { "x-minute": Math.floor(environment.now / MINUTE) };
  if (key === undefined) return caller.get(path, { headers });
  return caller.post(path, { key, body: key, headers, origin });
}

/** Returns undefined if the kill interrupted the request. */
async function awaitUnlessKilled(pendingResponse) {
  try {
    const response = await pendingResponse;
    return response.complete ? response : undefined;
  } catch (error) {
    if (!isConnectionReset(error) && error.code !== "ECONNREFUSED") throw error;
    return undefined;
  }
}

/** Kills workerd KILLS times under mixed load. Returns the writes that got a 201, and those in flight at a kill. */
async function runLoadWithKills(environment) {
  const getRandom = createRandom(1);
  // Together they exceed the store's limit, and the first install exceeds its own.
  const callers = [
    environment.createMerchant({ store: LOADED_STORE }),
    ...Array.from({ length: 6 }, () => environment.createInstall({ store: LOADED_STORE })),
  ];
  const completedWrites = [];
  const interruptedWrites = [];
  let keyCount = 0;

  function chooseRequest() {
    const kind = getRandom(10);
    if (kind === 0 && completedWrites.length > 0) return completedWrites[getRandom(completedWrites.length)];
    const caller = callers[getRandom(10)] ?? callers[1];
    if (kind >= 5) return { caller, path: "/v1/orders" };
    return { caller, key: `k${keyCount++}`, path: kind === 1 ? "/v1/products/1/images" : "/v1/orders" };
  }

  for (let killCount = 1; killCount <= KILLS; killCount++) {
    // Whatever the timing of the load, this write is at the origin when the kill comes.
    const heldWrite = { caller: environment.createInstall(), key: `held-${killCount}`, path: "/v1/orders" };
    const gate = createGate();
    const heldResponse = awaitUnlessKilled(sendRequest(environment, heldWrite, gate));
    await waitUntil(() => gate.waiting.length === 1);

    let responsesUntilKill = 50 + getRandom(900);
    await runConcurrently(24, async () => {
      while (responsesUntilKill > 0) {
        const request = chooseRequest();
        const isRepeat = request.text !== undefined;
        const response = await awaitUnlessKilled(sendRequest(environment, request));
        if (!response) {
          assert.ok(responsesUntilKill <= 0, "a request failed before the kill");
          if (request.key && !isRepeat) interruptedWrites.push(request);
          return;
        }
        assert.ok([200, 201, 429].includes(response.status), response.text);
        if (response.status === 201) {
          if (isRepeat) assert.deepEqual([isReplay(response), response.text], [true, request.text]);
          else completedWrites.push({ ...request, text: response.text });
        }
        responsesUntilKill--;
        if (responsesUntilKill === 0) await environment.runtime.kill();
      }
    });
    assert.equal(await heldResponse, undefined);
    interruptedWrites.push(heldWrite);
    if (killCount % KILLS_PER_MINUTE === 0) environment.now += MINUTE;
    await environment.restart();
  }
  return { completedWrites, interruptedWrites };
}

function assertWindowsWithinLimits(t, environment) {
  const requests = environment.origin.seen.filter(({ headers }) => headers["x-gateway-store"] === LOADED_STORE);
  function getPeakCount(getBudget) {
    const windows = Map.groupBy(
      requests.filter(getBudget),
      (request) => `${request.headers["x-minute"]} ${getBudget(request)}`,
    );
    return Math.max(...[...windows.values()].map(({ length }) => length));
  }
  const install = getPeakCount(({ headers }) => headers["x-gateway-install"]);
  const store = getPeakCount(() => "store");
  const images = getPeakCount(({ url }) => url.endsWith("images"));
  t.diagnostic(`peak counts per minute: install ${install}, store ${store}, images ${images}`);
  assert.ok(install <= 120 && store <= 600 && images <= 10);
  assert.ok(install > 80 && store > 400, "the load came near the limits");
}

async function assertWritesReplay(environment, writes) {
  for (const batch of Map.groupBy(writes, (_, index) => Math.floor(index / 120)).values()) {
    await environment.advanceToNextWindow();
    await runPooled(batch.length, 16, async (index) => {
      const replay = await sendRequest(environment, batch[index]);
      assert.deepEqual([isReplay(replay), replay.text], [true, batch[index].text]);
    });
  }
}

/** Retries an interrupted write twice, after its claim has expired. Returns the outcome of the first retry. */
async function retryInterruptedWrite(environment, write, atMostOnce) {
  const getRuns = () => environment.origin.seen.filter(({ headers }) => headers["idempotency-key"] === write.key);
  const earlierRunCount = getRuns().length;
  const retry = await sendRequest(environment, write);
  const secondRetry = await sendRequest(environment, write);
  const runs = getRuns();

  if (atMostOnce && retry.status === 409) {
    for (const response of [retry, secondRetry]) assertRejection(response, 409, "outcome_unknown");
    assert.equal(runs.length, earlierRunCount, `${write.key} ran despite its 409`);
    return "unknown";
  }
  assert.equal(retry.status, 201, retry.text);
  // The kill came while a slow 2xx was streaming, so only its status was recorded.
  if (retry.headers["idempotency-body"] === "omitted") {
    assert.deepEqual([secondRetry.status, secondRetry.headers["idempotency-body"]], [201, "omitted"]);
    assert.deepEqual([isReplay(retry), isReplay(secondRetry), earlierRunCount, runs.length], [true, true, 1, 1]);
    return "omitted";
  }
  assert.deepEqual([isReplay(secondRetry), secondRetry.text], [true, retry.text]);
  assert.equal(retry.json.run, runs.at(-1).headers["x-request-id"]);
  if (isReplay(retry)) {
    assert.deepEqual([earlierRunCount, runs.length], [1, 1]);
    return "replayed";
  }
  assert.equal(runs.length, earlierRunCount + 1);
  return earlierRunCount === 0 ? "firstRun" : "secondRun";
}

for (const atMostOnce of [false, true]) {
  test(`killed ${KILLS} times under load with at_most_once = ${atMostOnce}, limits hold and every write can be retried`, async (t) => {
    const environment = await createEnvironment(t, {
      bare: true,
      policy: ({ idempotency }) => Object.assign(idempotency, { at_most_once: atMostOnce }),
    });
    const { completedWrites, interruptedWrites } = await runLoadWithKills(environment);
    assertWindowsWithinLimits(t, environment);
    await assertWritesReplay(environment, completedWrites);
    const keys = environment.origin.seen.map(({ headers }) => headers["idempotency-key"]).filter(Boolean);
    assert.equal(new Set(keys).size, keys.length, "a key ran twice before any interrupted write was retried");

    await environment.advance(CLAIM_DURATION);
    const outcomeCounts = { replayed: 0, omitted: 0, firstRun: 0, secondRun: 0, unknown: 0 };
    for (const [index, write] of interruptedWrites.entries()) {
      // The product-images group admits 10 requests per window.
      if (index % 10 === 0) await environment.advanceToNextWindow();
      const outcome = await retryInterruptedWrite(environment, write, atMostOnce);
      outcomeCounts[outcome]++;
    }
    t.diagnostic(`${completedWrites.length} completed writes; interrupted: ${JSON.stringify(outcomeCounts)}`);
    if (atMostOnce) {
      assert.equal(outcomeCounts.secondRun, 0);
      assert.ok(outcomeCounts.unknown >= KILLS, "each held write gets 409");
    } else {
      assert.ok(outcomeCounts.secondRun >= KILLS, "each held write runs again");
    }
  });
}

test("12 s of idleness in mid-window, in which the objects are evicted, changes no count", async (t) => {
  const environment = await createEnvironment(t);
  const app = environment.createInstall();
  await runPooled(50, 8, () => app.get());
  const idleSince = Date.now();
  await waitUntil(() => Date.now() > idleSince + 12 * SECOND);
  let response;
  const cost = await environment.measureCost(async () => {
    response = await app.get();
  });
  // The read of a known install goes straight to its store.
  assert.deepEqual([cost["Install.started"], cost["Store.started"]], [0, 1]);
  assert.deepEqual(getRemaining(response), { install: 69, ceiling: 549, store: 549 });
  assert.equal((await environment.measureCost(() => app.post()))["Install.started"], 1);
});

test("a forced restart in a burst adds no more than a tenth of a limit or the size of the burst, and never lowers a count", async (t) => {
  const environment = await createEnvironment(t);
  for (const requestCount of [1, 2, 13, 60, 100]) {
    const app = environment.createInstall();
    await runPooled(requestCount, 4, () => app.get());
    for (const object of [app.object, `store/${app.store}`]) await environment.callObject(object, "restart");
    const { install, store } = getRemaining(await app.get());
    const added = [119 - requestCount - install, 599 - requestCount - store];
    const maxAdded = [12, 60].map((tenthOfLimit) => Math.min(tenthOfLimit, requestCount));
    assert.ok(
      added.every((count, index) => count >= 0 && count <= maxAdded[index]),
      `${requestCount}: ${added}`,
    );
  }
});
