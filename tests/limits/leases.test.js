// Leased permits, over several isolates. The objects run in isolate 0, which also takes the admin calls.
import assert from "node:assert/strict";
import { test } from "node:test";
import { countStatuses, runPooled, waitUntil, withTimeout } from "../support/client.js";
import {
  assertRejection,
  createEnvironment,
  createSharedEnvironment,
  getRemaining,
  isReplay,
  MINUTE,
  SECOND,
} from "../support/environment.js";
import { createGate } from "../support/origin.js";

const ISOLATE_COUNT = 4;
const [INSTALL_LIMIT, STORE_LIMIT] = [120, 600];
/** The requests that start a lease, and the permits that it then has. */
const BURST_SIZE = 3;
const [OBJECT_ISOLATE, HOLDER_ISOLATE, OTHER_ISOLATE] = [0, 1, 2];

const environment = await createSharedEnvironment({ isolateCount: ISOLATE_COUNT });

const readFrom = (isolate, caller, path = "/v1/orders") => caller.get(path, { isolate });
const readSequentially = (isolate, caller, count) => runPooled(count, 1, () => readFrom(isolate, caller));
const readFromAll = (caller, count, path) =>
  runPooled(count, 16, (index) => readFrom(index % ISOLATE_COUNT, caller, path));
const getInstallPath = (app) => `/stores/${app.store}/installs/${app.install}`;
const getCount = async (name) => (await environment.sendControl()).counts[name];
const waitForCountAbove = (name, count) => waitUntil(async () => (await getCount(name)) > count, `one more ${name}`);

/** Returns the counts of the store's budget and month, which include leased permits. */
async function getUsage({ store, environment }) {
  const { budgets, month } = (await environment.sendAdmin("GET", `/stores/${store}/usage`)).json;
  return { store: budgets.find(({ name }) => name === "store").used, month: month.used };
}

async function waitForUsage(caller, store, month = store) {
  let usage;
  const isExpected = async () => {
    usage = await getUsage(caller);
    return usage.store === store && usage.month === month;
  };
  await waitUntil(isExpected, "the usage", 3000).catch(() => assert.deepEqual(usage, { store, month }));
}

/** Stops an isolate's long timers from firing in real time, until the clock next moves. */
const pauseTimers = (isolate) => environment.sendControl({ set: { paused: true } }, isolate);

/** Leaves HOLDER_ISOLATE with BURST_SIZE unused permits. Neither it nor the object times out in real time. */
async function holdLease(caller) {
  await Promise.all([OBJECT_ISOLATE, HOLDER_ISOLATE].map((isolate) => pauseTimers(isolate)));
  await readSequentially(HOLDER_ISOLATE, caller, BURST_SIZE);
  await waitForUsage(caller, 2 * BURST_SIZE);
}

/** Moves every clock to the end of a lease that began now, which is before its return is overdue. */
const expireLeases = () => environment.setClock(environment.now + SECOND, true);

/** Starts `request`, and returns its promise once an object has received the call `name`. */
async function startCall(name, request) {
  const count = await getCount(name);
  const pending = request();
  await waitForCountAbove(name, count);
  return { pending };
}

/** Asserts that the install's window admits exactly `count` more requests. */
async function assertCapacity(app, count) {
  // Resumes paused timers.
  await environment.advance(0);
  assert.deepEqual(countStatuses(await readSequentially(OTHER_ISOLATE, app, count + 1)), { 200: count, 429: 1 });
}

test("parallel reads on three isolates are admitted exactly up to the limit, in each window", async () => {
  const app = environment.createInstall();
  for (let windowIndex = 1; windowIndex <= 2; windowIndex++) {
    await pauseTimers(OBJECT_ISOLATE);
    const cost = await environment.measureCost(async () => {
      const responses = await runPooled(200, 16, (index) => readFrom(1 + (index % 3), app));
      assert.deepEqual(countStatuses(responses), { 200: INSTALL_LIMIT, 429: 80 });
    });
    assert.ok(cost["Store.Lease"] > 0);
    assert.equal(app.seen.length, windowIndex * INSTALL_LIMIT);
    await environment.advanceToNextWindow();
  }
});

test("several callers on four isolates share their store's limit exactly", async () => {
  const { store } = environment.createMerchant();
  const callers = [0, 1, 2].map(() => environment.createMerchant({ store, plan: "pro" }));
  const responses = await Promise.all(callers.map((caller) => readFromAll(caller, 120)));
  assert.deepEqual(countStatuses(responses.flat()), { 200: 300, 429: 60 });
});

test("a window that is full only because of another isolate's lease waits for its return", async () => {
  const app = environment.createInstall();
  await holdLease(app);
  const unleasedCount = INSTALL_LIMIT - 2 * BURST_SIZE;
  assert.deepEqual(countStatuses(await readSequentially(OTHER_ISOLATE, app, unleasedCount)), { 200: unleasedCount });
  const { pending } = await startCall("Store.Admit", () => readFrom(OTHER_ISOLATE, app));
  await expireLeases();
  assert.equal((await pending).status, 200);
  await assertCapacity(app, BURST_SIZE - 1);
});

test("a lone sequential caller sees exact headers, across routes, writes and replays", async () => {
  const app = environment.createInstall();
  const options = { isolate: HOLDER_ISOLATE };
  let [requestCount, ceilingCount] = [0, 0];
  await environment.holdLongTimers();
  const cost = await environment.measureCost(async () => {
    for (const [count, request, isUnderCeiling = true] of [
      [25, () => app.get("/v1/orders", options)],
      [8, () => app.get("/api/v1/orders", options), false],
      [8, () => app.post("/v1/orders", options)],
      [12, () => app.postOrder("repeated", options)],
      [2, () => app.post("/v1/products/1/images", options)],
      [5, () => app.postOrder("not a key", options)],
      [60, () => app.get("/v1/products", options)],
    ]) {
      for (let index = 0; index < count; index++) {
        const { install, ceiling, store } = getRemaining(await request());
        requestCount++;
        ceilingCount += Number(isUnderCeiling);
        assert.deepEqual(
          [install, ceiling, store],
          [INSTALL_LIMIT - requestCount, isUnderCeiling ? 600 - ceilingCount : undefined, STORE_LIMIT - requestCount],
        );
      }
    }
  });
  assert.ok(cost["Store.Admit"] < requestCount / 2, `${cost["Store.Admit"]} requests took no permit`);
  assertRejection(await app.get("/v1/products", options), 429, "rate_limited");
});

test("the month ends exact after reads, writes, duplicates and replays on four isolates", async () => {
  const caller = environment.createMerchant();
  const responses = await runPooled(240, 8, (index) => {
    const isolate = index % ISOLATE_COUNT;
    return index % 3 === 0 ? readFrom(isolate, caller) : caller.postOrder(`key-${index % 10}`, { isolate });
  });
  assert.deepEqual(countStatuses(responses), { 200: 80, 201: 160 });
  assert.deepEqual([responses.filter(isReplay).length, caller.seen.length], [150, 90]);
  await waitForUsage(caller, 240, 90);
});

for (const call of ["Store.Lease", "Store.ReturnLease"]) {
  for (const mode of ["reject", "drop-response", "repeat"]) {
    test(`counts end exact after a "${mode}" fault on ${call}`, async () => {
      const app = environment.createInstall();
      await environment.injectFault(call, mode, 2);
      assert.deepEqual(countStatuses(await readSequentially(HOLDER_ISOLATE, app, 20)), { 200: 20 });
      await environment.waitForFault();
      await waitForUsage(app, 20);
      await assertCapacity(app, INSTALL_LIMIT - 20);
    });
  }
}

test("requests go on without a late grant, which is then returned", async () => {
  const app = environment.createInstall();
  await environment.injectFault("Store.Lease", "delay", 1);
  assert.deepEqual(countStatuses(await readSequentially(HOLDER_ISOLATE, app, BURST_SIZE + 1)), { 200: BURST_SIZE + 1 });
  await environment.clearFaults();
  await environment.advance(SECOND);
  await waitForUsage(app, BURST_SIZE + 1);
  await assertCapacity(app, INSTALL_LIMIT - BURST_SIZE - 1);
});

test("a failed call for a lease that arrives after its return takes no permits", async () => {
  const app = environment.createInstall();
  await environment.injectFault("Store.Lease", "reject-then-deliver", 1);
  await startCall("Store.ReturnLease", () => readSequentially(HOLDER_ISOLATE, app, BURST_SIZE));
  await startCall("lateDeliveries", () => environment.clearFaults());
  assert.deepEqual(await getUsage(app), { store: BURST_SIZE, month: BURST_SIZE });
});

test("a return that arrives in the next window is refunded to the month only", async () => {
  const app = environment.createInstall();
  await environment.advance(MINUTE - 2 * SECOND);
  await holdLease(app);
  await environment.injectFault("Store.ReturnLease", "delay");
  await environment.advanceToNextWindow();
  await environment.waitForFault();
  await readSequentially(OTHER_ISOLATE, app, 2);
  await environment.clearFaults();
  await waitForUsage(app, 2, BURST_SIZE + 2);
  await assertCapacity(app, INSTALL_LIMIT - 2);
});

test("a return that arrives after a reset is refunded to the month only", async () => {
  const app = environment.createInstall();
  await holdLease(app);
  await environment.injectFault("Store.ReturnLease", "delay");
  await environment.advance(2 * SECOND);
  await environment.waitForFault();
  assert.equal((await environment.sendAdmin("DELETE", `/stores/${app.store}/window`)).status, 200);
  await readSequentially(OTHER_ISOLATE, app, 2);
  await environment.clearFaults();
  await waitForUsage(app, 2, BURST_SIZE + 2);
});

for (const requestCount of [BURST_SIZE, 40]) {
  test(`an isolate that dies after ${requestCount} reads loses at most a tenth, and at most that many`, async () => {
    const app = environment.createInstall();
    await environment.sendControl({ set: { holdsLongTimers: true } }, HOLDER_ISOLATE);
    await readSequentially(HOLDER_ISOLATE, app, requestCount);
    await waitUntil(async () => (await getUsage(app)).store > requestCount);
    await environment.sendControl({ set: { throwOnClockRead: true } }, HOLDER_ISOLATE);
    assert.equal((await readFrom(HOLDER_ISOLATE, app)).status, 500);

    const responses = await readSequentially(OTHER_ISOLATE, app, INSTALL_LIMIT - requestCount);
    const lostCount = countStatuses(responses)[429];
    assert.ok(lostCount > 0 && lostCount <= Math.min(requestCount, INSTALL_LIMIT / 10), `${lostCount} were lost`);
  });
}

test("a lease survives the crash of its Store object", async () => {
  const app = environment.createInstall();
  await holdLease(app);
  await environment.callObject(`store/${app.store}`, "restart");
  await waitForUsage(app, 2 * BURST_SIZE);
  await environment.advance(SECOND);
  await waitForUsage(app, BURST_SIZE);
  await assertCapacity(app, INSTALL_LIMIT - BURST_SIZE);
});

test("leases and preallocation together lose no more than recent use when every isolate dies", async (t) => {
  const environment = await createEnvironment(t, { isolateCount: ISOLATE_COUNT });
  const caller = environment.createMerchant();
  const requestCount = ISOLATE_COUNT * BURST_SIZE;
  await environment.setClock(environment.now, true);
  await runPooled(requestCount, 1, (index) => readFrom(index % ISOLATE_COUNT, caller));
  await waitUntil(async () => (await environment.sendControl()).counts["Store.Lease"] === ISOLATE_COUNT);
  await environment.restart();
  const lostCount = (await getUsage(caller)).store - requestCount;
  assert.ok(lostCount > 0 && lostCount <= requestCount, `${lostCount} were lost`);
});

for (const offset of [-5 * SECOND, 5 * SECOND]) {
  test(`a permit ends with its window on an isolate whose clock is off by ${offset} ms`, async () => {
    const app = environment.createInstall();
    environment.clockOffsets[HOLDER_ISOLATE] = offset;
    await environment.advance(MINUTE - 300);
    await holdLease(app);
    await environment.advanceToNextWindow();
    const responses = await readSequentially(HOLDER_ISOLATE, app, INSTALL_LIMIT + BURST_SIZE);
    assert.deepEqual(countStatuses(responses), { 200: INSTALL_LIMIT, 429: BURST_SIZE });
  });
}

test("an override during a lease applies to the next request on every isolate", async () => {
  const app = environment.createInstall();
  await holdLease(app);
  const { pending } = await startCall("Store.Inspect", () =>
    environment.sendAdmin("PUT", `/stores/${app.store}/limits`, { requests_per_minute: BURST_SIZE }),
  );
  // If the call did not wait for the lease, the holder would still have valid permits.
  assert.equal((await environment.advanceUntilSettled(pending, SECOND)).status, 200);
  for (let isolate = 0; isolate < ISOLATE_COUNT; isolate++) {
    assertRejection(await readFrom(isolate, app), 429, "rate_limited", /for this store/);
  }
});

test("a reset during a lease applies to the next request on every isolate", async () => {
  const app = environment.createInstall();
  await holdLease(app);
  const { pending } = await startCall("Store.Inspect", () =>
    environment.sendAdmin("DELETE", `${getInstallPath(app)}/window`),
  );
  assert.equal((await environment.advanceUntilSettled(pending, SECOND)).status, 200);
  for (let isolate = 0; isolate < ISOLATE_COUNT; isolate++) {
    assert.equal(getRemaining(await readFrom(isolate, app)).install, INSTALL_LIMIT - 1 - isolate);
  }
});

test("a busy caller's reads make no call on the request path", async () => {
  const app = environment.createInstall();
  await environment.holdLongTimers();
  await readSequentially(HOLDER_ISOLATE, app, 10);
  const cost = await environment.measureCost(async () => {
    assert.deepEqual(countStatuses(await readSequentially(HOLDER_ISOLATE, app, 60)), { 200: 60 });
  });
  assert.deepEqual([cost["Install.Admit"], cost["Store.Admit"]], [0, 0]);
});

test("a store with a limit of 1,000,000 a minute on four isolates makes at most one call per 20 reads", async () => {
  const caller = environment.createMerchant();
  await environment.sendAdmin("PUT", `/stores/${caller.store}/limits`, { requests_per_minute: 1_000_000 });
  await environment.holdLongTimers();
  /** Sends 400 reads a second by the test's clock, to the alias, which is not under the ceiling. */
  async function sendReads(readCount) {
    for (let sentCount = 0; sentCount < readCount; sentCount += 40) {
      assert.deepEqual(countStatuses(await readFromAll(caller, 40, "/api/v1/orders")), { 200: 40 });
      await environment.advance(100);
    }
  }
  // Leases first grow to the rate that each isolate sees.
  await sendReads(400);
  const { trips } = await environment.measureCost(() => sendReads(1200));
  assert.ok(trips > 0 && trips <= 1200 / 20, `${trips} calls`);
});

test("a looping install does not load its store", async () => {
  const app = environment.createInstall();
  await readSequentially(HOLDER_ISOLATE, app, INSTALL_LIMIT + 1);
  const cost = await environment.measureCost(async () => {
    for (let roundIndex = 0; roundIndex < 3; roundIndex++) {
      // Every cached rejection has expired by then.
      await environment.advance(5 * SECOND);
      await readFrom(HOLDER_ISOLATE, app);
      assert.deepEqual(countStatuses(await readFromAll(app, 100)), { 429: 100 });
    }
  });
  assert.deepEqual([cost["Store.Admit"], cost["Store.Lease"]], [3, 0]);
});

test("a busy caller never waits for a lookup", async () => {
  const [app, lookup] = [environment.createInstall(), createGate()];
  const identity = environment.origin.identities.get(app.token);
  await readFrom(HOLDER_ISOLATE, app);
  app.setIdentity(lookup);
  await environment.advance(50 * SECOND);
  assert.deepEqual(countStatuses(await withTimeout(readSequentially(HOLDER_ISOLATE, app, 10))), { 200: 10 });
  await waitUntil(() => lookup.waiting.length === 1);

  const getCachedCount = async () => (await environment.sendControl({}, HOLDER_ISOLATE)).counts.cached;
  const cachedCount = await getCachedCount();
  lookup.release(200, identity);
  await waitUntil(async () => (await getCachedCount()) > cachedCount);
  await environment.advance(49 * SECOND);
  assert.equal((await withTimeout(readFrom(HOLDER_ISOLATE, app))).status, 200);
  assert.equal(app.lookups.length, 2);
});
