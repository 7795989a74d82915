// Sends requests, over a fixed number of connections or on a schedule, and checks the status of every response.
import { setTimeout as sleep } from "node:timers/promises";
import { Client, Pool } from "undici";

/**
 * @typedef {object} Call
 * @property {string} method
 * @property {string} path
 * @property {Record<string, string>} headers
 * @property {Buffer | string} [body]
 * @property {number} status what it must get from a gateway
 */

/** @typedef {{ call: Call, offset: number }} ScheduledCall `offset` is in milliseconds from the start */

/**
 * @param {Client | Pool} client
 * @param {Call} call
 * @returns {Promise<number>} its status, once the whole response is there
 */
const sendCall = (client, { method, path, headers, body }) =>
  new Promise((resolve, reject) => {
    let status = 0;
    client.dispatch(
      { method, path, headers, body },
      {
        onRequestStart() {},
        onResponseData() {},
        onResponseStart(_, code) {
          status = code;
        },
        onResponseEnd: () => resolve(status),
        onResponseError: (_, error) => reject(error),
      },
    );
  });

/**
 * @param {Client | Pool} client
 * @param {Call} call
 * @param {number} expectedStatus
 * @returns {Promise<number>} its latency in milliseconds
 */
async function timeCall(client, call, expectedStatus) {
  const sentAt = performance.now();
  const status = await sendCall(client, call);
  if (status !== expectedStatus) throw new Error(`${call.method} ${call.path} got ${status}, not ${expectedStatus}`);
  return performance.now() - sentAt;
}

/**
 * Each connection sends its next call when the previous one has its response.
 * @param {string | string[]} urls each connection uses them in rotation
 * @param {Call[]} calls
 * @param {number} connections
 * @param {(call: Call) => number} getExpectedStatus
 * @param {number} [maxDuration] milliseconds after which the remaining calls are dropped
 * @returns {Promise<{ elapsed: number, latencies: number[] }>} in milliseconds
 */
export async function sendLoad(urls, calls, connections, getExpectedStatus, maxDuration = Infinity) {
  const [queue, latencies, startedAt] = [calls.values(), /** @type {number[]} */ ([]), performance.now()];
  const clientSets = Array.from({ length: connections }, () => [urls].flat().map((url) => new Client(url)));
  /** @type {(clients: Client[], firstIndex: number) => Promise<void>} */
  const drainQueue = async (clients, firstIndex) => {
    let index = firstIndex;
    for (const call of queue) {
      latencies.push(await timeCall(clients[index++ % clients.length], call, getExpectedStatus(call)));
      if (performance.now() - startedAt >= maxDuration) break;
    }
  };
  await Promise.all(clientSets.map(drainQueue));
  const elapsed = performance.now() - startedAt;
  await Promise.all(clientSets.flat().map((client) => client.close()));
  return { elapsed, latencies };
}

/**
 * Sends each call at its offset, whether or not earlier ones have their responses.
 * @param {string} url
 * @param {ScheduledCall[]} schedule
 * @param {(call: Call) => number} getExpectedStatus
 * @returns {Promise<number[]>} the latencies in milliseconds
 */
export async function sendSchedule(url, schedule, getExpectedStatus) {
  const pool = new Pool(url);
  const latencies = await Promise.all(
    schedule.map(({ call, offset }) => sleep(offset).then(() => timeCall(pool, call, getExpectedStatus(call)))),
  );
  await pool.close();
  return latencies;
}
