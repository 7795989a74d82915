// Times the Workers' throughput on shapes, in interleaved rounds.
import { setTimeout as sleep } from "node:timers/promises";
import { sendLoad } from "./load.js";
import { formatRatio, printHeader, printRow } from "./table.js";
import { startWorker } from "./workers.js";

/** @typedef {import("./workers.js").RunningWorker} RunningWorker */
/** @typedef {import("./shapes.js").Round} Round */
/** @typedef {import("./shapes.js").Shape} Shape */
/** @typedef {{ rate: number, cpu: number, p50: number, p99: number }} Measurements */

/** Longer than a burst's gap, and shorter than the idleness that evicts an object. */
const BATCH_INTERVAL = 1200;

/** In milliseconds, for each shape. V8 optimises both JavaScript and WebAssembly only once they have run often. */
const WARM_UP_DURATION = 4000;

/** The time within one window that a round needs to fill its limits, before the timed rejections. */
const FILL_DURATION = 6000;
const [WINDOW_DURATION, CONNECTION_COUNT] = [60_000, 32];

/** @type {(values: number[], share?: number) => number} */
export const getQuantile = (values, share = 0.5) => values.toSorted((a, b) => a - b)[Math.floor(values.length * share)];

/**
 * Waits for the next window unless `duration` milliseconds remain: its start would admit what must be rejected.
 * @param {number} duration
 */
export async function waitForWindow(duration) {
  const timeLeft = WINDOW_DURATION - (Date.now() % WINDOW_DURATION);
  if (timeLeft < duration) await sleep(timeLeft);
}

/** @param {RunningWorker[]} workers */
const waitForFlush = (workers) => sleep(Math.max(...workers.map(({ flushDelay }) => flushDelay)));

/** @param {Round} round */
const expectsRejections = ({ timed }) => timed[0][0].status === 429;

/** @type {(worker: RunningWorker, round: Round, maxDuration: number) => Promise<void>} */
async function prepareRound({ url, getExpectedStatus, flushDelay }, round, maxDuration) {
  // Only Bawaba's windows are aligned to the clock.
  if (expectsRejections(round) && flushDelay > 0) await waitForWindow(FILL_DURATION + maxDuration);
  await sendLoad(url, round.prepare, Math.max(round.connections ?? CONNECTION_COUNT, 4), getExpectedStatus);
}

/**
 * The workers take turns at each batch. Their CPU time includes their trailing work.
 * @type {(workers: RunningWorker[], round: Round, maxDuration: number) => Promise<Measurements[]>}
 */
async function timeBatches(workers, round, maxDuration) {
  const { timed, connections = CONNECTION_COUNT } = round;
  await Promise.all(workers.map((worker) => prepareRound(worker, round, maxDuration)));
  if (expectsRejections(round) || timed.length > 1) await waitForFlush(workers);

  const cpuBefore = workers.map((worker) => worker.getCpuTime());
  const results = workers.map(() => ({ elapsed: 0, latencies: /** @type {number[]} */ ([]) }));
  for (const batch of timed) {
    for (const [index, { url, getExpectedStatus }] of workers.entries()) {
      if (timed.length > 1) await sleep(BATCH_INTERVAL / workers.length);
      const { elapsed, latencies } = await sendLoad(url, batch, connections, getExpectedStatus, maxDuration);
      results[index].elapsed += elapsed;
      results[index].latencies.push(...latencies);
    }
  }
  await waitForFlush(workers);
  return results.map(({ elapsed, latencies }, index) => ({
    rate: (1000 * latencies.length) / elapsed,
    cpu: (workers[index].getCpuTime() - cpuBefore[index]) / latencies.length,
    p50: getQuantile(latencies),
    p99: getQuantile(latencies, 0.99),
  }));
}

/**
 * @param {Shape} shape
 * @param {RunningWorker[]} workers
 * @param {number} roundCount
 * @param {number} maxDuration
 * @returns {Promise<Record<string, Measurements>>} the medians of each Worker
 */
async function timeShape(shape, workers, roundCount, maxDuration) {
  const results = new Map(workers.map((worker) => [worker, /** @type {Measurements[]} */ ([])]));
  for (let roundIndex = 0; roundIndex < roundCount; roundIndex++) {
    const round = await shape.createRound();
    const rotated = workers.map((_, index) => workers[(index + roundIndex) % workers.length]);
    // The workers share the pauses of a round that has several batches.
    for (const group of round.timed.length > 1 ? [rotated] : rotated.map((worker) => [worker])) {
      const measurements = await timeBatches(group, round, maxDuration);
      for (const [index, worker] of group.entries()) results.get(worker)?.push(measurements[index]);
    }
  }
  const getMedians = (/** @type {Measurements[]} */ all) => {
    const getMedian = (/** @type {keyof Measurements} */ figure) => getQuantile(all.map((figures) => figures[figure]));
    return { rate: getMedian("rate"), cpu: getMedian("cpu"), p50: getMedian("p50"), p99: getMedian("p99") };
  };
  return Object.fromEntries([...results].map(([{ name }, all]) => [name, getMedians(all)]));
}

/** @type {(shape: Shape, workers: RunningWorker[], duration: number) => Promise<unknown>} */
async function warmUpWorkers(shape, workers, duration) {
  const round = await shape.createRound();
  const { timed, connections = CONNECTION_COUNT } = round;
  return Promise.all(
    workers.map(async (worker) => {
      await prepareRound(worker, round, duration);
      await sendLoad(worker.url, timed.flat(), connections, worker.getExpectedStatus, duration);
    }),
  );
}

/**
 * @param {import("./shapes.js").Deployment["population"]} population
 * @param {RunningWorker[]} workers
 * @returns {Promise<string>} a suffix for the shapes' names
 */
async function populateWorkers(population, workers) {
  if (!population) return "";
  const calls = population.createCalls();
  const [{ latencies }] = await Promise.all(
    workers.map(({ url, getExpectedStatus }) =>
      sendLoad(url, calls, CONNECTION_COUNT, getExpectedStatus, population.maxDuration),
    ),
  );
  return population.describe?.(latencies.length) ?? "";
}

/** @type {(shape: Shape, name: string) => boolean} */
function isSupported({ bawabaOnly, deployment }, name) {
  if (deployment?.editPolicy) return name === "bawaba";
  return !bawabaOnly || name === "bawaba" || name === "baseline";
}

/**
 * @param {Shape[]} shapes
 * @param {string[]} names
 * @param {string} origin
 * @param {number} roundCount
 * @param {number} maxDuration milliseconds after which a batch is cut short
 */
export async function printThroughput(shapes, names, origin, roundCount, maxDuration) {
  printHeader(`Medians of ${roundCount} rounds, each of at most ${maxDuration / 1000} s of load.`, [
    "Shape",
    "Worker",
    "Requests a second",
    "CPU, µs",
    "p50, ms",
    "p99, ms",
    "Times the peer",
    "Times the single object",
    "Times the floor",
  ]);
  for (const group of Map.groupBy(shapes, (shape) => shape.deployment ?? shape).values()) {
    const { editPolicy, extraVars, population } = group[0].deployment ?? {};
    const groupNames = names.filter((name) => group.some((shape) => isSupported(shape, name)));
    if (groupNames.length === 0) continue;
    const workers = await Promise.all(groupNames.map((name) => startWorker(name, origin, { editPolicy, extraVars })));
    const getWorkers = (/** @type {Shape} */ shape) => workers.filter(({ name }) => isSupported(shape, name));
    const suffix = await populateWorkers(population, workers);
    for (const shape of group) await warmUpWorkers(shape, getWorkers(shape), WARM_UP_DURATION);
    await waitForFlush(workers);
    for (const shape of group) {
      const results = await timeShape(shape, getWorkers(shape), roundCount, maxDuration);
      for (const [index, [name, { rate, cpu, p50, p99 }]] of Object.entries(results).entries()) {
        const ratios = [results.peer, results["single-object"], results.floor].map((reference) =>
          formatRatio(rate, reference?.rate),
        );
        printRow(index === 0 ? shape.name + suffix : "", name, rate, cpu, p50, p99, ...ratios);
      }
    }
    await Promise.all(workers.map((worker) => worker.stop()));
  }
}
