// One request's calls from Rust to the code of the Worker that uses the library. `app.rs` is the other side.
import { handleFetch } from "../../target/bindgen/bawaba.js";
import consolePage from "../../target/console-page.js";
import { AppBodyReader, isManuallyEncoded } from "./app-body.js";
import { enterWasm } from "./instance.js";

/** @import { Identity, IdentifyResult } from "./types.js" */

/**
 * @typedef {object} Callbacks
 * @property {(request: Request) => Response | Promise<Response>} [forward] absent if the origin is remote
 * @property {(request: Request) => Response | Promise<Response>} [lookUp]
 * @property {(request: Request) => IdentifyResult | Promise<IdentifyResult>} [identify]
 * @property {() => boolean} [hasHandledException] whether the response of `forward` was made from an exception
 */

/** @type {WeakMap<Request, string>} */
const identityJsonByRequest = new WeakMap();

/** @type {(request: Request) => Identity | null} */
export const readIdentity = (request) => JSON.parse(identityJsonByRequest.get(request) ?? "null");

/**
 * Awaits first: the user's code may call a gateway, and `enterWasm` takes re-entry for a CPU-limit kill.
 * @template Result
 * @param {() => Result} callback
 */
async function callFromMicrotask(callback) {
  await undefined;
  try {
    return await callback();
  } catch (error) {
    // The request's event has only the message. This has the stack.
    console.error(error);
    throw error;
  }
}

/** @param {unknown} response */
function ensureResponse(response) {
  if (response instanceof Response) return response;
  throw new TypeError(`fetch must return a Response, but returned a value of type ${typeof response}`);
}

class AppCall {
  #request;
  #callbacks;

  /**
   * @param {Request} request
   * @param {Callbacks} callbacks
   */
  constructor(request, callbacks) {
    this.#request = request;
    this.#callbacks = callbacks;
  }

  get hasApp() {
    return Boolean(this.#callbacks.forward);
  }

  get hasIdentify() {
    return Boolean(this.#callbacks.identify);
  }

  get hasHandledException() {
    return this.#callbacks.hasHandledException?.() ?? false;
  }

  /**
   * @param {ReadableStream | Uint8Array | undefined} body the client's own, or what the gateway has read of it
   * @param {boolean} keepsSignal
   */
  copyRequest(body, keepsSignal) {
    // An undefined field is copied from the request.
    return new Request(this.#request, {
      body: body === this.#request.body ? undefined : body,
      signal: keepsSignal ? undefined : null,
    });
  }

  /** @param {string} url */
  createLookup(url) {
    return new Request(url, { cf: this.#request.cf });
  }

  /**
   * @param {Request} request
   * @param {string | undefined} identityJson
   */
  async forward(request, identityJson) {
    if (identityJson) identityJsonByRequest.set(request, identityJson);
    return ensureResponse(await callFromMicrotask(() => this.#callbacks.forward?.(request)));
  }

  /** @param {Request} request */
  async lookUp(request) {
    return ensureResponse(await callFromMicrotask(() => this.#callbacks.lookUp?.(request)));
  }

  /** Returns an identity as JSON, a response or null. */
  async identify() {
    const request = this.#request.body ? new Request(this.#request, { body: null }) : this.#request;
    const result = await callFromMicrotask(() => this.#callbacks.identify?.(request));
    return result instanceof Response ? result : result ? JSON.stringify(result) : null;
  }

  /** @param {Response} response */
  isManuallyEncoded(response) {
    return isManuallyEncoded(response);
  }

  /**
   * @param {Response} response
   * @param {"gzip" | "brotli" | undefined} format
   */
  createBodyReader(response, format) {
    return new AppBodyReader(response, format);
  }
}

/**
 * @param {Request} request
 * @param {object} bindings
 * @param {Pick<ExecutionContext, "waitUntil">} ctx
 * @param {Callbacks} callbacks
 * @returns {Promise<Response>}
 */
export const runGateway = (request, bindings, ctx, callbacks) =>
  enterWasm(() => handleFetch(request, bindings, ctx, consolePage, new AppCall(request, callbacks)));
