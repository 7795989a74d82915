// Times the operator's lists and exports with 10,000 stores, and a request's latency with 10 and with 10,000.
import { setTimeout as sleep } from "node:timers/promises";
import { sendLoad } from "./load.js";
import { ADMIN_TOKEN, buildRead, buildWrite, createArray, createMerchantTokens } from "./shapes.js";
import { formatRatio, printHeader, printRow } from "./table.js";
import { getQuantile } from "./timing.js";
import { startWorker } from "./workers.js";

/** @typedef {import("./workers.js").RunningWorker} RunningWorker */
/** @typedef {import("./load.js").Call} Call */

const [STORE_COUNT, TIMED_STORE_COUNT, CONNECTION_COUNT, CALLS_PER_STORE] = [10_000, 10, 8, 10];
/** In milliseconds. workerd has evicted an idle object by then. */
const IDLE_DURATION = 11_000;
/** In milliseconds. The lists are at most this stale. */
const MAX_STALENESS = 60_000;

/** @type {(worker: RunningWorker, path: string) => Promise<string>} */
async function readAdmin({ url }, path) {
  const response = await fetch(`${url}/_gateway/${path}`, { headers: { authorization: `Bearer ${ADMIN_TOKEN}` } });
  if (!response.ok) throw new Error(`GET ${path} got ${response.status}, not 200`);
  return response.text();
}

/** @type {(worker: RunningWorker, path: string, maxPageCount?: number) => Promise<number>} the distinct stores */
async function countListedStores(worker, path, maxPageCount = Infinity) {
  const ids = new Set();
  for (let [cursor, pageCount] = ["", 0]; cursor !== null && pageCount < maxPageCount; pageCount++) {
    const page = JSON.parse(await readAdmin(worker, `${path}&cursor=${cursor}`));
    for (const { id } of page.stores) ids.add(id);
    cursor = page.cursor;
  }
  return ids.size;
}

/** @type {(worker: RunningWorker, tokens: string[]) => Promise<void>} */
async function createStores(worker, tokens) {
  const reads = tokens.map((token) => buildRead(token));
  await sendLoad(worker.url, reads, CONNECTION_COUNT, worker.getExpectedStatus);
  const deadline = Date.now() + MAX_STALENESS;
  while ((await countListedStores(worker, "stores?limit=1000")) < tokens.length) {
    if (Date.now() > deadline)
      throw new Error(`fewer than ${tokens.length} stores are listed after ${MAX_STALENESS} ms`);
    await sleep(1000);
  }
}

/** @type {(worker: RunningWorker, storeId: string, roundCount: number) => Promise<void>} */
async function printAdminCalls(worker, storeId, roundCount) {
  const caption = `The admin API with ${STORE_COUNT.toLocaleString("en")} stores, ${roundCount} rounds.`;
  printHeader(caption, ["Call", "Stores", "Median, ms", "Slowest, ms"]);
  /** @type {Record<string, () => Promise<number>>} */
  const calls = {
    "List, first page": () => countListedStores(worker, "stores?limit=100", 1),
    "List, all pages of 1,000": () => countListedStores(worker, "stores?limit=1000"),
    "Search for one id": () => countListedStores(worker, `stores?search=${storeId}`),
    "Usage as JSON, first page": () => countListedStores(worker, "usage?limit=100", 1),
    "Usage as JSON, all pages of 1,000": () => countListedStores(worker, "usage?limit=1000"),
    "Usage as CSV": async () => (await readAdmin(worker, "usage?format=csv")).trimEnd().split("\n").length - 1,
  };
  for (const [name, countStores] of Object.entries(calls)) {
    let storeCount = 0;
    const durations = [];
    for (let round = 0; round < roundCount; round++) {
      const startedAt = performance.now();
      storeCount = await countStores();
      durations.push(performance.now() - startedAt);
    }
    printRow(name, storeCount.toLocaleString("en"), getQuantile(durations), Math.max(...durations));
  }
}

/** @type {(workers: RunningWorker[], tokens: string[], roundCount: number) => Promise<void>} */
async function printRequestLatency(workers, tokens, roundCount) {
  /** @type {(buildCall: (token: string, index: number) => Call) => Call[]} */
  const repeatCalls = (buildCall) =>
    createArray(CALLS_PER_STORE * tokens.length, (index) => buildCall(tokens[index % tokens.length], index));
  /** @type {Record<string, (round: number) => Call[]>} */
  const shapes = {
    "First read of an idle store": () => tokens.map((token) => buildRead(token)),
    Read: () => repeatCalls((token) => buildRead(token)),
    Write: (round) => repeatCalls((token, index) => buildWrite(token, `${round}-${index}`)),
  };
  const results = Object.entries(shapes).map(([name, createCalls]) => ({
    name,
    createCalls,
    samples: workers.map(() => /** @type {number[]} */ ([])),
  }));
  // Round 0 is the warm-up.
  for (let round = 0; round <= roundCount; round++) {
    if (round > 0) await sleep(IDLE_DURATION);
    for (const { createCalls, samples } of results) {
      for (const [index, { url, getExpectedStatus }] of workers.entries()) {
        const { latencies } = await sendLoad(url, createCalls(round), 1, getExpectedStatus);
        if (round > 0) samples[index].push(...latencies);
      }
    }
  }
  const storeTitles = [TIMED_STORE_COUNT, STORE_COUNT].map((count) => `${count.toLocaleString("en")} stores, ms`);
  printHeader(`Median latency on one connection, ${roundCount} interleaved rounds.`, [
    "Request",
    ...storeTitles,
    "Ratio",
  ]);
  for (const { name, samples } of results) {
    const [few, many] = samples.map((latencies) => getQuantile(latencies));
    printRow(name, few, many, formatRatio(many, few));
  }
}

/** @type {(origin: string, roundCount: number) => Promise<void>} */
export async function printDirectory(origin, roundCount) {
  const tokens = createMerchantTokens(STORE_COUNT);
  const timedTokens = tokens.slice(-TIMED_STORE_COUNT);
  const [small, large] = [await startWorker("bawaba", origin), await startWorker("bawaba", origin)];
  await createStores(large, tokens);
  await createStores(small, timedTokens);
  await printRequestLatency([small, large], timedTokens, roundCount);
  await printAdminCalls(large, timedTokens[0].split(".")[0], roundCount);
  await Promise.all([small.stop(), large.stop()]);
}
