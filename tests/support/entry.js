// Wraps the built Worker with test-only features: a settable clock, counters of calls and rows,
// fault injection, and inspection of objects. POST /__test controls all of them.
import { env } from "cloudflare:workers";
import { count, counts, interceptCalls, meterCalls, meterStorage, spyOn } from "./meter.js";

let wasmMemory;
WebAssembly.Instance = class extends WebAssembly.Instance {
  constructor(...values) {
    super(...values);
    wasmMemory = this.exports.memory;
  }
};
const { default: worker, ...built } = await import("./worker.js");

const real = { now: Date.now, fetch, setTimeout, clearTimeout, uptime: performance.now.bind(performance) };
const state = {
  frozenAt: env.TEST_NOW,
  uptimeOffset: 0,
  faults: [],
  cancelOnDisconnect: false,
  /** Makes a timer of more than MAX_UNPAUSABLE_DELAY_MS, such as a lease's, fire only on the test's clock. */
  holdsLongTimers: false,
  events: [],
  /** When each call to an object that awaits its reply was sent, by the Worker or by another object. */
  pendingCalls: {},
  maxRowBytes: 0,
  /** Makes the wasm's next call of `Date.now` throw. That import has no `catch`, so this acts as a trap. */
  throwOnClockRead: false,
};

Date.now = () => {
  if (state.throwOnClockRead && new Error().stack.includes("wasm-function")) {
    state.throwOnClockRead = false;
    throw new Error("injected: clock read failed");
  }
  return state.frozenAt;
};
performance.now = () => real.uptime() + state.uptimeOffset;

/** A timer of at most this delay also fires in real time, even while the clock is paused. */
const MAX_UNPAUSABLE_DELAY_MS = 100;
/** A longer timer fires only on the test's clock, so a timeout that is too long fails its test. */
const MAX_REAL_DELAY_MS = 1500;
const POLL_INTERVAL_MS = 40;
const pendingTimers = new Set();

function firesInRealTime(delay) {
  if (!state.paused) return delay <= (state.holdsLongTimers ? MAX_UNPAUSABLE_DELAY_MS : MAX_REAL_DELAY_MS);
  // `advanceToJustBefore` leaves 1 ms of a timeout, and the Worker may set a new timer for that remainder.
  return delay > 1 && delay <= MAX_UNPAUSABLE_DELAY_MS;
}

// Each timer polls in its own request, because workerd lets no other request run its callback.
globalThis.setTimeout = (callback, delay = 0, ...callbackArguments) => {
  const timer = { deadline: Date.now() + delay };
  const realDeadline = real.now() + delay;
  const getRealTimeLeft = () => (firesInRealTime(delay) ? realDeadline - real.now() : Infinity);
  function pollTimer() {
    if (Date.now() >= timer.deadline || getRealTimeLeft() <= 0) {
      pendingTimers.delete(timer);
      callback(...callbackArguments);
    } else {
      timer.id = real.setTimeout(pollTimer, Math.min(POLL_INTERVAL_MS, getRealTimeLeft()));
    }
  }
  pendingTimers.add(timer);
  timer.id = real.setTimeout(pollTimer, Math.min(POLL_INTERVAL_MS, delay));
  return timer;
};

globalThis.clearTimeout = (timer) => {
  if (pendingTimers.delete(timer)) real.clearTimeout(timer.id);
};

/** The wait is bounded, because the timers of a cancelled request never fire. */
async function waitForDueTimers() {
  const hasDueTimer = () => pendingTimers.values().some(({ deadline }) => deadline <= Date.now());
  const realDeadline = real.now() + 5 * POLL_INTERVAL_MS;
  while (hasDueTimer() && real.now() < realDeadline) await scheduler.wait(5);
}

const { put } = Cache.prototype;
Cache.prototype.put = function (...values) {
  return put.apply(this, values).then(() => count("cached"));
};

globalThis.fetch = (...values) => real.fetch.apply(globalThis, values).finally(() => count("settledFetches"));

const { read } = ReadableStreamBYOBReader.prototype;
ReadableStreamBYOBReader.prototype.read = function (view) {
  const pendingRead = read.call(this, view);
  // The Worker handles a failed read.
  pendingRead.then(
    ({ value }) => count("bytesRead", value?.length ?? 0),
    () => {},
  );
  return pendingRead;
};

let nextCallId = 0;

/** Returns bindings like `env`, whose calls to objects are in `state.pendingCalls` until they settle. */
const trackCalls = (env) =>
  interceptCalls(env, (sendCall) => {
    const [reply, callId] = [sendCall(), nextCallId++];
    state.pendingCalls[callId] = Date.now();
    const removeCall = () => delete state.pendingCalls[callId];
    reply.then(removeCall, removeCall);
    return reply;
  });

const CALLS = {
  Install: ["Admit", "Settle", "RenewClaim", "PutPart", "GetPart", "Sync", "InspectRecord", "FindRecords", "Ping"],
  Directory: ["Publish", "ListStores", "ListUsage", "ListMeteredRules", "ListOverrides", "ListAudit"],
  Store: [
    "Admit",
    "ReleaseSlot",
    "RenewSlots",
    "ReportCosts",
    "RefundCosts",
    "ReportRejections",
    "Flush",
    "Lease",
    "ReturnLease",
    "Inspect",
    "Ping",
  ],
};

/** The only function that knows the RPC encoding. Returns a name such as "Install.Admit". */
function parseCallName(kind, message) {
  const text = Array.isArray(message) ? message[0] : message;
  return `${kind}.${text.split(" ", 2)[1]}`;
}

// Every counter starts at 0, so that the test side can reject an unknown name.
for (const name of ["requests", "bytesRead", "settledFetches", "trips", "cached", "lateDeliveries"]) count(name, 0);
for (const [kind, calls] of Object.entries(CALLS)) {
  for (const name of [...calls, "rows", "rowsRead", "alarms", "started"]) count(`${kind}.${name}`, 0);
}

/** Returns the fault that applies to this call, if any, and counts it as fired. */
function takeFault(call) {
  const fault = state.faults.find((candidate) => candidate.call === call && candidate.count > 0);
  if (fault) {
    fault.count--;
    fault.firedCount++;
  }
  return fault;
}

const instrumentClass = (className, BaseClass) =>
  class extends BaseClass {
    /** The prefix of this object's counters. The directory's shards are of the Store class. */
    #kind;

    constructor(ctx, env) {
      const { storage } = ctx;
      const kind = ctx.id.name?.startsWith("directory/") ? "Directory" : className;
      meterStorage(kind, storage);
      spyOn(storage.sql, "exec", (cursor, _, ...values) => {
        queueMicrotask(() => count(`${kind}.rowsRead`, cursor.rowsRead));
        const size = values.reduce((sum, value) => sum + (value?.byteLength ?? value?.length ?? 8), 0);
        state.maxRowBytes = Math.max(state.maxRowBytes, size);
      });
      super(ctx, trackCalls({ STORE: env.STORE }));
      this.#kind = kind;
      count(`${kind}.started`);
    }

    async ask(message, objectName) {
      const call = parseCallName(this.#kind, message);
      count(call);
      const fault = takeFault(call);
      if (fault?.mode === "reject") throw new Error("injected: call rejected");
      if (fault?.mode === "hang") await new Promise((resolve) => real.setTimeout(resolve, 60_000));
      while (fault?.mode === "delay" && state.faults.includes(fault)) await scheduler.wait(10);
      if (fault?.mode === "trap") state.throwOnClockRead = true;
      if (fault?.mode === "repeat") await super.ask(message);
      if (fault?.mode === "reject-then-deliver") {
        this.ctx.waitUntil(this.#deliverWhenCleared(fault, message));
        throw new Error("injected: call rejected before its delivery");
      }
      const response = await super.ask(message, objectName);
      if (fault?.mode === "drop-response") throw new Error("injected: response dropped");
      return response;
    }

    async #deliverWhenCleared(fault, message) {
      while (state.faults.includes(fault)) await scheduler.wait(10);
      await super.ask(message);
      count("lateDeliveries");
    }

    async inspect() {
      const { storage } = this.ctx;
      const tables = [...storage.sql.exec("SELECT name FROM sqlite_master WHERE type = 'table'").raw()].flat();
      const stored = storage.kv.get("state");
      return { tables, state: stored?.toHex(), alarm: await storage.getAlarm() };
    }

    sql(query, ...values) {
      const cursor = this.ctx.storage.sql.exec(query, ...values);
      const decodeValue = (value) => (value instanceof ArrayBuffer ? new TextDecoder().decode(value) : value);
      return cursor
        .toArray()
        .map((row) => Object.fromEntries(Object.entries(row).map(([column, value]) => [column, decodeValue(value)])));
    }

    /** Adds copies of a record, with other ids and keys. */
    insertRecordCopies(count) {
      const columns = [...this.ctx.storage.sql.exec("SELECT name FROM pragma_table_info('records')").raw()].flat();
      const values = columns.map((name) => ({ id: "n * 10000000000000 + 1", key: "'filler-' || n" })[name] ?? name);
      this.ctx.storage.sql.exec(
        `WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers LIMIT ?)
         INSERT INTO records SELECT ${values} FROM numbers, (SELECT * FROM records LIMIT 1)`,
        count,
      );
    }

    getName() {
      return this.ctx.id.name;
    }

    /** Sends a call as another object would. */
    sendCall(method, request) {
      return super.ask(`2 ${method} ${JSON.stringify(request)}`);
    }

    setState(hex) {
      if (hex === null) this.ctx.storage.kv.delete("state");
      else this.ctx.storage.kv.put("state", Uint8Array.fromHex(hex));
    }

    // The test's clock is years ahead, so an alarm fires only when this method reschedules it.
    async triggerAlarm() {
      const due = await this.ctx.storage.getAlarm();
      if (due === null || due > Date.now()) return false;
      this.alarmFired = false;
      await this.ctx.storage.setAlarm(real.now());
      // The end of a burst may reschedule the alarm, by the test's clock, before it has fired.
      while (!this.alarmFired && (await this.ctx.storage.getAlarm()) <= real.now()) await scheduler.wait(2);
      if (this.alarmFired) return true;
      return this.triggerAlarm();
    }

    /** Runs the alarm's handler, whether or not one is set. */
    runAlarmHandler() {
      return this.alarm();
    }

    async alarm() {
      try {
        await super.alarm();
      } finally {
        this.alarmFired = true;
      }
    }

    // Changes the counts without this isolate's caches knowing, as an admin call through another isolate does.
    async deleteAllAndRestart() {
      await this.ctx.storage.deleteAll();
      this.restart();
    }

    restart() {
      this.ctx.abort("restarted by a test");
    }
  };

export class Install extends instrumentClass("Install", built.Install) {}
export class Store extends instrumentClass("Store", built.Store) {}

async function handleControl({ set, runDueTimers, collectGarbage, object, method, values = [] }, env) {
  Object.assign(state, set);
  if (set?.paused || runDueTimers) await waitForDueTimers();
  if (collectGarbage) globalThis.gc();
  if (!object) return { ...state, counts, wasmBytes: wasmMemory.buffer.byteLength };
  const [name, suffix] = object.split("#");
  const namespace = /^(install|key)\//.test(name) ? env.INSTALL : env.STORE;
  // NAME#id reaches the object by its ID alone, as Data Studio does.
  const stub = suffix
    ? namespace.get(namespace.idFromString(`${namespace.idFromName(name)}`))
    : namespace.getByName(name);
  try {
    return (await stub[method](...values)) ?? null;
  } catch (error) {
    // `TestEnvironment.callObject` rethrows it, unless `method` is expected to throw.
    return { threw: error.message };
  }
}

let bindings;

export default {
  async fetch(request, env, ctx) {
    if (request.url.endsWith("/__test")) return Response.json(await handleControl(await request.json(), env));
    count("requests");
    bindings ??= {
      ...meterCalls("trips", trackCalls(env)),
      EVENTS: env.TEST_EVENTS ? { writeDataPoint: (point) => state.events.push(point) } : env.EVENTS,
    };
    // Cloudflare ends a request 30 s after a client disconnects. Without `waitUntil`, workerd does so at once.
    return worker.fetch(request, bindings, state.cancelOnDisconnect ? { waitUntil() {} } : ctx);
  },
};
