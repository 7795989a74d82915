// Measures the latency that each Worker adds to the floor's, with emulated delays of object calls and commits.
import { setTimeout as sleep } from "node:timers/promises";
import { sendLoad, sendSchedule } from "./load.js";
import { buildRead, buildWrite, createArray, createInstallTokens } from "./shapes.js";
import { describeDelays, formatRatio, printHeader, printRow } from "./table.js";
import { getQuantile } from "./timing.js";
import { startWorker } from "./workers.js";

/** @typedef {import("./workers.js").RunningWorker} RunningWorker */
/** @typedef {(token: string, index: number) => import("./load.js").Call} BuildCall */

const [ORIGIN_DELAY, ISOLATE_COUNT] = [40, 8];
const SLOW_ORIGIN = { headers: { "x-delay": `${ORIGIN_DELAY}` } };

/** With its first use on each isolate, a client stays within an install's 120 requests a minute. */
const MAX_REQUEST_COUNT = 100;
const [MAX_DURATION, WARM_UP_DURATION] = [7000, 1500];

/** Each store has one sparse call every `SPARSE_STORE_COUNT * SPARSE_GAP` milliseconds. */
const [SPARSE_STORE_COUNT, SPARSE_GAP, SPARSE_CALL_COUNT] = [16, 150, 48];

/**
 * @param {RunningWorker} worker
 * @param {BuildCall} buildCall
 * @param {{ isolateCount?: number, keyCount?: number }} [options] the requests take turns at both
 */
async function timeSequentialClient(
  { extraIsolateUrls, getExpectedStatus, flushDelay },
  buildCall,
  { isolateCount = 1, keyCount = 1 } = {},
) {
  const [urls, tokens] = [extraIsolateUrls.slice(0, isolateCount), createInstallTokens(keyCount, keyCount)];
  const buildNthCall = (/** @type {number} */ index) => buildCall(tokens[index % keyCount], index);
  const firstCalls = createArray(isolateCount * keyCount, (index) => buildNthCall(MAX_REQUEST_COUNT + index));
  await sendLoad(urls, firstCalls, isolateCount, getExpectedStatus);
  await sleep(flushDelay);
  const calls = createArray(MAX_REQUEST_COUNT, buildNthCall);
  return (await sendLoad(urls, calls, 1, getExpectedStatus, MAX_DURATION)).latencies;
}

/** @type {(worker: RunningWorker, buildCall: BuildCall, phase: number) => Promise<number[]>} */
async function timeSparseCalls({ extraIsolateUrls: [url], getExpectedStatus }, buildCall, phase) {
  const tokens = createInstallTokens(SPARSE_STORE_COUNT, 1);
  const schedule = createArray(tokens.length + SPARSE_CALL_COUNT, (index) => ({
    call: buildCall(tokens[index % tokens.length], index),
    offset: (index + phase) * SPARSE_GAP,
  }));
  // Each store's first call creates its objects.
  return (await sendSchedule(url, schedule, getExpectedStatus)).slice(tokens.length);
}

/** @type {(...paths: string[]) => BuildCall} */
const createReadBuilder =
  (...paths) =>
  (token, index) =>
    buildRead(token, { ...SLOW_ORIGIN, path: paths[index % paths.length] });

/** @type {(path: string) => BuildCall} */
const createWriteBuilder = (path) => (token, key) => buildWrite(token, key, { ...SLOW_ORIGIN, path });

/**
 * Only the routes of the scenarios that name them meet these limits, and none is reached.
 * @param {any} policy
 */
function addRouteLimits(policy) {
  const rules = {
    search: { routes: ["GET /v1/search"], requests: 600 },
    exports: { routes: ["GET /v1/exports"], requests: 6000, cost: { "GET /v1/exports": 5 } },
    feed: { routes: ["GET /v1/feed"], requests: 600, burst: 600 },
  };
  const groups = { ...policy.limits.groups, imports: { routes: ["POST /v1/imports"], requests: 600, at_once: 5 } };
  return { ...policy, limits: { ...policy.limits, rules, groups } };
}

/**
 * `phase`, from 0 to 1, keeps the contestants' scheduled requests apart.
 * @type {Record<string, (worker: RunningWorker, phase: number) => Promise<number[]>>}
 */
const SCENARIOS = {
  "One client paging, on one isolate": (worker) => timeSequentialClient(worker, createReadBuilder("/v1/orders")),
  "The same, over eight isolates": (worker) =>
    timeSequentialClient(worker, createReadBuilder("/v1/orders"), { isolateCount: ISOLATE_COUNT }),
  "Three routes with different rules and costs": (worker) =>
    timeSequentialClient(worker, createReadBuilder("/v1/orders", "/v1/search", "/v1/exports")),
  "Thirty installs of one store": (worker) =>
    timeSequentialClient(worker, createReadBuilder("/v1/orders"), { keyCount: 30 }),
  "Paging under a token bucket": (worker) => timeSequentialClient(worker, createReadBuilder("/v1/feed")),
  "Sparse reads": (worker, phase) => timeSparseCalls(worker, createReadBuilder("/v1/orders"), phase),
  "Sequential writes": (worker) => timeSequentialClient(worker, createWriteBuilder("/v1/orders")),
  "An idle caller's write": (worker, phase) => timeSparseCalls(worker, createWriteBuilder("/v1/orders"), phase),
  "Writes in a group": (worker) => timeSequentialClient(worker, createWriteBuilder("/v1/imports")),
};

/** @param {RunningWorker} worker */
function warmUpWorker({ extraIsolateUrls, getExpectedStatus }) {
  const tokens = createInstallTokens(8, 1);
  const calls = createArray(25, (key) => tokens.flatMap((token) => [buildRead(token), buildWrite(token, key)])).flat();
  return sendLoad(extraIsolateUrls, calls, 16, getExpectedStatus, WARM_UP_DURATION);
}

/** @type {(names: string[], origin: string, delays: import("./workers.js").Delays) => Promise<void>} */
export async function printLatency(names, origin, delays) {
  const emulation = { delays, isolateCount: ISOLATE_COUNT };
  const allNames = [...new Set([...names, "floor"])];
  const workers = await Promise.all(
    allNames.map((name) => startWorker(name, origin, { emulation, editPolicy: addRouteLimits })),
  );
  await Promise.all(workers.map(warmUpWorker));
  printHeader(`${describeDelays(delays)} The origin takes ${ORIGIN_DELAY} ms.`, [
    "Scenario",
    "Worker",
    "Requests",
    "p50, ms",
    "Added p50, ms",
    "The single object's divided by this",
  ]);
  for (const [scenario, timeScenario] of Object.entries(SCENARIOS)) {
    const results = await Promise.all(workers.map((worker, index) => timeScenario(worker, index / workers.length)));
    const medians = results.map((latencies) => getQuantile(latencies));
    const added = medians.map((median) => median - medians[allNames.indexOf("floor")]);
    for (const [index, name] of allNames.entries()) {
      const ratio =
        allNames.includes("single-object") && name !== "floor"
          ? formatRatio(added[allNames.indexOf("single-object")], added[index])
          : "";
      printRow(
        index === 0 ? scenario : "",
        name,
        results[index].length,
        medians[index],
        added[index].toFixed(1),
        ratio,
      );
    }
  }
  await Promise.all(workers.map((worker) => worker.stop()));
}
