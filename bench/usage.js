// Measures what a Worker's objects use, through metered.js.
import { setTimeout as sleep } from "node:timers/promises";

/** Long enough for a lease to end and for the flush that may follow its return. */
const IDLE_DELAY = 2500;
const [POLL_INTERVAL, MAX_POLL_COUNT] = [100, 50];

/**
 * Returns the counts once the trailing work has ended.
 * @param {import("./workers.js").RunningWorker} worker
 */
async function readIdleCounts({ url, name }) {
  await sleep(IDLE_DELAY);
  for (let pollCount = 0; pollCount < MAX_POLL_COUNT; pollCount++) {
    const counts = /** @type {Record<string, number>} */ (await (await fetch(`${url}/__counts`)).json());
    if (!counts.pendingTasks) return counts;
    await sleep(POLL_INTERVAL);
  }
  throw new Error(
    `${name} has an object awake ${IDLE_DELAY + POLL_INTERVAL * MAX_POLL_COUNT} ms after its last request`,
  );
}

/**
 * Per request, without the trailing work of earlier requests and with that of these.
 * @param {import("./workers.js").RunningWorker} worker
 * @param {() => Promise<number[]>} sendRequests returns one latency for each request
 */
export async function measureUsage(worker, sendRequests) {
  const before = await readIdleCounts(worker);
  const startedAt = performance.now();
  const requestCount = (await sendRequests()).length;
  const rate = (1000 * requestCount) / (performance.now() - startedAt);
  const after = await readIdleCounts(worker);
  const getPerRequest = (/** @type {string} */ name) => ((after[name] ?? 0) - (before[name] ?? 0)) / requestCount;
  return {
    rate,
    calls: getPerRequest("calls"),
    rows: getPerRequest("storage.rows"),
    alarmsSet: getPerRequest("storage.alarms"),
    alarmRuns: getPerRequest("alarmRuns"),
    awakeMilliseconds: getPerRequest("awakeMilliseconds"),
  };
}
