// The admin API. Every call here is also validated against docs/openapi.json.
import assert from "node:assert/strict";
import { test } from "node:test";
import { runPooled, send, waitUntil } from "../support/client.js";
import {
  assertRejection,
  createEnvironment,
  createSharedEnvironment,
  DAY,
  getRemaining,
  HOUR,
  isReplay,
  MINUTE,
  SECOND,
} from "../support/environment.js";
import { assertMatchesOpenApi, findOperation, OPERATIONS } from "../support/openapi.js";
import { createGate, respondWith } from "../support/origin.js";

const READ_ONLY_TOKEN = "read-only-token-of-the-tests";
const environment = await createSharedEnvironment({
  vars: { ADMIN_TOKENS: `viewer:read:${READ_ONLY_TOKEN}` },
  policy: ({ idempotency }) => Object.assign(idempotency, { at_most_once: ["POST /v1/payments"] }),
});
const coveredResponses = new Set();
const pendingScenarios = new Set();

/** Defines a test. If a name filter skips it, the coverage test runs `runScenario` itself. */
function defineScenario(title, runScenario) {
  pendingScenarios.add(runScenario);
  test(title, (t) => {
    pendingScenarios.delete(runScenario);
    return runScenario(t);
  });
}

async function callAdmin(method, path, body, { headers, targetEnvironment = environment } = {}) {
  const response = await targetEnvironment.sendAdmin(method, path, body, headers);
  coveredResponses.add(assertMatchesOpenApi(method, path, body, response));
  return response;
}

const readAdmin = async (path) => (await callAdmin("GET", path)).json;
const formatTimestamp = (at) => new Date(at).toISOString().replace(".000", "");
const formatUsage = (budgets) => Object.fromEntries(budgets.map(({ name, used, limit }) => [name, `${used}/${limit}`]));
const getStorePath = ({ store }) => `/stores/${store}`;
const getInstallPath = (app) => `${getStorePath(app)}/installs/${app.install}`;
const getRecordsPath = (caller) =>
  `${caller.install ? getInstallPath(caller) : getStorePath(caller)}/keys/${caller.keyId}/records`;
const createInstallAndMerchant = () => [environment.createInstall(), environment.createMerchant()];

defineScenario(
  "usage shows a store's budgets, slots and month and an install's budget, and spends nothing",
  async () => {
    const [app, origin] = [environment.createInstall(), createGate()];
    await app.get("/api/v1/orders");
    const upload = app.post("/v1/products/1/images", { origin });
    await waitUntil(() => origin.waiting.length === 1);

    let usage;
    const cost = await environment.measureCost(async () => {
      await runPooled(5, 1, () => readAdmin(`${getInstallPath(app)}/usage`));
      [usage] = await runPooled(5, 1, () => readAdmin(`${getStorePath(app)}/usage`));
    });
    assert.equal(cost["Install.rows"] + cost["Store.rows"], 0);
    const idle = { courier: "0/6", "home-sections": "0/30" };
    assert.deepEqual(formatUsage(usage.budgets), {
      ceiling: "1/600",
      store: "2/600",
      "product-images": "1/10",
      ...idle,
    });
    assert.deepEqual(formatUsage(usage.slots), { "product-images": "1/3", courier: "0/2", "home-sections": "0/5" });
    assert.deepEqual(usage.month, { used: 2, quota: null, resets_at: "2040-02-01T00:00:00Z" });
    assert.equal(usage.resets_at, formatTimestamp(environment.now + MINUTE));
    assert.deepEqual(formatUsage((await readAdmin(`${getInstallPath(app)}/usage`)).budgets), { install: "2/120" });

    origin.release();
    await upload;
    assert.deepEqual(getRemaining(await app.get()), { install: 117, ceiling: 598, store: 597 });
  },
);

defineScenario("reading a store or an install that nobody has used stores nothing", async () => {
  const app = environment.createInstall();
  assert.equal((await readAdmin(`${getStorePath(app)}/usage`)).month.used, 0);
  assert.equal((await readAdmin(`${getInstallPath(app)}/usage`)).budgets[0].used, 0);
  assertRejection(await callAdmin("GET", `${getRecordsPath(app)}/k`), 404, "not_found");
  for (const object of [app.object, `store/${app.store}`]) {
    assert.deepEqual(await environment.callObject(object, "inspect"), { tables: [], alarm: null });
  }
});

defineScenario("usage has each minute of the last hour, and the installs active in it", async () => {
  const early = environment.createInstall();
  const [late, start] = [environment.createInstall({ store: early.store, install: "a/b ج" }), environment.now];
  await callAdmin("PUT", `${getStorePath(early)}/limits`, { requests_per_minute: 2 });
  await runPooled(5, 1, () => early.get());
  await environment.advance(59 * MINUTE);
  await late.get();

  const { last_hour, installs } = await readAdmin(`${getStorePath(early)}/usage`);
  assert.equal(last_hour.length, 60);
  assert.deepEqual(
    last_hour.filter(({ admitted }) => admitted > 0),
    [
      { at: formatTimestamp(start), admitted: 2, refused: 3 },
      { at: formatTimestamp(environment.now), admitted: 1, refused: 0 },
    ],
  );
  assert.deepEqual(installs, [
    { id: "a/b ج", seen_at: formatTimestamp(environment.now) },
    { id: `${early.install}`, seen_at: formatTimestamp(start) },
  ]);
  await environment.advance(HOUR);
  assert.deepEqual((await readAdmin(`${getStorePath(early)}/usage`)).installs, []);
});

defineScenario(
  "an install's override applies to it alone, outlasts a restart and a day, and can be cleared",
  async () => {
    const app = environment.createInstall();
    const [neighbour, path] = [environment.createInstall({ store: app.store }), `${getInstallPath(app)}/limits`];
    await runPooled(121, 8, () => app.get());
    await callAdmin("PUT", path, { requests_per_minute: 200 });
    assert.equal(getRemaining(await app.get()).install, 79);
    assert.equal(getRemaining(await neighbour.get()).install, 119);

    await environment.advance(2 * DAY);
    await environment.triggerDueAlarms(app.object);
    await environment.restart();
    assert.deepEqual(await readAdmin(path), { requests_per_minute: 200 });
    assert.deepEqual((await callAdmin("DELETE", path)).json, { requests_per_minute: null });
    assert.equal(getRemaining(await app.get()).install, 119);
  },
);

defineScenario("a store's overrides show in its usage until they are cleared", async () => {
  const [store, limits] = [
    getStorePath(environment.createInstall()),
    { requests_per_minute: 9, requests_per_month: 99 },
  ];
  await callAdmin("PUT", `${store}/limits`, limits);
  const { budgets, month, overrides } = await readAdmin(`${store}/usage`);
  assert.deepEqual([formatUsage(budgets).store, month.quota, overrides], ["0/9", 99, limits]);
  await callAdmin("DELETE", `${store}/limits`);
  assert.deepEqual(Object.values(await readAdmin(`${store}/limits`)), [null, null]);
});

defineScenario(
  "resetting a window lets a rejected caller continue, even after a restart, and leaves the month",
  async () => {
    const app = environment.createInstall();
    await runPooled(121, 8, () => app.get());
    assert.equal((await callAdmin("DELETE", `${getInstallPath(app)}/window`)).json.budgets[0].used, 0);
    assert.equal(getRemaining(await app.post("/v1/shipping/rates/sync")).install, 119);

    assert.equal((await callAdmin("DELETE", `${getStorePath(app)}/window`)).json.month.used, 121);
    await environment.restart();
    const { ceiling, store, courier } = getRemaining(await app.post("/v1/shipping/rates/sync"));
    assert.deepEqual([ceiling, store, courier], [599, 599, 5]);
  },
);

defineScenario("a month's count can be corrected, either way", async () => {
  const app = environment.createInstall();
  await callAdmin("PUT", `${getStorePath(app)}/limits`, { requests_per_month: 1000 });
  await callAdmin("PUT", `${getStorePath(app)}/month`, { used: 999 });
  assert.equal((await app.get()).status, 200);
  assertRejection(await app.get(), 402, "quota_exceeded");
  assert.equal((await callAdmin("PUT", `${getStorePath(app)}/month`, { used: 0 })).json.month.used, 0);
  assert.equal((await app.get()).status, 200);
});

defineScenario("an unknown field or an impossible value gets 400 that names it", async () => {
  const app = environment.createInstall();
  for (const [path, body, cause] of [
    [`${getStorePath(app)}/month`, { count: 5 }, /Unknown field count; use used/],
    [`${getStorePath(app)}/month`, { used: -1 }, /used must be a whole number from 0/],
    [`${getStorePath(app)}/month`, {}, /used is required/],
    [`${getStorePath(app)}/limits`, { requests_per_month: 0 }, /requests_per_month must be/],
    [`${getInstallPath(app)}/limits`, { requests_per_month: 5 }, /Unknown field requests_per_month/],
    [`${getInstallPath(app)}/limits`, { requests_per_minute: "5" }, /requests_per_minute must be/],
  ]) {
    assertRejection(await callAdmin("PUT", path, body), 400, "bad_request", cause);
  }
  assertRejection(await callAdmin("GET", `/stores/${"x".repeat(257)}/usage`), 400, "bad_request", /1 to 256 bytes/);
});

defineScenario("a key is looked up as running and then as answered, never with its body or query", async () => {
  for (const caller of createInstallAndMerchant()) {
    const [origin, path] = [createGate(), `${getRecordsPath(caller)}/a:b`];
    const first = caller.post("/api/v1/orders?q=private", { key: "a:b", body: "private", origin });
    await waitUntil(() => origin.waiting.length === 1);
    const known = { method: "POST", path: "/orders", request_id: caller.seen[0].headers["x-request-id"] };
    const running = { state: "running", status: null, expires_at: formatTimestamp(environment.now + 115 * SECOND) };
    assert.deepEqual(await readAdmin(path), { ...known, ...running });
    assertRejection(await callAdmin("POST", `${path}/release`), 409, "conflict");

    origin.release(201, "private");
    await first;
    const completed = { state: "answered", status: 201, expires_at: formatTimestamp(environment.now + DAY) };
    assert.deepEqual(await readAdmin(path), { ...known, ...completed });
    assertRejection(await callAdmin("POST", `${path}/release`), 409, "conflict");
    assert.ok(isReplay(await caller.post("/v1/orders", { key: "a:b", body: "private" })));

    await environment.advance(DAY);
    assertRejection(await callAdmin("GET", path), 404, "not_found");
  }
});

defineScenario("a key whose outcome is unknown runs again once it is released", async () => {
  for (const caller of createInstallAndMerchant()) {
    const [postPayment, path] = [
      (origin) => caller.post("/v1/payments", { key: "k", origin }),
      `${getRecordsPath(caller)}/k`,
    ];
    await postPayment((response) => response.destroy());
    assert.equal((await readAdmin(path)).state, "outcome_unknown");
    assert.equal((await postPayment()).status, 409);
    assert.equal((await callAdmin("POST", `${path}/release`)).status, 200);
    assertRejection(await callAdmin("POST", `${path}/release`), 404, "not_found");
    assert.equal((await postPayment()).status, 201);
  }
});

defineScenario("a deleted key runs again, and other keys still replay", async () => {
  for (const caller of createInstallAndMerchant()) {
    await Promise.all([caller.postOrder("a"), caller.postOrder("b")]);
    assert.equal((await callAdmin("DELETE", `${getRecordsPath(caller)}/a`)).json.state, "answered");
    assertRejection(await callAdmin("DELETE", `${getRecordsPath(caller)}/a`), 404, "not_found");
    assert.deepEqual([isReplay(await caller.postOrder("a")), isReplay(await caller.postOrder("b"))], [false, true]);
  }
});

defineScenario("erasing removes every record of one install or merchant key, and leaves its counts", async () => {
  for (const caller of createInstallAndMerchant()) {
    const neighbour = environment.createInstall({ store: caller.store });
    await Promise.all([
      caller.postOrder("a"),
      caller.postOrder("b", { origin: respondWith(201, "x".repeat(600_000)) }),
    ]);
    await neighbour.postOrder("a");
    const path = caller.install ? `${getInstallPath(caller)}/records` : getRecordsPath(caller);
    assert.deepEqual((await callAdmin("DELETE", path)).json, { erased: true });

    const { tables } = await environment.callObject(caller.object, "inspect");
    assert.deepEqual(
      tables.filter((name) => !name.startsWith("_cf_")),
      [],
    );
    const retryResponse = await caller.postOrder("a");
    assert.deepEqual(
      [isReplay(retryResponse), getRemaining(retryResponse).install],
      [false, caller.install ? 117 : undefined],
    );
    assert.ok(isReplay(await neighbour.postOrder("a")));
  }
});

defineScenario("a path whose key was left empty erases nothing", async () => {
  const key = environment.createMerchant();
  await key.postOrder("a");
  assertRejection(await environment.sendAdmin("DELETE", `${getRecordsPath(key)}/`), 404, "not_found");
  assert.ok(isReplay(await key.postOrder("a")));
});

defineScenario("health says which of the policy, the objects and the origin is failing", async (t) => {
  const getHealthProblems = async (targetEnvironment) => {
    const { status, json } = await callAdmin("GET", "/health", undefined, { targetEnvironment });
    assert.equal(status, json.ok ? 200 : 503);
    return [json.policy.problem, json.objects.problem, json.origin.problem].map((problem) => problem ?? "ok").join("|");
  };
  assert.equal(await getHealthProblems(), "ok|ok|ok");

  environment.origin.identities.set(undefined, respondWith(500));
  assert.match(await getHealthProblems(), /^ok\|ok\|.* got 500.*ORIGIN_SECRET$/);
  environment.origin.identities.delete(undefined);

  for (const failing of ["Install.Ping", "Store.Ping"]) {
    await environment.injectFault(failing, "reject");
    assert.match(await getHealthProblems(), /^ok\|.*injected.*\|ok$/);
  }
  await environment.injectFault("Store.Inspect", "reject");
  assertRejection(await callAdmin("GET", "/stores/1/usage"), 503, "server_error");

  const misconfigured = await createEnvironment(t, { vars: { ORIGIN_URL: "" } });
  assert.match(await getHealthProblems(misconfigured), /^ORIGIN_URL: is not set.*\|ok\|not checked/);
});

defineScenario(
  "each operation needs the admin token, and its path takes no method that openapi.json lacks",
  async () => {
    for (const { method, template } of OPERATIONS) {
      const path = template.replace(/{\w+}/g, "1");
      const response = await send(environment.url, `/_gateway${path}`, {
        method,
        headers: { authorization: "Bearer guess" },
      });
      assertRejection(response, 401, "unauthorized");
      coveredResponses.add(`${findOperation(method, path).operationId} ${response.status}`);
      for (const other of ["GET", "PUT", "POST", "PATCH", "DELETE"].filter((other) => !findOperation(other, path))) {
        assertRejection(await environment.sendAdmin(other, path), 405, "method_not_allowed");
      }
    }
  },
);

defineScenario("a read-only token gets 403 from every operation but a GET", async () => {
  const headers = { authorization: `Bearer ${READ_ONLY_TOKEN}` };
  for (const { method, template, requestBody } of OPERATIONS) {
    const body = requestBody && (template.endsWith("/month") ? { used: 1 } : { blocked: true });
    const response = await callAdmin(method, template.replace(/{\w+}/g, "read-only"), body, { headers });
    if (method === "GET") assert.ok([200, 400, 404].includes(response.status), template);
    else assertRejection(response, 403, "forbidden", /read-only/);
  }
  assert.deepEqual((await readAdmin("/audit?store=read-only")).entries, []);
});

defineScenario("each edit of overrides validates its body and honours If-Match", async () => {
  const app = environment.createInstall();
  for (const path of [`${getStorePath(app)}/limits`, `${getInstallPath(app)}/limits`]) {
    const headers = { "if-match": (await callAdmin("GET", path)).headers.etag };
    const change = { rules: { courier: 9 }, blocked: true, expires_at: formatTimestamp(environment.now + HOUR) };
    assertRejection(await callAdmin("PATCH", path, { blocked: "yes" }), 400, "bad_request", /true or false/);
    assert.equal((await callAdmin("PATCH", path, change, { headers })).status, 200);
    for (const [method, body] of [["PATCH", { blocked: false }], ["PUT", {}], ["DELETE"]]) {
      assertRejection(await callAdmin(method, path, body, { headers }), 412, "precondition_failed");
    }
    assert.equal((await readAdmin(path)).blocked, true);
  }
});

defineScenario("the session, the lists, the export and the search describe one store's activity", async () => {
  const app = environment.createInstall({ store: "listed" });
  await app.postOrder("a");
  await callAdmin("DELETE", `${getRecordsPath(app)}/a?reason=test`);
  await app.postOrder("b");
  await callAdmin("PATCH", `${getInstallPath(app)}/limits`, { blocked: true, reason: "abuse" });
  await app.get();
  await environment.advance(MINUTE);
  await environment.triggerDueAlarms("store/listed");

  const { name, access, ceiling } = await readAdmin("/session");
  assert.deepEqual([name, access, ceiling], ["admin", "write", 600]);
  assert.equal((await readAdmin("/stores/listed/usage")).rejections[0].budget, "(blocked)");
  assert.equal((await readAdmin("/stores?search=listed&limit=1")).stores[0].admitted, 2);
  assert.equal((await readAdmin("/overrides")).overrides.find(({ store }) => store === "listed").reason, "abuse");
  assert.equal((await readAdmin("/audit?store=listed")).entries.length, 2);
  assert.equal((await readAdmin("/usage")).stores.find(({ id }) => id === "listed").requests, 2);
  assert.match((await callAdmin("GET", "/usage?format=csv")).text, /"listed",2\r\n/);
  assert.equal((await readAdmin("/stores/listed/records?key=b")).records[0].key_id, app.keyId);
  for (const path of ["/stores", "/overrides", "/audit", "/usage", "/stores/listed/records"]) {
    assertRejection(await callAdmin("GET", `${path}?stor=1`), 400, "bad_request", /Unknown parameter stor/);
  }
});

test("the scenarios cover every response that openapi.json lists", async (t) => {
  for (const runScenario of pendingScenarios) {
    await environment.reset();
    await runScenario(t);
  }
  const listed = OPERATIONS.flatMap(({ operationId, responses }) =>
    Object.keys(responses).map((status) => `${operationId} ${status}`),
  );
  assert.deepEqual(
    listed.filter((entry) => !entry.endsWith("default") && !coveredResponses.has(entry)),
    [],
  );
});
