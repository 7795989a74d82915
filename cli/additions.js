// The lines that add the gateway to an existing Worker, in the format of that Worker's configuration.
import { readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { readRawConfig } from "./config.js";
import { inspectEntry } from "./modules.js";
import { renderPolicy } from "./starter.js";

const CLASS_NAMES = ["Install", "Store"];

/** @typedef {import("wrangler").Unstable_RawEnvironment} Environment */
/** @typedef {{ className: string, exportName: string, bindingName: string }} ObjectNames */
/** @typedef {{ path: string[], items: object[], exists: boolean }} ListAddition */
/** @typedef {{ title: string, lines: string[] }} Step */

/**
 * @param {string} configPath
 * @param {import("./starter.js").StarterOptions} options
 */
export function describeAdditions(configPath, options) {
  const policy = renderPolicy(options);
  const { env = {}, ...topLevel } = readRawConfig(configPath);
  const environments = [
    { prefix: /** @type {string[]} */ ([]), environment: /** @type {Environment} */ (topLevel) },
    ...Object.entries(env).map(([name, environment]) => ({ prefix: ["env", name], environment })),
  ];
  const entryPath = topLevel.main && join(dirname(configPath), topLevel.main);
  if (topLevel.vars?.POLICY && topLevel.vars.ORIGIN_URL !== undefined) {
    return `${configPath} has the gateway already, so nothing was changed. Run: npx bawaba check`;
  }
  if (inspectEntry(entryPath).usesLibrary) {
    return `${entryPath} has the gateway already, so nothing was changed. Run: npx bawaba check`;
  }

  const allEnvironments = environments.map(({ environment }) => environment);
  const objects = chooseNames(allEnvironments);
  const tag = createMigrationTag(allEnvironments);
  const usesExports = allEnvironments.some(({ exports = {} }) =>
    Object.values(exports).some(({ type }) => type === "durable-object"),
  );
  const toml = configPath.endsWith(".toml") ? readFileSync(configPath, "utf8") : undefined;

  const configSteps = environments.flatMap(({ prefix, environment }) => {
    const bindings = {
      path: [...prefix, "durable_objects", "bindings"],
      items: objects.map(({ bindingName, exportName }) => ({ name: bindingName, class_name: exportName })),
      exists: Boolean(environment.durable_objects?.bindings),
    };
    const migrations = {
      path: [...prefix, "migrations"],
      items: [{ tag, new_sqlite_classes: objects.map(({ exportName }) => exportName) }],
      exists: Boolean(environment.migrations),
    };
    const describe = (/** @type {ListAddition} */ addition) =>
      toml === undefined ? describeJsonList(addition, environment) : describeTomlList(addition, toml);
    // An environment inherits `migrations` and `exports`, unless it has its own. It never inherits bindings.
    if (prefix.length > 0 && !environment[usesExports ? "exports" : "migrations"]) return [describe(bindings)];
    const declaration = usesExports ? describeExports(prefix, objects, toml !== undefined) : describe(migrations);
    return [describe(bindings), declaration];
  });

  const policyPath = join(
    dirname(entryPath ?? configPath),
    /\.[cm]?tsx?$/.test(entryPath ?? "") ? "policy.ts" : "policy.js",
  );
  const steps = [
    ...configSteps.map(({ title, lines }) => ({ title: `In ${configPath}, ${title}`, lines })),
    describePolicyModule(policyPath, policy),
    describeEntry(entryPath ?? "the entry file", objects, options.origin),
    { title: "Check the result", lines: [`npx bawaba check --policy ${policyPath}`] },
  ];
  return [
    `${configPath} exists, so nothing was changed. To add the gateway to this Worker:`,
    ...steps.map(
      ({ title, lines }, index) => `${index + 1}. ${title}:\n\n${lines.join("\n").replace(/^(?=.)/gm, "    ")}`,
    ),
    "node_modules/bawaba/docs/library.md covers Hono, an `identify` function and tests.",
  ].join("\n\n");
}

/**
 * Prefixes each default name that the project already uses.
 * @param {Environment[]} environments
 * @returns {ObjectNames[]}
 */
function chooseNames(environments) {
  // Each kind of binding has its name in a different field, so every key and string counts as used.
  const configText = JSON.stringify(environments);
  const chooseName = (/** @type {string} */ name, /** @type {string} */ prefix) =>
    configText.includes(`"${name}"`) ? prefix + name : name;
  return CLASS_NAMES.map((className) => ({
    className,
    exportName: chooseName(className, "Gateway"),
    bindingName: chooseName(className.toUpperCase(), "GATEWAY_"),
  }));
}

/** @param {Environment[]} environments */
function createMigrationTag(environments) {
  const tags = environments.flatMap(({ migrations = [] }) => migrations.map(({ tag }) => tag));
  return `v${Math.max(0, ...tags.map((tag) => Number(/^v(\d+)$/.exec(tag)?.[1] ?? 0))) + 1}`;
}

/** @type {(value: unknown) => string} */
const formatValue = (value) => JSON.stringify(value).replaceAll('","', '", "');
/** @type {(item: object) => string[]} */
const formatTomlFields = (item) => Object.entries(item).map(([key, value]) => `${key} = ${formatValue(value)}`);
/** @type {(path: string[]) => string} */
const formatPath = (path) => path.map((key) => (/^[\w-]+$/.test(key) ? key : JSON.stringify(key))).join(".");

/** @param {object} item */
function formatJsonObject(item) {
  const fields = Object.entries(item).map(([key, value]) => `"${key}": ${formatValue(value)}`);
  return `{ ${fields.join(", ")} }`;
}

/**
 * @param {ListAddition} addition
 * @param {Environment} environment
 * @returns {Step}
 */
function describeJsonList({ path, items, exists }, environment) {
  const itemLines = items.map((item) => `${formatJsonObject(item)},`);
  if (exists) return { title: `append to the list ${formatPath(path)}`, lines: itemLines };

  const parentPath = path.slice(0, -1);
  let lines = [`"${path.at(-1)}": [`, ...itemLines.map((line) => `  ${line}`), "],"];
  if (path.at(-1) === "bindings" && !environment.durable_objects) {
    lines = [`"${parentPath.pop()}": {`, ...lines.map((line) => `  ${line}`), "},"];
  }
  return { title: `add to ${parentPath.length > 0 ? formatPath(parentPath) : "the top level"}`, lines };
}

/**
 * @param {ListAddition} addition
 * @param {string} toml
 * @returns {Step}
 */
function describeTomlList({ path, items, exists }, toml) {
  const header = `[[${formatPath(path)}]]`;
  // TOML forbids a header that extends an inline list.
  if (exists && !toml.replace(/[ \t]/g, "").includes(header)) {
    const lines = items.map((item) => `{ ${formatTomlFields(item).join(", ")} },`);
    return { title: `append to the list ${formatPath(path)}`, lines };
  }
  return { title: "append to the file", lines: items.flatMap((item) => [header, ...formatTomlFields(item)]) };
}

/**
 * @param {string[]} prefix
 * @param {ObjectNames[]} objects
 * @param {boolean} isToml
 * @returns {Step}
 */
function describeExports(prefix, objects, isToml) {
  const declaration = { type: "durable-object", storage: "sqlite" };
  const lines = objects.map(({ exportName }) =>
    isToml
      ? `${exportName} = { ${formatTomlFields(declaration).join(", ")} }`
      : `"${exportName}": ${formatJsonObject(declaration)},`,
  );
  return { title: `add to ${formatPath([...prefix, "exports"])}`, lines };
}

/**
 * @param {string} path
 * @param {string} policy
 * @returns {Step}
 */
function describePolicyModule(path, policy) {
  const expression = policy.replace(/"(\w+)": /g, "$1: ");
  const lines = path.endsWith(".ts")
    ? ['import type { Policy } from "bawaba";', "", `export const policy = ${expression} satisfies Policy;`]
    : ['/** @type {import("bawaba").Policy} */', `export const policy = ${expression};`];
  return { title: `Create ${path}`, lines };
}

/**
 * @param {string} path
 * @param {ObjectNames[]} objects
 * @param {string | undefined} origin
 * @returns {Step}
 */
function describeEntry(path, objects, origin) {
  const specifiers = objects.map(({ className, exportName }) =>
    className === exportName ? className : `${className} as ${exportName}`,
  );
  const renamedBindings = objects
    .filter(({ className, bindingName }) => bindingName !== className.toUpperCase())
    .map(({ className, bindingName }) => `${className.toUpperCase()}: "${bindingName}"`);
  const options = renamedBindings.length > 0 ? `policy, bindings: { ${renamedBindings.join(", ")} }` : "policy";
  return {
    title: `In ${path}, ${origin ? `replace the default export with one that forwards every request to ${origin}` : "name the default export `app`, and add"}`,
    lines: [
      'import { withGateway } from "bawaba";',
      'import { policy } from "./policy.js";',
      "",
      `export { ${specifiers.join(", ")} } from "bawaba";`,
      `export default withGateway(${origin ? JSON.stringify(origin) : "app"}, { ${options} });`,
    ],
  };
}
