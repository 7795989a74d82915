// What the library adds to a Hono app's cold start and to its requests, beside the npm stack as middleware.
// After `npm run build` and `npm ci --prefix bench/peers`: node bench/library.js [ROUNDS]
import { mkdtempSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { gzipSync } from "node:zlib";
import { build } from "esbuild";
import { startWorkerd } from "../scripts/workerd.js";
import { sendLoad } from "./load.js";
import { getQuantile } from "./timing.js";

const ROUND_COUNT = Number(process.argv[2] ?? 3);
const [STARTS_PER_ROUND, REQUEST_COUNT, CONNECTION_COUNT, STORE_COUNT, INSTALLS_PER_STORE] = [5, 500, 16, 10, 4];
/** In milliseconds. The gateway has stored exact counts by then. */
const FLUSH_DELAY = 2100;
const GATEWAY_OBJECTS = { INSTALL: "Install", STORE: "Store" };

/** @type {Record<string, Record<string, string>>} The objects of each module in peers/library. */
const VARIANTS = {
  bare: {},
  "with-gateway": GATEWAY_OBJECTS,
  middleware: GATEWAY_OBJECTS,
  "npm-stack": { RATE: "DurableObjectRateLimiter", RECORDS: "Records" },
};
const NAMES = Object.keys(VARIANTS);

/** @type {(name: string) => Record<string, string>} */
const getModules = (name) => ({
  "worker.js": `target/library/${name}.js`,
  ...(VARIANTS[name] === GATEWAY_OBJECTS && { "bawaba_bg.wasm": "dist/bawaba_bg.wasm" }),
});

/** @type {(index: number, key?: string) => import("./load.js").Call} A read, or with `key` a write. */
function createCall(index, key) {
  const authorization = `${index % STORE_COUNT}.${Math.floor(index / STORE_COUNT) % INSTALLS_PER_STORE}`;
  if (!key) return { method: "GET", path: "/orders", headers: { authorization }, status: 200 };
  const headers = { authorization, "content-type": "application/json", "idempotency-key": `${key}-${index}` };
  return { method: "POST", path: "/orders", headers, body: '{"item":"tea","count":2}', status: 201 };
}

/** @param {string} name */
async function startVariant(name) {
  const directory = mkdtempSync("target/bench-");
  const worker = { directory, modules: getModules(name), compatibilityDate: "2026-12-01", vars: {} };
  const { url, pid, startedAt, kill } = await startWorkerd({ ...worker, objects: VARIANTS[name] }, console.error);
  return {
    startTime: performance.now() - startedAt,
    /** @type {(calls: import("./load.js").Call[], connectionCount: number) => ReturnType<typeof sendLoad>} */
    send: (calls, connectionCount) => sendLoad(url, calls, connectionCount, ({ status }) => status),
    /** In microseconds, of all its threads. */
    getCpuTime: () =>
      readdirSync(`/proc/${pid}/task`).reduce(
        (sum, id) => sum + Number.parseFloat(readFileSync(`/proc/${pid}/task/${id}/schedstat`, "utf8")) / 1000,
        0,
      ),
    stop: () => kill().then(() => rmSync(directory, { recursive: true })),
  };
}

/** @type {Record<string, Record<string, number[]>>} By figure, then by variant. */
const samples = {};

/** @type {(figure: string, name: string, value: number) => void} */
function addSample(figure, name, value) {
  samples[figure] ??= {};
  samples[figure][name] = [...(samples[figure][name] ?? []), value];
}

/** @param {string} name */
async function measureColdStart(name) {
  const worker = await startVariant(name);
  try {
    addSample("start until listening, ms", name, worker.startTime);
    addSample("first read, ms", name, (await worker.send([createCall(0)], 1)).elapsed);
    addSample("first write after it, ms", name, (await worker.send([createCall(0, "first")], 1)).elapsed);
  } finally {
    await worker.stop();
  }
}

/** @param {string} name */
async function measureRequests(name) {
  const worker = await startVariant(name);
  const createCalls = (/** @type {string | undefined} */ key) =>
    Array.from({ length: REQUEST_COUNT }, (_, index) => createCall(index, key));
  try {
    for (const key of [undefined, "warm-up", "warm-up"]) await worker.send(createCalls(key), CONNECTION_COUNT);
    await sleep(FLUSH_DELAY);
    for (const [shape, key] of [["read"], ["write", "timed"], ["replay", "timed"]]) {
      const cpuBefore = worker.getCpuTime();
      const { latencies } = await worker.send(createCalls(key), CONNECTION_COUNT);
      // The gateway's background work counts as its own.
      if (VARIANTS[name] === GATEWAY_OBJECTS) await sleep(FLUSH_DELAY);
      addSample(`${shape}: CPU, µs`, name, (worker.getCpuTime() - cpuBefore) / REQUEST_COUNT);
      addSample(`${shape}: p50, ms`, name, getQuantile(latencies));
    }
  } finally {
    await worker.stop();
  }
}

await build({
  entryPoints: NAMES.map((name) => `bench/peers/library/${name}.js`),
  outdir: "target/library",
  bundle: true,
  minify: true,
  logLevel: "error",
  format: "esm",
  conditions: ["workerd", "worker"],
  alias: { bawaba: "./dist/library.js", "bawaba/hono": "./dist/hono.js" },
  external: ["cloudflare:*", "node:*", "./bawaba_bg.wasm"],
});
for (const name of NAMES) {
  const contents = Object.values(getModules(name)).map((path) => readFileSync(path));
  addSample("gzipped size, KiB", name, gzipSync(Buffer.concat(contents)).length / 1024);
}
for (let round = 0; round < ROUND_COUNT; round++) {
  for (let start = 0; start < STARTS_PER_ROUND; start++) for (const name of NAMES) await measureColdStart(name);
  for (const name of NAMES) await measureRequests(name);
}

console.log(
  `Medians of ${ROUND_COUNT} rounds: ${STORE_COUNT * INSTALLS_PER_STORE} installs, ${CONNECTION_COUNT} connections\n`,
);
console.log(`| | ${NAMES.join(" | ")} |\n|---|${"---:|".repeat(NAMES.length)}`);
for (const [figure, values] of Object.entries(samples)) {
  console.log(`| ${figure} | ${NAMES.map((name) => getQuantile(values[name]).toFixed(1)).join(" | ")} |`);
}
