// Runs in workerd in front of a Worker. It delays object calls and commits by the DELAYS binding,
// and responds to GET /__counts with what the objects of this isolate have cost so far.
import { AsyncLocalStorage } from "node:async_hooks";
import { count, counts, interceptCalls, meterStorage, spyOn } from "../scripts/meter.js";

const [workerPath, runtimePath] = ["./worker.js", "cloudflare:workers"];
const { DurableObject, env } = await import(runtimePath);

/** @type {import("./workers.js").Delays} */
const delays = env.DELAYS;
const real = { setTimeout: setTimeout.bind(globalThis), clearTimeout: clearTimeout.bind(globalThis) };

/** @param {number} duration in milliseconds */
async function sleep(duration) {
  if (duration > 0) await new Promise((resolve) => real.setTimeout(resolve, duration));
}

/** @type {(sendCall: () => unknown, roundTripTime: number) => Promise<unknown>} */
async function delayCall(sendCall, roundTripTime) {
  await sleep(roundTripTime / 2);
  const response = await sendCall();
  await sleep(roundTripTime / 2);
  return response;
}

/** One object's time awake and its emulated output gate. */
class ObjectMeter {
  #pendingCount = 0;
  #awakeSince = 0;
  #committedAt = 0;

  beginTask() {
    count("pendingTasks");
    if (this.#pendingCount++ === 0) this.#awakeSince = Date.now();
  }

  endTask() {
    count("pendingTasks", -1);
    if (--this.#pendingCount === 0) count("awakeMilliseconds", Date.now() - this.#awakeSince);
  }

  /** @param {() => unknown} task */
  async trackTask(task) {
    this.beginTask();
    try {
      return await task();
    } finally {
      this.endTask();
    }
  }

  /** Writes with no I/O between them have the same deadline, and so share one commit. */
  recordWrite() {
    this.#committedAt = Date.now() + delays.commit;
  }

  waitForCommit() {
    return sleep(this.#committedAt - Date.now());
  }
}

/** @type {AsyncLocalStorage<ObjectMeter>} */
const currentMeter = new AsyncLocalStorage();

/** @type {Map<unknown, ObjectMeter>} */
const metersByTimer = new Map();

/** @param {unknown} timer */
function endTimer(timer) {
  metersByTimer.get(timer)?.endTask();
  metersByTimer.delete(timer);
}

Object.assign(globalThis, {
  /** @type {(callback: (...values: unknown[]) => void, delay: number, ...values: unknown[]) => unknown} */
  setTimeout(callback, delay, ...values) {
    const meter = currentMeter.getStore();
    if (!meter) return real.setTimeout(callback, delay, ...values);
    const timer = real.setTimeout(() => {
      try {
        callback(...values);
      } finally {
        endTimer(timer);
      }
    }, delay);
    meter.beginTask();
    metersByTimer.set(timer, meter);
    return timer;
  },
  clearTimeout(/** @type {any} */ timer) {
    real.clearTimeout(timer);
    endTimer(timer);
  },
});

/** @type {(prototype: object) => string[]} */
const getMethodNames = (prototype) =>
  prototype === DurableObject.prototype
    ? []
    : [...Object.getOwnPropertyNames(prototype), ...getMethodNames(Object.getPrototypeOf(prototype))].filter(
        (name) => name !== "constructor",
      );

/**
 * Delegates to `ObjectClass` instead of extending it, so that an object's calls of its own methods are not metered.
 * @param {any} ObjectClass each Worker has at most two of these classes
 */
function meterClass(ObjectClass = DurableObject) {
  class MeteredObject extends DurableObject {
    #meter = new ObjectMeter();
    #object;

    constructor(/** @type {any} */ ctx, /** @type {object} */ bindings) {
      super(ctx, bindings);
      const meter = this.#meter;
      meterStorage("storage", ctx.storage, () => meter.recordWrite());
      spyOn(ctx, "waitUntil", (_, promise) => meter.trackTask(() => Promise.allSettled([promise])));
      const delayedBindings = interceptCalls(bindings, (sendCall) =>
        meter.trackTask(() => meter.waitForCommit().then(() => delayCall(sendCall, delays.objectCall))),
      );
      this.#object = new ObjectClass(ctx, delayedBindings);
    }

    static {
      for (const name of getMethodNames(ObjectClass.prototype)) {
        MeteredObject.prototype[name] = function (/** @type {unknown[]} */ ...values) {
          count(name === "alarm" ? "alarmRuns" : "calls");
          return this.#meter.trackTask(async () => {
            const response = await currentMeter.run(this.#meter, () => this.#object[name](...values));
            await this.#meter.waitForCommit();
            return response;
          });
        };
      }
    }
  }
  return MeteredObject;
}

const built = await import(workerPath);
const workerBindings = interceptCalls(env, (sendCall) => delayCall(sendCall, delays.workerCall));

export const Install = meterClass(built.Install);
export const Store = meterClass(built.Store);
export const DurableObjectRateLimiter = meterClass(built.DurableObjectRateLimiter);
export const Records = meterClass(built.Records);
export const Tenant = meterClass(built.Tenant);

export default {
  /** @type {(request: Request, env: object, ctx: unknown) => Response | Promise<Response>} */
  fetch: (request, _, ctx) =>
    request.url.endsWith("/__counts") ? Response.json(counts) : built.default.fetch(request, workerBindings, ctx),
};
