// Measures the latency that each Worker adds to the floor's, with emulated delays of object calls and commits.
import { setTimeout as sleep } from "node:timers/promises";
import { sendLoad, sendSchedule } from "./load.js";
import { buildRead, buildWrite, createArray, createInstallTokens } from "./shapes.js";
import { describeDelays, formatRatio, printHeader, printRow } from "./table.js";
import { getQuantile } from "./timing.js";
import { startWorker } from "./workers.js";

/** @typedef {import("./workers.js").RunningWorker} RunningWorker */

const [ORIGIN_DELAY, ISOLATE_COUNT] = [40, 8];
const SLOW_ORIGIN = { headers: { "x-delay": `${ORIGIN_DELAY}` } };

/** With its first use on each isolate, a client stays within an install's 120 requests a minute. */
const MAX_REQUEST_COUNT = 100;
const [MAX_DURATION, WARM_UP_DURATION] = [7000, 1500];

/** Each store has one sparse read every `SPARSE_STORE_COUNT * SPARSE_GAP` milliseconds. */
const [SPARSE_STORE_COUNT, SPARSE_GAP, SPARSE_READ_COUNT] = [16, 150, 48];

/**
 * @param {RunningWorker} worker
 * @param {number} isolateCount
 * @param {(token: string, index: number) => import("./load.js").Call} buildCall
 */
async function timeSequentialClient({ extraIsolateUrls, getExpectedStatus, flushDelay }, isolateCount, buildCall) {
  const [urls, [token]] = [extraIsolateUrls.slice(0, isolateCount), createInstallTokens(1, 1)];
  const firstCalls = createArray(isolateCount, (index) => buildCall(token, MAX_REQUEST_COUNT + index));
  await sendLoad(urls, firstCalls, isolateCount, getExpectedStatus);
  await sleep(flushDelay);
  const calls = createArray(MAX_REQUEST_COUNT, (index) => buildCall(token, index));
  return (await sendLoad(urls, calls, 1, getExpectedStatus, MAX_DURATION)).latencies;
}

/** @type {(worker: RunningWorker, phase: number) => Promise<number[]>} */
async function timeSparseReads({ extraIsolateUrls: [url], getExpectedStatus }, phase) {
  const reads = createInstallTokens(SPARSE_STORE_COUNT, 1).map((token) => buildRead(token, SLOW_ORIGIN));
  const schedule = createArray(reads.length + SPARSE_READ_COUNT, (index) => ({
    call: reads[index % reads.length],
    offset: (index + phase) * SPARSE_GAP,
  }));
  // Each store's first read creates its objects.
  return (await sendSchedule(url, schedule, getExpectedStatus)).slice(reads.length);
}

const buildSlowRead = (/** @type {string} */ token) => buildRead(token, SLOW_ORIGIN);

/**
 * `phase`, from 0 to 1, keeps the contestants' scheduled requests apart.
 * @type {Record<string, (worker: RunningWorker, phase: number) => Promise<number[]>>}
 */
const SCENARIOS = {
  "One client paging, on one isolate": (worker) => timeSequentialClient(worker, 1, buildSlowRead),
  "The same, over eight isolates": (worker) => timeSequentialClient(worker, ISOLATE_COUNT, buildSlowRead),
  "Sparse reads": timeSparseReads,
  "Sequential writes": (worker) => timeSequentialClient(worker, 1, (token, key) => buildWrite(token, key, SLOW_ORIGIN)),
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
  const workers = await Promise.all(allNames.map((name) => startWorker(name, origin, { emulation })));
  await Promise.all(workers.map(warmUpWorker));
  printHeader(`${describeDelays(delays)} The origin takes ${ORIGIN_DELAY} ms.`, [
    "Scenario",
    "Worker",
    "Requests",
    "p50, ms",
    "Added p50, ms",
    "Times the peer",
  ]);
  for (const [scenario, timeScenario] of Object.entries(SCENARIOS)) {
    const results = await Promise.all(workers.map((worker, index) => timeScenario(worker, index / workers.length)));
    const medians = results.map((latencies) => getQuantile(latencies));
    const added = medians.map((median) => median - medians[allNames.indexOf("floor")]);
    for (const [index, name] of allNames.entries()) {
      const ratio = formatRatio(added[index], added[allNames.indexOf("peer")]);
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
