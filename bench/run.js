// npm run bench -- [--rounds 5] [--seconds N] [--only bawaba,peer] [--baseline DIRECTORY]
//   [main | breadth | latency | far | scale | bill | directory | start | a shape's name]...
import { cpus } from "node:os";
import { parseArgs } from "node:util";
import { printBill } from "./bill.js";
import { printDirectory } from "./directory.js";
import { printLatency } from "./latency.js";
import { startOrigin } from "./origin.js";
import { printScale } from "./scale.js";
import { BREADTH, buildRead, createInstallTokens, MAIN } from "./shapes.js";
import { timeStart } from "./start.js";
import { printHeader, printRow } from "./table.js";
import { printThroughput } from "./timing.js";
import { FAR_DELAYS, NEAR_DELAYS, registerBaseline, stopAllWorkers } from "./workers.js";

const { values, positionals } = parseArgs({
  options: {
    rounds: { type: "string", default: "5" },
    seconds: { type: "string" },
    only: { type: "string" },
    baseline: { type: "string" },
  },
  allowPositionals: true,
});
const selectedNames = positionals.length > 0 ? positionals : ["main"];
const [origin, roundCount] = [await startOrigin(), Number(values.rounds)];
if (values.baseline) registerBaseline(values.baseline);

/** @param {string[]} otherNames the Workers that run beside the builds, unless `--only` is given */
const getContestants = (...otherNames) =>
  values.only?.split(",") ?? ["bawaba", ...(values.baseline ? ["baseline"] : []), ...otherNames];

/** @type {(group: string, shapes: import("./shapes.js").Shape[], defaultSeconds: number) => Promise<void>} */
async function printSelectedShapes(group, shapes, defaultSeconds) {
  const selected = shapes.filter(({ name }) => selectedNames.includes(group) || selectedNames.includes(name));
  if (selected.length === 0) return;
  const maxDuration = 1000 * Number(values.seconds ?? defaultSeconds);
  await printThroughput(selected, getContestants("peer", "single-object", "floor"), origin, roundCount, maxDuration);
}

async function printStart() {
  printHeader(`Medians of ${roundCount} rounds.`, ["Worker", "Launch to first response, ms"]);
  const call = buildRead(createInstallTokens(1, 1)[0]);
  for (const name of getContestants("peer", "single-object", "floor"))
    printRow(name, await timeStart(call, name, origin, roundCount));
}

const GROUPS = {
  latency: () => printLatency(getContestants("peer", "single-object"), origin, NEAR_DELAYS),
  far: () => printLatency(getContestants("peer", "single-object"), origin, FAR_DELAYS),
  scale: () =>
    printScale(
      getContestants().filter((name) => name === "bawaba" || name === "baseline"),
      origin,
    ),
  bill: () => printBill(getContestants("peer"), origin),
  directory: () => printDirectory(origin, roundCount),
  start: printStart,
};

const knownNames = ["main", "breadth", ...Object.keys(GROUPS), ...[...MAIN, ...BREADTH].map(({ name }) => name)];
const unknownName = selectedNames.find((name) => !knownNames.includes(name));
if (unknownName) throw new Error(`unknown group or shape "${unknownName}"; expected one of: ${knownNames.join("; ")}`);

console.log(`${cpus().length} cores of ${cpus()[0].model}`);
try {
  await printSelectedShapes("main", MAIN, 5);
  await printSelectedShapes("breadth", BREADTH, 1);
  for (const [name, printGroup] of Object.entries(GROUPS)) if (selectedNames.includes(name)) await printGroup();
} finally {
  await stopAllWorkers();
}
process.exit();
