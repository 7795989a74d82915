// The package's main module: the standalone Worker's exports, and `withGateway`.
import { readIdentity, runGateway } from "./app-call.js";
import { createBindingsResolver } from "./bindings.js";

export { default, Install, Store } from "./entry.js";

/** @typedef {import("bawaba/policy").Policy} Policy */
/** @typedef {import("./types.js").Identity} Identity */
/** @typedef {import("./types.js").IdentifyResult} IdentifyResult */
/**
 * @template [Env=unknown]
 * @typedef {import("./types.js").ProxyOptions<Env>} GatewayOptions
 */

const HANDLER_NAMES = ["scheduled", "queue", "email", "tail", "tailStream", "trace", "connect", "test"];

/**
 * Puts the gateway in front of `app.fetch`, and keeps the app's other handlers.
 * @template [Env=unknown]
 * @template [Message=unknown]
 * @param {ExportedHandler<Env, Message> | string} app the Worker's handlers, or the URL of an origin
 * @param {GatewayOptions<Env>} [options]
 * @returns {import("./types.js").GatewayHandler<Env, Message>}
 */
export function withGateway(app, options = {}) {
  if (typeof app === "string") return withGateway({}, { ...options, origin: app });
  if (typeof app !== "object" || app === null) {
    throw new TypeError("bawaba: app must be an object with handlers, such as { fetch }, or the URL of an origin");
  }
  if (app.fetch && options.origin) throw new TypeError("bawaba: app.fetch and the origin option exclude each other");

  const handlers = /** @type {Record<string, Function>} */ (app);
  const { identify } = options;
  const resolveBindings = createBindingsResolver(options);
  return {
    ...Object.fromEntries(
      HANDLER_NAMES.filter((name) => typeof handlers[name] === "function").map((name) => [
        name,
        handlers[name].bind(app),
      ]),
    ),
    async fetch(request, env, ctx) {
      const fetchApp = app.fetch && ((/** @type {Request} */ appRequest) => handlers.fetch(appRequest, env, ctx));
      return runGateway(request, resolveBindings(env), ctx, {
        forward: fetchApp,
        lookUp: fetchApp,
        identify: identify && ((bodiless) => identify(bodiless, env, ctx)),
      });
    },
  };
}

/**
 * The caller of a request that the gateway passed to `app.fetch`, or null if it was not identified.
 * @param {Request} request
 * @returns {Identity | null}
 */
export function getIdentity(request) {
  return readIdentity(request);
}
