// The wasm instance, and its replacement after a trap or a CPU-limit kill. Neither unwinds Rust's
// stack, so the instance's memory can no longer be trusted. Every call into it goes through `enterWasm`.
import { __wbg_reset_state, fireTimer, initSync, setCallbacks, settlePromise } from "../../target/bindgen/bawaba.js";
import module from "./bawaba_bg.wasm";

/** The number of times that the instance has been replaced. */
let generation = 0;

/** Rust never calls itself through JavaScript, so this is true on entry only if a call never returned. */
let isRunning = false;

/** Tasks of earlier generations than this were ended on purpose, by `resetInstance`. */
let resetGeneration = 0;

function createInstance() {
  generation++;
  __wbg_reset_state();
  registerCallbacks();
}

/** Drops all that the isolate holds, and ends its tasks without an error. */
export function resetInstance() {
  createInstance();
  resetGeneration = generation;
}

/** @param {string} cause */
function replaceInstance(cause) {
  console.error({ error: `the wasm instance was replaced, and its requests in flight fail: ${cause}` });
  createInstance();
}

/**
 * @template T
 * @param {(generation: number) => T} call
 */
export function enterWasm(call) {
  if (isRunning) replaceInstance("a call was terminated, as when the CPU limit is exceeded");
  isRunning = true;
  try {
    return call(generation);
  } catch (error) {
    replaceInstance(String(error).split("?")[0]);
    throw error;
  } finally {
    isRunning = false;
  }
}

/** Each callback resumes one task. If that fails, or the task's instance is gone, it rejects the task's promise. */
function registerCallbacks() {
  const ownGeneration = generation;
  /** @type {(resolvers: PromiseWithResolvers<unknown>, resume: () => void) => void} */
  const resumeTask = (resolvers, resume) => {
    if (ownGeneration < resetGeneration) return resolvers.resolve(undefined);
    try {
      if (enterWasm((current) => current !== ownGeneration || resume())) {
        resolvers.reject(new Error("the request's wasm instance was replaced"));
      }
    } catch (error) {
      resolvers.reject(error);
    }
  };
  /** @type {(resolvers: PromiseWithResolvers<unknown>, taskId: number, waitId: number, isFulfilled: boolean, value: unknown) => void} */
  const onSettled = (resolvers, taskId, waitId, isFulfilled, value) =>
    resumeTask(resolvers, () => settlePromise(taskId, waitId, isFulfilled, value));
  /** @type {(resolvers: PromiseWithResolvers<unknown>, taskId: number) => void} */
  const onTimer = (resolvers, taskId) => resumeTask(resolvers, () => fireTimer(taskId));
  setCallbacks(onSettled, onTimer);
}

initSync({ module });
registerCallbacks();
