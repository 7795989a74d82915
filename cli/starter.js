// Renders the starter configuration. Its parts are replaced as text, so that its comments are kept.
import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { readRawConfig } from "./config.js";

const POLICY_NAMES = ["starter", "dzbuild"];
const IDENTITY_NAMES = ["look-up", "jwt", "token"];

/** @typedef {{ policy?: string, identity?: string, origin?: string }} StarterOptions */

/** @param {string} name */
export const readTemplate = (name) => readFileSync(new URL(`templates/${name}`, import.meta.url), "utf8");

/**
 * @param {StarterOptions} options
 * @returns {string} the text of wrangler.jsonc
 */
export function renderConfig(options) {
  const config = readTemplate("starter.jsonc").replace('"ORIGIN_URL": ""', () => {
    return `"ORIGIN_URL": ${JSON.stringify(options.origin ?? "")}`;
  });
  return replaceObject(config, "POLICY", renderPolicy(options));
}

/**
 * @param {StarterOptions} options
 * @returns {string} JSON with comments, which is also a JavaScript expression
 */
export function renderPolicy({ policy = "starter", identity = "look-up" }) {
  const identityName = parseChoice("--identity", identity, IDENTITY_NAMES);
  if (parseChoice("--policy", policy, POLICY_NAMES) === "dzbuild") {
    if (identityName !== "look-up") throw new Error(`--policy dzbuild uses a lookup; remove --identity ${identity}`);
    return renderShippedPolicy();
  }
  const [, indent, object] = createObjectPattern("POLICY").exec(readTemplate("starter.jsonc")) ?? [];
  const starter = object.replaceAll(`\n${indent}`, "\n");
  if (identityName === "look-up") return starter;
  return replaceObject(starter, "identity", readTemplate(`identity-${identityName}.jsonc`));
}

function renderShippedPolicy() {
  const config = fileURLToPath(new URL("../wrangler.toml", import.meta.url));
  const { POLICY } = readRawConfig(config).vars ?? {};
  const comment = "// DZBuild's published rules. node_modules/bawaba/wrangler.toml explains each value.";
  return JSON.stringify(POLICY, null, 2).replace("{", `{\n  ${comment}`);
}

/**
 * @param {string} option
 * @param {string} value
 * @param {string[]} choices
 */
function parseChoice(option, value, choices) {
  if (choices.includes(value.toLowerCase())) return value.toLowerCase();
  throw new Error(`${option}: "${value}" is unknown; use ${choices.join(" or ")}`);
}

/**
 * Matches a template's multi-line object by its key, and captures its indentation and its text.
 * @param {string} key
 */
function createObjectPattern(key) {
  return new RegExp(`^( +)"${key}": (\\{$.*?^\\1\\})`, "ms");
}

/**
 * @param {string} text
 * @param {string} key
 * @param {string} object the new value, not indented
 */
function replaceObject(text, key, object) {
  return text.replace(createObjectPattern(key), (_, indent) => {
    return `${indent}"${key}": ${object.trim().replace(/\n(?=.)/g, `\n${indent}`)}`;
  });
}
