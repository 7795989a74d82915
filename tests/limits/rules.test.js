// What a rule counts, whom it rejects, and how it reports that.
import assert from "node:assert/strict";
import { test } from "node:test";
import { countStatuses, runConcurrently, runPooled, waitUntil } from "../support/client.js";
import {
  assertRejection,
  createSharedEnvironment,
  DAY,
  getRemaining,
  HOUR,
  isReplay,
  MINUTE,
  SECOND,
} from "../support/environment.js";
import { createGate, respondWith } from "../support/origin.js";
import { collectStatuses, createRuleCaller, fromAddress, getLimits, replacePolicy } from "../support/rules.js";

const WINDOW_SECONDS = { second: 1, "10s": 10, minute: 60, "15m": 900, hour: 3600, "6h": 21_600, day: 86_400 };
const createRule = (path, fields) => ({ routes: [`ANY ${path}`], ...fields });
const rules = {
  ...Object.fromEntries(
    Object.keys(WINDOW_SECONDS).map((window) => [`w-${window}`, createRule(`/w/${window}`, { window, requests: 1 })]),
  ),
  wide: createRule("/overlap/**", { requests: 3 }),
  narrow: createRule("/overlap/narrow", { window: "hour", requests: 1, message: "One an hour" }),
  brief: createRule("/overlap/narrow", { window: "second", requests: 1 }),
  plans: createRule("/plans", { requests: { free: 2, pro: "unlimited" }, requests_field: "contract.limit" }),
  slots: createRule("/slots", { at_once: { free: 1, pro: 2 } }),
  "by-install": createRule("/install", { per: "install", requests: 1 }),
  "by-key": createRule("/key", { per: "key", requests: 1 }),
  "by-user": createRule("/user", { per: "user", requests: 1 }),
  "by-store-ip": createRule("/store-ip", { per: ["store", "ip"], requests: 1 }),
  "by-path": createRule("/projects/{id}", { per: "path.id", requests: 1 }),
  "by-pair": createRule("/pair", { per: ["user", "header.X-Model"], requests: 1 }),
  login: createRule("/login/**", { per: "ip", window: "15m", requests: 5 }),
  bucket: createRule("/bucket/**", { requests: 6, burst: 3, cost: { "GET /bucket/large": 3 } }),
  search: { routes: ["GET /search"], requests: 5 },
  exact: createRule("/exact", { requests: 40 }),
  priced: createRule("/priced/**", { requests: 25, cost: { "POST /priced/batch": 10, "GET /priced/status": 0 } }),
  tokens: createRule("/completions", { requests: 100, cost: { "POST /completions": 10 }, cost_header: "X-Cost" }),
  unpriced: createRule("/unpriced", { requests: 6, cost: { "ANY /unpriced": 0 }, cost_header: "X-Cost" }),
  "unpriced-bucket": createRule("/unpriced-bucket", {
    requests: 6,
    burst: 6,
    cost: { "ANY /unpriced-bucket": 0 },
    cost_header: "X-Cost",
  }),
  "ip-priced": createRule("/ip-priced", { per: "ip", requests: 4, cost: { "ANY /ip-priced": 2 } }),
  quota: createRule("/quota", { window: "month", requests: 2 }),
  trial: createRule("/trial", { requests: 1 }),
};
const limits = {
  rules,
  exempt_plans: ["internal"],
  shadow: ["trial"],
  ceiling: { requests: 900 },
  plans: { free: { requests: 500 }, pro: { requests: 800 } },
};
const environment = await createSharedEnvironment({
  policy: replacePolicy(limits, { passthrough: ["POST /login/password"] }),
  vars: { TEST_EVENTS: true },
});
const createCaller = (fields) => createRuleCaller(environment, fields);
const reportCost = (cost) => ({ origin: respondWith(200, "{}", { "x-cost": cost }) });

test("each window is aligned to the epoch, and reopens exactly at its end", async () => {
  for (const [window, seconds] of Object.entries(WINDOW_SECONDS)) {
    const [caller, path] = [createCaller(), `/w/${window}`];
    await environment.advanceToNextWindow(seconds * SECOND);
    await environment.advance(seconds * SECOND - 1);
    const { headers } = await caller.get(path);
    assert.ok(headers["ratelimit-policy"].endsWith(`"w-${window}";q=1;w=${seconds}`), headers["ratelimit-policy"]);
    const rejection = await caller.get(path);
    assertRejection(rejection, 429, "rate_limited", `Per-${window} API limit exceeded for w-${window}`);
    assert.equal(rejection.headers["retry-after"], "1");
    await environment.advance(1);
    assert.equal((await caller.get(path)).status, 200, window);
  }
});

test("a rejected request is counted by no rule or budget, and waits for the longest rule", async () => {
  await environment.advanceToNextWindow(HOUR);
  const caller = createCaller();
  const admitted = await caller.get("/overlap/narrow");
  assert.deepEqual(getRemaining(admitted), { ceiling: 899, store: 499, brief: 0, narrow: 0, wide: 2 });
  for (const rejection of [await caller.get("/overlap/narrow"), await caller.post("/overlap/narrow")]) {
    assertRejection(rejection, 429, "rate_limited", "One an hour");
    assert.deepEqual([rejection.headers["retry-after"], rejection.headers["x-ratelimit-remaining"]], ["3600", "0"]);
  }
  assert.deepEqual(getRemaining(await caller.get("/overlap/other")), { ceiling: 898, store: 498, wide: 1 });
  assert.equal(caller.seen.length, 2);
});

test("concurrent callers of a store get exactly a rule's limit", async () => {
  const callers = [undefined, "a", "b"].map((install_id) => createCaller({ store_id: "exact", install_id }));
  const responses = await runConcurrently(90, (index) => callers[index % 3].get("/exact"));
  assert.deepEqual(countStatuses(responses), { 200: 40, 429: 50 });
});

test("a limit comes from requests_field, else the plan, else the lowest plan", async () => {
  for (const [fields, admittedCount] of [
    [{ plan: "free" }, 2],
    [{ plan: "pro" }, 5],
    [{ plan: "unlisted" }, 2],
    [{ plan: undefined }, 2],
    [{ plan: "free", contract: { limit: 4 } }, 4],
    [{ plan: "pro", contract: { limit: 1 } }, 1],
    [{ plan: "free", contract: { limit: null } }, 2],
    [{ plan: "free", contract: { limit: "unlimited" } }, 5],
  ]) {
    const caller = createCaller(fields);
    await collectStatuses(5, () => caller.get("/plans"));
    assert.equal(caller.seen.length, admittedCount, JSON.stringify(fields));
  }
});

test("at_once limits concurrent requests by plan", async () => {
  for (const [plan, slotCount] of Object.entries({ free: 1, pro: 2 })) {
    const [caller, origin] = [createCaller({ plan }), createGate()];
    const running = runConcurrently(slotCount, () => caller.get("/slots", { origin }));
    await waitUntil(() => origin.waiting.length === slotCount);
    assertRejection(await caller.get("/slots"), 429, "too_many_concurrent", /slots/);
    origin.release(200);
    await running;
    await waitUntil(async () => (await caller.get("/slots")).status === 200);
  }
});

test("per install, key or user gives each value one counter in each store", async () => {
  for (const name of ["install", "key", "user"]) {
    const getStatus = async (store_id, value) =>
      (await createCaller({ store_id, [`${name}_id`]: value }).get(`/${name}`)).status;
    assert.deepEqual([await getStatus("a", "1"), await getStatus("a", "1")], [200, 429], name);
    assert.deepEqual([await getStatus("a", "2"), await getStatus("b", "1")], [200, 200], name);
  }
});

test("callers who lack the value share one counter", async () => {
  for (const path of ["/user", "/install", "/pair"]) {
    assert.deepEqual(await collectStatuses(2, () => createCaller({ store_id: "lacking" }).get(path)), [200, 429], path);
  }
});

test("a list in per counts each combination", async () => {
  const requests = ["u1 a", "u1 b", "u2 a", "u1 a"].map((text) => text.split(" "));
  const statuses = await collectStatuses(4, (index) => {
    const [user_id, model] = requests[index];
    return createCaller({ store_id: "pairs", user_id }).get("/pair", { headers: { "x-model": model } });
  });
  assert.deepEqual(statuses, [200, 200, 200, 429]);

  const [caller, otherStore] = [createCaller(), createCaller()];
  assert.deepEqual(await collectStatuses(2, () => caller.get("/store-ip", fromAddress("192.0.2.1"))), [200, 429]);
  assert.equal((await caller.get("/store-ip", fromAddress("192.0.2.2"))).status, 200);
  assert.equal((await otherStore.get("/store-ip", fromAddress("192.0.2.1"))).status, 200);
});

test("every spelling of a path value shares its counter", async () => {
  const caller = createCaller();
  assert.equal((await caller.get("/projects/alpha")).status, 200);
  for (const spelling of ["ALPHA", "%61lpha", "alpha/", "alpha.json", "alpha;v=1"]) {
    assert.equal((await caller.get(`/projects/${spelling}`)).status, 429, spelling);
  }
  assert.equal((await caller.get("/projects/beta")).status, 200);
});

test("path values that differ after a dot have separate counters, unless that is a format", async () => {
  const [caller, uuid] = [createCaller(), "123e4567-e89b-12d3-a456-426614174000"];
  const sendAll = (values) => collectStatuses(values.length, (index) => caller.get(`/projects/${values[index]}`));
  const distinct = ["john", "john.doe", "john.smith", "ann@example.com", "ann@example.org", "1.2", "1.3", "7", uuid];
  assert.deepEqual(await sendAll(distinct), Array(distinct.length).fill(200));
  const spellings = ["john.doe.json", "ann@example.com.XML", "1.2.json", "7.json", "7.any_thing-1", `${uuid}.v2`];
  assert.deepEqual(await sendAll(spellings), Array(spellings.length).fill(429));
});

test("HEAD meets the rules and the costs of GET", async () => {
  const caller = createCaller();
  assert.deepEqual(countStatuses(await runConcurrently(30, () => caller.send("HEAD", "/search"))), { 200: 5, 429: 25 });
  assert.equal((await caller.get("/search")).status, 429);
  assert.equal(getRemaining(await caller.send("HEAD", "/bucket/large")).bucket, 0);
  assert.equal(getRemaining(await caller.send("HEAD", "/priced/status")).priced, 25);
});

test("a lone ip rule counts exactly across stores, invalid tokens and passthrough routes", async () => {
  const [anonymous, address] = [environment.createAnonymousCaller(), fromAddress("192.0.2.7")];
  assert.equal((await createCaller().post("/login/token", address)).status, 201);
  assert.equal((await createCaller({ plan: "internal" }).post("/login/token", address)).status, 201);
  assert.equal((await environment.createCaller().post("/login/token", address)).status, 401);
  const responses = await runConcurrently(10, () => anonymous.post("/login/password", address));
  assert.deepEqual(countStatuses(responses), { 201: 2, 429: 8 });

  const lateCaller = createCaller();
  const rejection = await lateCaller.post("/login/token", address);
  assertRejection(rejection, 429, "rate_limited", /login/);
  assert.deepEqual([getRemaining(rejection), lateCaller.lookups.length], [{ login: 0 }, 0]);
  const admitted = await lateCaller.post("/login/token", fromAddress("192.0.2.8"));
  assert.deepEqual(getRemaining(admitted), { login: 4, ceiling: 899, store: 499 });
});

test("a flood that lone ip rules reject does not reach their object, and is admitted when the window ends", async () => {
  const [caller, address] = [createCaller(), fromAddress("192.0.2.9")];
  const sendRequest = (index) => caller.post(index % 2 ? "/login/password" : "/ip-priced", address);
  await collectStatuses(10, sendRequest);
  const cost = await environment.measureCost(async () =>
    assert.deepEqual(countStatuses(await runPooled(500, 4, sendRequest)), { 429: 500 }),
  );
  assert.ok(cost["Store.Admit"] <= 4, `${cost["Store.Admit"]} calls`);
  await environment.advanceToNextWindow(15 * MINUTE);
  assert.deepEqual(await collectStatuses(2, sendRequest), [201, 201]);
});

test("a lone ip rule counts an IPv6 /64 as one address", async () => {
  const logIn = (address) => environment.createAnonymousCaller().post("/login/password", fromAddress(address));
  assert.deepEqual(await collectStatuses(6, (index) => logIn(`2001:db8::${index}`)), [201, 201, 201, 201, 201, 429]);
  assert.equal((await logIn("2001:db8:0:1::1")).status, 201);
});

test("a token bucket admits its burst, refills steadily, and holds no more than its capacity", async () => {
  const caller = createCaller();
  const drainBucket = (count) => collectStatuses(count, () => caller.get("/bucket"));
  await environment.advance(55 * SECOND);
  assert.deepEqual(await drainBucket(4), [200, 200, 200, 429]);
  assert.equal((await caller.get("/bucket")).headers["retry-after"], "10");
  assert.equal((await caller.get("/bucket/large")).headers["retry-after"], "30");
  await environment.advance(10 * SECOND - 1);
  assert.deepEqual(await drainBucket(1), [429]);
  await environment.advance(1);
  assert.deepEqual(await drainBucket(2), [200, 429]);
  await environment.advance(HOUR);
  assert.deepEqual(countStatuses(await runConcurrently(10, () => caller.get("/bucket"))), { 200: 3, 429: 7 });
});

test("a request spends its route's cost, or nothing if that does not fit", async () => {
  const caller = createCaller();
  assert.deepEqual(await collectStatuses(3, () => caller.post("/priced/batch")), [201, 201, 429]);
  assert.equal(getRemaining(await caller.get("/priced/status")).priced, 5);
  assert.deepEqual(await collectStatuses(6, () => caller.get("/priced/item")), [200, 200, 200, 200, 200, 429]);
  assert.equal((await caller.get("/priced/status")).status, 200);
});

test("cost_header replaces the cost, unless it is missing or invalid", async () => {
  for (const [options, expectedCost] of [
    [reportCost("37"), 37],
    [reportCost("0"), 0],
    [reportCost("-5"), 10],
    [reportCost("many"), 10],
    [{}, 10],
  ]) {
    const caller = createCaller();
    await caller.post("/completions", options);
    assert.equal(getRemaining(await caller.get("/completions")).tokens, 100 - expectedCost - 1);
  }
});

test("a reported cost can overdraw a rule, and the next request is rejected", async () => {
  const caller = createCaller();
  assert.equal((await caller.get("/completions", reportCost("250"))).status, 200);
  assertRejection(await caller.get("/completions"), 429, "rate_limited", /tokens/);
  await environment.advance(MINUTE);
  assert.equal(getRemaining(await caller.get("/completions")).tokens, 99);
});

test("a full rule with reported costs rejects an estimate of 0", async () => {
  for (const path of ["/unpriced", "/unpriced-bucket"]) {
    const caller = createCaller();
    assert.deepEqual(await collectStatuses(3, () => caller.get(path, reportCost("4"))), [200, 200, 429], path);
    const wait = (await caller.get(path)).headers["retry-after"] * SECOND;
    await environment.advance(wait - SECOND);
    assert.equal((await caller.get(path)).status, 429);
    await environment.advance(SECOND);
    assert.equal((await caller.get(path)).status, 200);
  }
});

test("a cost report that is retried is applied once", async () => {
  const caller = createCaller();
  await environment.injectFault("Store.ReportCosts", "drop-response", 1);
  await environment.advanceUntilSettled(caller.post("/completions", reportCost("30")), 100);
  assert.equal(getRemaining(await caller.get("/completions")).tokens, 69);
});

test("a replay counts in a plain rule, but not in a month rule or one with a cost", async () => {
  for (const [path, options, rule, expectedRemaining] of [
    ["/exact", {}, "exact", 37],
    ["/priced/batch", {}, "priced", 14],
    ["/completions", reportCost("30"), "tokens", 69],
    ["/quota", {}, "quota", 0],
  ]) {
    const caller = createCaller();
    await caller.post(path, { key: "a", ...options });
    assert.ok(isReplay(await caller.post(path, { key: "a", ...options })));
    const response = await caller.get(path);
    assert.deepEqual([response.status, getRemaining(response)[rule]], [200, expectedRemaining], rule);
  }
});

test("a full month rule gives 402, still replays, and leaves a rejected key free", async () => {
  const caller = createCaller();
  assert.deepEqual(await collectStatuses(2, (index) => caller.post("/quota", { key: `k${index}` })), [201, 201]);
  assertRejection(await caller.post("/quota", { key: "late" }), 402, "quota_exceeded", /quota/);
  assert.ok(isReplay(await caller.post("/quota", { key: "k0" })));
  await environment.advance(31 * DAY);
  const retry = await caller.post("/quota", { key: "late" });
  assert.deepEqual([retry.status, isReplay(retry)], [201, false]);
});

test("a month starts on the store's billing day, or on the last day of a shorter month", async () => {
  for (const [billing_day, start, end] of [
    [undefined, "2041-01-01", "2041-02-01"],
    [15, "2041-02-15", "2041-03-15"],
    [31, "2042-01-31", "2042-02-28"],
    [31, "2042-02-28", "2042-03-31"],
  ]) {
    const caller = createCaller({ billing_day });
    await environment.setClock(Date.parse(start));
    assert.deepEqual(await collectStatuses(3, () => caller.get("/quota")), [200, 200, 402]);
    await environment.setClock(Date.parse(end) - 1);
    assert.equal((await caller.get("/quota")).status, 402, end);
    await environment.advance(1);
    assert.equal((await caller.get("/quota")).status, 200, end);
  }
});

test("an exempt caller meets no limit of its store and spends none, but its writes are recorded", async () => {
  const [internal, customer] = ["internal", "free"].map((plan) => createCaller({ store_id: "shared", plan }));
  assert.deepEqual(await collectStatuses(3, () => internal.get("/plans")), [200, 200, 200]);
  assert.deepEqual(getRemaining(await customer.get("/plans")), { ceiling: 899, store: 499, plans: 1 });
  assert.deepEqual(await collectStatuses(2, () => customer.get("/plans")), [200, 429]);
  const response = await internal.post("/plans", { key: "a" });
  assert.deepEqual([response.status, getLimits(response)], [201, {}]);
  assert.ok(isReplay(await internal.post("/plans", { key: "a" })));
});

test("a shadow rule rejects nothing, and events name the rule that rejected or would have", async () => {
  const caller = createCaller();
  const getOutcome = async ({ headers }) => {
    const { events } = await environment.sendControl();
    return events.find(({ blobs }) => blobs[0] === headers["x-request-id"]).blobs.slice(5, 8);
  };
  assert.equal((await caller.get("/trial")).headers["x-ratelimit-shadow"], undefined);
  const shadowed = await caller.get("/trial");
  assert.deepEqual([shadowed.status, shadowed.headers["x-ratelimit-shadow"]], [200, "trial"]);
  assert.deepEqual(await getOutcome(shadowed), ["would_refuse", "trial", ""]);
  await caller.get("/key");
  assert.deepEqual(await getOutcome(await caller.get("/key")), ["refused", "by-key", "rate_limited"]);
});
