// The Workers that are timed, each in a bare workerd of its own.
import { mkdtempSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { readSettings } from "../cli/config.js";
import { startWorkerd } from "../scripts/workerd.js";
import { ADMIN_TOKEN, PAGE_ORIGIN } from "./shapes.js";

/** @typedef {{ workerCall: number, objectCall: number, commit: number }} Delays in milliseconds */

/**
 * @typedef {object} StartOptions
 * @property {(policy: any, origin: string) => object} [editPolicy] returns the policy to use instead of the shipped one
 * @property {Record<string, unknown>} [extraVars]
 * @property {{ delays: Delays, isolateCount: number }} [emulation] runs the Worker behind metered.js
 */

/**
 * `flushDelay` is the time in milliseconds after a burst by which the Worker's trailing work has ended.
 * @typedef {Pick<import("../scripts/workerd.js").Worker, "modules" | "vars" | "objects"> & { flushDelay?: number }} Contestant
 */

/** Published figures for calls and commits within one of Cloudflare's locations. */
export const NEAR_DELAYS = { workerCall: 8, objectCall: 8, commit: 11 };
export const FAR_DELAYS = { ...NEAR_DELAYS, workerCall: 100 };

const { vars, compatibility_date: compatibilityDate } = readSettings({});

/** @type {(directory: string, vars: object, flushDelay: number) => Contestant} */
const describeBuild = (directory, vars, flushDelay) => ({
  modules: { "worker.js": join(directory, "worker.js"), "bawaba_bg.wasm": join(directory, "bawaba_bg.wasm") },
  vars: { ...vars, ADMIN_TOKEN },
  objects: { INSTALL: "Install", STORE: "Store" },
  flushDelay,
});

const bawaba = describeBuild("dist", vars, 1400);
const peer = {
  modules: { "worker.js": "target/peers/hono-stack.js" },
  vars: {},
  objects: { RATE: "DurableObjectRateLimiter", RECORDS: "Records" },
};

const allOptionsPolicy = /** @type {any} */ (structuredClone(vars.POLICY));
Object.assign(allOptionsPolicy, { cors: { origins: [PAGE_ORIGIN] } });
Object.assign(allOptionsPolicy.limits, { shadow: ["store"], fail_open_reads: true });
Object.assign(allOptionsPolicy.idempotency, {
  key_optional: true,
  compare_query: true,
  at_most_once: ["POST /v1/orders"],
});

/** @type {Record<string, Contestant>} */
const CONTESTANTS = {
  bawaba,
  peer,
  "single-object": {
    modules: { "worker.js": "bench/peers/single-object.js" },
    vars: {},
    objects: { TENANT: "Tenant" },
  },
  floor: { modules: { "worker.js": "target/peers/passthrough.js" }, vars: {}, objects: {} },
  switches: {
    ...bawaba,
    modules: { "main.js": "bench/peers/with-events.js", ...bawaba.modules },
    vars: { POLICY: allOptionsPolicy },
  },
};

/**
 * Adds the contestant `baseline`. Release 0.1.0 flushes its counts up to 2 s after a burst, and lacks the rules that
 * the latency scenarios need.
 * @param {string} directory another build's dist directory, which also holds its wrangler.toml
 */
export function registerBaseline(directory) {
  CONTESTANTS.baseline = describeBuild(
    directory,
    readSettings({ config: join(directory, "wrangler.toml") }).vars,
    2100,
  );
}

/** @type {Set<() => Promise<void>>} */
const stopFunctions = new Set();

export const stopAllWorkers = () => Promise.all([...stopFunctions].map((stop) => stop()));

/** @typedef {Awaited<ReturnType<typeof startWorker>>} RunningWorker */

/**
 * With `emulation`, the objects have an isolate of their own, at `url`, and requests go to `extraIsolateUrls`.
 * @param {string} name
 * @param {string} origin
 * @param {StartOptions} [options]
 */
export async function startWorker(name, origin, { editPolicy, extraVars, emulation } = {}) {
  if (!CONTESTANTS[name]) throw new Error(`unknown Worker "${name}"; expected one of ${Object.keys(CONTESTANTS)}`);
  const { modules, vars, objects, flushDelay = 0 } = CONTESTANTS[name];
  // The system's temporary directory may be in memory.
  const directory = mkdtempSync("target/bench-");
  const worker = {
    directory,
    compatibilityDate,
    objects,
    extraIsolateCount: emulation?.isolateCount,
    modules: { ...(emulation && { "metered.js": "target/peers/metered.js" }), ...modules },
    vars: {
      ...vars,
      ...extraVars,
      ORIGIN_URL: origin,
      ...(editPolicy && "POLICY" in vars && { POLICY: editPolicy(vars.POLICY, origin) }),
      ...(emulation && { DELAYS: emulation.delays }),
    },
  };
  const workerd = await startWorkerd(worker, console.error);
  const stop = async () => {
    stopFunctions.delete(stop);
    await workerd.kill();
    rmSync(directory, { recursive: true });
  };
  stopFunctions.add(stop);
  const threadsDirectory = `/proc/${workerd.pid}/task`;
  return {
    ...workerd,
    name,
    flushDelay,
    stop,
    /** The floor rejects nothing. */
    getExpectedStatus(/** @type {import("./load.js").Call} */ { method, status }) {
      if (name !== "floor") return status;
      return method === "POST" ? 201 : 200;
    },
    /** In microseconds, of all its threads. */
    getCpuTime: () =>
      readdirSync(threadsDirectory).reduce(
        (sum, id) => sum + Number.parseFloat(readFileSync(`${threadsDirectory}/${id}/schedstat`, "utf8")) / 1000,
        0,
      ),
  };
}
