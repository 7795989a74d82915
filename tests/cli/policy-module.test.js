// `bawaba check` and `explain` with a policy module, and in a project that uses the library.
import assert from "node:assert/strict";
import { test } from "node:test";
import { assertResult, createDirectory, encodeAsNonUtf8, runIn } from "../support/cli.js";

/** It has no identity source, and its rule needs an identity's user. */
const POLICY = { limits: { rules: { api: { requests: 77, per: "user" } } } };
const POLICY_JSON = JSON.stringify(POLICY);
const ENTRY = `import { withGateway } from "bawaba";
  import { policy } from "./policy";
  export { Install, Store as Quota } from "bawaba";
  export default withGateway({}, { policy, bindings: { INSTALL: "APPS", STORE: "QUOTAS" } });`;
const BINDINGS = [
  { name: "APPS", class_name: "Install" },
  { name: "QUOTAS", class_name: "Quota" },
];

function createProject(t, { entry = ENTRY, bindings = BINDINGS, vars = { limits: { own: 1 } } } = {}) {
  return createDirectory(t, {
    "wrangler.jsonc": JSON.stringify({
      main: "index.ts",
      compatibility_date: "2026-12-01",
      durable_objects: { bindings },
      migrations: [{ tag: "v1", new_sqlite_classes: ["Install", "Quota"] }],
      vars,
    }),
    "index.ts": entry,
    "policy.ts": `export const policy = ${POLICY_JSON};`,
  });
}

test("check and explain read a policy from each kind of module", (t) => {
  const files = {
    "default.js": `export default ${POLICY_JSON};`,
    "common.cjs": `module.exports = ${POLICY_JSON};`,
    "named.ts": `import { type Policy } from "bawaba";\nexport const policy = ${POLICY_JSON} as const satisfies Policy;`,
    "importing.ts": 'import { policy } from "./named";\nexport default { ...policy };',
    "policy.json": `\u{feff}${JSON.stringify({ $schema: "./policy.schema.json", ...POLICY })}`,
    "large.json": JSON.stringify({
      ...POLICY,
      passthrough: Array.from({ length: 500 }, (_, index) => `GET /p${index}`),
    }),
  };
  const tsconfig = '{ "compilerOptions": { "verbatimModuleSyntax": true } }';
  const directory = createDirectory(t, { ...files, "tsconfig.json": tsconfig });
  for (const name of Object.keys(files)) {
    assert.deepEqual(runIn(directory, `check ${name}`), { code: 0, output: `${name} is valid.` });
    assertResult(runIn(directory, `explain --policy ${name} GET /orders`), 0, /identify.*api: 77 per minute per user/s);
  }
});

test("check names the cause of a module's error", (t) => {
  for (const [name, text, expectedOutput] of [
    ["policy.ts", "export default { limits: { rulez: {} } };", /^policy.ts: error: policy.limits.rulez: unknown field/],
    ["policy.ts", "export default { limits: {", /policy.ts:1:\d+: Expected/],
    ["policy.json", '{ "limits": {}, }', /policy.json:1:\d+: .*trailing commas/],
    ["policy.js", "export const other = {};", /policy.js: exports no policy/],
    ["policy.js", "export default (env) => env.POLICY;", /policy.js: exports a function/],
    ["policy.js", "const policy = {};", /policy.js: exports no policy/],
    ["policy.js", "export default { limits };", /policy.js: limits is not defined/],
    [
      "policy.js",
      'export { env as policy } from "cloudflare:workers";',
      /imports cloudflare:workers.*module of its own/,
    ],
  ]) {
    assertResult(runIn(createDirectory(t, { [name]: text }), `check ${name}`), 1, expectedOutput);
  }
  assertResult(runIn(createDirectory(t, {}), "check missing.ts"), 1, /missing.ts: Could not resolve/);
});

test("check and explain reject a module that is not UTF-8, or imports one, and accept a byte order mark", (t) => {
  const json = JSON.stringify({ limits: { rules: { api: { requests: 77, message: "café" } } } });
  for (const [name, text] of [
    ["policy.json", json],
    ["policy.js", `export default ${json};`],
    ["policy.ts", `export default ${json};`],
  ]) {
    const importer = `export { default } from "./${name}";`;
    const run = (contents, commandLine) =>
      runIn(createDirectory(t, { [name]: contents, "index.js": importer }), commandLine);
    for (const commandLine of [`check ${name}`, "check index.js", `explain --json --policy ${name} GET /orders`]) {
      assert.deepEqual(run(`\u{feff}${text}`, commandLine), { ...run(text, commandLine), code: 0 });
      for (const contents of encodeAsNonUtf8(text)) {
        assertResult(run(contents, commandLine), 1, new RegExp(`${name}:1: is not UTF-8; save`));
      }
    }
  }
});

test("check accepts withGateway with a policy module, renamed bindings and variables of its own", (t) => {
  const directory = createProject(t);
  assert.deepEqual(runIn(directory, "check --deploy --policy policy.ts"), {
    code: 0,
    output: "wrangler.jsonc is valid.",
  });
  assertResult(runIn(directory, "check --deploy"), 0, /warning: policy: .*not checked.*--policy FILE/);
  assertResult(runIn(directory, "explain GET /orders"), 1, /--policy FILE/);
});

test("in a project that uses the library, check still reads POLICY and requires both classes", (t) => {
  assertResult(runIn(createProject(t, { vars: { POLICY: { limitz: {} } } }), "check"), 1, /error: POLICY.limitz/);
  assertResult(runIn(createProject(t, { bindings: BINDINGS.slice(0, 1) }), "check"), 1, /lacks STORE.*"Quota"/);
});

test("a Worker that only re-exports the gateway needs an identity source, and reads no module", (t) => {
  const entry = 'export { default, Install, Store as Quota } from "bawaba";';
  const directory = createProject(t, { entry, vars: { POLICY } });
  assertResult(runIn(directory, "check"), 1, /error: POLICY.identity: needs `look_up`/);
  assertResult(runIn(directory, "check --policy policy.ts"), 0, /warning: main: has no call of withGateway/);
});
