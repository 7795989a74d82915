// The usage history: each forwarded request is in exactly one month.
import assert from "node:assert/strict";
import { test } from "node:test";
import { createAdminClient, DIRECTORY_SHARDS, waitForValue } from "../support/admin.js";
import { allowConnectionReset, countStatuses, runPooled, waitUntil } from "../support/client.js";
import {
  assertRejection,
  createEnvironment,
  createSharedEnvironment,
  DAY,
  MINUTE,
  SECOND,
} from "../support/environment.js";
import { createGate, respondWith } from "../support/origin.js";
import { collectStatuses, createRuleCaller, replacePolicy } from "../support/rules.js";

const policy = replacePolicy({
  exempt_plans: ["internal"],
  rules: {
    rate: { requests: 200 },
    credits: { routes: ["POST /batch", "GET /report"], requests: 1000, cost: { "POST /batch": 10 } },
    tokens: { routes: ["POST /chat"], requests: 1000, cost_header: "X-Cost" },
  },
});
const environment = await createSharedEnvironment({ policy, isolateCount: 3 });
const admin = createAdminClient(environment);
const createCaller = (fields) => createRuleCaller(environment, fields);

/** Moves to the start of the next year. Returns the instants and the names of that year's months, from 1. */
async function startYear() {
  const year = new Date(environment.now).getUTCFullYear() + 1;
  await environment.setClock(Date.UTC(year, 0, 1));
  const getInstant = (month, day = 1) => Date.UTC(year, month - 1, day);
  return { getInstant, getName: (month) => new Date(getInstant(month)).toISOString().slice(0, 7) };
}

async function readUsage({ storeId }, month = "") {
  const rows = (await admin.readPages(`/usage?month=${month}`, "stores")).flat();
  return rows.find(({ id }) => id === storeId);
}

const readRequests = (caller, months) =>
  Promise.all(months.map(async (month) => (await readUsage(caller, month))?.requests));

/** The requests are too far apart for a lease or a preallocated count. */
async function sendSparsely(caller, count) {
  for (let index = 0; index < count; index++) {
    await environment.advance(2 * SECOND);
    assert.equal((await caller.get()).status, 200);
  }
}

test("a store that goes idle keeps its month for 13 months, after its own object is empty", async () => {
  const [caller, { getInstant, getName }] = [createCaller(), await startYear()];
  await sendSparsely(caller, 3);
  await environment.restart();
  const runAlarmsAt = async (instant) => {
    await environment.setClock(instant);
    for (const name of [caller.storeObject, ...DIRECTORY_SHARDS]) await environment.triggerDueAlarms(name);
  };
  for (const month of [2, 3, 4, 15]) await runAlarmsAt(getInstant(month));
  assert.equal((await environment.callObject(caller.storeObject, "inspect")).state, undefined);
  assert.deepEqual(await readRequests(caller, [0, 1, 2].map(getName)), [undefined, 3, undefined]);
  await runAlarmsAt(getInstant(16, 20));
  assert.equal(await readUsage(caller, getName(1)), undefined);
});

test("leased requests on three isolates are split exactly at the month's end", async () => {
  const [caller, { getInstant, getName }] = [createCaller(), await startYear()];
  const readFromAll = (count) => runPooled(count, 6, (index) => caller.get("/orders", { isolate: index % 3 }));
  await environment.setClock(getInstant(2) - 1);
  const cost = await environment.measureCost(() => readFromAll(70));
  assert.ok(cost["Store.Lease"] > 0);
  await environment.advance(1);
  assert.deepEqual(countStatuses(await readFromAll(230)), { 200: 200, 429: 30 });
  await environment.advance(2 * SECOND);
  await waitForValue(async () => (await admin.read(`/stores/${caller.storeId}/usage`)).month.used, 200);
  await admin.publishStores(caller.storeId);
  assert.deepEqual(await readRequests(caller, [1, 2].map(getName)), [70, 200]);
  assert.equal(caller.seen.length, 270);
});

test("a billing month is named for the month in which it starts", async () => {
  const [caller, { getInstant, getName }] = [createCaller({ billing_day: 31 }), await startYear()];
  for (const instant of [getInstant(1, 31) - 1, getInstant(1, 31), getInstant(2, 27), getInstant(3, 1)]) {
    await environment.setClock(instant);
    await caller.get();
  }
  await admin.publishStores(caller.storeId);
  await waitForValue(() => readRequests(caller, [0, 1, 2, 3].map(getName)), [1, 2, 1, undefined]);
});

test("a changed billing day loses no request", async () => {
  const [caller, { getInstant, getName }] = [createCaller(), await startYear()];
  await sendSparsely(caller, 3);
  await environment.setClock(getInstant(2, 10));
  await sendSparsely(caller, 1);
  const moved = createCaller({ store_id: caller.storeId, billing_day: 20 });
  await sendSparsely(moved, 2);
  await environment.setClock(getInstant(2, 20));
  await sendSparsely(moved, 1);
  await admin.publishStores(caller.storeId);
  await waitForValue(() => readRequests(caller, [1, 2].map(getName)), [5, 2]);
});

test("replays, invalid requests and exempt plans are not counted, and the origin's errors are", async () => {
  const caller = createCaller();
  const postBatch = (options) => caller.post("/batch", { key: "a", isolate: 1, ...options });
  assert.deepEqual(new Set(await collectStatuses(12, () => postBatch())), new Set([201]));
  assert.equal((await postBatch({ body: "other" })).status, 422);
  assert.equal((await postBatch({ key: "not a key" })).status, 400);
  assert.equal((await caller.get("/report", { origin: respondWith(500) })).status, 500);
  assert.equal((await createCaller({ store_id: caller.storeId, plan: "internal" }).get("/report")).status, 200);
  await environment.advance(2 * SECOND);
  await waitForValue(async () => (await admin.read(`/stores/${caller.storeId}/usage`)).month.used, 2);
  await admin.publishStores(caller.storeId);
  assert.deepEqual(await readUsage(caller), { id: caller.storeId, requests: 2, costs: { credits: 11 } });
});

test("a cost that the origin reports after the month's end stays in its request's month", async () => {
  const [caller, { getInstant, getName }, origin] = [createCaller(), await startYear(), createGate()];
  await environment.setClock(getInstant(2) - SECOND);
  const pending = caller.post("/chat", { origin });
  await waitUntil(() => origin.waiting.length === 1);
  await environment.advance(2 * SECOND);
  respondWith(200, "", { "x-cost": "75" })(origin.waiting[0]);
  await pending;
  await admin.publishStores(caller.storeId);
  assert.deepEqual(await readUsage(caller, getName(1)), { id: caller.storeId, requests: 1, costs: { tokens: 75 } });
  assert.equal(await readUsage(caller, getName(2)), undefined);
});

test("a correction sets the current billing month alone, and resetting a window changes none", async () => {
  const [caller, { getInstant, getName }] = [createCaller({ billing_day: 15 }), await startYear()];
  await sendSparsely(caller, 2);
  await environment.setClock(getInstant(1, 20));
  await sendSparsely(caller, 3);
  await environment.setClock(getInstant(2, 10));
  await admin.call("PUT", `/stores/${caller.storeId}/month`, { used: 1 });
  assert.deepEqual(await readRequests(caller, [0, 1, 2].map(getName)), [2, 1, undefined]);
  await admin.call("DELETE", `/stores/${caller.storeId}/window`);
  await sendSparsely(caller, 1);
  await admin.publishStores(caller.storeId);
  await waitForValue(() => readRequests(caller, [0, 1, 2].map(getName)), [2, 2, undefined]);
});

test("a month reaches the directory after an outage that outlasts the store's own retention", async () => {
  const [caller, { getInstant, getName }] = [createCaller(), await startYear()];
  await environment.injectFault("Directory.Publish", "reject");
  await sendSparsely(caller, 3);
  for (const month of [2, 4, 5]) {
    await environment.setClock(getInstant(month));
    await environment.triggerDueAlarms(caller.storeObject);
  }
  assert.equal(await readUsage(caller, getName(1)), undefined);
  await environment.restart();
  await admin.publishStores(caller.storeId);
  assert.deepEqual(await readRequests(caller, [getName(1)]), [3]);
});

test("a month is published after a crash during its publication", async () => {
  const caller = createCaller();
  await environment.injectFault("Directory.Publish", "hang");
  await caller.get();
  await environment.waitForFault();
  await environment.restart();
  await environment.advance(DAY / 8 - MINUTE);
  await admin.publishStores(caller.storeId);
  assert.equal((await readUsage(caller)).requests, 1);
});

test("an invalid month or format gets 400, and a month without usage is empty", async () => {
  for (const query of ["month=2040-13", "month=2040-1", "month=2040-01-01", "month=march", "format=xlsx"]) {
    assertRejection(await environment.sendAdmin("GET", `/usage?${query}`), 400, "bad_request", /month|format/);
  }
  assert.deepEqual(await admin.read("/usage?month=2001-01"), { month: "2001-01", stores: [], cursor: null });
  const { text } = await environment.sendAdmin("GET", "/usage?month=2001-01", undefined, { accept: "text/csv" });
  assert.equal(text, "month,store,requests\r\n");
});

test("the CSV has every store and cost of the JSON pages, and a failure truncates it visibly", async (t) => {
  const fresh = await createEnvironment(t, { policy });
  const { readPages } = createAdminClient(fresh);
  const ids = Array.from({ length: 20 }, (_, index) => `shop-${10 + index}`);
  for (const id of ids) await createRuleCaller(fresh, { store_id: id }).post(id === "shop-10" ? "/batch" : "/orders");
  await createAdminClient(fresh).publishStores(...ids);
  await waitForValue(async () => (await readPages("/usage?limit=7", "stores")).flat().map(({ id }) => id), ids);
  await fresh.redeploy(({ limits }) => delete limits.rules.credits);

  const { text, headers } = await fresh.sendAdmin("GET", "/usage?format=csv&limit=1");
  assert.equal(headers["content-disposition"], 'attachment; filename="usage-2040-01.csv"');
  const [header, ...rows] = text.trimEnd().split("\r\n");
  assert.equal(header, "month,store,requests,cost_credits");
  assert.deepEqual(
    rows.sort(),
    ids.map((id) => `2040-01,"${id}",1,${id === "shop-10" ? 10 : 0}`),
  );

  await fresh.injectFault("Directory.ListUsage", "reject");
  const failing = allowConnectionReset(fresh.sendAdmin("GET", "/usage?format=csv"));
  assert.equal((await fresh.advanceUntilSettled(failing, 2 * SECOND)).complete, false);
});

test("an id that a spreadsheet would evaluate or convert has a leading apostrophe in the CSV", async () => {
  const formulas = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "＝1", "'quoted", "#N/A"];
  const numbers = ["007", "1e5", "1.50", "1,000", "5%", "$5", "(5)", "123456789012", "1234567890123456789", "٤٢"];
  const others = ["1-2", "1/2", "12:30", "2040-01-02", "MAR1", "Sept-2", "june 2040", "TRUE", "false"];
  const escapedIds = [...formulas, ...numbers, ...others];
  const plainIds = ["0", "42", "12345678901", "org_7", "market-1", "متجر", 'a,"b"', "a\nb"];
  await startYear();
  for (const id of [...escapedIds, ...plainIds]) await createCaller({ store_id: id }).get();
  const readCells = async () => {
    const { text } = await environment.sendAdmin("GET", "/usage?format=csv");
    return [...text.matchAll(/,"((?:[^"]|"")*)",1\r\n/g)].map(([, cell]) => cell.replaceAll('""', '"')).sort();
  };
  await waitForValue(readCells, [...escapedIds.map((id) => `'${id}`), ...plainIds].sort());
});

test("a late publication does not replace a newer one, even one that changed nothing", async (t) => {
  const environment = await createEnvironment(t);
  const publish = (offset, totalsByMonth) =>
    environment.callObject("directory/0", "sendCall", "Publish", {
      store_id: "s",
      published_at: environment.now + offset,
      months: Object.entries(totalsByMonth).map(([month, total]) => ({
        month,
        totals: { month: total },
        last_seen_at: 0,
        hours: [],
      })),
      overrides: [],
      audit_entries: [],
    });
  const readTotal = async () => (await environment.sendAdmin("GET", "/usage?month=2039-11")).json.stores[0].requests;
  await publish(1, { "2039-11": 5 });
  for (const [offset, laterMonths] of [
    [10, {}],
    [20, { "2039-12": 1 }],
    [30, { "2040-01": 1 }],
  ]) {
    await publish(offset, { "2039-11": 5, ...laterMonths });
    await publish(offset - 1, { "2039-11": 9 });
    assert.equal(await readTotal(), 5, `at ${offset}`);
  }
  await publish(40, { "2039-11": 6, "2040-01": 1 });
  assert.equal(await readTotal(), 6);
});
