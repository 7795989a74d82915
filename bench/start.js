// Times a Worker from its launch to its first response.
import { sendLoad } from "./load.js";
import { getQuantile } from "./timing.js";
import { startWorker } from "./workers.js";

/**
 * @param {import("./load.js").Call} call
 * @param {string} name
 * @param {string} origin
 * @param {number} rounds
 * @returns {Promise<number>} the median of the milliseconds from launching workerd to its first response
 */
export async function timeStart(call, name, origin, rounds) {
  const durations = [];
  while (durations.length < rounds) {
    const { url, getExpectedStatus, startedAt, stop } = await startWorker(name, origin);
    await sendLoad(url, [call], 1, getExpectedStatus);
    durations.push(performance.now() - startedAt);
    await stop();
  }
  return getQuantile(durations);
}
