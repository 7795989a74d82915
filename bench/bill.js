// Measures what the objects use under several arrival patterns, and computes the bill from that.
import { hash } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { sendLoad, sendSchedule } from "./load.js";
import { buildRead, buildWrite, createArray, createInstallTokens } from "./shapes.js";
import { describeDelays, formatRatio, printHeader, printRow } from "./table.js";
import { waitForWindow } from "./timing.js";
import { measureUsage } from "./usage.js";
import { NEAR_DELAYS, startWorker } from "./workers.js";

/** Cloudflare's prices, in dollars a million. Duration costs $12.50 a million GB-s, and an object counts as 128 MB. */
const PRICE = { call: 0.15, row: 1, awakeSecond: 12.5 * 0.128 };
/** Long enough to include the alarms of both Workers, which run about once a minute. */
const DURATION = 180_000;

/** The install's limit is twice the shipped one, so that two requests a second stay within it. */
const [STORE_COUNT, INSTALL_LIMIT] = [4, 240];

/** Delays each pattern and each store, so that their bursts do not compete for the CPU. In milliseconds. */
const [PATTERN_STAGGER, STORE_STAGGER] = [530, 1130];

/** The time within one window that a pattern needs to fill an install's limit and then be rejected. */
const REJECTION_DURATION = 25_000;

/**
 * The traffic of one install, which is alone in its store.
 * @typedef {object} Pattern
 * @property {string} name
 * @property {(seed: number) => number[]} getOffsets in milliseconds
 * @property {(token: string, index: number) => import("./load.js").Call} [buildCall] a read unless given
 * @property {(token: string) => import("./load.js").Call[]} [prepare] the first use; one read unless given
 */

/** @type {(period: number, burstSize?: number, gap?: number) => () => number[]} */
const repeatEvery =
  (period, burstSize = 1, gap = 0) =>
  () =>
    createArray(DURATION / period, (burst) => createArray(burstSize, (index) => burst * period + index * gap)).flat();

/** @type {(meanGap: number, seed: number) => number[]} */
function getPoissonOffsets(meanGap, seed) {
  const offsets = [];
  for (let offset = 0; offset < DURATION; ) {
    offsets.push(offset);
    const uniform = hash("md5", `${seed} ${offsets.length}`, "buffer").readUInt32BE() / 2 ** 32;
    offset -= meanGap * Math.log(1 - uniform);
  }
  return offsets;
}

const prepareWrite = (/** @type {string} */ token) => [buildWrite(token, "first")];

/** @type {Pattern[]} */
const PATTERNS = [
  { name: "Bursts: 30 reads 20 ms apart, every 10 s", getOffsets: repeatEvery(10_000, 30, 20) },
  { name: "An even two reads a second", getOffsets: repeatEvery(500) },
  { name: "Poisson, two reads a second", getOffsets: (seed) => getPoissonOffsets(500, seed) },
  { name: "Pairs: two reads 100 ms apart, every 5 s", getOffsets: repeatEvery(5000, 2, 100) },
  { name: "Sparse: one read every 5 s", getOffsets: repeatEvery(5000) },
  { name: "Idle: one read every 20 s", getOffsets: repeatEvery(20_000) },
  { name: "Idle pairs: two reads 100 ms apart, every 60 s", getOffsets: repeatEvery(60_000, 2, 100) },
  { name: "First writes, two a second", getOffsets: repeatEvery(500), buildCall: buildWrite, prepare: prepareWrite },
  {
    name: "Replays, two a second",
    getOffsets: repeatEvery(500),
    buildCall: (token) => buildWrite(token, "first"),
    prepare: prepareWrite,
  },
  {
    name: "Rejections, 20 a second",
    getOffsets: () => createArray(100, (index) => index * 50),
    buildCall: (token) => buildRead(token, { status: 429 }),
    prepare: (token) => createArray(INSTALL_LIMIT, () => buildRead(token)),
  },
];

/** @type {(pattern: Pattern, worker: import("./workers.js").RunningWorker) => ReturnType<typeof measureUsage>} */
async function measurePattern(pattern, worker) {
  const { getOffsets, buildCall = (token) => buildRead(token), prepare = (token) => [buildRead(token)] } = pattern;
  const [[url], tokens] = [worker.extraIsolateUrls, createInstallTokens(STORE_COUNT, 1)];
  const schedule = tokens.flatMap((token, seed) =>
    getOffsets(seed).map((offset, index) => ({ call: buildCall(token, index), offset: offset + seed * STORE_STAGGER })),
  );
  if (schedule[0].call.status === 429) await waitForWindow(REJECTION_DURATION);
  await sendLoad(url, tokens.flatMap(prepare), 16, worker.getExpectedStatus);
  const usage = await measureUsage(worker, () => sendSchedule(url, schedule, worker.getExpectedStatus));
  await worker.stop();
  return usage;
}

/** @param {Awaited<ReturnType<typeof measureUsage>>} usage */
const computeDollars = ({ calls, rows, alarmsSet, alarmRuns, awakeMilliseconds }) =>
  (calls + alarmRuns) * PRICE.call + (rows + alarmsSet) * PRICE.row + (awakeMilliseconds / 1000) * PRICE.awakeSecond;

/** @type {(policy: any) => object} The peer has no policy. */
const raiseInstallLimit = (policy = { limits: {} }) => ({
  ...policy,
  limits: { ...policy.limits, install: { requests: INSTALL_LIMIT } },
});

/** @type {(names: string[], origin: string) => Promise<void>} */
export async function printBill(names, origin) {
  const emulation = { delays: NEAR_DELAYS, isolateCount: 1 };
  const options = { emulation, editPolicy: raiseInstallLimit, extraVars: { PEER_INSTALL_LIMIT: INSTALL_LIMIT } };
  const startContestants = () => Promise.all(names.map((name) => startWorker(name, origin, options)));
  const workerSets = await Promise.all(PATTERNS.map(startContestants));
  const results = await Promise.all(
    PATTERNS.map(async (pattern, index) => {
      await sleep(index * PATTERN_STAGGER);
      return Promise.all(workerSets[index].map((worker) => measurePattern(pattern, worker)));
    }),
  );
  printHeader(`Per request, on one isolate. ${describeDelays(NEAR_DELAYS)}`, [
    "Pattern",
    "Worker",
    "Object calls",
    "Rows written",
    "Alarms set",
    "Alarms run",
    "Awake, ms",
    "$ a million, computed",
    "Times the peer",
  ]);
  for (const [patternIndex, usages] of results.entries()) {
    const dollars = usages.map(computeDollars);
    for (const [index, { calls, rows, alarmsSet, alarmRuns, awakeMilliseconds }] of usages.entries()) {
      const label = index === 0 ? PATTERNS[patternIndex].name : "";
      const ratio = formatRatio(dollars[index], dollars[names.indexOf("peer")]);
      printRow(
        label,
        names[index],
        calls,
        rows,
        alarmsSet,
        alarmRuns,
        awakeMilliseconds,
        dollars[index].toFixed(2),
        ratio,
      );
    }
  }
}
