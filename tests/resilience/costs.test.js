// What a request costs on Cloudflare. These counts hold on any machine.
import assert from "node:assert/strict";
import { test } from "node:test";
import { countStatuses, runConcurrently, runPooled, waitUntil } from "../support/client.js";
import { createEnvironment, createSharedEnvironment, isReplay, SECOND } from "../support/environment.js";
import { respondWith, sendJson } from "../support/origin.js";

const environment = await createSharedEnvironment();
const countRows = (cost) => cost["Install.rows"] + cost["Store.rows"] + cost["Install.alarms"] + cost["Store.alarms"];
const countRoundTrips = async (action) => (await environment.measureCost(action)).trips;

/** An install whose objects exist, and have their tables and alarms. */
async function createWarmInstall(options) {
  const app = environment.createInstall(options);
  await app.post();
  await environment.advance(2 * SECOND);
  return app;
}

test("a read and a replay take one round trip to an object, and a first write two", async () => {
  for (const caller of [environment.createInstall(), environment.createMerchant()]) {
    assert.equal(await countRoundTrips(() => caller.get()), 1);
    assert.equal(await countRoundTrips(() => caller.postOrder("a")), 2);
    // A third request within a second would start a lease, in the background.
    await environment.advance(2 * SECOND);
    assert.equal(await countRoundTrips(async () => assert.ok(isReplay(await caller.postOrder("a")))), 1);
  }
});

test("a repeated rejection by a full install window takes no round trip", async () => {
  const app = environment.createInstall();
  await runPooled(121, 1, () => app.get());
  const assertRejected = async () => assert.deepEqual(countStatuses([await app.get(), await app.post()]), { 429: 2 });
  assert.equal(await countRoundTrips(assertRejected), 0);
});

test("a read in a burst writes at most a quarter of a row, the exact counts that follow included", async () => {
  const app = await createWarmInstall();
  const cost = await environment.measureCost(async () => {
    await runPooled(100, 8, () => app.get());
    // The lease is returned after 1 s, and a flush is sent 1 s after the call that needed it.
    for (let stepCount = 0; stepCount < 2; stepCount++) {
      await environment.waitUntilIdle();
      await environment.advance(1.1 * SECOND);
    }
    await environment.waitUntilIdle();
  });
  assert.ok(cost["Store.ReturnLease"] + cost["Store.Flush"] > 0, "the measurement ended before the burst did");
  assert.ok(countRows(cost) <= 25, `${countRows(cost)} rows`);
});

test("a sparse read writes one row, and a sparse write three", async () => {
  const app = await createWarmInstall();
  // This read also sets the alarm that publishes the next 45 s of activity to the directory.
  await app.get();
  await environment.advance(2 * SECOND);
  for (const [request, rows] of [
    [() => app.get(), 1],
    [() => app.get(), 1],
    [() => app.post(), 3],
  ]) {
    assert.equal(countRows(await environment.measureCost(request)), rows);
    await environment.advance(2 * SECOND);
  }
});

test("a rejection in a burst writes no row, except to count it against an install that passed", async () => {
  const [app, other] = [await createWarmInstall(), await createWarmInstall()];
  await environment.sendAdmin("PUT", `/stores/${app.store}/installs/${app.install}/limits`, { requests_per_minute: 1 });
  await environment.sendAdmin("PUT", `/stores/${other.store}/limits`, { requests_per_minute: 1 });

  const byInstall = await environment.measureCost(async () => assert.equal((await app.post()).status, 429));
  assert.deepEqual([byInstall["Install.Admit"], countRows(byInstall)], [1, 0]);
  const byStore = await environment.measureCost(async () => assert.equal((await other.post()).status, 429));
  assert.deepEqual([byStore["Store.Admit"], countRows(byStore)], [1, 1]);
});

test("a burst of 100 requests on a new token makes one lookup", async () => {
  const app = environment.createInstall();
  const identity = environment.origin.identities.get(app.token);
  const { promise: burstArrived, resolve: releaseLookups } = Promise.withResolvers();
  app.setIdentity((response) => burstArrived.then(() => sendJson(response, 200, identity)));
  const burst = await environment.waitForIncrement("requests", () => runConcurrently(100, () => app.get()), 100);
  releaseLookups();
  assert.deepEqual(countStatuses(await burst.result), { 200: 100 });
  assert.equal(app.lookups.length, 1);
});

test("isolates share an identity through the cache, within its 60 s and until a 401", async (t) => {
  const environment = await createEnvironment(t);
  const [app, revoked] = [environment.createInstall(), environment.createInstall()];
  await Promise.all([app.get(), revoked.get(), app.postOrder("a")]);
  await revoked.get("/v1/x", { origin: respondWith(401) });
  await waitUntil(async () => (await environment.sendControl()).counts.cached === 2);
  await environment.advance(49 * SECOND);

  await environment.restart();
  await Promise.all([app.get(), revoked.get()]);
  assert.deepEqual([app.lookups.length, revoked.lookups.length], [1, 2]);

  // Passing through the cache makes an identity no younger.
  await environment.advance(11 * SECOND);
  app.setIdentity(undefined);
  assert.equal((await app.get()).status, 401);
  assert.equal(app.lookups.length, 2);
});

test("an identity from the cache is too old for a replay after 5 s", async (t) => {
  const environment = await createEnvironment(t);
  const app = environment.createInstall();
  await app.postOrder("a");
  await waitUntil(async () => (await environment.sendControl()).counts.cached === 1);
  await environment.advance(5 * SECOND);
  await environment.restart();
  app.setIdentity(undefined);
  assert.equal((await app.postOrder("a")).status, 401);
});
