// The list of stores and the counts of rejections, over several isolates.
import assert from "node:assert/strict";
import { test } from "node:test";
import { createAdminClient, formatTimestamp, waitForValue } from "../support/admin.js";
import { countStatuses, runPooled, withTimeout } from "../support/client.js";
import { assertRejection, createSharedEnvironment, DAY, HOUR, isReplay, SECOND } from "../support/environment.js";

const environment = await createSharedEnvironment({
  isolateCount: 3,
  policy: (policy) => Object.assign(policy, { usage_path: "/v1/usage" }),
});
const admin = createAdminClient(environment);
const listStores = async (search) => (await admin.read(`/stores?search=${encodeURIComponent(search)}`)).stores;
const listIds = async (search) => (await listStores(search)).map(({ id }) => id);
const listCounts = async (search) => (await listStores(search)).map(({ admitted, refused }) => [admitted, refused]);
const readFromAll = (caller, count) => runPooled(count, 6, (index) => caller.get("/v1/orders", { isolate: index % 3 }));

/** Waits for the isolates to report their cached rejections and return their leases. */
async function waitForCounts(store, admitted, refused) {
  await environment.advance(SECOND);
  const sumLastHour = async () => {
    const { last_hour } = await admin.read(`/stores/${store}/usage`);
    return ["admitted", "refused"].map((name) => last_hour.reduce((sum, minute) => sum + minute[name], 0));
  };
  await waitForValue(sumLastHour, [admitted, refused]);
}

test("stores are listed most refused first, then by id, once each across pages", async () => {
  const rejectionCounts = { a: 0, b: 10, c: 2, d: 0, e: 9, f: 2, g: 0 };
  const ids = Object.keys(rejectionCounts).map((name) => `order-${name}`);
  for (const [index, count] of Object.values(rejectionCounts).entries()) {
    const key = environment.createMerchant({ store: ids[index] });
    await admin.patch(`/stores/${key.store}/limits`, { requests_per_minute: 1 });
    await readFromAll(key, 1 + count);
    await waitForCounts(key.store, 1, count);
  }
  await admin.publishStores(...ids);
  const pages = await admin.readPages("/stores?search=order-&limit=3", "stores");
  assert.deepEqual(
    pages.map((page) => page.map(({ id, refused }) => `${id.at(-1)}${refused}`).join(" ")),
    ["b10 e9 c2", "f2 a0 d0", "g0"],
  );
  assert.equal((await admin.read("/stores?search=order-&limit=7")).cursor, null);
});

test("search matches a part of the id as it is written, in any letter case", async () => {
  for (const store of ["Café Nour", "متجر", "50%_off", "x/20"]) await environment.createMerchant({ store }).get();
  await admin.publishStores("Caf%C3%A9%20Nour", "%D9%85%D8%AA%D8%AC%D8%B1", "50%25_off", "x%2F20");
  for (const [search, expected] of [
    ["CAFÉ n", ["Café Nour"]],
    ["تج", ["متجر"]],
    ["%", ["50%_off"]],
    ["_", ["50%_off"]],
    ["20", ["x/20"]],
    ["d8", []],
  ]) {
    await waitForValue(() => listIds(search), expected);
  }
});

test("an invalid limit or cursor gets 400", async () => {
  for (const query of ["limit=0", "limit=1001", "limit=abc", "cursor=%21"]) {
    assertRejection(await environment.sendAdmin("GET", `/stores?${query}`), 400, "bad_request", /limit|cursor/);
  }
});

test("a store's last request is listed within a minute, across a restart, and for a day", async () => {
  const key = environment.createMerchant({ store: "fresh" });
  await key.get();
  await environment.advance(2 * SECOND);
  await key.get();
  const expected = [{ id: "fresh", admitted: 2, refused: 0, last_seen_at: formatTimestamp(environment.now) }];
  await environment.restart();
  await admin.publishStores("fresh");
  assert.deepEqual(await listStores("fresh"), expected);
  await environment.advance(23 * HOUR - 30 * 60 * SECOND);
  assert.deepEqual(await listStores("fresh"), expected);
  await environment.advance(2 * HOUR);
  assert.deepEqual(await listStores("fresh"), []);
});

test("a store that was only read or edited is neither listed nor known", async () => {
  await admin.patch("/stores/unseen/limits", { requests_per_minute: 5 });
  await admin.publishStores("unseen");
  const { known, last_seen_at } = await admin.read("/stores/unseen/usage");
  assert.deepEqual([await listIds("unseen"), known, last_seen_at], [[], false, null]);
});

test("rejections by an install's own window are counted exactly, cached ones included", async () => {
  const app = environment.createInstall({ store: "looping" });
  const at = formatTimestamp(environment.now);
  const cost = await environment.measureCost(async () => {
    assert.deepEqual(countStatuses(await readFromAll(app, 300)), { 200: 120, 429: 180 });
    assert.deepEqual(countStatuses(await runPooled(20, 4, () => app.post())), { 429: 20 });
  });
  assert.ok(cost["Store.Admit"] < 200);
  await waitForCounts("looping", 120, 200);
  await admin.publishStores("looping");
  assert.deepEqual(await listCounts("looping"), [[120, 200]]);
  const { rejections, known } = await admin.read(`/stores/looping/installs/${app.install}/usage`);
  assert.deepEqual(
    [known, rejections.map(({ install, budget, count, first_at }) => [install, budget, count, first_at])],
    [true, [[`${app.install}`, "install", 200, at]]],
  );
});

test("a limited caller stays listed by budget for a day, however many healthy ones follow", async () => {
  const key = environment.createMerchant({ store: "crowded" });
  await admin.patch("/stores/crowded/limits", { rules: { courier: 1 } });
  await runPooled(3, 1, () => key.post("/v1/shipping/rates/sync"));
  await runPooled(150, 8, () => environment.createInstall({ store: "crowded" }).get());
  const listRejections = async () =>
    (await admin.read("/stores/crowded/usage")).rejections.map(({ key_id, budget, count }) => [key_id, budget, count]);
  await environment.advance(DAY - SECOND);
  assert.deepEqual(await listRejections(), [[key.keyId, "courier", 2]]);
  await environment.advance(SECOND);
  assert.deepEqual(await listRejections(), []);
});

test("a store's gauge shows the limit of the plan that is being rejected", async () => {
  const key = environment.createMerchant({ plan: "pro" });
  assert.deepEqual(countStatuses(await readFromAll(key, 301)), { 200: 300, 429: 1 });
  assert.equal((await environment.createInstall({ store: key.store }).get()).status, 200);
  const { budgets } = await admin.read(`/stores/${key.store}/usage`);
  assert.deepEqual(budgets[1], { name: "store", used: 301, limit: 300, shadow: false });
});

test("a list fails with 503 if one shard does, and is never partial", async () => {
  for (const [path, call] of [
    ["/stores", "ListStores"],
    ["/overrides", "ListOverrides"],
    ["/audit", "ListAudit"],
    ["/usage", "ListUsage"],
    ["/usage?format=csv", "ListMeteredRules"],
  ]) {
    await environment.injectFault(`Directory.${call}`, "reject", 1);
    assertRejection(await environment.sendAdmin("GET", path), 503, "server_error");
  }
});

test("no request waits for a directory that hangs", async () => {
  const app = environment.createInstall({ store: "unpublished" });
  await environment.injectFault("Directory.Publish", "reject");
  await admin.patch("/stores/unpublished/limits", { requests_per_minute: 500 });
  await environment.injectFault("Directory.Publish", "hang");
  await environment.advance(HOUR);
  const sendRequests = async () => {
    assert.equal((await app.get()).status, 200);
    await environment.waitForFault();
    assert.deepEqual(countStatuses(await readFromAll(app, 12)), { 200: 12 });
    assert.equal((await app.postOrder("a")).status, 201);
    assert.ok(isReplay(await app.postOrder("a")));
    assert.equal((await app.get("/v1/usage")).status, 200);
  };
  await withTimeout(sendRequests());
});
