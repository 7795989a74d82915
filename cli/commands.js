// Parses the command line, and runs `init`, `check` or `explain`.
import { readFileSync } from "node:fs";
import { parseArgs } from "node:util";
import { explain, initSync } from "../dist/rules.js";
import { checkPolicyModule, checkSettings } from "./check.js";
import { readSettings } from "./config.js";
import { runInit } from "./init.js";
import { inspectEntry, isPolicyModule, loadPolicy } from "./modules.js";

const USAGE = `Usage:
  bawaba init                 Write wrangler.jsonc and worker.js, or print the lines to add to an existing Worker
    --origin URL                The API behind the gateway
    --identity SOURCE           look-up (the default), jwt or token
    --policy NAME               starter (the default) or dzbuild
  bawaba check [FILE]         Validate the configuration that wrangler would deploy, or FILE alone
    --deploy                    Fail if ORIGIN_URL is unset or loopback, and ignore wrangler deploy's other options
  bawaba explain METHOD PATH  Show the limits and idempotency rules that apply to a request
    --plan NAME                 Show one plan's limits
  bawaba --version

check and explain also take:
    --policy FILE               A policy module (.js, .ts or .json) in place of the variable POLICY
    --json                      Print JSON
    wrangler's --config FILE, --env NAME, --env-file FILE and --var NAME:VALUE`;

const OPTIONS = /** @type {const} */ ({
  config: { type: "string", short: "c" },
  env: { type: "string", short: "e" },
  "env-file": { type: "string", multiple: true },
  var: { type: "string", multiple: true },
  origin: { type: "string" },
  identity: { type: "string" },
  policy: { type: "string" },
  plan: { type: "string" },
  json: { type: "boolean" },
  deploy: { type: "boolean" },
  "dry-run": { type: "boolean" },
  help: { type: "boolean", short: "h" },
  version: { type: "boolean", short: "v" },
});

const EXIT_SUCCESS = 0;
const EXIT_FAILURE = 1;
const EXIT_USAGE = 2;

/** @typedef {Pick<Console, "log" | "error">} Logger */
/** @typedef {import("./config.js").ConfigOptions & { policy?: string, plan?: string, json?: boolean }} Options */
/** @typedef {{ file: string, environment?: string, diagnostics: import("./check.js").Diagnostic[] }} Report */

/** @param {unknown} value */
const formatJson = (value) => JSON.stringify(value, null, 2);

/**
 * @param {string[]} args the arguments after the executable's name
 * @param {Logger} logger
 * @returns {number} the exit code
 */
export function runCli(args, logger) {
  try {
    return dispatchCommand(args, logger);
  } catch (error) {
    const { message } = /** @type {Error} */ (error);
    if (args.includes("--json"))
      logger.log(formatJson({ valid: false, diagnostics: [{ severity: "error", message }] }));
    else logger.error(`bawaba: ${message}`);
    return EXIT_FAILURE;
  }
}

/**
 * @param {string[]} args
 * @param {Logger} logger
 */
function dispatchCommand(args, logger) {
  // `check --deploy` receives every argument of `wrangler deploy`, including options that it does not know.
  const strict = /** @type {true} */ (!args.includes("--deploy"));
  const { values, positionals } = parseArgs({ args, options: OPTIONS, allowPositionals: true, strict });
  const [command, ...operands] = positionals;
  initSync({ module: readFileSync(new URL("../dist/bawaba_bg.wasm", import.meta.url)) });

  if (values.help || command === "help") {
    logger.log(USAGE);
    return EXIT_SUCCESS;
  }
  if (values.version) {
    logger.log(JSON.parse(readFileSync(new URL("../package.json", import.meta.url), "utf8")).version);
    return EXIT_SUCCESS;
  }
  if (command === "init" && operands.length === 0) {
    runInit(values, logger);
    return EXIT_SUCCESS;
  }
  if (command === "check" && values.deploy) {
    return printReport(checkProject(values, !values["dry-run"]), values, logger);
  }
  if (command === "check" && operands.length <= 1) {
    const [file] = operands;
    const report =
      file && isPolicyModule(file)
        ? { file, diagnostics: checkPolicyModule(loadPolicy(file)) }
        : checkProject({ ...values, config: file ?? values.config }, false);
    return printReport(report, values, logger);
  }
  if (command === "explain" && operands.length === 2) {
    logger.log(explainRequest(operands[0], operands[1], values));
    return EXIT_SUCCESS;
  }
  logger.error(USAGE);
  return EXIT_USAGE;
}

/**
 * @param {Options} options
 * @param {boolean} isDeploying
 * @returns {Report}
 */
function checkProject(options, isDeploying) {
  const settings = readSettings(options);
  const modulePolicy = options.policy && loadPolicy(options.policy);
  const diagnostics = checkSettings(settings, { isDeploying, modulePolicy, entry: inspectEntry(settings.main) });
  return { file: settings.configPath, environment: settings.targetEnvironment, diagnostics };
}

/**
 * @param {Report} report
 * @param {Options} options
 * @param {Logger} logger
 */
function printReport(report, { json }, logger) {
  const { file, environment, diagnostics } = report;
  const valid = diagnostics.every(({ severity }) => severity !== "error");
  if (json) {
    logger.log(formatJson({ valid, ...report }));
  } else {
    const source = environment ? `${file} (env.${environment})` : file;
    for (const { severity, message } of diagnostics) logger.error(`${source}: ${severity}: ${message}`);
    if (valid) logger.log(`${source} is valid.`);
  }
  return valid ? EXIT_SUCCESS : EXIT_FAILURE;
}

/**
 * @param {string} method
 * @param {string} path
 * @param {Options} options
 */
function explainRequest(method, path, options) {
  const { vars, isLibrary } = readPolicyVariable(options);
  const { text, explanation } = JSON.parse(explain(vars, isLibrary, method, path, options.plan));
  return options.json ? formatJson(explanation) : text;
}

/** @param {Options} options */
function readPolicyVariable(options) {
  if (options.policy) return { vars: { POLICY: loadPolicy(options.policy) }, isLibrary: true };
  const { vars, main } = readSettings(options);
  const { usesLibrary } = inspectEntry(main);
  if (usesLibrary && !vars.POLICY) throw new Error("the policy is in the Worker's code; name it with --policy FILE");
  return { vars, isLibrary: usesLibrary };
}
