import assert from "node:assert/strict";
import { test } from "node:test";
import { allowConnectionReset, countStatuses, runConcurrently, waitUntil } from "../support/client.js";
import { assertRejection, createSharedEnvironment, getRemaining, isReplay, SECOND } from "../support/environment.js";
import { createGate, respondWith } from "../support/origin.js";

const environment = await createSharedEnvironment();
const IMAGES = "/v1/products/9/images";
const SECTIONS = "/v1/store/home-sections/1";
const countHeldSlots = async (app) =>
  (await environment.sendAdmin("GET", `/stores/${app.store}/usage`)).json.slots.reduce(
    (sum, { used }) => sum + used,
    0,
  );

for (const [group, path, perMinute, maxConcurrent] of [
  ["product-images", IMAGES, 10, 3],
  ["courier", "/v1/orders/7/send-to-delivery", 6, 2],
  ["home-sections", SECTIONS, 30, 5],
]) {
  test(`${group} allows ${maxConcurrent} concurrent requests and ${perMinute} a minute, per store, counting only those admitted`, async () => {
    const [app, origin] = [environment.createInstall(), createGate()];
    const other = environment.createMerchant({ store: app.store });
    const running = runConcurrently(maxConcurrent, () => app.post(path, { origin }));
    await waitUntil(() => origin.waiting.length === maxConcurrent);
    const rejected = await other.post(path);
    assertRejection(rejected, 429, "too_many_concurrent", new RegExp(group));
    assert.equal(rejected.json.error.retry_after, 5);
    assert.equal((await environment.createInstall().post(path)).status, 201);
    origin.release();
    await running;

    for (let used = maxConcurrent + 1; used <= perMinute; used++)
      assert.equal(getRemaining(await other.post(path))[group], perMinute - used);
    assertRejection(await app.post(path, { key: "late" }), 429, "rate_limited", new RegExp(group));
    await environment.advanceToNextWindow();
    assert.equal((await app.post(path, { key: "late" })).status, 201);
  });
}

test("each group has the routes of the contract, however they are spelt", async () => {
  for (const [method, path, group] of [
    ["POST", "/v1/shipping/providers", "courier"],
    ["DELETE", "/v1/shipping/providers/3/test", "courier"],
    ["PUT", "/v1/shipping/providers/3", "courier"],
    ["PROPPATCH", "/v1/shipping/providers/3", "courier"],
    ["POST", "/v1/shipping/rates/sync", "courier"],
    ["PATCH", "/api/v1/store/home-sections", "home-sections"],
    ["POST", "/v1//Products/9/%69MAGES/?x=1", "product-images"],
    ["POST", "/v1/products%2F9%2Fimages", "product-images"],
    ["POST", "/v1/products/a%2Fb/images", "product-images"],
    ["POST", "/v1/products\\9\\images", "product-images"],
    ["GET", "/v1/shipping/providers", undefined],
    ["OPTIONS", "/v1/store/home-sections", undefined],
    ["POST", "/v1/shipping/providers-list", undefined],
    ["DELETE", IMAGES, undefined],
  ]) {
    const budgets = Object.keys(getRemaining(await environment.createMerchant().send(method, path, { key: "k" })));
    assert.equal(
      budgets.find((name) => !["ceiling", "store"].includes(name)),
      group,
      `${method} ${path}`,
    );
  }
});

test("a replay takes no slot and does not count in its group", async () => {
  const app = environment.createInstall();
  await app.post(IMAGES, { key: "a" });
  assert.ok((await runConcurrently(20, () => app.post(IMAGES, { key: "a" }))).every(isReplay));
  assert.equal(getRemaining(await app.post(IMAGES))["product-images"], 8);
});

test("a slot is free before the client has the whole response, however the request ends", async () => {
  const app = environment.createInstall();
  const resetConnection = (response) => response.destroy();
  const respondChunked = (response) => response.write("a", () => response.end("b"));
  for (const origin of [
    respondWith(200, "known length"),
    respondChunked,
    respondWith(204),
    respondWith(500),
    resetConnection,
  ]) {
    for (const key of [undefined, `k${app.seen.length}`]) {
      await app.send("PUT", SECTIONS, { origin, key });
      assert.equal(await countHeldSlots(app), 0);
    }
  }
});

test("a slot is held while the origin is still sending its response", async () => {
  const app = environment.createInstall();
  let endResponse;
  const origin = (response) => {
    response.write("half");
    endResponse = () => response.end(" and half");
  };
  const call = app.open("PUT", SECTIONS, { origin });
  call.request.end();
  await waitUntil(() => call.received() === "half");
  assert.equal(await countHeldSlots(app), 1);
  endResponse();
  assert.equal((await call.done).text, "half and half");
  assert.equal(await countHeldSlots(app), 0);
});

test("a slot is held after a disconnect until the origin has finished", async () => {
  for (const key of [undefined, "k"]) {
    const [app, origin] = [environment.createInstall(), createGate()];
    const call = app.open("PUT", SECTIONS, { origin, key });
    call.request.end();
    await waitUntil(() => origin.waiting.length === 1);
    call.request.destroy();
    assert.equal(await countHeldSlots(app), 1);
    origin.release();
    await waitUntil(async () => (await countHeldSlots(app)) === 0);
  }
});

test("a lost slot expires 15 s past the origin timeout", async () => {
  const [app, origin] = [environment.createInstall(), createGate()];
  const lost = runConcurrently(3, () => allowConnectionReset(app.post(IMAGES, { origin })));
  await waitUntil(() => origin.waiting.length === 3);
  await environment.restart();
  await lost;
  await environment.advance(115 * SECOND - 1);
  assertRejection(await app.post(IMAGES), 429, "too_many_concurrent");
  await environment.advance(1);
  assert.deepEqual(countStatuses(await runConcurrently(3, () => app.post(IMAGES))), { 201: 3 });
});
