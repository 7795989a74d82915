// This build, on the storage that each release wrote and under the policy with which it wrote it.
// upgrade/capture-*.js made the fixtures. Nothing here depends on the bytes that this build stores.
import assert from "node:assert/strict";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { describe, test } from "node:test";
import { waitForValue } from "./support/admin.js";
import { DAY, isReplay, MINUTE, ROOT, SECOND } from "./support/environment.js";
import { extractStorage, readFixtureJson } from "./upgrade/fixture.js";
import { LARGE_BODY, startGateway, startOrigin } from "./upgrade/launcher.js";
import * as scenario334fd5f from "./upgrade/scenario-334fd5f.js";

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
  for (const call of calls) assert.equal(await gateway.sendCall(call), call.reply, call.message);
}

function assertReplay(response, status, text) {
  assert.deepEqual([response.status, isReplay(response)], [status, true], response.text);
  assert.ok(response.text === text, `the replayed body differs: ${response.text.slice(0, 100)}`);
}

function assertOutcomeUnknown({ status, text }) {
  assert.deepEqual([status, JSON.parse(text).error.code], [409, "outcome_unknown"]);
}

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

  test("a write that the release's Worker has in flight during a deploy is still recorded", async (t) => {
    const gateway = await startUpgradedGateway(t, RELEASE);
    const runningKeys = Object.keys(RELEASE_CALLS).filter((key) => key.startsWith("running-"));
    assert.equal(runningKeys.length, 6);
    for (const key of runningKeys) await assertCallsAccepted(gateway, RELEASE_CALLS[key]);
    // The release sends a call again when it has lost the reply.
    for (const key of ["running-inline", "running-slot"]) await assertCallsAccepted(gateway, RELEASE_CALLS[key]);
    await gateway.restart();

    assert.deepEqual(await getUsage(gateway), { ...CAPTURED_USAGE, slots: "0/3" });
    assertReplay(await gateway.sendWrite("running-inline"), 201, "created running-inline");
    assertReplay(await gateway.sendWrite("running-slot"), 201, "created running-slot");
    assertReplay(await gateway.sendWrite("running-parts"), 200, LARGE_BODY);
    assert.equal((await gateway.sendWrite("running-omitted")).headers["idempotency-body"], "omitted");
    assertOutcomeUnknown(await gateway.sendWrite("running-unknown"));
    await gateway.sendWrite("running-unstored");
    assert.deepEqual(gateway.forwardedKeys, ["running-unstored"]);
  });

  test("the release's Admit gets a version-1 error reply, and is not counted", async (t) => {
    const gateway = await startUpgradedGateway(t, RELEASE);
    assert.deepEqual(new Set(RELEASE_CALLS.admit.map(({ binding }) => binding)), new Set(["INSTALL", "STORE"]));
    for (const call of RELEASE_CALLS.admit) {
      // Version 1, the `Err` variant, and a string with a varint length. The capture asserts that this gives 503.
      const reply = Buffer.from(await gateway.sendCall(call), "hex");
      assert.deepEqual([...reply.subarray(0, 2)], [1, 1]);
      const hasLongLength = reply[2] >= 0x80;
      const byteCount = hasLongLength ? (reply[2] & 0x7f) | (reply[3] << 7) : reply[2];
      const message = reply.subarray(hasLongLength ? 4 : 3);
      assert.equal(message.length, byteCount);
      assert.match(new TextDecoder("utf-8", { fatal: true }).decode(message), /\w/);
    }
    assert.deepEqual(await getUsage(gateway), CAPTURED_USAGE);
  });
});
