// `bawaba init`, in a new directory and in an existing project.
import assert from "node:assert/strict";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { SignJWT } from "jose";
import { assertResult, createDirectory, runIn } from "../support/cli.js";
import { readPage } from "../support/docs.js";
import { createEnvironment, isReplay, readConfig } from "../support/environment.js";
import { STARTER } from "../support/scenarios.js";

const ORIGIN_URL = "https://origin.example.com";
const JWT_SECRET = "a-shared-secret-of-32-characters";
const APP = "const app = { fetch: () => new Response() };\n";
const TOML_HEADER = 'name = "app"\nmain = "src/index.ts"\ncompatibility_date = "2026-12-01"\n';
const JSON_HEADER = { name: "app", main: "src/index.ts", compatibility_date: "2026-12-01" };

const readFile = (directory, path) => readFileSync(join(directory, path), "utf8");

/** The numbered steps that `init` printed, each with its `title` and its `code`. */
function parseSteps(output) {
  return [...output.matchAll(/^\d+\. (.*):\n\n((?: {4}.*\n|\n)+)/gm)].map(([, title, code]) => ({
    title,
    code: code.replace(/^ {4}/gm, ""),
  }));
}

/** Runs `init` in a project, follows its steps, and asserts that `check` accepts each environment. */
function followSteps(t, { configName, config, editConfig, environments }) {
  const directory = createDirectory(t, { [configName]: config, "src/index.ts": `${APP}export default app;` });
  const result = runIn(directory, "init --identity token");
  assertResult(result, 0, /nothing was changed/);
  assert.deepEqual(readdirSync(directory, { recursive: true }).sort(), ["src", "src/index.ts", configName]);
  assert.equal(readFile(directory, configName), config);

  const steps = parseSteps(result.output);
  const [policy, entry, check] = steps.splice(-3).map(({ code }) => code);
  writeFileSync(join(directory, configName), steps.reduce(editConfig, config));
  writeFileSync(join(directory, "src/policy.ts"), policy);
  writeFileSync(join(directory, "src/index.ts"), APP + entry);
  for (const options of ["", ...environments.map((name) => `--env ${name}`)]) {
    assertResult(runIn(directory, `${check.trim().replace("npx bawaba", "")} ${options}`), 0, /^[^\n]* is valid\.$/);
  }
  assertResult(runIn(directory, "init"), 0, /has the gateway already/);
  return { entry, config: readFile(directory, configName) };
}

function editJson(text, { title, code }) {
  const config = JSON.parse(text);
  const path = title.endsWith("the top level") ? [] : title.split(" ").at(-1).split(".");
  const target = path.reduce((parent, key) => parent[key], config);
  if (Array.isArray(target)) target.push(...new Function(`return [${code}]`)());
  else Object.assign(target, new Function(`return {${code}}`)());
  return JSON.stringify(config);
}

function editToml(text, { title, code }) {
  if (title.endsWith("append to the file")) return `${text}\n${code}`;
  const [before, after] = text.split(`# end of ${title.split(" ").at(-1)}\n`);
  return before + code + after;
}

test("init writes the starter, or the shipped policy, beside the files of npm install", (t) => {
  const npmFiles = { "package.json": "{}", "package-lock.json": "{}", "node_modules/.package-lock.json": "{}" };
  for (const [options, source] of [
    ["", STARTER],
    ["--policy dzbuild", "wrangler.toml"],
  ]) {
    const directory = createDirectory(t, npmFiles);
    assertResult(runIn(directory, `init ${options}`), 0, /^Wrote wrangler.jsonc and worker.js. Set ORIGIN_URL[^\n]*$/);
    assert.deepEqual(readConfig(join(directory, "wrangler.jsonc")).vars, readConfig(source).vars);
    assert.match(readFile(directory, "worker.js"), /export \{ default, Install, Store \} from "bawaba"/);
    assertResult(runIn(directory, "check"), 0, /warning: ORIGIN_URL/);
    assertResult(runIn(directory, "init"), 0, /has the gateway already/);
    if (source === STARTER) assert.equal(readFile(directory, "wrangler.jsonc"), readPage(STARTER));
  }
});

for (const [identity, expectedLookupCount] of Object.entries({ "look-up": 1, jwt: 0, token: 0 })) {
  test(`the configuration of --identity ${identity} limits and replays as it is written`, async (t) => {
    const directory = createDirectory(t, {});
    assertResult(runIn(directory, `init --origin ${ORIGIN_URL} --identity ${identity}`), 0, /^Wrote/);
    assert.deepEqual(runIn(directory, "check --deploy"), { code: 0, output: "wrangler.jsonc is valid." });

    const vars = identity === "jwt" ? { JWT_SECRET } : {};
    const environment = await createEnvironment(t, { toml: join(directory, "wrangler.jsonc"), vars });
    const caller = environment.createMerchant();
    if (identity === "jwt") {
      // HS256 needs no request for the example issuer's key set.
      const claims = { iss: "https://auth.example.com/", aud: "api", sub: "ann", org_id: "org-1" };
      const jwt = new SignJWT({ ...claims, exp: environment.now / 1000 + 3600 }).setProtectedHeader({ alg: "HS256" });
      caller.token = await jwt.sign(new TextEncoder().encode(JWT_SECRET));
    }
    const [first, second] = [await caller.postOrder("order-1"), await caller.postOrder("order-1")];
    assert.deepEqual([first.status, first.headers["x-ratelimit-limit"], isReplay(second)], [201, "100", true]);
    assert.deepEqual([environment.origin.seen.length, environment.origin.lookups.length], [1, expectedLookupCount]);
    assert.equal((await environment.createAnonymousCaller().get()).status, 401);
  });
}

test("init writes nothing if an option is invalid, or if worker.js exists", (t) => {
  for (const [options, expectedOutput] of [
    ["--origin origin.example.com", /--origin: has no scheme/],
    ["--identity oauth", /use look-up or jwt or token/],
    ["--policy dzbuild --identity jwt", /remove --identity jwt/],
    ["", /worker.js exists already/],
  ]) {
    const directory = createDirectory(t, { "worker.js": "original" });
    assertResult(runIn(directory, `init ${options}`), 1, expectedOutput);
    assert.deepEqual([readdirSync(directory), readFile(directory, "worker.js")], [["worker.js"], "original"]);
  }
});

test("init warns of a parent directory's wrangler.json, which wrangler prefers", (t) => {
  const directory = createDirectory(t, { "wrangler.json": "{}", "gateway/.gitignore": "" });
  assertResult(runIn(join(directory, "gateway"), "init"), 0, /warning: wrangler reads \.\.\/wrangler.json instead/);
});

test("the lines for a JSON project make each environment valid, with unused names and an unused tag", (t) => {
  const durable_objects = { bindings: [{ name: "STORE", class_name: "Store" }] };
  const migrations = [{ tag: "v1", new_sqlite_classes: ["Store"] }];
  const env = { staging: {}, production: { durable_objects, migrations: [{ ...migrations[0], tag: "v7" }] } };
  const { entry, config } = followSteps(t, {
    configName: "wrangler.jsonc",
    config: JSON.stringify({ ...JSON_HEADER, durable_objects, migrations, env }),
    editConfig: editJson,
    environments: ["staging", "production"],
  });
  assert.match(entry, /Store as GatewayStore.*bindings: \{ STORE: "GATEWAY_STORE" \}/s);
  const expectedMigration = { tag: "v8", new_sqlite_classes: ["Install", "GatewayStore"] };
  assert.deepEqual(JSON.parse(config).migrations, [...migrations, expectedMigration]);
});

test("the lines for a project that declares its classes in exports have no migration", (t) => {
  const exports = { Room: { type: "durable-object", storage: "sqlite" } };
  const config = JSON.stringify({ ...JSON_HEADER, exports, env: { staging: {} } });
  const result = followSteps(t, {
    configName: "wrangler.json",
    config,
    editConfig: editJson,
    environments: ["staging"],
  });
  assert.doesNotMatch(result.config, /migrations/);
});

test("the lines for a TOML project extend its tables or its inline lists", (t) => {
  for (const declarations of [
    "",
    '[[durable_objects.bindings]]\nname = "ROOM"\nclass_name = "Room"\n[[migrations]]\ntag = "v1"\nnew_classes = ["Room"]',
    `durable_objects.bindings = [{ name = "ROOM", class_name = "Room" },\n# end of durable_objects.bindings\n]
     migrations = [{ tag = "v1", new_classes = ["Room"] },\n# end of migrations\n]`,
  ]) {
    const config = `${TOML_HEADER}${declarations}\n[env.staging.vars]\nSTAGE = "staging"\n`;
    const result = followSteps(t, {
      configName: "wrangler.toml",
      config,
      editConfig: editToml,
      environments: ["staging"],
    });
    assert.match(result.config, declarations ? /tag = "v2"/ : /tag = "v1"/);
  }
});

test("init in an existing project reports each compatibility_date that is too old", (t) => {
  const runInit = (fields) =>
    runIn(createDirectory(t, { "wrangler.json": JSON.stringify({ ...JSON_HEADER, ...fields }) }), "init");
  const getWarnings = (fields) => runInit(fields).output.match(/^wrangler\.json.*: warning: .*?(?= is )/gm);
  assertResult(runInit({ compatibility_date: "2025-06-01" }), 0, /2025-06-01 is too old.*2026-02-24 or later/);
  assert.equal(
    getWarnings({ compatibility_date: "2025-06-01", compatibility_flags: ["delete_all_deletes_alarm"] }),
    null,
  );
  assert.deepEqual(getWarnings({ env: { current: {}, old: { compatibility_date: "2024-01-01" } } }), [
    "wrangler.json (env.old): warning: compatibility_date: 2024-01-01",
  ]);
  assert.deepEqual(getWarnings({ compatibility_date: "2024-01-01", env: { inheriting: {} } }), [
    "wrangler.json: warning: compatibility_date: 2024-01-01",
  ]);
  assertResult(runInit({ compatibility_date: undefined }), 0, /compatibility_date: is not set/);
});
