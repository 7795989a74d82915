// Runs a Worker under miniflare, which adds Cloudflare's cache and its handling of outgoing requests.
import { readFileSync } from "node:fs";
import { convertV4MiniflareOptions, Miniflare } from "miniflare";

/**
 * Takes the arguments of `startWorkerd`. `worker` adds to its options, and `workers` run beside it.
 * `urls` has the address of each of `isolateCount` isolates. All use the objects that run in the first.
 */
export async function startMiniflare(settings, log, { worker, workers = [], inspect, isolateCount = 1 }) {
  const { directory, modules, compatibilityDate, vars, objects } = settings;
  const loadModule = ([name, path]) =>
    name.endsWith(".wasm")
      ? { type: "CompiledWasm", path: `/${name}`, contents: readFileSync(path) }
      : { type: "ESModule", path: `/${name}`, contents: readFileSync(path, "utf8") };
  const main = {
    name: "bawaba",
    compatibilityDate,
    modulesRoot: "/",
    modules: Object.entries(modules).map(loadModule),
    bindings: vars,
    durableObjects: Object.fromEntries(
      Object.entries(objects).map(([name, className]) => [name, { className, useSQLite: true }]),
    ),
    // Miniflare's entry Worker would re-encode bodies and set CF-Connecting-IP.
    unsafeDirectSockets: [{ host: "127.0.0.1", port: 0 }],
    stripCfConnectingIp: false,
    ...worker,
  };
  const replicas = Array.from({ length: isolateCount - 1 }, (_, index) => ({
    ...main,
    name: `bawaba-${index + 1}`,
    durableObjects: Object.fromEntries(
      Object.entries(main.durableObjects).map(([name, binding]) => [name, { ...binding, scriptName: main.name }]),
    ),
  }));
  const isolates = [main, ...replicas];
  const miniflare = new Miniflare(
    convertV4MiniflareOptions({
      cf: false,
      inspectorPort: inspect ? 0 : undefined,
      resourcePersistencePath: directory,
      handleStructuredLogs: ({ message }) => log(message),
      workers: [...isolates, ...workers],
    }),
  );
  const urls = await Promise.all(isolates.map(async ({ name }) => (await miniflare.unsafeGetDirectURL(name)).origin));
  return { url: urls[0], urls, miniflare, kill: () => miniflare.dispose() };
}
