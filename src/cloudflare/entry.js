// The Worker's entry module. Objects take RPC only from a class that extends `DurableObject`,
// which Rust cannot declare; each class here hands its events to Rust and does nothing else.
import { DurableObject } from "cloudflare:workers";
import { handleFetch, ObjectHandle } from "../../target/bindgen/bawaba.js";
import consolePage from "../../target/console-page.js";
import { getObjectBindings } from "./bindings.js";
import { enterWasm } from "./instance.js";
import { trackObject } from "./object-tracking.js";

export default {
  /** @type {(request: Request, env: unknown, ctx: ExecutionContext) => Promise<Response>} */
  fetch: (request, env, ctx) => enterWasm(() => handleFetch(request, env, ctx, consolePage)),
};

/**
 * Returns a function that calls into the object's Rust state, which it creates anew for each wasm instance.
 * @param {() => ObjectHandle} createHandle
 * @returns {(call: (handle: ObjectHandle) => Promise<any>) => Promise<any>}
 */
function bindHandle(createHandle) {
  /** @type {{ handle: ObjectHandle, generation: number } | undefined} */
  let bound;
  return (call) =>
    enterWasm((generation) => {
      if (bound?.generation !== generation) bound = { handle: createHandle(), generation };
      return call(bound.handle);
    });
}

export class Install extends DurableObject {
  #callHandle = bindHandle(() => {
    trackObject("INSTALL", this.ctx.id);
    return ObjectHandle.createInstall(this.ctx, getObjectBindings(this.env));
  });

  /** @type {(message: unknown, objectName?: string) => Promise<unknown>} */
  ask(message, objectName) {
    return this.#callHandle((handle) => handle.handleCall(message, objectName));
  }

  alarm() {
    return this.#callHandle((handle) => handle.handleAlarm());
  }
}

export class Store extends DurableObject {
  #callHandle = bindHandle(() => {
    trackObject("STORE", this.ctx.id);
    return ObjectHandle.createStore(this.ctx, getObjectBindings(this.env));
  });

  /** @type {(message: unknown, objectName?: string) => Promise<unknown>} */
  ask(message, objectName) {
    return this.#callHandle((handle) => handle.handleCall(message, objectName));
  }

  alarm() {
    return this.#callHandle((handle) => handle.handleAlarm());
  }
}
