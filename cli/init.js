// `bawaba init`: writes a new project, or prints the lines that an existing one needs.
import { existsSync, writeFileSync } from "node:fs";
import { dirname, join, relative } from "node:path";
import { findOriginError } from "../dist/rules.js";
import { describeAdditions } from "./additions.js";
import { findCompatibilityErrors } from "./compatibility.js";
import { readRawConfig } from "./config.js";
import { readTemplate, renderConfig } from "./starter.js";

/** In wrangler's order of preference. */
const CONFIG_NAMES = ["wrangler.json", "wrangler.jsonc", "wrangler.toml"];

/**
 * @param {import("./starter.js").StarterOptions & { config?: string }} options
 * @param {import("./commands.js").Logger} logger
 */
export function runInit(options, logger) {
  const originError = options.origin !== undefined && findOriginError({ ORIGIN_URL: options.origin });
  if (originError) throw new Error(originError.replace("ORIGIN_URL", "--origin"));

  const configPath = options.config ?? CONFIG_NAMES.find((name) => existsSync(name));
  if (configPath) {
    logger.log(describeAdditions(configPath, options));
    return warnOfCompatibility(configPath, logger);
  }

  const files = { "wrangler.jsonc": renderConfig(options), "worker.js": readTemplate("worker.js") };
  if (existsSync("worker.js")) {
    throw new Error("worker.js exists already, so nothing was written; move it, or use an empty directory");
  }
  for (const [name, text] of Object.entries(files)) writeFileSync(name, text, { flag: "wx" });

  const unsetFields = [];
  if (!options.origin) unsetFields.push("ORIGIN_URL");
  if (options.identity?.toLowerCase() === "jwt") unsetFields.push("identity.jwt");
  const nextStep = unsetFields.length > 0 ? `Set ${unsetFields.join(" and ")} in the first, then run` : "Run";
  logger.log(`Wrote ${Object.keys(files).join(" and ")}. ${nextStep}: npx wrangler dev`);
  const overridingPath = findOverridingConfig();
  if (overridingPath) {
    logger.error(`warning: wrangler reads ${overridingPath} instead; pass --config wrangler.jsonc to every command`);
  }
}

/**
 * @param {string} configPath
 * @param {import("./commands.js").Logger} logger
 */
function warnOfCompatibility(configPath, logger) {
  const { env = {}, ...topLevel } = readRawConfig(configPath);
  const topLevelMessages = [...findCompatibilityErrors(topLevel)];
  for (const message of topLevelMessages) logger.error(`${configPath}: warning: ${message}`);
  for (const [name, environment] of Object.entries(env)) {
    for (const message of findCompatibilityErrors({ ...topLevel, ...environment })) {
      if (!topLevelMessages.includes(message)) logger.error(`${configPath} (env.${name}): warning: ${message}`);
    }
  }
}

/**
 * Wrangler prefers a wrangler.json in any parent directory to ./wrangler.jsonc.
 * @returns {string | undefined} its relative path
 */
function findOverridingConfig() {
  for (let directory = process.cwd(); ; directory = dirname(directory)) {
    const path = join(directory, "wrangler.json");
    if (existsSync(path)) return relative(".", path);
    if (directory === dirname(directory)) return;
  }
}
