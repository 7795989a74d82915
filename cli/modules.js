// Reads the project's own modules with wrangler's bundler, so that imports resolve as they do in a deploy.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { basename, resolve } from "node:path";
import { compileFunction } from "node:vm";
import { assertUtf8 } from "./encoding.js";

/**
 * What a Worker's entry file does with this package.
 * @typedef {object} Entry
 * @property {boolean} usesLibrary whether it calls `withGateway` or uses the Hono middleware
 * @property {Record<string, string>} exportNames the names under which it exports `Install` and `Store`
 */

/** @param {import("esbuild").BuildOptions} options */
function bundleModule(options) {
  /** @type {typeof import("esbuild")} */
  const esbuild = createRequire(createRequire(import.meta.url).resolve("wrangler"))("esbuild");
  const absWorkingDir = process.cwd();
  const { outputFiles, metafile } = esbuild.buildSync({
    ...options,
    absWorkingDir,
    bundle: true,
    write: false,
    metafile: true,
    logLevel: "silent",
  });
  return { code: outputFiles[0].text, inputPaths: Object.keys(metafile.inputs) };
}

/**
 * Whether `path` holds a policy, and not wrangler's configuration, which can also be JSON.
 * @param {string} path
 */
export function isPolicyModule(path) {
  if (!path.endsWith(".json")) return /\.[cm]?[jt]s$/.test(path);
  return !basename(path).includes("wrangler") && !readFileSync(path, "utf8").includes('"compatibility_date"');
}

/**
 * Runs a JavaScript, TypeScript or JSON module.
 * @param {string} path
 * @returns {string} its export `policy`, or else its default export, as JSON
 */
export function loadPolicy(path) {
  const module = { exports: /** @type {any} */ ({}) };
  // This package runs only in workerd. Under `verbatimModuleSyntax`, `import { type Policy }` still imports it.
  const requireExternal = (/** @type {string} */ name) => {
    if (name.startsWith("bawaba")) return {};
    throw new Error(`imports ${name}, which exists only in a Worker; move the policy to a module of its own`);
  };
  /** @type {(string | undefined)[]} */
  let sourcePaths = [];
  try {
    // As an entry point, a JSON file would have no exports.
    const stdin = { contents: `module.exports = require(${JSON.stringify(resolve(path))});`, resolveDir: "." };
    const { code, inputPaths } = bundleModule({ stdin, format: "cjs", external: ["bawaba", "cloudflare:*"] });
    sourcePaths = inputPaths;
    compileFunction(code, ["module", "exports", "require"])(module, module.exports, requireExternal);
  } catch (cause) {
    const error = /** @type {Error & Partial<import("esbuild").BuildFailure>} */ (cause);
    sourcePaths.push(error.errors?.[0]?.location?.file);
    throw new Error(formatModuleError(path, error), { cause });
  } finally {
    // An encoding error replaces the error that it caused. A dependency's encoding is not the user's to fix.
    for (const sourcePath of sourcePaths) if (!sourcePath?.includes("node_modules/")) assertUtf8(sourcePath);
  }
  const { exports } = module;
  const policy = exports.__esModule ? (exports.policy ?? exports.default) : exports;
  if (typeof policy === "function") {
    throw new Error(`${path}: exports a function, which needs a Worker's env; name a module that exports its result`);
  }
  if (typeof policy !== "object" || !policy || Object.keys(policy).length === 0) {
    throw new Error(`${path}: exports no policy; export the object as \`policy\`, or as the default`);
  }
  return JSON.stringify(policy);
}

/**
 * @param {string} path
 * @param {Error & Partial<import("esbuild").BuildFailure>} error
 */
function formatModuleError(path, { message, errors: [first] = [] }) {
  if (!first?.location || first.location.file === "<stdin>") return `${path}: ${first?.text ?? message}`;
  const { file, line, column } = first.location;
  return `${file}:${line}:${column + 1}: ${first.text}`;
}

/**
 * Inspects the entry file and the project's modules that it imports, without running them.
 * @param {string | undefined} path wrangler's `main`
 * @returns {Entry}
 */
export function inspectEntry(path) {
  const code = path ? readEntryCode(path) : "";
  const imports = [...code.matchAll(/^import \{([^}]*)\} from "bawaba"/gm)].flatMap(([, list]) => parseNames(list));
  const exports = parseNames(/^export \{([^}]*)\}/m.exec(code)?.[1] ?? "");
  const getExportName = (/** @type {string} */ className) => {
    const localNames = imports.filter(({ name }) => name === className).map(({ alias }) => alias);
    return exports.find(({ name }) => localNames.includes(name))?.alias ?? className;
  };
  return {
    usesLibrary: /\bwithGateway\d*\(|from "bawaba\/hono"/.test(code),
    exportNames: { Install: getExportName("Install"), Store: getExportName("Store") },
  };
}

/** @param {string} path */
function readEntryCode(path) {
  // The released configuration of a clone points at this package's own bundle.
  if (resolve(path) === resolve(import.meta.dirname, "../dist/worker.js")) return "";
  try {
    const external = ["*.wasm", "*.html", "*.txt", "*.sql", "*.bin"];
    return bundleModule({ entryPoints: [resolve(path)], format: "esm", packages: "external", external }).code;
  } catch {
    // The file may need the project's own build first. Wrangler reports any real error in it.
    return "";
  }
}

/** @param {string} list the specifiers of an import or export statement, such as `Install, Store as Other` */
function parseNames(list) {
  return [...list.matchAll(/([\w$]+)(?: as ([\w$]+))?/g)].map(([, name, alias]) => ({ name, alias: alias ?? name }));
}
