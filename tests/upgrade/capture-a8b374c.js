// Writes the fixture in release-a8b374c/ by running that release: node tests/upgrade/capture-a8b374c.js BUILD_DIRECTORY
// The output is committed and must not change:
//   storage/     the objects' databases
//   admin.json   the admin API's responses just before the databases were saved
//   rpc.json     by store and Idempotency-Key, the calls that ended each write afterwards
//   states.json  in hex, objects' rows of state (format 2), and a table row of each kind
import assert from "node:assert/strict";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { runPooled, waitUntil } from "../support/client.js";
import { DAY, HOUR, MINUTE } from "../support/environment.js";
import { saveStorage, writeFixtureJson } from "./fixture.js";
import { LARGE_BODY, respondByKey, startGateway, startOrigin } from "./launcher.js";
import {
  createClient,
  LOGIN_OPTIONS,
  MERCHANT_KEY_COUNT,
  PER_TOKEN_CALLERS,
  PER_TOKEN_CONFIG,
  RELEASE,
  readDirectory,
  readStore,
  STORE_IDS,
  signJwt,
} from "./scenario-a8b374c.js";

const { captureTime } = RELEASE;
const RUNNING_KEYS = ["inline", "parts", "omitted", "unknown", "unstored", "cost", "slot", "stream"].map(
  (name) => `running-${name}`,
);
const ENDING_METHODS = ["Settle", "PutPart", "RenewClaim", "ReleaseSlot", "RenewSlots", "ReportCosts", "ReturnLease"];
/** What "running-stream" has sent when the databases are saved. It exceeds one part. */
const STREAMED_LENGTH = 400 * 1024;
/** A burst's flush and its lease's return are each sent after 1 s. */
const FLUSH_WAIT_MS = 3000;

/** By `STORE/KEY`: the origin's unfinished response, and the promise of the client's. */
const [pendingResponses, runningWrites] = [new Map(), new Map()];
const origin = await startOrigin(RELEASE, (response, key) => {
  const storeId = response.req.headers["x-gateway-store"];
  if (response.req.url === "/v1/completions") response.setHeader("x-tokens-used", 250);
  if (RUNNING_KEYS.includes(key)) pendingResponses.set(`${storeId}/${key}`, response);
  else respondByKey(response.setHeader("x-store", storeId ?? ""), key);
});
const directory = mkdtempSync(join(tmpdir(), "bawaba-"));
const options = { buildDirectory: process.argv[2], directory, origin, now: captureTime };
let gateway;

const getMethod = ({ text }) => text.split(" ", 2)[1];
const takeEndingCalls = async () =>
  (await gateway.takeCalls()).filter((call) => ENDING_METHODS.includes(getMethod(call)));

/** Takes calls until one of each of `methods` has its reply. Returns all that end a write. */
async function waitForCalls(...methods) {
  const calls = [];
  await waitUntil(async () => {
    calls.push(...(await gateway.takeCalls()));
    return methods.every((method) => calls.some((call) => getMethod(call) === method));
  }, methods.join(", "));
  return calls.filter((call) => ENDING_METHODS.includes(getMethod(call)));
}

async function assertStatus(pendingResponse, expectedStatus = 201) {
  const { status, text } = await pendingResponse;
  assert.equal(status, expectedStatus, text);
}

async function writePerTokenStores() {
  for (const { authorization, requestCount, limit } of PER_TOKEN_CALLERS) {
    const headers = { authorization };
    const storeId = (await gateway.sendWrite("token", { headers })).headers["x-store"];
    for (let index = 1; index < requestCount; index++) await gateway.send("GET", "/v1/orders", { headers });
    await gateway.callAdmin("PATCH", `/stores/${storeId}/limits`, { rules: { api: limit }, reason: "Trial" });
  }
}

async function writePreviousMonth(client) {
  await assertStatus(client.get("/v1/reports"));
  await assertStatus(client.sendWrite("expired", { path: "/v1/completions" }));
}

/** Sends 100 new header values a minute, until 9,999 partitions have been created on the day of `captureTime`. */
async function writePartitions(client) {
  for (let offset = 0; offset < 9999; offset += 100) {
    await gateway.setControls({ frozenAt: captureTime - 3 * HOUR + (offset / 100) * MINUTE });
    const sendRead = (index) => assertStatus(client.get("/v1/devices", { "x-device": `${offset + index}` }));
    await runPooled(Math.min(100, 9999 - offset), 4, sendRead);
    await gateway.takeCalls();
  }
}

/** Makes an audit entry of each kind, and leaves overrides of the store and of install 7, and a block of install 8. */
async function writeAuditedEdits(storeId) {
  const { callAdmin, sendWrite } = createClient(gateway, storeId, "install.9");
  for (const key of ["unknown", "inline", "query"]) await sendWrite(key);
  await callAdmin("POST", "/installs/9/keys/key_9/records/unknown/release?reason=Not+in+the+database");
  await callAdmin("DELETE", "/installs/9/keys/key_9/records/inline?reason=Test+order");
  await callAdmin("DELETE", "/installs/9/records?reason=Uninstalled");
  await callAdmin("DELETE", "/window?reason=Incident");
  await callAdmin("PUT", "/month", { used: 1000, reason: "Imported usage" });
  const expires_at = new Date(captureTime + HOUR).toISOString();
  for (const [path, change] of [
    ["/limits", { requests_per_minute: 1200, requests_per_month: 50_000, rules: { search: 60 }, reason: "Contract" }],
    ["/limits", { requests_per_minute: 2000, rules: { search: 70 }, expires_at, reason: "Sale" }],
    ["/installs/7/limits", { requests_per_minute: 200, rules: { reports: 2000 }, reason: "Partner" }],
    ["/installs/7/limits", { requests_per_minute: 300, rules: { reports: 3000 }, expires_at, reason: "Import" }],
    ["/installs/8/limits", { blocked: true, reason: "Request loop" }],
  ]) {
    await callAdmin("PATCH", path, change);
  }
}

async function writeCountersAndRecords(storeId) {
  const client = createClient(gateway, storeId);
  for (const path of ["search", "reports", "feed", "profile", "projects/123", "stock"]) {
    for (let index = 0; index < 2; index++) await assertStatus(client.get(`/v1/${path}`, { "x-region": "eu" }));
  }
  for (const key of ["inline", "parts", "omitted", "unknown", "multipart", "query", "vary", "cost"]) {
    await client.sendWrite(key);
  }
  await assertStatus(createClient(gateway, storeId, "merchant.1").sendWrite("merchant"));
  await assertStatus(createClient(gateway, storeId, "install.8").get("/v1/orders"), 403);
}

async function startRunningWrites(storeId) {
  for (const key of RUNNING_KEYS) {
    const write = createClient(gateway, storeId).sendWrite(key);
    // If the capture fails, this promise's rejection must not replace that error.
    write.catch(() => {});
    runningWrites.set(`${storeId}/${key}`, write);
    await waitUntil(() => pendingResponses.has(`${storeId}/${key}`));
  }
  await gateway.takeCalls();
  pendingResponses.get(`${storeId}/running-stream`).write(LARGE_BODY.slice(0, STREAMED_LENGTH));
  await waitForCalls("PutPart", "RenewClaim", "RenewSlots");
}

async function overflowRowOfState(storeId) {
  for (let index = 0; index < MERCHANT_KEY_COUNT * 4; index++) {
    const client = createClient(gateway, storeId, `merchant.${100 + (index % MERCHANT_KEY_COUNT)}`);
    await assertStatus(client.get("/v1/stock", { "x-region": `region-${index}` }));
  }
}

/** Leaves a lease open by delaying its return. */
async function openLease(client) {
  await gateway.setControls({ delaysLeaseReturns: true });
  for (let index = 0; index < 3; index++) await assertStatus(client.get("/v1/orders"));
  await waitForCalls("Lease");
  await assertStatus(client.get("/v1/orders"));
}

async function readStates() {
  const inspectObject = (binding, object) => gateway.inspectObject({ binding, object });
  const states = {};
  for (const name of ["inline", "leased", "unpublished"]) {
    const object = `store/${STORE_IDS[name]}`;
    const { state, rows } = await inspectObject("STORE", object);
    assert.deepEqual(rows, {}, `${object} has table rows`);
    states[object] = state;
  }
  const install = `install/${STORE_IDS.inline}/7`;
  states[install] = (await inspectObject("INSTALL", install)).state;
  for (const [object, hex] of Object.entries(states)) assert.match(hex, /^02/, object);

  const { rows } = await inspectObject("STORE", `store/${STORE_IDS.spilled}`);
  const prefixes = ["window:search", "window:reports", "bucket:", "slots:", "partitions:", "usage:", "pending:"];
  const findRow = (table, prefix) => {
    const row = rows[table].find(([key]) => key.startsWith(prefix));
    assert.ok(row, `the table ${table} has no key that starts with ${prefix}`);
    return row;
  };
  return {
    states,
    counters: Object.fromEntries(prefixes.map((prefix) => findRow("counters", prefix))),
    callers: Object.fromEntries(["install/7", "install/8", "key/"].map((prefix) => findRow("callers", prefix))),
  };
}

/** Returns the calls with which the Worker ends each running write of a store, by Idempotency-Key. */
async function endRunningWrites(storeId) {
  const callsByKey = {};
  for (const key of RUNNING_KEYS) {
    const response = pendingResponses.get(`${storeId}/${key}`);
    const calls = [];
    if (key === "running-slot") {
      response.writeHead(201).write("created ");
      calls.push(...(await waitForCalls("RenewClaim", "RenewSlots")));
      response.end(key);
    } else if (key === "running-stream") {
      response.end(LARGE_BODY.slice(STREAMED_LENGTH));
    } else {
      respondByKey(response, key);
    }
    await runningWrites.get(`${storeId}/${key}`);
    callsByKey[key] = [...calls, ...(await takeEndingCalls())];
  }
  return callsByKey;
}

try {
  gateway = await startGateway(RELEASE, { ...options, configName: PER_TOKEN_CONFIG });
  await writePerTokenStores();
  await sleep(FLUSH_WAIT_MS);
  await gateway.kill();

  const editVars = (vars) => Object.assign(vars, { TEST_CAPTURE: true });
  gateway = await startGateway(RELEASE, { ...options, now: captureTime - 23 * DAY, editVars });
  const fullStoreIds = [STORE_IDS.inline, STORE_IDS.spilled];
  for (const storeId of fullStoreIds) await writePreviousMonth(createClient(gateway, storeId));
  await writePartitions(createClient(gateway, STORE_IDS.partitioned));

  await gateway.setControls({ frozenAt: captureTime });
  await assertStatus(gateway.sendWrite("jwt", { token: await signJwt(captureTime) }));
  for (let index = 0; index < 2; index++) await assertStatus(gateway.send("POST", "/v1/login", LOGIN_OPTIONS));
  await gateway.callAdmin("PATCH", `/stores/${STORE_IDS.blocked}/limits`, { blocked: true, reason: "Unpaid invoice" });
  for (const storeId of fullStoreIds) {
    await writeAuditedEdits(storeId);
    await writeCountersAndRecords(storeId);
    await startRunningWrites(storeId);
  }
  await overflowRowOfState(STORE_IDS.spilled);
  await sleep(FLUSH_WAIT_MS);

  // The frozen clock fires no alarm, but an edit publishes its store's usage to the directory.
  for (const storeId of fullStoreIds) {
    await gateway.callAdmin("PATCH", `/stores/${storeId}/installs/9/limits`, { requests_per_minute: 90 });
  }
  const admin = { directory: await readDirectory(gateway), stores: {} };
  await gateway.setControls({ isDirectoryUnreachable: true });
  await writeAuditedEdits(STORE_IDS.unpublished);
  for (const storeId of fullStoreIds) admin.stores[storeId] = await readStore(gateway, storeId);
  await gateway.takeCalls();
  await openLease(createClient(gateway, STORE_IDS.leased));
  await sleep(FLUSH_WAIT_MS);

  saveStorage(RELEASE, directory);
  writeFixtureJson(RELEASE, "admin.json", admin);
  writeFixtureJson(RELEASE, "states.json", await readStates());

  assert.deepEqual(await takeEndingCalls(), []);
  await gateway.setControls({ delaysLeaseReturns: false });
  const rpc = { lease: await waitForCalls("ReturnLease") };
  for (const storeId of fullStoreIds) rpc[storeId] = await endRunningWrites(storeId);
  writeFixtureJson(RELEASE, "rpc.json", rpc);
} finally {
  origin.close();
  await gateway?.kill();
  rmSync(directory, { recursive: true });
}
