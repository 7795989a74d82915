// src/cloudflare/instance.js replaces the wasm instance after a call into it has not returned normally.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { registerHooks } from "node:module";
import { join } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { runInNewContext } from "node:vm";
import { allowConnectionReset, waitUntil, withTimeout } from "../support/client.js";
import { createEnvironment, getRemaining, isReplay, ROOT, readToml } from "../support/environment.js";
import { createGate } from "../support/origin.js";

const INSTALL_LIMIT = 120;

/** Asserts that `pendingResponse` fails, and that the log names the cause of one replacement. */
async function assertTrapped(environment, pendingResponse) {
  const response = await withTimeout(allowConnectionReset(pendingResponse));
  assert.ok(!response.complete || response.status >= 500, `status ${response.status}`);
  const findReplacements = () => environment.logs.filter(({ message }) => /and its requests in flight/.test(message));
  await waitUntil(() => findReplacements().length > 0);
  assert.equal(findReplacements().length, 1);
  assert.match(findReplacements()[0].message, /injected: clock read failed/);
}

/** Each makes the next request fail before it is counted. */
const TRAPS = {
  "the Worker": (environment) => environment.sendControl({ set: { throwOnClockRead: true } }),
  "an Install object": (environment) => environment.injectFault("Install.Admit", "trap", 1),
  "a Store object": (environment) => environment.injectFault("Store.Admit", "trap", 1),
};

for (const [location, armTrap] of Object.entries(TRAPS)) {
  test(`after an exception in ${location}, requests are served and counts and records hold`, async (t) => {
    const environment = await createEnvironment(t);
    const app = environment.createInstall();
    const first = await app.postOrder("before");
    await armTrap(environment);
    await assertTrapped(environment, app.postOrder("trapped"));

    const replay = await app.postOrder("before");
    assert.deepEqual([replay.status, replay.text, isReplay(replay)], [201, first.text, true]);
    assert.equal(getRemaining(replay).install, INSTALL_LIMIT - 2);
    const retry = await app.postOrder("trapped");
    assert.deepEqual([retry.status, isReplay(retry), app.seen.length], [201, false, 2]);
  });
}

test("a write whose resumed poll throws stays counted and claimed", async (t) => {
  const environment = await createEnvironment(t);
  const [app, gate] = [environment.createInstall(), createGate()];
  const pending = app.postOrder("in-flight", { origin: gate });
  await waitUntil(() => gate.waiting.length === 1);
  await environment.sendControl({ set: { throwOnClockRead: true } });
  gate.release();
  await assertTrapped(environment, pending);

  assert.equal(getRemaining(await app.get()).install, INSTALL_LIMIT - 2);
  const path = `/stores/${app.store}/installs/${app.install}/keys/${app.keyId}/records/in-flight`;
  assert.equal((await environment.sendAdmin("GET", path)).json.state, "running");
});

/** Imports dist/worker.js into this process, with stubs for the two imports that only workerd resolves. */
async function importWorker() {
  const wasm = readFileSync(join(ROOT, "dist/bawaba_bg.wasm")).toString("base64");
  const sources = {
    "cloudflare:workers": "export class DurableObject {}",
    "./bawaba_bg.wasm": `export default new WebAssembly.Module(Buffer.from("${wasm}", "base64"));`,
  };
  const hooks = registerHooks({
    resolve: (specifier, context, next) =>
      specifier in sources ? { url: `stub:${specifier}`, shortCircuit: true } : next(specifier, context),
    load: (url, context, next) =>
      url.startsWith("stub:")
        ? { format: "module", source: sources[url.slice("stub:".length)], shortCircuit: true }
        : next(url, context),
  });
  try {
    return (await import(pathToFileURL(join(ROOT, "dist/worker.js")))).default;
  } finally {
    hooks.deregister();
  }
}

// A `vm` timeout is V8's termination, like a CPU-limit kill: no `catch`, `finally` or destructor runs.
test("after a termination inside a poll, requests in flight fail and later ones are served", async (t) => {
  const worker = await importWorker();
  const logError = t.mock.method(console, "error", () => {});
  const lookups = [];
  const bindings = {
    ...readToml("wrangler.toml").vars,
    ORIGIN_URL: "https://origin.example",
    ORIGIN: { fetch: () => new Promise((resolve) => lookups.push(resolve)) },
  };
  const sendRequest = (headers) =>
    worker.fetch(new Request("https://api.example/v1/orders", { headers }), bindings, { waitUntil() {} });

  const inFlightFailure = assert.rejects(sendRequest({ authorization: "Bearer a" }), /instance was replaced/);
  await waitUntil(() => lookups.length === 1);

  const realNow = Date.now;
  let stack = "";
  Date.now = () => {
    stack = new Error().stack;
    for (;;);
  };
  try {
    assert.throws(() => runInNewContext("sendRequest()", { sendRequest }, { timeout: 1000 }), {
      code: "ERR_SCRIPT_EXECUTION_TIMEOUT",
    });
  } finally {
    Date.now = realNow;
  }
  assert.match(stack, /wasm-function/);
  assert.equal(logError.mock.callCount(), 0);

  const later = sendRequest({ authorization: "Bearer b" });
  await waitUntil(() => lookups.length === 2);
  for (const resolve of lookups) resolve(new Response(null, { status: 403 }));
  await withTimeout(inFlightFailure);
  assert.equal((await withTimeout(later)).status, 403);
  assert.equal(logError.mock.callCount(), 1);
  assert.match(logError.mock.calls[0].arguments[0].error, /terminated.*CPU limit/);
});
