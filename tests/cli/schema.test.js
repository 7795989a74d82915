// The policy's JSON Schema and TypeScript type, as shipped in dist/.
import assert from "node:assert/strict";
import { readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import Ajv from "ajv";
import { readPage } from "../support/docs.js";
import { ROOT, readConfig } from "../support/environment.js";
import { createTempDirectory, runCommand } from "../support/process.js";
import { STARTER } from "../support/scenarios.js";

const examplePaths = readdirSync(join(ROOT, "examples"))
  .filter((name) => name.endsWith(".toml"))
  .map((name) => `examples/${name}`);
const shippedPaths = [
  "wrangler.toml",
  "tests/upgrade/release-334fd5f/wrangler.toml",
  STARTER,
  ...examplePaths.filter((path) => path.endsWith(".toml")),
];
const VALID_POLICIES = [
  ...shippedPaths.map((path) => readConfig(path).vars.POLICY),
  { limits: { rules: { writes: { requests: { free: 1, pro: "unlimited" }, per: ["user", "header.X-Team"] } } } },
];
const INVALID_POLICIES = [
  {},
  { limits: {}, idempotancy: {} },
  { limits: {}, errors: "problems" },
  { limits: {}, passthrough: "POST /login" },
  { limits: {}, identity: { lookup: "/whoami" } },
  { limits: {}, identity: { jwt: { issuer: "a", store_id: "org" } } },
  { limits: { plans: { free: { request: 1 } } } },
  { limits: { plans: { free: { requests: "100" } } } },
  { limits: { rules: { writes: { requests: "unlimted" } } } },
  { limits: { rules: { writes: { requests: { free: true } } } } },
];

test("the schema accepts every shipped policy, and rejects typos and values that are out of range", () => {
  const validate = new Ajv({ allowUnionTypes: true }).compile(JSON.parse(readPage("dist/policy.schema.json")));
  for (const policy of VALID_POLICIES) assert.ok(validate(policy), JSON.stringify(validate.errors));
  for (const policy of [
    ...INVALID_POLICIES,
    { limits: { install: { requests: 0 } } },
    { limits: { rules: { writes: { at_once: 1001 } } } },
    { limits: { rules: { writes: { requests: 1, per: "users" } } } },
    { limits: {}, logs: { sample: 2 } },
  ]) {
    assert.equal(validate(policy), false, JSON.stringify(policy));
  }
});

test("strict tsc accepts every shipped policy, also as const or as JSON, and rejects typos", async (t) => {
  const cwd = createTempDirectory(t);
  const lines = [
    `import type { Policy } from "${ROOT}/dist/policy.js";`,
    'import starter from "./starter.json";',
    'import dzbuild from "./dzbuild.json";',
    // TypeScript widens a JSON file's strings, so one with a keyword such as "null_data" needs the assertion.
    "export const imported: Policy[] = [starter, dzbuild as Policy];",
    ...VALID_POLICIES.flatMap((policy, index) => [
      `export const literal${index}: Policy = ${JSON.stringify(policy)};`,
      `const constant${index} = ${JSON.stringify(policy)} as const;`,
      `constant${index} satisfies Policy;`,
    ]),
    ...INVALID_POLICIES.flatMap((policy, index) => [
      "// @ts-expect-error",
      `export const invalid${index}: Policy = ${JSON.stringify(policy)};`,
    ]),
  ];
  writeFileSync(join(cwd, "policies.ts"), lines.join("\n"));
  writeFileSync(join(cwd, "starter.json"), JSON.stringify(readConfig(STARTER).vars.POLICY));
  writeFileSync(join(cwd, "dzbuild.json"), JSON.stringify(readConfig("wrangler.toml").vars.POLICY));
  const options = "--noEmit --strict --exactOptionalPropertyTypes --module preserve --lib esnext";
  const { code, output } = await runCommand(`tsc ${options} policies.ts`, { cwd });
  assert.equal(code, 0, output);
});

test("the type has the Rust doc comments", () => {
  assert.match(
    readPage("dist/policy.d.ts"),
    /\* The exact value of the `iss` claim\.\s+\*\/\s+readonly issuer: string/,
  );
});
