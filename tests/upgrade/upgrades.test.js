// This build, on the storage that each release wrote and under the policy with which it wrote it.
// upgrade/capture-*.js made the fixtures. Nothing here depends on the bytes that this build stores.
import assert from "node:assert/strict";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { describe, test } from "node:test";
import { waitForValue } from "../support/admin.js";
import { DAY, getRemaining, HOUR, isReplay, MINUTE, ROOT, SECOND } from "../support/environment.js";
import { extractStorage, readFixtureJson } from "./fixture.js";
import { encodeForm, LARGE_BODY, startGateway, startOrigin } from "./launcher.js";
import * as scenario334fd5f from "./scenario-334fd5f.js";
import * as scenarioA8b374c from "./scenario-a8b374c.js";

/** Starts this build on a copy of the fixture of `release`, `elapsed` ms after its `captureTime`. */
async function startUpgradedGateway(t, release, { elapsed = 10 * SECOND, configName } = {}) {
  const directory = mkdtempSync(join(tmpdir(), "bawaba-"));
  extractStorage(release, directory);
  const forwardedKeys = [];
  const origin = await startOrigin(release, (response, key) => {
    forwardedKeys.push(key);
    response.writeHead(201).end("ran after the upgrade");
  });
  const now = release.captureTime + elapsed;
  const options = { buildDirectory: join(ROOT, "dist"), directory, origin, now, configName };
  const gateway = { ...(await startGateway(release, options)), forwardedKeys };
  gateway.restart = async () => {
    await gateway.kill();
    Object.assign(gateway, await startGateway(release, options));
  };
  t.after(async () => {
    origin.close();
    await gateway.kill();
    rmSync(directory, { recursive: true });
  });
  return gateway;
}

/** Asserts that each of the captured `calls` gets the reply that the release's object gave. */
async function assertCallsAccepted(gateway, calls) {
  for (const call of calls) assert.equal(await gateway.sendCall(call), call.reply, call.text ?? call.message);
}

function assertReplay(response, status, text) {
  assert.deepEqual([response.status, isReplay(response)], [status, true], response.text);
  assert.ok(response.text === text, `the replayed body differs: ${response.text.slice(0, 100)}`);
}

function assertOutcomeUnknown({ status, text }) {
  assert.deepEqual([status, JSON.parse(text).error.code], [409, "outcome_unknown"]);
}

/** Returns `actual` without the object fields that `expected` lacks, since a later release may add fields. */
function selectExpectedFields(actual, expected) {
  if (!(actual instanceof Object && expected instanceof Object)) return actual;
  if (Array.isArray(actual)) return actual.map((item, index) => selectExpectedFields(item, expected[index]));
  const names = Object.keys(expected);
  return Object.fromEntries(names.map((name) => [name, selectExpectedFields(actual[name], expected[name])]));
}

const assertFields = (actual, expected) => assert.deepEqual(selectExpectedFields(actual, expected), expected);

describe("release 334fd5f", () => {
  const { RELEASE } = scenario334fd5f;
  /** The calls that the release's Worker made, with its objects' replies: `admit`, and those that ended each write. */
  const RELEASE_CALLS = readFixtureJson(RELEASE, "rpc.json");

  /** The used count and the limit of each budget, as the admin API gives them. */
  async function getUsage(gateway) {
    const store = await gateway.callAdmin("GET", "/stores/42/usage");
    const install = await gateway.callAdmin("GET", "/stores/42/installs/7/usage");
    const format = (items, name) => {
      const { used, limit } = items.find((item) => item.name === name);
      return `${used}/${limit}`;
    };
    return {
      install: format(install.budgets, "install"),
      ceiling: format(store.budgets, "ceiling"),
      store: format(store.budgets, "store"),
      group: format(store.budgets, "product-images"),
      slots: format(store.slots, "product-images"),
      month: `${store.month.used}/${store.month.quota}`,
    };
  }

  const CAPTURED_USAGE = {
    install: "13/200",
    ceiling: "15/600",
    store: "15/1200",
    group: "1/10",
    slots: "1/3",
    month: "1015/50000",
  };

  test("every kind of record opens, and no recorded write runs again", async (t) => {
    const gateway = await startUpgradedGateway(t, RELEASE);
    for (const key of ["inline", "multipart", "query", "merchant"]) {
      const response = await gateway.sendWrite(key);
      assertReplay(response, 201, `created ${key}`);
      assert.equal(response.headers.etag, '"1"');
    }
    assertReplay(await gateway.sendWrite("parts"), 200, LARGE_BODY);
    const omitted = await gateway.sendWrite("omitted");
    assert.deepEqual([isReplay(omitted), omitted.headers["idempotency-body"]], [true, "omitted"]);
    assertOutcomeUnknown(await gateway.sendWrite("unknown"));
    const running = await gateway.callAdmin("GET", "/stores/42/installs/7/keys/key_app/records/running-inline");
    assert.equal(running.state, "running");
    for (const key of ["inline", "multipart"]) {
      assert.equal((await gateway.sendWrite(key, { body: "another body" })).status, 422);
    }
    assert.deepEqual(gateway.forwardedKeys, []);
  });

  test("the default compare_query applies to the release's records", async (t) => {
    const gateway = await startUpgradedGateway(t, RELEASE);
    assert.equal((await gateway.sendWrite("query", { path: "/v1/orders?amount=9999" })).status, 422);
  });

  test("counts, the slot, the month and overrides open, and counting goes on from them", async (t) => {
    const gateway = await startUpgradedGateway(t, RELEASE);
    assert.deepEqual(await getUsage(gateway), CAPTURED_USAGE);
    const { installs, last_hour } = await gateway.callAdmin("GET", "/stores/42/usage");
    assert.deepEqual([installs.map(({ id }) => id), last_hour.at(-1).admitted], [["7"], 15]);

    const { headers } = await gateway.send("GET", "/v1/orders");
    assert.match(headers.ratelimit, /"install";a=186;.*"ceiling";a=584;.*"store";a=1184;/);
    await gateway.restart();
    const expectedUsage = { ...CAPTURED_USAGE, install: "14/200", ceiling: "16/600", store: "16/1200" };
    assert.deepEqual(await getUsage(gateway), { ...expectedUsage, month: "1016/50000" });
  });

  for (const [cause, wakeObjects] of Object.entries({
    "a write": (gateway) => gateway.sendWrite("new"),
    "a read": (gateway) => gateway.send("GET", "/v1/orders"),
    "an admin call": (gateway) => gateway.callAdmin("GET", "/stores/42/installs/7/limits"),
  })) {
    test(`the release's overrides and month are listed once ${cause} has woken their objects`, async (t) => {
      const gateway = await startUpgradedGateway(t, RELEASE);
      const listOverrides = async () =>
        (await gateway.callAdmin("GET", "/overrides")).overrides.map(({ install, value }) => `${install} ${value}`);
      assert.deepEqual(await listOverrides(), []);
      await wakeObjects(gateway);
      await waitForValue(listOverrides, ["null 50000", "null 1200", "7 200"]);
      const [{ id, requests }] = (await gateway.callAdmin("GET", "/usage")).stores;
      assert.ok(id === "42" && [1015, 1016].includes(requests), `store ${id} has ${requests} requests`);
    });
  }

  test("the release's records are found by their key, a merchant key's once it has made a request", async (t) => {
    const gateway = await startUpgradedGateway(t, RELEASE);
    const countRecords = async (key) =>
      (await gateway.callAdmin("GET", `/stores/42/records?key=${key}`)).records.length;
    assert.deepEqual([await countRecords("inline"), await countRecords("merchant")], [1, 0]);
    await gateway.send("GET", "/v1/orders", { token: "merchant" });
    assert.equal(await countRecords("merchant"), 1);
  });

  test("the release's claims and slots expire, and its records, month and overrides remain", async (t) => {
    const gateway = await startUpgradedGateway(t, RELEASE, { elapsed: 3 * MINUTE });
    const emptyWindows = { install: "0/200", ceiling: "0/600", store: "0/1200", group: "0/10", slots: "0/3" };
    assert.deepEqual(await getUsage(gateway), { ...CAPTURED_USAGE, ...emptyWindows });
    assertOutcomeUnknown(await gateway.sendWrite("running-unknown"));
    assertReplay(await gateway.sendWrite("inline"), 201, "created inline");
    await gateway.sendWrite("running-inline");
    assert.deepEqual(gateway.forwardedKeys, ["running-inline"]);
  });

  test("the release's records expire after keep_seconds", async (t) => {
    const gateway = await startUpgradedGateway(t, RELEASE, { elapsed: DAY + MINUTE });
    for (const key of ["inline", "parts", "unknown"]) await gateway.sendWrite(key);
    assert.deepEqual(gateway.forwardedKeys, ["inline", "parts", "unknown"]);
  });

  test("each call of the release's Worker gets an error, and changes nothing", async (t) => {
    const gateway = await startUpgradedGateway(t, RELEASE);
    for (const call of Object.values(RELEASE_CALLS).flat()) {
      assert.match(await gateway.sendCall(call), /^2 \{"Err".*is not of RPC version 2/);
    }
    assert.deepEqual(await getUsage(gateway), CAPTURED_USAGE);
  });
});

describe("release a8b374c", () => {
  const { createClient, LOGIN_OPTIONS, PER_TOKEN_CALLERS, PER_TOKEN_CONFIG, RELEASE, STORE_IDS } = scenarioA8b374c;
  const { MERCHANT_KEY_COUNT, readDirectory, readStore, signJwt } = scenarioA8b374c;
  const RELEASE_CALLS = readFixtureJson(RELEASE, "rpc.json");
  const RELEASE_RESPONSES = readFixtureJson(RELEASE, "admin.json");
  const setElapsedTime = (gateway, elapsed) => gateway.setControls({ frozenAt: RELEASE.captureTime + elapsed });

  /** The used count and the limit of each of a store's budgets, and of the `images` slots. */
  async function getUsage(client) {
    const { budgets, slots, month } = await client.callAdmin("GET", "/usage");
    const gauges = [
      ...budgets,
      { ...slots[0], name: "slots" },
      { name: "month", used: month.used, limit: month.quota },
    ];
    return Object.fromEntries(gauges.map(({ name, used, limit }) => [name, `${used}/${limit}`]));
  }

  const getExportedUsage = async (gateway, storeId) =>
    (await gateway.callAdmin("GET", "/usage?month=2039-12")).stores.find(({ id }) => id === `${storeId}`);

  function assertBlocked({ status, text }) {
    assert.deepEqual([status, JSON.parse(text).error.code], [403, "blocked"]);
  }

  for (const layout of ["inline", "spilled"]) {
    const storeId = STORE_IDS[layout];

    async function startClient(t, elapsed) {
      const gateway = await startUpgradedGateway(t, RELEASE, { elapsed });
      return { gateway, client: createClient(gateway, storeId) };
    }

    describe(`a store with ${layout} counters and callers`, () => {
      test("the admin API gives the release's counts, overrides, activity and records, also after a commit", async (t) => {
        const { gateway, client } = await startClient(t);
        assertFields(await readStore(gateway, storeId), RELEASE_RESPONSES.stores[storeId]);
        await client.callAdmin("PATCH", "/installs/10/limits", { requests_per_minute: 1 });
        await gateway.restart();
        assertFields(await readStore(gateway, storeId), RELEASE_RESPONSES.stores[storeId]);
      });

      test("each kind of counter continues from its count, under its override", async (t) => {
        const { gateway, client } = await startClient(t);
        assertFields(getRemaining(await client.get("/v1/orders")), { install: 300 - 29 });
        const expectedByPath = {
          "/v1/search": { search: 70 - 3 },
          "/v1/reports": { reports: 3000 - 30 },
          "/v1/feed": { feed: 10 - 3 },
          "/v1/profile": { profile: 5 - 3 },
          "/v1/projects/123": { projects: 5 - 3 },
          "/v1/projects/124": { projects: 5 - 1 },
          "/v1/stock": { regions: 5 - 3 },
        };
        for (const [path, expected] of Object.entries(expectedByPath)) {
          assertFields(getRemaining(await client.get(path, { "x-region": "eu" })), expected);
        }
        assert.equal((await client.sendWrite("new", { path: "/v1/completions" })).status, 201);
        assertFields(await getUsage(client), { tokens: "450/100000", slots: "2/3" });
        assertBlocked(await createClient(gateway, storeId, "install.8").get("/v1/orders"));
      });

      test("every kind of record opens, and no recorded write runs again", async (t) => {
        const { gateway, client } = await startClient(t);
        for (const key of ["inline", "multipart", "query", "vary", "cost"]) {
          const response = await client.sendWrite(key);
          assertReplay(response, 201, `created ${key}`);
          assert.equal(response.headers.etag, '"1"');
        }
        assertReplay(await client.sendWrite("multipart", encodeForm("second")), 201, "created multipart");
        assertReplay(await createClient(gateway, storeId, "merchant.1").sendWrite("merchant"), 201, "created merchant");
        assertReplay(await client.sendWrite("parts"), 200, LARGE_BODY);
        const omitted = await client.sendWrite("omitted");
        assert.deepEqual(
          [omitted.status, isReplay(omitted), omitted.headers["idempotency-body"]],
          [201, true, "omitted"],
        );
        assertOutcomeUnknown(await client.sendWrite("unknown"));
        for (const key of ["inline", "multipart", "running-inline"]) {
          assert.equal((await client.sendWrite(key, { body: "another body" })).status, 422, key);
        }
        assert.equal((await client.sendWrite("query", { path: "/v1/orders?amount=9999" })).status, 422);
        assert.deepEqual(gateway.forwardedKeys, []);

        await client.sendWrite("vary", { headers: { "x-account": "second" } });
        assert.deepEqual(gateway.forwardedKeys, ["vary"]);
      });

      test("the release's claims and slots expire", async (t) => {
        const { gateway, client } = await startClient(t, 3 * MINUTE);
        assertFields(await getUsage(client), { slots: "0/3", tokens: "350/100000" });
        assertOutcomeUnknown(await client.sendWrite("running-unknown"));
        assert.equal((await client.sendWrite("running-stream")).headers["idempotency-body"], "omitted");
        await client.sendWrite("running-inline");
        assert.deepEqual(gateway.forwardedKeys, ["running-inline"]);
      });

      test("temporary overrides revert, records expire, and the month ends on the billing day", async (t) => {
        const { gateway, client } = await startClient(t, HOUR);
        assertFields(await getUsage(client), { store: "0/1200", search: "0/60", feed: "0/10" });
        assertFields(getRemaining(await client.get("/v1/reports")), { install: 200 - 1, reports: 2000 - 30 });
        await setElapsedTime(gateway, DAY + MINUTE);
        for (const key of ["inline", "parts", "unknown"]) assert.equal(isReplay(await client.sendWrite(key)), false);
        assert.deepEqual(gateway.forwardedKeys.slice(1), ["inline", "parts", "unknown"]);
        const periodEnd = Date.UTC(2040, 0, 15) - RELEASE.captureTime;
        await setElapsedTime(gateway, periodEnd - SECOND);
        assertFields(getRemaining(await client.get("/v1/reports")), { reports: 2000 - 40 });
        await setElapsedTime(gateway, periodEnd);
        assertFields(getRemaining(await client.get("/v1/reports")), { reports: 2000 - 10 });
      });

      test("the writes that the release's Worker has in flight are recorded, and their costs count once", async (t) => {
        const { gateway, client } = await startClient(t);
        const { requests } = await getExportedUsage(gateway, storeId);
        const calls = Object.values(RELEASE_CALLS[storeId]).flat();
        const methods = new Set(calls.map(({ text }) => text.split(" ")[1]));
        assert.deepEqual(
          methods,
          new Set(["Settle", "PutPart", "RenewClaim", "ReleaseSlot", "RenewSlots", "ReportCosts"]),
        );
        await assertCallsAccepted(gateway, calls);
        // The release sends a call again when it has lost the reply.
        for (const key of ["running-inline", "running-cost"])
          await assertCallsAccepted(gateway, RELEASE_CALLS[storeId][key]);
        await gateway.restart();

        assertFields(await getUsage(client), { slots: "0/3", tokens: "500/100000" });
        // An edit publishes the store's usage totals.
        await client.callAdmin("PATCH", "/installs/10/limits", { requests_per_minute: 1 });
        assertFields(await getExportedUsage(gateway, storeId), { requests, costs: { reports: 20, tokens: 500 } });
        for (const key of ["running-inline", "running-cost", "running-slot"]) {
          assertReplay(await client.sendWrite(key), 201, `created ${key}`);
        }
        for (const key of ["running-parts", "running-stream"])
          assertReplay(await client.sendWrite(key), 200, LARGE_BODY);
        assert.equal((await client.sendWrite("running-omitted")).headers["idempotency-body"], "omitted");
        assertOutcomeUnknown(await client.sendWrite("running-unknown"));
        await client.sendWrite("running-unstored");
        assert.deepEqual(gateway.forwardedKeys, ["running-unstored"]);
      });

      test("the release's renewals extend a claim and a slot", async (t) => {
        const { gateway, client } = await startClient(t, MINUTE);
        const renewals = RELEASE_CALLS[storeId]["running-slot"].filter(({ text }) => text.startsWith("2 Renew"));
        await assertCallsAccepted(gateway, renewals);
        // Every claim and slot that was not renewed expired after 115 s.
        await setElapsedTime(gateway, 2 * MINUTE);
        const { records } = await client.callAdmin("GET", "/records?state=running");
        assertFields(records, [{ key: "running-slot" }]);
        assertFields(await getUsage(client), { slots: "1/3" });
      });
    });
  }

  test("the counter of every header value opens, in the table or inline", async (t) => {
    const client = createClient(await startUpgradedGateway(t, RELEASE), STORE_IDS.spilled);
    for (let index = 0; index < MERCHANT_KEY_COUNT * 4; index++) {
      const response = await client.get("/v1/stock", { "x-region": `region-${index}` });
      assert.equal(getRemaining(response).regions, 5 - 2, `region-${index}`);
    }
  });

  test("a caller's partitions count toward its bound of 10,000", async (t) => {
    const client = createClient(await startUpgradedGateway(t, RELEASE), STORE_IDS.partitioned);
    assert.equal((await client.get("/v1/devices", { "x-device": "last" })).status, 201);
    assert.equal((await client.get("/v1/devices", { "x-device": "excess" })).status, 429);
  });

  test("an IP address keeps its count, and a store its block", async (t) => {
    const gateway = await startUpgradedGateway(t, RELEASE);
    const statuses = [];
    for (let index = 0; index < 4; index++)
      statuses.push((await gateway.send("POST", "/v1/login", LOGIN_OPTIONS)).status);
    assert.deepEqual(statuses, [201, 201, 201, 429]);
    assertBlocked(await createClient(gateway, STORE_IDS.blocked).get("/v1/orders"));
  });

  test("an open lease stays counted until the release's Worker returns it, and is refunded once", async (t) => {
    const gateway = await startUpgradedGateway(t, RELEASE, { elapsed: 0 });
    const client = createClient(gateway, STORE_IDS.leased);
    assertFields(await getUsage(client), { ceiling: "6/5000", store: "6/1000" });
    assert.match(RELEASE_CALLS.lease[0].text, /^2 ReturnLease /);
    for (let attempt = 0; attempt < 2; attempt++) {
      await assertCallsAccepted(gateway, RELEASE_CALLS.lease);
      assertFields(await getUsage(client), { ceiling: "4/5000", store: "4/1000", month: "4/20000" });
    }
  });

  test("a refreshed JWT replays the record of its subject, and another subject's does not", async (t) => {
    const gateway = await startUpgradedGateway(t, RELEASE, { elapsed: HOUR });
    const issuedAt = RELEASE.captureTime + HOUR;
    assertReplay(await gateway.sendWrite("jwt", { token: await signJwt(issuedAt) }), 201, "created jwt");
    assert.deepEqual(gateway.forwardedKeys, []);
    await gateway.sendWrite("jwt", { token: await signJwt(issuedAt, { sub: "user_2" }) });
    assert.deepEqual(gateway.forwardedKeys, ["jwt"]);
  });

  for (const { authorization, requestCount, limit } of PER_TOKEN_CALLERS) {
    test(`under per_token, "${authorization}" keeps its record, count and override`, async (t) => {
      const gateway = await startUpgradedGateway(t, RELEASE, { configName: PER_TOKEN_CONFIG });
      const response = await gateway.sendWrite("token", { headers: { authorization } });
      assertReplay(response, 201, "created token");
      assert.deepEqual(getRemaining(response), { api: limit - requestCount - 1 });
      assert.deepEqual(gateway.forwardedKeys, []);
    });
  }

  test("the directory gives the release's stores, overrides, usage and audit log", async (t) => {
    const gateway = await startUpgradedGateway(t, RELEASE);
    assertFields(await readDirectory(gateway), RELEASE_RESPONSES.directory);
  });

  test("overrides and audit entries that the release could not publish reach the directory", async (t) => {
    const gateway = await startUpgradedGateway(t, RELEASE);
    const listAudit = async (storeId) => (await gateway.callAdmin("GET", `/audit?store=${storeId}`)).entries;
    assert.deepEqual(await listAudit(STORE_IDS.unpublished), []);
    // The inline store had the same edits, and then this one.
    await createClient(gateway, STORE_IDS.unpublished).callAdmin("PATCH", "/installs/9/limits", {
      requests_per_minute: 90,
    });
    const getExpectedEntries = (entries) =>
      entries
        .filter(({ store }) => store === `${STORE_IDS.inline}`)
        .map(({ at, request_id, ...entry }) => ({ ...entry, store: `${STORE_IDS.unpublished}` }));
    const { "/audit": audit, "/overrides": published } = RELEASE_RESPONSES.directory;
    assertFields(await listAudit(STORE_IDS.unpublished), getExpectedEntries(audit.entries));
    const { overrides } = await gateway.callAdmin("GET", "/overrides");
    assertFields(
      overrides.filter(({ store }) => store === `${STORE_IDS.unpublished}`),
      getExpectedEntries(published.overrides),
    );
  });
});
