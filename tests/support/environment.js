// The built Worker under miniflare, with real Durable Objects, in front of a real origin.
import assert from "node:assert/strict";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { after, afterEach, beforeEach } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { parse } from "smol-toml";
import { startWorkerd } from "../../scripts/workerd.js";
import { open, send, waitUntil } from "./client.js";
import { startMiniflare } from "./miniflare.js";
import { startOrigin } from "./origin.js";

export const ROOT = join(import.meta.dirname, "../..");
export const [SECOND, MINUTE, HOUR, DAY, MIB] = [1000, 60_000, 3_600_000, 86_400_000, 1 << 20];
export const ADMIN_TOKEN = "admin-token-of-the-tests";

const FAULT_MODES = ["reject", "hang", "delay", "drop-response", "repeat", "reject-then-deliver", "trap"];
/** The first two abort their object. The alarm handler rejects storage of an unknown version. */
const THROWING_METHODS = ["restart", "deleteAllAndRestart", "runAlarmHandler"];

let serial = 0;

/** Reading a counter that does not exist throws. */
function rejectUnknownCounters(counts) {
  return new Proxy(counts, {
    get(target, name) {
      // `await` probes for `then`, and JSON.stringify for `toJSON`.
      if (typeof name === "symbol" || name in target || ["then", "toJSON"].includes(name)) return target[name];
      throw new Error(`unknown counter "${name}"; expected one of ${Object.keys(target).join(", ")}`);
    },
  });
}

export const readToml = (path) => structuredClone(parse(readFileSync(join(ROOT, path), "utf8")));

/** Reads TOML, or JSON whose comments are whole lines. `path` is absolute, or relative to the repository. */
export function readConfig(path) {
  if (path.endsWith(".toml")) return readToml(path);
  return JSON.parse(readFileSync(resolve(ROOT, path), "utf8").replace(/^ *\/\/.*/gm, ""));
}

/** An environment for a whole test file. Each test starts in a new window, with the clock frozen. */
export async function createSharedEnvironment(options) {
  const environment = await startEnvironment(options);
  after(() => environment.close());
  beforeEach(() => environment.reset());
  afterEach(() => environment.clearFaults());
  return environment;
}

/** An environment for the single test `t`. */
export async function createEnvironment(t, options) {
  const environment = await startEnvironment(options);
  t.after(() => environment.close());
  return environment;
}

/**
 * `policy` edits the policy of `toml`, a TOML or JSONC file, in place. `bare` runs workerd without miniflare.
 * `isolateCount` isolates share the objects, which run in isolate 0. A request's `isolate` option selects one.
 */
async function startEnvironment({ toml = "wrangler.toml", policy, vars, originPath = "", bare, ...options } = {}) {
  const config = readConfig(toml);
  const origin = await startOrigin({ lookup: config.vars.POLICY.identity.look_up });
  policy?.(config.vars.POLICY);
  const settings = { ...config.vars, ORIGIN_URL: origin.url + originPath, ADMIN_TOKEN, ...vars };
  const environment = new TestEnvironment(origin, settings, (environment) =>
    (bare ? startWorkerd : startMiniflare)(
      {
        directory: environment.directory,
        modules: {
          "entry.js": join(ROOT, "tests/support/entry.js"),
          "meter.js": join(ROOT, "scripts/meter.js"),
          "worker.js": join(ROOT, "dist/worker.js"),
          "bawaba_bg.wasm": join(ROOT, "dist/bawaba_bg.wasm"),
        },
        compatibilityDate: config.compatibility_date,
        vars: JSON.parse(JSON.stringify({ ...settings, TEST_NOW: environment.now })),
        objects: Object.fromEntries(config.durable_objects.bindings.map(({ name, class_name }) => [name, class_name])),
      },
      (message) => environment.logs.push({ message }),
      options,
    ),
  );
  await environment.start();
  return environment;
}

class TestEnvironment {
  now = Date.UTC(2040, 0, 2);
  directory = mkdtempSync(join(tmpdir(), "bawaba-"));
  logs = [];
  /** By isolate index: the milliseconds by which its clock is ahead, from the next `setClock`. */
  clockOffsets = [];
  #hasFault = false;

  constructor(origin, settings, launch) {
    Object.assign(this, { origin, settings, launch });
  }

  async start() {
    this.runtime = await this.launch(this);
    this.url = this.runtime.url;
    this.urls = this.runtime.urls ?? [this.url];
  }

  /** Clears the faults and events, and starts a new window. */
  async reset() {
    await this.clearFaults();
    this.clockOffsets = [];
    // The calls of a cancelled request never settle, so `pendingCalls` is cleared too.
    const set = { cancelOnDisconnect: false, holdsLongTimers: false, events: [], pendingCalls: {} };
    await this.#broadcastControl(() => ({ set }));
    await this.advanceToNextWindow();
  }

  /** Starts a new runtime on the same storage. Requests in flight and injected faults are lost. */
  async restart() {
    await this.#assertFaultFired();
    await this.runtime.kill();
    await this.start();
  }

  /** Restarts after `policy` has edited the policy in place. */
  redeploy(policy) {
    policy(this.settings.POLICY);
    return this.restart();
  }

  async close() {
    try {
      await this.#assertFaultFired();
    } finally {
      this.origin.close();
      await this.runtime.kill();
      rmSync(this.directory, { recursive: true, force: true });
    }
    const panic = this.logs.find(({ message }) => /panic|RuntimeError|different request|hung/i.test(message));
    assert.equal(panic, undefined);
  }

  async sendControl(command = {}, isolate = 0) {
    const { json } = await send(this.urls[isolate], "/__test", { method: "POST", body: JSON.stringify(command) });
    if (json?.counts) json.counts = rejectUnknownCounters(json.counts);
    return json;
  }

  #broadcastControl(buildCommand) {
    return Promise.all(this.urls.map((_, isolate) => this.sendControl(buildCommand(isolate), isolate)));
  }

  setClock(now, paused = false) {
    this.now = now;
    return this.#broadcastControl((isolate) => ({
      set: { frozenAt: now + (this.clockOffsets[isolate] ?? 0), paused },
    }));
  }

  /** Until the next `reset`, a timer of more than 100 ms fires only when the clock reaches it. */
  holdLongTimers() {
    return this.#broadcastControl(() => ({ set: { holdsLongTimers: true } }));
  }

  /** Advances by `duration` minus 1 ms, and pauses: until the clock next moves, only timers of 2-100 ms fire in real time. */
  advanceToJustBefore(duration) {
    return this.setClock(this.now + duration - 1, true);
  }

  advance(duration) {
    return this.setClock(this.now + duration);
  }

  /** Waits until the timers that are due have fired. Returns each isolate's state. */
  runDueTimers() {
    return this.#broadcastControl(() => ({ runDueTimers: true }));
  }

  /** Waits until no timer is due, and no call to an object awaits its reply. */
  waitUntilIdle() {
    // The request of a call that has timed out is over, so the reply is never seen.
    const hasTimedOut = (sentAt) => sentAt + 3 * MINUTE < this.now;
    const isIdle = async () =>
      (await this.runDueTimers()).every(({ pendingCalls }) => Object.values(pendingCalls).every(hasTimedOut));
    return waitUntil(isIdle, "the replies to all calls to objects");
  }

  /** Advances by `step` every 200 ms until `promise` settles, for timers that are not yet set. */
  async advanceUntilSettled(promise, step) {
    const settled = Promise.allSettled([promise]);
    for (let stepCount = 0; stepCount < 50; stepCount++) {
      if (await Promise.race([settled, sleep(200)])) return promise;
      await this.advance(step);
    }
    throw new Error(`the promise was still pending after 50 steps of ${step} ms`);
  }

  advanceToNextWindow(length = MINUTE) {
    return this.setClock((Math.floor(this.now / length) + 1) * length);
  }

  /**
   * Makes the next `count` calls named `call` fail in one of FAULT_MODES, replacing the previous fault.
   * The test fails if the fault has not fired when it is replaced or cleared, or when the test ends.
   */
  async injectFault(call, mode, count = 1e9) {
    assert.ok(FAULT_MODES.includes(mode), `unknown fault mode "${mode}"; expected one of ${FAULT_MODES.join(", ")}`);
    await this.#assertFaultFired();
    await this.sendControl({ set: { faults: [{ call, mode, count, firedCount: 0 }] } });
    this.#hasFault = true;
  }

  /** Waits until the injected fault has fired `firedCount` times. */
  waitForFault(firedCount = 1) {
    const hasFired = async () => (await this.sendControl()).faults[0].firedCount >= firedCount;
    return waitUntil(hasFired, `the injected fault to fire ${firedCount} times`);
  }

  async clearFaults() {
    try {
      await this.#assertFaultFired();
    } finally {
      await this.sendControl({ set: { faults: [] } });
    }
  }

  async #assertFaultFired() {
    if (!this.#hasFault) return;
    this.#hasFault = false;
    for (const { call, mode, firedCount } of (await this.sendControl()).faults) {
      assert.notEqual(firedCount, 0, `the injected "${mode}" fault on ${call} never fired`);
    }
  }

  /** Calls a method that `entry.js` adds to the object `name`. */
  async callObject(name, method, ...values) {
    const result = await this.sendControl({ object: name, method, values });
    if (result?.threw !== undefined && !THROWING_METHODS.includes(method)) {
      throw new Error(`${method} on ${name} threw: ${result.threw}`);
    }
    return result;
  }

  /** Triggers an object's alarm for as long as it is due. Returns how many times it fired. */
  async triggerDueAlarms(name) {
    let triggerCount = 0;
    while (await this.callObject(name, "triggerAlarm")) triggerCount++;
    return triggerCount;
  }

  /** Returns each counter's sum over all isolates. */
  async #getTotalCounts() {
    const totals = {};
    for (const { counts } of await this.#broadcastControl(() => ({}))) {
      for (const [name, value] of Object.entries(counts)) totals[name] = (totals[name] ?? 0) + value;
    }
    return totals;
  }

  /** Starts `action`, and waits until the counter `name` has risen by `increment`. It does not await `action`. */
  async waitForIncrement(name, action, increment = 1) {
    const readCount = async () => rejectUnknownCounters(await this.#getTotalCounts())[name];
    const expectedCount = (await readCount()) + increment;
    const result = action();
    await waitUntil(
      async () => (await readCount()) >= expectedCount,
      `the counter "${name}" to reach ${expectedCount}`,
    );
    return { result };
  }

  /** Returns the calls, round trips and rows that `action` caused. */
  async measureCost(action) {
    const before = await this.#getTotalCounts();
    await action();
    const counts = await this.#getTotalCounts();
    const differences = Object.entries(counts).map(([name, value]) => [
      name,
      value - (name in before ? before[name] : 0),
    ]);
    return rejectUnknownCounters(Object.fromEntries(differences));
  }

  sendAdmin(method, path, body, headers) {
    const text = typeof body === "object" ? JSON.stringify(body) : body;
    return send(this.url, `/_gateway${path}`, {
      method,
      body: text,
      headers: { authorization: `Bearer ${ADMIN_TOKEN}`, ...headers },
    });
  }

  /** A new token for a new install of a new store, by default. */
  createInstall({ store = ++serial, install = ++serial, plan = "enterprise", keyId = `key_${++serial}` } = {}) {
    const app = install === null ? null : { install_id: install };
    const identity = { data: { key_id: keyId, store_id: store, rate_limit_tier: plan, app } };
    const object = install === null ? `key/${store}/${keyId}` : `install/${store}/${install}`;
    return Object.assign(this.createCaller(identity), { store, install, keyId, object });
  }

  createMerchant(options) {
    return this.createInstall({ ...options, install: null });
  }

  /** A new token for which the lookup responds with `identity`, or with 401 if there is none. */
  createCaller(identity) {
    const token = `secret-token-${++serial}`;
    this.origin.identities.set(token, identity);
    return new Caller(this, token);
  }

  createAnonymousCaller() {
    return new Caller(this, undefined);
  }
}

class Caller {
  constructor(environment, token) {
    Object.assign(this, { environment, token });
  }

  /** This caller's requests that reached the origin. */
  get seen() {
    return this.environment.origin.seen.filter(({ token }) => token === this.token);
  }

  get lookups() {
    return this.environment.origin.lookups.filter(({ token }) => token === this.token);
  }

  /** Sets the lookup response for this token. */
  setIdentity(identity) {
    this.environment.origin.identities.set(this.token, identity);
  }

  /** `origin` is the handler that responds; `key` is the Idempotency-Key. */
  #buildOptions(method, { origin, key, headers, ...rest } = {}) {
    const script = origin && String(++serial);
    if (origin) this.environment.origin.scripts.set(script, origin);
    const { header } = this.environment.settings.POLICY?.identity ?? {};
    const credential = header ? { [header]: this.token } : { authorization: this.token && `Bearer ${this.token}` };
    return { method, headers: { ...credential, "idempotency-key": key, "x-script": script, ...headers }, ...rest };
  }

  send(method, path, { isolate = 0, ...options } = {}) {
    return send(this.environment.urls[isolate], path, this.#buildOptions(method, options));
  }

  open(method, path, { isolate = 0, ...options } = {}) {
    return open(this.environment.urls[isolate], path, this.#buildOptions(method, options));
  }

  get(path = "/v1/orders", options = {}) {
    return this.send("GET", path, options);
  }

  /** With a new key and an empty JSON body, by default. */
  post(path = "/v1/orders", options = {}) {
    return this.send("POST", path, { key: `new-${++serial}`, body: "{}", ...options });
  }

  /** Posts an order under `key`. */
  postOrder(key, options) {
    return this.post("/v1/orders", { key, ...options });
  }
}

/** Asserts that `response` is one of the gateway's own errors, in the documented format. */
export function assertRejection(response, status, code, message) {
  assert.equal(response.status, status, response.text);
  assert.equal(response.headers["content-type"], "application/json");
  const { error, meta } = response.json;
  assert.equal(error.code, code);
  if (typeof message === "string") assert.equal(error.message, message);
  else assert.match(error.message, message ?? /\w/);
  assert.equal(error.retry_after?.toString(), response.headers["retry-after"]);
  assert.match(meta.request_id, /^[0-9a-f]{16}$/);
  assert.equal(meta.request_id, response.headers["x-request-id"]);
}

export const isReplay = (response) => response.headers["idempotency-replay"] === "1";

/** Returns the remaining requests in `RateLimit`, by budget. */
export function getRemaining(response) {
  const items = [...(response.headers.ratelimit ?? "").matchAll(/"([^"]+)";a=(\d+)/g)];
  return Object.fromEntries(items.map(([, name, remaining]) => [name, Number(remaining)]));
}
