// What the operator sees of each request: its event, the log, and Server-Timing.
import assert from "node:assert/strict";
import { test } from "node:test";
import { runPooled, waitUntil } from "../support/client.js";
import { createEnvironment, createSharedEnvironment, SECOND } from "../support/environment.js";
import { createGate, respondWith } from "../support/origin.js";

const BLOB_COLUMNS = [
  "request_id",
  "store",
  "install",
  "method",
  "rule",
  "outcome",
  "budget",
  "code",
  "client_request_id",
];
const DOUBLE_COLUMNS = ["status", "gateway_ms", "origin_ms", "replay"];

const enableAllOptions = (policy) => {
  Object.assign(policy.limits, { shadow: ["home-sections"], fail_open_reads: true });
  Object.assign(policy, { cors: { origins: ["*"] }, logs: { sample: 1 } });
  policy.limits.groups["home-sections"].requests = 1;
  policy.anonymous.requests = 1;
};
const environment = await createSharedEnvironment({ policy: enableAllOptions, vars: { TEST_EVENTS: true } });

/** The one event of a response, by the names that the docs give its columns. */
async function getEvent(response) {
  const id = (await response).headers["x-request-id"];
  const points = (await environment.sendControl()).events.filter(({ blobs }) => blobs[0] === id);
  assert.equal(points.length, 1);
  const [{ indexes, blobs, doubles }] = points;
  assert.deepEqual(indexes, [blobs[1]]);
  return Object.fromEntries(
    [...BLOB_COLUMNS, ...DOUBLE_COLUMNS].map((name, index) => [name, [...blobs, ...doubles][index]]),
  );
}

const isLogged = (environment, response) =>
  environment.logs.some(({ message }) => message.includes(response.headers["x-request-id"]));

test("an event and Server-Timing separate the gateway's time from the origin's", async () => {
  const [app, origin, lookup] = [environment.createInstall(), createGate(), createGate()];
  const identity = environment.origin.identities.get(app.token);
  app.setIdentity(lookup);
  const response = app.post("/v1/products/9/images", { origin });
  await waitUntil(() => lookup.waiting.length === 1);
  await environment.advance(30);
  lookup.release(200, identity);
  await waitUntil(() => origin.waiting.length === 1);
  await environment.advance(2 * SECOND);
  origin.waiting[0].setHeader("server-timing", "db;dur=7");
  origin.release();

  const { headers } = await response;
  assert.equal(headers["server-timing"], "db;dur=7, gateway;dur=30, origin;dur=2000");
  assert.deepEqual(await getEvent(response), {
    ...{ request_id: headers["x-request-id"], store: `${app.store}`, install: `${app.install}` },
    ...{
      method: "POST",
      rule: "POST /v1/products/{id}/images",
      outcome: "forwarded",
      budget: "",
      code: "",
      client_request_id: "",
    },
    ...{ status: 201, gateway_ms: 30, origin_ms: 2000, replay: 0 },
  });
});

test("a replay has the origin's own Server-Timing, and fresh times of the gateway's", async () => {
  const app = environment.createInstall();
  await app.postOrder("k", { origin: respondWith(201, "", { "server-timing": "db;dur=7" }) });
  assert.equal((await app.postOrder("k")).headers["server-timing"], "db;dur=7, gateway;dur=0, origin;dur=0");
});

test("each request has one event, which names its outcome and the deciding budget", async () => {
  const [app, key, overQuota, anonymous] = [
    environment.createInstall(),
    environment.createMerchant(),
    environment.createInstall(),
    environment.createAnonymousCaller(),
  ];
  const [looping, known] = [environment.createInstall(), environment.createInstall()];
  const readWithFault = (call, caller) => environment.injectFault(call, "reject", 1).then(() => caller.get());
  await known.get();
  await runPooled(121, 8, () => looping.get());
  await environment.sendAdmin("PUT", `/stores/${key.store}/limits`, { requests_per_minute: 1 });
  await environment.sendAdmin("PUT", `/stores/${overQuota.store}/limits`, { requests_per_month: 1 });
  await Promise.all([key.get(), overQuota.get(), anonymous.get("/v1/ping"), app.post("/v1/store/home-sections")]);
  const preflight = { headers: { origin: "https://example.com", "access-control-request-method": "GET" } };

  for (const [request, expected] of [
    [() => app.postOrder("k"), "201 forwarded"],
    [() => app.postOrder("k"), "201 replayed"],
    [() => app.get("/v1/x", { origin: respondWith(500) }), "500 forwarded"],
    [() => app.post("/v1/store/home-sections"), "201 would_refuse home-sections"],
    [() => looping.get(), "429 refused install rate_limited"],
    [() => key.get(), "429 refused store rate_limited"],
    [() => overQuota.get(), "402 refused month quota_exceeded"],
    [() => anonymous.get("/v1/ping"), "429 refused anonymous rate_limited"],
    [() => app.postOrder("k", { body: "other" }), "422 refused idempotency_key_reuse"],
    [() => anonymous.get(), "401 refused unauthorized"],
    [() => app.get("/elsewhere"), "404 refused not_found"],
    [() => anonymous.send("OPTIONS", "/v1/orders", preflight), "204 preflight"],
    [() => app.get("/v1/x", { origin: (response) => response.destroy() }), "502 failed server_error"],
    [() => readWithFault("Install.Admit", environment.createInstall()), "200 uncounted"],
    [() => readWithFault("Store.Admit", known), "200 uncounted"],
  ]) {
    const { status, outcome, budget, code, replay } = await getEvent(request());
    assert.equal([status, outcome, budget, code].filter(Boolean).join(" "), expected);
    assert.equal(replay, Number(outcome === "replayed"));
  }
});

test("neither events nor the log hold a token, a key, a path, a query or a body", async () => {
  const app = environment.createInstall();
  const send = (origin) =>
    app.post("/v1/products/private/images?q=private", { key: "private", body: "private", origin });
  const responses = [
    await send((response) => response.destroy()),
    await send(respondWith(201, "private")),
    await send(),
  ];
  await waitUntil(() => responses.every((response) => isLogged(environment, response)));
  assert.doesNotMatch(
    JSON.stringify([(await environment.sendControl()).events, environment.logs]),
    /private|secret-token/,
  );
});

test("an id cannot add a column to an event or a line to the log", async () => {
  const { store, install, method } = await getEvent(
    environment.createInstall({ store: "a\nb", install: '"\r\n' }).get(),
  );
  assert.deepEqual([store, install, method], ["a%0Ab", '"%0D%0A', "GET"]);
});

test("the log has every error, and of the rest nothing by default, or else the sample", async (t) => {
  for (const [logs, minCount, maxCount] of [
    [undefined, 0, 0],
    [{ sample: 0.25 }, 40, 160],
  ]) {
    const environment = await createEnvironment(t, { policy: (policy) => Object.assign(policy, { logs }) });
    const key = environment.createMerchant();
    const responses = await runPooled(400, 8, () => key.get());
    const failed = await key.get("/v1/x", { origin: (response) => response.destroy() });
    await waitUntil(() => isLogged(environment, failed));
    const count = responses.filter((response) => isLogged(environment, response)).length;
    assert.ok(count >= minCount && count <= maxCount, `${count} of 400`);
  }
});

test("a real Analytics Engine binding takes the events, and one that throws fails no request", async (t) => {
  for (const options of [
    { worker: { analyticsEngineDatasets: { EVENTS: { dataset: "bawaba" } } } },
    { vars: { EVENTS: "no dataset" } },
  ]) {
    const environment = await createEnvironment(t, options);
    assert.deepEqual([(await environment.createInstall().post()).status, environment.logs], [201, []]);
  }
});

test("with every option enabled, a request makes the same calls and writes the same rows", async (t) => {
  const costs = [];
  for (const policy of [undefined, enableAllOptions]) {
    const environment = await createEnvironment(t, {
      vars: { TEST_EVENTS: Boolean(policy) },
      policy(tables) {
        policy?.(tables);
        if (policy) Object.assign(tables.idempotency, { key_optional: true, compare_query: true, at_most_once: true });
      },
    });
    const app = environment.createInstall();
    for (const request of [() => app.get(), () => app.postOrder("k"), () => app.postOrder("k")]) {
      await request();
      await environment.advance(2 * SECOND);
    }
    const { cached, ...counts } = (await environment.sendControl()).counts;
    costs.push(counts);
  }
  assert.deepEqual(costs[1], costs[0]);
  assert.equal(costs[0].trips, 4);
});
