// Reads the configuration that wrangler would deploy, with wrangler's own reader.
import { readFileSync, statSync } from "node:fs";
import { createRequire } from "node:module";
import { relative } from "node:path";
import { parseEnv } from "node:util";
import { assertUtf8 } from "./encoding.js";

/**
 * The wrangler options that select the configuration.
 * @typedef {{ config?: string, env?: string, "env-file"?: string[], var?: string[] }} ConfigOptions
 */

/**
 * Wrangler's configuration for one environment, with `--var` applied.
 * @typedef {import("wrangler").Unstable_Config & { configPath: string, compatibility_date: string }} Settings
 */

/**
 * Loading wrangler takes about a second, so commands that read no configuration skip it.
 * @returns {typeof import("wrangler")}
 */
export function loadWrangler() {
  return createRequire(import.meta.url)("wrangler");
}

/**
 * Wrangler prints its own warnings, such as those for unknown top-level fields, to stderr.
 * @param {ConfigOptions} options
 * @returns {Settings}
 */
export function readSettings({ config, env, "env-file": envFiles, var: assignments = [] }) {
  // Wrangler reads a file with any other extension as empty.
  if (config && !/\.(toml|jsonc?)$/.test(config)) {
    throw new Error(`${config}: wrangler reads only files named *.toml, *.json or *.jsonc, in lower case`);
  }
  const settings = readConfig({ config, env: env ?? getDefaultEnvironment(envFiles) });
  if (!settings.configPath) {
    throw new Error("no wrangler.toml, wrangler.json or wrangler.jsonc in this directory or a parent; run bawaba init");
  }
  const configPath = config ?? relative(".", settings.configPath);
  const { compatibility_date } = settings;
  if (!compatibility_date)
    throw new Error(`${configPath}: compatibility_date is not set, and wrangler deploy needs it`);
  const overrides = Object.fromEntries(assignments.map((assignment) => assignment.split(/:(.*)/s, 2)));
  return { ...settings, configPath, compatibility_date, vars: { ...settings.vars, ...overrides } };
}

/** @param {{ config?: string, env?: string }} args */
function readConfig(args) {
  // `wrangler deploy` follows the redirect that a build tool leaves in .wrangler/deploy/config.json.
  const options = { useRedirectIfAvailable: true };
  // An encoding error can cause a validation error, so it is reported first.
  parseConfigFile(args, options);
  return callWrangler((wrangler) => wrangler.unstable_readConfig(args, options));
}

/**
 * @param {{ config?: string }} args
 * @param {{ useRedirectIfAvailable?: boolean }} [options]
 */
function parseConfigFile(args, options) {
  const file = callWrangler((wrangler) => wrangler.experimental_readRawConfig(args, options));
  for (const path of new Set([file.userConfigPath, file.configPath])) assertUtf8(path);
  return file.rawConfig;
}

/**
 * The file as it is written, with all of its environments.
 * @param {string} config its path
 * @returns {import("wrangler").Unstable_RawConfig}
 */
export function readRawConfig(config) {
  return parseConfigFile({ config });
}

/**
 * @template Result
 * @param {(wrangler: typeof import("wrangler")) => Result} call
 */
function callWrangler(call) {
  try {
    return call(loadWrangler());
  } catch (cause) {
    const error = /** @type {WranglerError} */ (cause);
    assertUtf8(error.location?.file);
    throw new Error(formatWranglerError(error), { cause });
  }
}

/**
 * Wrangler's executable loads .env files before it calls the reader, so they can set CLOUDFLARE_ENV too.
 * @param {string[]} envFiles in rising order of precedence
 */
function getDefaultEnvironment(envFiles = [".env", ".env.local"]) {
  const fileVariables = envFiles
    .filter((path) => statSync(path, { throwIfNoEntry: false })?.isFile())
    .map((path) => parseEnv(readFileSync(path, "utf8")));
  return process.env.CLOUDFLARE_ENV ?? Object.assign({}, ...fileVariables).CLOUDFLARE_ENV;
}

/**
 * @typedef {object} WranglerError
 * @property {string} message
 * @property {{ text: string }[]} [notes]
 * @property {{ file?: string, line?: number, column?: number, lineText?: string }} [location] of a syntax error
 */

/** @param {WranglerError} error */
function formatWranglerError({ message, notes = [], location }) {
  const text = [message, ...notes.map((note) => note.text)].join("\n");
  if (!location?.file) return text;
  const path = relative(".", location.file);
  if (!location.line) return `${path}: ${text}`;
  return `${path}:${location.line}:${(location.column ?? 0) + 1}: ${text}\n  ${location.lineText ?? ""}`;
}
