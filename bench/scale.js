// Measures the object calls of one busy store, whose reads are spread over several isolates.
import { sendLoad } from "./load.js";
import { buildRead, createMerchantTokens } from "./shapes.js";
import { describeDelays, printHeader, printRow } from "./table.js";
import { measureUsage } from "./usage.js";
import { NEAR_DELAYS, startWorker } from "./workers.js";

const [LIMIT, ISOLATE_COUNT, CONNECTION_COUNT] = [1_000_000, 4, 32];
const [WARM_UP_DURATION, DURATION, MAX_READ_COUNT] = [1000, 5000, 200_000];

/** @param {any} policy */
const raiseLimits = (policy) => ({
  ...policy,
  limits: { ...policy.limits, ceiling: { requests: LIMIT }, plans: { enterprise: { requests: LIMIT } } },
});

/** @type {(names: string[], origin: string) => Promise<void>} */
export async function printScale(names, origin) {
  printHeader(
    `One store and one key, ${LIMIT.toLocaleString("en")} a minute, ${ISOLATE_COUNT} isolates. ${describeDelays(NEAR_DELAYS)}`,
    ["Worker", "Reads a second", "Object calls a read", "Rows a read", "Reads an object call", "Object calls a second"],
  );
  const reads = Array(MAX_READ_COUNT).fill(buildRead(createMerchantTokens(1)[0]));
  for (const name of names) {
    const emulation = { delays: NEAR_DELAYS, isolateCount: ISOLATE_COUNT };
    const worker = await startWorker(name, origin, { emulation, editPolicy: raiseLimits });
    const sendReads = async (/** @type {number} */ duration) =>
      (await sendLoad(worker.extraIsolateUrls, reads, CONNECTION_COUNT, worker.getExpectedStatus, duration)).latencies;
    await sendReads(WARM_UP_DURATION);
    const { rate, calls, rows } = await measureUsage(worker, () => sendReads(DURATION));
    await worker.stop();
    printRow(name, rate, calls, rows, 1 / calls, rate * calls);
  }
}
