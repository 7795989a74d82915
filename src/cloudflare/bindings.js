// Presents a Worker's `env` to Rust under the default names, whatever the Worker calls its bindings.
/** @import { BindingName, BindingNames, ProxyOptions } from "./types.js" */

/** @type {BindingName[]} */
const BINDING_NAMES = [
  "INSTALL",
  "STORE",
  "EVENTS",
  "POLICY",
  "ADMIN_TOKEN",
  "ADMIN_TOKENS",
  "JWT_SECRET",
  "ORIGIN",
  "ORIGIN_URL",
  "ORIGIN_SECRET",
];
const NAMESPACE_NAMES = /** @type {const} */ (["INSTALL", "STORE"]);

/**
 * Objects call each other too. Their isolate evaluates the same main module, which sets this.
 * @type {BindingNames | undefined}
 */
let objectBindingNames;

/** @type {(env: any, names: BindingNames) => Record<string, any>} */
const renameBindings = (env, names) =>
  Object.fromEntries(BINDING_NAMES.map((name) => [name, env[names[name] ?? name]]));

/** @type {(env: any) => Record<string, any>} */
export const getObjectBindings = (env) => (objectBindingNames ? renameBindings(env, objectBindingNames) : env);

/** @param {BindingNames} names */
function registerBindingNames(names) {
  const unknownName = Object.keys(names).find((name) => !BINDING_NAMES.some((known) => known === name));
  if (unknownName) {
    throw new TypeError(`bawaba: bindings.${unknownName} is unknown; expected one of ${BINDING_NAMES.join(", ")}`);
  }
  const registered = objectBindingNames ?? names;
  const conflict = NAMESPACE_NAMES.find((name) => (registered[name] ?? name) !== (names[name] ?? name));
  if (conflict) throw new TypeError(`bawaba: bindings.${conflict} must be the same for all gateways in a Worker`);
  objectBindingNames = registered;
}

/**
 * Returns a function from `env` to the gateway's bindings. Its result is the same object for the
 * same `env`, by which Rust knows that the configuration has not changed.
 * @param {Pick<ProxyOptions<any>, "policy" | "origin" | "bindings">} options
 * @returns {(env: any) => object}
 */
export function createBindingsResolver({ policy, origin, bindings: names = {} }) {
  registerBindingNames(names);
  const cache = new WeakMap();
  return (env) => {
    if (cache.has(env)) return cache.get(env);
    const bindings = renameBindings(env ?? {}, names);
    const missing = NAMESPACE_NAMES.find((name) => typeof bindings[name]?.getByName !== "function");
    if (missing) {
      throw new TypeError(
        `bawaba: env.${names[missing] ?? missing} is not a Durable Object namespace; ` +
          `add it to this environment's durable_objects.bindings, or set the option bindings.${missing}`,
      );
    }
    if (policy) bindings.POLICY = typeof policy === "function" ? policy(env) : policy;
    if (origin) bindings.ORIGIN_URL = typeof origin === "function" ? origin(env) : origin;
    cache.set(env, bindings);
    return bindings;
  };
}
