// Runs a Worker in bare workerd, with its objects' storage on disk.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { copyFileSync, mkdirSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { createInterface } from "node:readline";

/**
 * @typedef {object} Worker
 * @property {string} directory holds its configuration and its storage
 * @property {Record<string, string>} modules their paths by name, the main one first
 * @property {string} compatibilityDate
 * @property {Record<string, unknown>} vars
 * @property {Record<string, string>} objects their classes by binding
 * @property {number} [extraIsolateCount] further isolates of the Worker, which call the objects of the main one
 */

/** @type {string} */
const BINARY = createRequire(import.meta.url)("workerd").default;
const quote = JSON.stringify;

/** @param {Worker} worker */
function getExtraServiceNames({ extraIsolateCount = 0 }) {
  return Array.from({ length: extraIsolateCount }, (_, index) => `isolate-${index}`);
}

/** @param {Worker} worker */
function buildConfig(worker) {
  const { modules, compatibilityDate, vars, objects } = worker;
  const embeds = Object.keys(modules).map(
    (name) => `(name = "${name}", ${name.endsWith(".wasm") ? "wasm" : "esModule"} = embed "${name}")`,
  );
  const bindings = [
    ...Object.entries(vars).map(([name, value]) => `(name = "${name}", json = ${quote(quote(value))})`),
    ...Object.entries(objects).map(
      ([name, type]) => `(name = "${name}", durableObjectNamespace = (className = "${type}", serviceName = "main"))`,
    ),
  ];
  const classes = Object.values(objects).map(
    (type) => `(className = "${type}", uniqueKey = "${type}", enableSql = true)`,
  );
  const script = `modules = [${embeds}], bindings = [${bindings}], compatibilityDate = "${compatibilityDate}"`;
  const extraNames = getExtraServiceNames(worker);
  const sockets = ["main", ...extraNames].map(
    (name) => `(name = "${name}", address = "127.0.0.1:0", http = (), service = "${name}")`,
  );
  const services = [
    `(name = "internet", network = (allow = ["local"]))`,
    `(name = "disk", disk = (path = "storage", writable = true))`,
    `(name = "main", worker = (${script},
      durableObjectNamespaces = [${classes}], durableObjectStorage = (localDisk = "disk")))`,
    ...extraNames.map((name) => `(name = "${name}", worker = (${script}))`),
  ];
  return `using Workerd = import "/workerd/workerd.capnp";
const config :Workerd.Config = (sockets = [${sockets}], services = [${services}]);`;
}

/**
 * @param {import("node:stream").Readable} control workerd's control descriptor
 * @param {number} socketCount
 * @returns {Promise<Record<string, string>>} the URLs by socket name
 */
async function readSocketUrls(control, socketCount) {
  /** @type {Record<string, string>} */
  const urls = {};
  for await (const line of createInterface({ input: control })) {
    const { socket, port } = JSON.parse(line);
    urls[socket] = `http://127.0.0.1:${port}`;
    if (Object.keys(urls).length === socketCount) return urls;
  }
  throw new Error("workerd exited before it listened");
}

/**
 * @param {Worker} worker
 * @param {(message: string) => void} log
 */
export async function startWorkerd(worker, log) {
  const { directory } = worker;
  mkdirSync(join(directory, "storage"), { recursive: true });
  for (const [name, path] of Object.entries(worker.modules)) copyFileSync(path, join(directory, name));
  writeFileSync(join(directory, "config.capnp"), buildConfig(worker));

  const startedAt = performance.now();
  const child = spawn(BINARY, ["serve", "config.capnp", "--control-fd=3"], {
    cwd: directory,
    stdio: ["ignore", "pipe", "pipe", "pipe"],
  });
  for (const stream of [child.stdout, child.stderr]) stream?.on("data", (chunk) => log(String(chunk)));
  const closed = once(child, "close");
  const control = /** @type {import("node:stream").Readable} */ (child.stdio[3]);
  const extraNames = getExtraServiceNames(worker);
  const urls = await readSocketUrls(control, 1 + extraNames.length).catch(async (error) => {
    await closed;
    throw error;
  });
  // The child's "close" event requires that all of its pipes are drained.
  control.resume();
  return {
    url: urls.main,
    extraIsolateUrls: extraNames.map((name) => urls[name]),
    pid: /** @type {number} */ (child.pid),
    startedAt,
    /** As `kill -9` does. */
    async kill() {
      child.kill("SIGKILL");
      await closed;
    },
  };
}
