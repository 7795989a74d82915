// `bawaba check`. The Worker's own code validates POLICY and ORIGIN_URL; this module validates their deployment.
import { isIP } from "node:net";
import { findOriginError, findPolicyError } from "../dist/rules.js";
import { findCompatibilityErrors } from "./compatibility.js";
import { loadWrangler } from "./config.js";

/** Cloudflare's limit on one variable. */
const MAX_VARIABLE_BYTES = 5 * 1024;
/** A variable name within this many edits of POLICY is taken to be a misspelling of it. */
const MAX_MISSPELLING_DISTANCE = 2;
const POLICY_TABLES = ["identity", "anonymous", "limits", "idempotency", "cors", "logs", "timing", "sizes", "guard"];
const SECRET_NAMES = ["ORIGIN_SECRET", "ADMIN_TOKEN", "ADMIN_TOKENS", "JWT_SECRET"];
const CLASS_BY_BINDING = { INSTALL: "Install", STORE: "Store" };

/** @typedef {import("./config.js").Settings} Settings */
/** @typedef {{ severity: "error" | "warning", message: string }} Diagnostic */
/**
 * @typedef {object} CheckOptions
 * @property {boolean} isDeploying whether the origin must be reachable from Cloudflare
 * @property {import("./modules.js").Entry} entry
 * @property {string} [modulePolicy] the JSON of the policy module that replaces POLICY
 */

/** @type {(message: string) => Diagnostic} */
const createError = (message) => ({ severity: "error", message });
/** @type {(message: string) => Diagnostic} */
const createWarning = (message) => ({ severity: "warning", message });

/**
 * @param {Settings} settings
 * @param {CheckOptions} options
 * @returns {Diagnostic[]}
 */
export function checkSettings(settings, options) {
  const { entry, modulePolicy } = options;
  const isLibrary = entry.usesLibrary || modulePolicy !== undefined;
  return [
    ...[...findCompatibilityErrors(settings)].map(createError),
    ...checkVariables(settings),
    // In a Worker that has code of its own, the other variables belong to that code.
    ...(isLibrary
      ? checkLibraryPolicy(settings, options)
      : [...checkVariableNames(settings), ...checkPolicy(settings.vars, false), ...checkOrigin(settings, options)]),
    ...checkDurableObjects(settings, isLibrary, entry),
    ...checkCache(settings),
    ...checkObservability(settings),
  ];
}

/** @param {Settings} settings */
function* checkVariables({ vars }) {
  for (const [name, value] of Object.entries(vars)) {
    const byteCount = Buffer.byteLength(typeof value === "string" ? value : (JSON.stringify(value) ?? ""));
    if (byteCount > MAX_VARIABLE_BYTES) {
      yield createError(
        `${name}: has ${byteCount} bytes, and Cloudflare allows a variable ${MAX_VARIABLE_BYTES}; ` +
          "shorten its messages, or merge its routes with {name} and /**",
      );
    }
    if (SECRET_NAMES.includes(name) && value) {
      yield createWarning(`${name}: is in plain text; remove it, and run \`wrangler secret put ${name}\``);
    }
  }
}

/** @param {Settings} settings */
function* checkVariableNames({ vars }) {
  for (const [name, value] of Object.entries(vars)) {
    if (name !== "POLICY" && getEditDistance(name.toUpperCase(), "POLICY") <= MAX_MISSPELLING_DISTANCE) {
      yield createError(`vars.${name}: is not read by the gateway; rename it to vars.POLICY`);
    }
    if (POLICY_TABLES.includes(name) && typeof value === "object") {
      yield createError(`vars.${name}: is not read by the gateway; rename it to vars.POLICY.${name}`);
    }
  }
}

/**
 * @param {object} vars
 * @param {boolean} isLibrary whether an `identify` function may stand in for the policy's identity sources
 */
function checkPolicy(vars, isLibrary) {
  const message = findPolicyError(vars, isLibrary);
  return message ? [createError(message)] : [];
}

/** @param {string} policy the module's export, as JSON */
export function checkPolicyModule(policy) {
  return checkPolicy({ POLICY: policy }, true).map(({ message }) => createError(message.replace(/^POLICY/, "policy")));
}

/**
 * @param {Settings} settings
 * @param {CheckOptions} options
 */
function checkLibraryPolicy({ vars }, { entry, modulePolicy }) {
  if (modulePolicy === undefined) {
    if (vars.POLICY) return checkPolicy(vars, true);
    return [createWarning("policy: is in the Worker's code, and was not checked; name it with --policy FILE")];
  }
  const diagnostics = checkPolicyModule(modulePolicy);
  if (!entry.usesLibrary) {
    diagnostics.push(createWarning("main: has no call of withGateway, without which a policy module has no effect"));
  }
  return diagnostics;
}

/**
 * @param {Settings} settings
 * @param {CheckOptions} options
 */
function* checkOrigin({ vars, services }, { isDeploying }) {
  const createDeployDiagnostic = isDeploying ? createError : createWarning;
  const message = findOriginError(vars);
  if (message) {
    yield vars.ORIGIN_URL ? createError(message) : createDeployDiagnostic(message);
    return;
  }
  // A service binding delivers the request whatever the URL's host is.
  if (services?.some(({ binding }) => binding === "ORIGIN")) return;

  const hostname = URL.parse(String(vars.ORIGIN_URL))?.hostname;
  if (hostname === undefined) {
    yield createError('ORIGIN_URL: is not a valid URL; write it like "https://origin.example.com"');
  } else if (isLoopback(hostname)) {
    yield createDeployDiagnostic(
      `ORIGIN_URL: ${hostname} is a loopback address, which works only under wrangler dev; deploy with a public hostname`,
    );
  } else if (isIpAddress(hostname)) {
    yield createError(
      `ORIGIN_URL: ${hostname} is an IP address, which a deployed Worker cannot fetch; use a hostname that resolves to it`,
    );
  }
}

/** @param {string} hostname as normalised by `URL` */
function isIpAddress(hostname) {
  return isIP(hostname.replace(/^\[|\]$/g, "")) !== 0;
}

/** @param {string} hostname as normalised by `URL` */
function isLoopback(hostname) {
  if (isIpAddress(hostname)) return hostname.startsWith("127.") || ["[::1]", "0.0.0.0"].includes(hostname);
  return /(^|\.)localhost\.?$/.test(hostname);
}

/**
 * @param {Settings} settings
 * @param {boolean} isLibrary whether the bindings may have any names
 * @param {import("./modules.js").Entry} entry
 */
function* checkDurableObjects(settings, isLibrary, { exportNames }) {
  let usesSqliteByClass;
  try {
    usesSqliteByClass = getStorageBackends(settings);
  } catch (error) {
    yield createError(`migrations: ${/** @type {Error} */ (error).message}`);
    return;
  }
  for (const [name, defaultClass] of Object.entries(CLASS_BY_BINDING)) {
    const expectedClass = exportNames[defaultClass];
    const binding = settings.durable_objects.bindings.find((candidate) =>
      isLibrary ? candidate.class_name === expectedClass : candidate.name === name,
    );
    if (!binding) {
      yield createError(
        `durable_objects.bindings: lacks ${name}; add { name = "${name}", class_name = "${expectedClass}" }`,
      );
      continue;
    }
    const className = binding.class_name;
    if (className !== expectedClass && Object.values(exportNames).includes(className)) {
      yield createError(`durable_objects.bindings: ${name} has class_name "${className}"; use "${expectedClass}"`);
    }
    // Another Worker's class is declared in that Worker's configuration.
    if (binding.script_name && binding.script_name !== settings.name) continue;
    if (!usesSqliteByClass.get(className)) {
      yield createError(describeMissingSqlite(settings, className, usesSqliteByClass.has(className)));
    }
  }
}

/**
 * Applies `migrations` in order, and `exports`.
 * @param {Settings} settings
 * @returns {Map<string, boolean>} for each live class, whether it uses SQLite
 */
function getStorageBackends({ migrations, exports }) {
  // Wrangler's function skips transfers. A transferred class keeps a backend that only its source Worker declares.
  const withTransfers = migrations.map((migration) => {
    const transferredClasses = (migration.transferred_classes ?? []).map(({ to }) => to);
    return { ...migration, new_sqlite_classes: [...(migration.new_sqlite_classes ?? []), ...transferredClasses] };
  });
  return loadWrangler().unstable_getDurableObjectClassNameToUseSQLiteMap(withTransfers, exports);
}

/**
 * @param {Settings} settings
 * @param {string} className
 * @param {boolean} isDeclared
 */
function describeMissingSqlite({ exports }, className, isDeclared) {
  const problem = isDeclared ? "uses key-value storage, but the gateway needs SQLite" : "is not declared";
  if (Object.values(exports).some(({ type }) => type === "durable-object")) {
    return `exports: class ${className} ${problem}; set ${className} = { type = "durable-object", storage = "sqlite" }`;
  }
  return `migrations: class ${className} ${problem}; list it in new_sqlite_classes`;
}

/** @param {Settings} settings */
function* checkCache({ cache, exports }) {
  // The default entrypoint's own setting overrides the Worker's.
  const entrypointCache = exports.default?.type === "worker" ? exports.default.cache : undefined;
  if (!(entrypointCache ?? cache)?.enabled) return;
  const fieldPath = entrypointCache ? "exports.default.cache.enabled" : "cache.enabled";
  yield createError(
    `${fieldPath}: Workers Cache responds before the gateway runs, which bypasses authentication and limits; set it to false`,
  );
}

/** @param {Settings} settings */
function* checkObservability({ observability }) {
  if (!observability || observability.redact_query_string) return;
  const { logs, traces, issues } = observability;
  if ([observability, logs, traces, issues].some((feature) => feature?.enabled)) {
    yield createWarning("observability: logs each request's query string; set redact_query_string = true");
  }
}

/**
 * The Levenshtein distance.
 * @param {string} source
 * @param {string} target
 */
function getEditDistance(source, target) {
  let previousRow = Array.from({ length: target.length + 1 }, (_, index) => index);
  for (const character of source) {
    const row = [previousRow[0] + 1];
    for (let index = 0; index < target.length; index++) {
      const substitution = previousRow[index] + (character === target[index] ? 0 : 1);
      row.push(Math.min(substitution, previousRow[index + 1] + 1, row[index] + 1));
    }
    previousRow = row;
  }
  return previousRow[target.length];
}
