import assert from "node:assert/strict";
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { stringify } from "smol-toml";
import { assertResult, createDirectory, encodeAsNonUtf8, runIn } from "../support/cli.js";
import { readPage } from "../support/docs.js";
import { ROOT, readConfig, readToml } from "../support/environment.js";
import { createTempDirectory, runCommand } from "../support/process.js";
import { STARTER } from "../support/scenarios.js";

const SHIPPED = readPage("wrangler.toml").replace('ORIGIN_URL = ""', 'ORIGIN_URL = "https://origin.example.com"');
const VALID = { code: 0, output: "wrangler.toml is valid." };
const SQLITE_EXPORT = { type: "durable-object", storage: "sqlite" };

/** The shipped configuration with an origin, and with the top-level fields in `overrides` replaced. */
function createConfig(overrides = {}) {
  const { observability: _, ...config } = readToml("wrangler.toml");
  const vars = { ...config.vars, ORIGIN_URL: "https://origin.example.com", ...overrides.vars };
  return { ...config, ...overrides, vars };
}

function runWithToml(t, toml, commandLine = "check") {
  return runIn(createDirectory(t, { "wrangler.toml": toml }), commandLine);
}

function runWithConfig(t, overrides, commandLine) {
  return runWithToml(t, stringify(createConfig(overrides)), commandLine);
}

test("every shipped configuration has the same runtime settings, and warns only of its missing origin", () => {
  const getRuntimeSettings = (path) => {
    const { compatibility_date, durable_objects, migrations, observability } = readConfig(path);
    return { compatibility_date, durable_objects, migrations, observability };
  };
  const examplePaths = readdirSync(join(ROOT, "examples"))
    .filter((name) => name.endsWith(".toml"))
    .map((name) => `examples/${name}`);
  for (const path of ["wrangler.toml", STARTER, ...examplePaths]) {
    assert.deepEqual(getRuntimeSettings(path), getRuntimeSettings("wrangler.toml"), path);
    assert.deepEqual(readConfig(path).durable_objects.code_update_strategy, { mode: "immediate" }, path);
    const { code, output } = runIn(ROOT, `check ${path}`);
    assert.deepEqual([code, output.match(/warning: \w+/g)], [0, ["warning: ORIGIN_URL"]], output);
  }
});

test("check names the field path and the fix of an error", (t) => {
  for (const [valid, invalid, expectedOutput] of [
    ["requests = 120", "reqests = 120", /POLICY.limits.install.reqests: unknown field.*expected `requests`/],
    ["requests = 120", "requests = 0", /POLICY.limits.install.requests: is 0, but must be a whole number from 1/],
    ["requests = 120", 'requests = "120"', /POLICY.limits.install.requests: .*without quotes/],
    ["requests = 120", "requests = 1 20", /wrangler.toml:\d+:\d+: Invalid TOML.*requests = 1 20/s],
    ["POST /v1/shipping/rates/sync", "POST /v1/products/7/images", /groups.*overlaps.*narrow or remove/],
    ["for this store", "x".repeat(5000), /POLICY: has \d+ bytes, and Cloudflare allows a variable 5120; shorten/],
    ['https://origin.example.com"\n', 'origin.example.com"\n', /ORIGIN_URL: has no scheme; write it like/],
    ['name = "STORE"', 'name = "STORES"', /durable_objects.bindings: lacks STORE; add/],
    ['class_name = "Store"', 'class_name = "Install"', /STORE has class_name "Install"; use "Store"/],
    ["minify = true", 'minify = "yes"', /Expected "minify" to be of type boolean/],
    ["compatibility_date =", "# compatibility_date =", /compatibility_date is not set/],
  ]) {
    assertResult(runWithToml(t, SHIPPED.replace(valid, invalid)), 1, expectedOutput);
  }
});

test("check rejects a compatibility_date that is malformed or impossible", (t) => {
  for (const date of [
    "2026-6-1",
    "2026/12/01",
    "12-01-2026",
    "2026-12",
    "2026-12-01T00:00:00Z",
    " 2026-12-01",
    "latest",
    "2026-02-30",
    "2027-02-29",
    "2026-13-01",
  ]) {
    assertResult(runWithConfig(t, { compatibility_date: date }), 1, /compatibility_date.*YYYY-MM-DD/);
  }
});

test("check rejects a compatibility_date or a flag that disables what the gateway needs", (t) => {
  const check = (date, flags = []) => runWithConfig(t, { compatibility_date: date, compatibility_flags: flags });
  const flags = ["enable_weak_ref", "delete_all_deletes_alarm"];
  assert.deepEqual(
    [check("2026-02-24"), check("2025-05-05", [flags[1]]), check("2024-11-11", flags)],
    [VALID, VALID, VALID],
  );
  for (const [result, expectedOutput] of [
    [
      check("2026-02-23"),
      /error: compatibility_date: 2026-02-23 .*2026-02-24 or later, or add delete_all_deletes_alarm to/,
    ],
    [check("2025-05-04", [flags[1]]), /use 2025-05-05 or later, or add enable_weak_ref to/],
    [check("2024-11-10", [...flags, "cache_option_enabled"]), /2024-11-10 is too old.*use 2026-02-24 or later$/],
    [check("2026-12-01", ["delete_all_preserves_alarm"]), /error: compatibility_flags: .*delete_all_preserves_alarm/],
    [check("2026-12-01", ["cache_option_disabled"]), /error: compatibility_flags: .*cache_option_disabled/],
    [
      runWithConfig(t, { env: { old: { compatibility_date: "2025-01-01" } } }, "check --env old"),
      /2025-01-01 is too old/,
    ],
  ]) {
    assertResult(result, 1, expectedOutput);
  }
});

test("check, explain and init reject a configuration that is not UTF-8, and accept a byte order mark", (t) => {
  const config = createConfig({ vars: { NOTE: "café" } });
  const json = JSON.stringify(config, null, 2);
  for (const [name, text] of [
    ["wrangler.toml", stringify(config)],
    ["wrangler.json", json],
    ["wrangler.jsonc", json],
  ]) {
    const run = (contents, commandLine) => runIn(createDirectory(t, { [name]: contents }), commandLine);
    for (const commandLine of ["check", `check ${name}`, "explain GET /v1/orders", "init"]) {
      assert.deepEqual(run(`\u{feff}${text}`, commandLine), { ...run(text, commandLine), code: 0 });
      for (const contents of encodeAsNonUtf8(text)) {
        assertResult(run(contents, commandLine), 1, new RegExp(`^bawaba: ${name}:\\d+: is not UTF-8; save`));
      }
    }
  }
  const directory = createDirectory(t, { "wrangler.toml": Buffer.from("\n\n# café", "latin1") });
  assertResult(runIn(directory, "check"), 1, /wrangler.toml:3: is not UTF-8/);
});

test("check names the field of an error in a rule", (t) => {
  for (const [valid, invalid, expectedOutput] of [
    ['"POST /batch" = 10', '"POST /batch" = 1001', /rules.daily.cost: .*costs 1001.*above the limit of 1000/],
    ["per-second = {", 'per-second = { burst = 5, cost = { "POST /batch" = 6 },', /rules.per-second.cost: .*of 5/],
    ["search = {", 'search = { cost = { "POST /batch" = 2 },', /rules.search.cost: .*not among the rule's routes/],
    ["search = {", 'search = { per = "path.id",', /rules.search.per: .*"GET \/search" has no \{id\}/],
    ['per = "user"', 'per = "path.id"', /rules.per-user.per: .*needs `routes` with \{id\}/],
    ['per = "user"', 'per = "ip"', /rules.per-user.per: .*cannot depend on a plan/],
    ['per = "user"', 'per = "person"', /rules.per-user.per: .*must be store, install, key, user/],
    ["free = 5, pro = 60", "free = 5, por = 60", /rules.search.requests: has the plans .*"por"/],
    ['window = "15m"', 'window = "weekly"', /rules.login.window: .*a multiple/],
    ['window = "month"', 'window = "month"\nburst = 50', /rules.monthly.burst: cannot be used with a month/],
    [", requests = 5 }", " }", /rules.login: needs `requests`, `at_once` or both/],
    ["exempt_plans =", 'location_hint = "europe"\nexempt_plans =', /location_hint: must be one of/],
  ]) {
    const result = runWithToml(t, readPage("examples/price-list.toml").replace(valid, invalid));
    assertResult(result, 1, new RegExp(`error: POLICY.limits.${expectedOutput.source}`));
  }
});

test("explain shows every rule that a request meets, for one plan or for all", () => {
  const explainRequest = (request) => runIn(ROOT, `explain --config examples/price-list.toml ${request}`).output;
  const getRules = (request) => explainRequest(request).match(/(?<=^ {2})[\w-]+: .*/gm);
  assert.deepEqual(getRules("--plan free POST /batch"), [
    "store: per minute, the store's override, else unlimited",
    "daily: 1000 per day per store, at a cost of 10",
    "monthly: unlimited per month per store, or the identity's org.monthly_limit, at a cost of 10",
    "per-second: 10 per second per store",
    "per-user: 500 per day per user, at a cost of 10",
    'writes: 60 per minute per store, by the rule "WRITE /**"',
    "month: the store's override, else no quota",
  ]);
  assert.match(explainRequest("GET /search"), /search: 5 on free, 60 on pro per minute/);
  assert.match(explainRequest("GET /search --plan pro"), /search: 60 per minute/);
  assert.match(explainRequest("GET /search --plan gold"), /gold is not listed.*search: 5 per minute/s);
  assert.match(explainRequest("GET /search --plan internal"), /internal is exempt.*in order\n {2}None/s);
  assert.deepEqual(getRules("--plan internal POST /login"), ['login: 5 per 15m per ip, by the rule "POST /login"']);
});

test("check rejects several plans with no identity.plan", (t) => {
  const { POLICY } = createConfig().vars;
  delete POLICY.identity.plan;
  assertResult(runWithConfig(t, { vars: { POLICY } }), 1, /error: .*identity\.plan/);
});

test("check rejects a route whose parameter is written as <id>", (t) => {
  const toml = SHIPPED.replace("/v1/products/{id}/images", "/v1/products/<id>/images");
  assertResult(runWithToml(t, toml), 1, /error: POLICY.limits.groups.product-images.routes.*\{\w+\}/);
});

test("check rejects a misspelt POLICY, also beside a valid one", (t) => {
  for (const name of ["POLCY", "POLIYC", "policy", "POLICYS"]) {
    const expectedOutput = new RegExp(`error: vars.${name}: .*rename it to vars.POLICY`);
    assertResult(runWithToml(t, `${SHIPPED}\n[vars.${name}.logs]\nsample = 1\n`), 1, expectedOutput);
    assertResult(runWithToml(t, SHIPPED.replaceAll("vars.POLICY", `vars.${name}`)), 1, expectedOutput);
  }
  assertResult(runWithConfig(t, { vars: { logs: { sample: 1 } } }), 1, /rename it to vars.POLICY.logs/);
  assert.deepEqual(runWithConfig(t, { vars: { PROXY: "a", PRIVACY_POLICY: { url: "b" } } }), VALID);
});

test("check rejects a class that is undeclared or does not use SQLite", (t) => {
  const created = { tag: "v1", new_sqlite_classes: ["Install", "Store"] };
  for (const [overrides, expectedOutput] of [
    [{ migrations: [{ tag: "v1", new_sqlite_classes: ["Install"] }] }, /migrations: class Store is not declared/],
    [{ migrations: [{ tag: "v1", new_classes: ["Install", "Store"] }] }, /class Install uses key-value storage/],
    [{ migrations: [created, { tag: "v2", deleted_classes: ["Store"] }] }, /class Store is not declared/],
    [
      { migrations: [created, { tag: "v2", renamed_classes: [{ from: "Store", to: "Old" }] }] },
      /Store is not declared/,
    ],
    [{ migrations: [created, { ...created, tag: "v2" }] }, /error: migrations: .*existing class Install/],
    [
      { migrations: [], exports: { Install: SQLITE_EXPORT, Store: { ...SQLITE_EXPORT, storage: "legacy-kv" } } },
      /exports: class Store uses key-value storage/,
    ],
    [
      { migrations: [], exports: { Install: SQLITE_EXPORT, Store: { type: "durable-object", state: "deleted" } } },
      /exports: class Store is not declared/,
    ],
    [{ migrations: [] }, /class Install is not declared.*class Store is not declared/s],
  ]) {
    assertResult(runWithConfig(t, overrides), 1, expectedOutput);
  }
});

test("check accepts each way of declaring a SQLite class", (t) => {
  const created = { tag: "v1", new_sqlite_classes: ["Install", "Old"] };
  const { bindings } = createConfig().durable_objects;
  for (const overrides of [
    { migrations: [created, { tag: "v2", new_sqlite_classes: ["Store"] }] },
    { migrations: [created, { tag: "v2", renamed_classes: [{ from: "Old", to: "Store" }] }] },
    { migrations: [created, { tag: "v2", transferred_classes: [{ from: "Store", from_script: "old", to: "Store" }] }] },
    { migrations: [], exports: { Install: SQLITE_EXPORT, Store: SQLITE_EXPORT } },
    {
      migrations: [],
      durable_objects: { bindings: bindings.map((binding) => ({ ...binding, script_name: "other" })) },
    },
  ]) {
    assert.deepEqual(runWithConfig(t, overrides), VALID);
  }
});

test("check rejects Workers Cache in front of the gateway", (t) => {
  const createExports = (enabled) => ({ default: { type: "worker", cache: { enabled } } });
  assertResult(runWithConfig(t, { cache: { enabled: true } }), 1, /error: cache.enabled: Workers Cache/);
  assertResult(runWithConfig(t, { exports: createExports(true) }), 1, /error: exports.default.cache.enabled/);
  assert.deepEqual(runWithConfig(t, { cache: { enabled: false } }), VALID);
  assert.deepEqual(runWithConfig(t, { cache: { enabled: true }, exports: createExports(false) }), VALID);
});

test("check rejects an IP address as the origin, and loopback only in a real deploy", (t) => {
  for (const ORIGIN_URL of ["https://203.0.113.7", "http://203.0.113.7:8080/api", "https://[2001:db8::1]"]) {
    assertResult(runWithConfig(t, { vars: { ORIGIN_URL } }), 1, /error: ORIGIN_URL: .* is an IP address/);
  }
  for (const ORIGIN_URL of ["http://127.0.0.1:3000", "http://[::1]:3000", "http://localhost:3000"]) {
    const overrides = { vars: { ORIGIN_URL } };
    assertResult(runWithConfig(t, overrides), 0, /warning: ORIGIN_URL: .* is a loopback address/);
    assertResult(runWithConfig(t, overrides, "check --deploy --dry-run"), 0, /warning: ORIGIN_URL/);
    assertResult(runWithConfig(t, overrides, "check --deploy"), 1, /error: ORIGIN_URL: .* is a loopback address/);
  }
  const services = [{ binding: "ORIGIN", service: "api" }];
  assert.deepEqual(runWithConfig(t, { services, vars: { ORIGIN_URL: "http://localhost" } }, "check --deploy"), VALID);
  assert.deepEqual(runWithConfig(t, { vars: { ORIGIN_URL: "https://127.example.com" } }, "check --deploy"), VALID);
});

test("check warns when observability would log query strings", (t) => {
  for (const observability of [{ enabled: true }, { logs: { enabled: true } }, { traces: { enabled: true } }]) {
    assertResult(runWithConfig(t, { observability }), 0, /warning: observability: .*redact_query_string = true/);
    assert.deepEqual(runWithConfig(t, { observability: { ...observability, redact_query_string: true } }), VALID);
  }
  assert.deepEqual(runWithConfig(t, { observability: { enabled: false } }), VALID);
});

test("a file gives the same result however it was saved or typed", (t) => {
  const commandLine = "explain POST /v1/products/9/images";
  const expectedExplanation = runWithToml(t, SHIPPED, commandLine).output.toLowerCase();
  for (const toml of [
    SHIPPED.replaceAll("\n", "\r\n"),
    `\u{feff}${SHIPPED}`,
    SHIPPED.replace('example.com"\n', 'example.com/"\n'),
    SHIPPED.replace(/"(POST|PATCH|PUT|DELETE|WRITE|GET)/g, (method) => method.toLowerCase()),
  ]) {
    assert.deepEqual(runWithToml(t, toml), runWithToml(t, SHIPPED));
    assert.equal(runWithToml(t, toml, commandLine).output.toLowerCase(), expectedExplanation);
  }
  assertResult(runWithToml(t, Buffer.from(`\u{feff}${SHIPPED}`, "utf16le")), 1, /UTF-8/);
});

test("check and explain read the file that wrangler would", (t) => {
  const config = createConfig();
  config.vars.POLICY.limits.install.requests = 77;
  const jsonc = `// A comment.\n${JSON.stringify(config).replace(/}$/, ",}")}`;
  for (const [files, expectedPath] of [
    [{ "app/wrangler.jsonc": jsonc }, "wrangler.jsonc"],
    [{ "wrangler.toml": stringify(config), "app/worker.js": "" }, "../wrangler.toml"],
    [{ "wrangler.jsonc": jsonc, "app/wrangler.toml": SHIPPED }, "../wrangler.jsonc"],
  ]) {
    const directory = join(createDirectory(t, files), "app");
    assert.deepEqual(runIn(directory, "check"), { code: 0, output: `${expectedPath} is valid.` });
    assertResult(runIn(directory, "explain GET /v1/orders"), 0, /install: 77 per minute/);
  }
});

test("check reads the environment and the variables that wrangler would deploy", async (t) => {
  const { vars, durable_objects } = createConfig();
  const staging = { durable_objects, vars: { ...vars, ORIGIN_URL: "staging.example.com" } };
  const files = { "wrangler.toml": stringify(createConfig({ env: { staging } })) };
  const directory = createDirectory(t, files);
  const stagingError = /wrangler.toml \(env.staging\): error: ORIGIN_URL: has no scheme/;

  assert.deepEqual(runIn(directory, "check"), VALID);
  assertResult(runIn(directory, "check --env staging"), 1, stagingError);
  assertResult(runIn(directory, "check --env stagign"), 1, /No environment found .* "stagign"/);
  assertResult(runIn(createDirectory(t, { ...files, ".env": "CLOUDFLARE_ENV=staging" }), "check"), 1, stagingError);
  const options = { cwd: directory, env: { CLOUDFLARE_ENV: "staging" } };
  assertResult(await runCommand(`node ${ROOT}/cli/bawaba.js check`, options), 1, stagingError);

  assertResult(runIn(ROOT, "check --deploy --var ORIGIN_URL:https://a.example:8443"), 0, /is valid/);
  assertResult(runIn(directory, "check --var ADMIN_TOKEN:abc"), 0, /warning: ADMIN_TOKEN.*secret put/);
  assertResult(runIn(directory, "check --var ADMIN_TOKENS:ci:read:abc"), 0, /warning: ADMIN_TOKENS.*secret put/);
  assertResult(runIn(directory, "check --var JWT_SECRET:abc"), 0, /warning: JWT_SECRET.*secret put/);
});

test("an environment inherits neither the policy nor the bindings", async (t) => {
  const toml = `${SHIPPED}\n[env.staging.vars]\nORIGIN_URL = "https://staging.example.com"\n`;
  const cwd = createDirectory(t, { "wrangler.toml": toml });
  const result = await runCommand(`node ${ROOT}/cli/bawaba.js check --env staging`, { cwd });
  assertResult(result, 1, /error: POLICY: is not set.*lacks INSTALL/s);
});

test("explain prints the budgets and the idempotency rules that apply to a request", () => {
  const explainRequest = (request) => runIn(ROOT, `explain ${request}`).output;
  assert.equal(
    explainRequest("POST /v1/products/9/images"),
    `POST /v1/products/9/images goes to /v1/products/9/images at the origin.

Callers
  A token is required, and is looked up at /v1/whoami.

Budgets, in order
  install: 120 per minute per install
  ceiling: 600 per minute per store
  store: per minute, the store's override, else 600 on enterprise, 300 on pro; installs get enterprise
  month: the store's override, else no quota
  product-images: 3 at once and 10 per minute per store, by the rule "POST /v1/products/{id}/images"

Idempotency
  Idempotency-Key (up to 64 characters) is required.
  A repeat with the same method, path and body is replayed for 24 h. Any other gets 422.
  If the outcome is unknown, a repeat runs again.`,
  );
  assert.match(explainRequest("post /api/v1/KEYS/"), /^(?!.*ceiling).*never stored/s);
  assert.match(explainRequest("GET /v1/ping"), /token is optional.*Idempotency-Key is ignored/s);
  assert.match(explainRequest("GET /elsewhere"), /gets 404 not_found/);
});

test("an invalid command line gets the usage, or its cause", (t) => {
  for (const commandLine of ["", "deploy", "explain /v1/orders"]) assertResult(runIn(ROOT, commandLine), 2, /^Usage:/);
  const directory = createTempDirectory(t);
  assertResult(runIn(directory, "init --policy shopify"), 1, /use starter or dzbuild/);
  assertResult(runIn(directory, "check missing.toml"), 1, /missing.toml.*no such file/s);
  assertResult(runIn(directory, "check wrangler.TOML"), 1, /only files named \*.toml/);
  assertResult(runIn(directory, "check"), 1, /no wrangler.toml.*run bawaba init/);
});

test("--version prints the package's version", () => {
  assert.deepEqual(runIn(ROOT, "--version"), { code: 0, output: JSON.parse(readPage("package.json")).version });
});

test("check --json prints one document, also if the file is unreadable", (t) => {
  const runCheck = (toml) => {
    const { code, output } = runWithToml(t, toml, "check --json");
    return { code, ...JSON.parse(output) };
  };
  assert.deepEqual(runCheck(SHIPPED), { code: 0, valid: true, file: "wrangler.toml", diagnostics: [] });
  for (const [invalid, expectedMessage] of [
    ["requests = 0", /^POLICY.limits.install.requests: is 0/],
    ["requests = 1 20", /Invalid TOML/],
  ]) {
    const { code, valid, diagnostics } = runCheck(SHIPPED.replace("requests = 120", invalid));
    assert.deepEqual([code, valid, diagnostics.map(({ severity }) => severity)], [1, false, ["error"]]);
    assert.match(diagnostics[0].message, expectedMessage);
  }
});

test("explain --json has the rules in order, or the rejection", () => {
  const explainRequest = (request) => JSON.parse(runIn(ROOT, `explain --json ${request}`).output);
  const { origin_path, rules } = explainRequest("POST /api/v1/products/9/images");
  assert.equal(origin_path, "/v1/products/9/images");
  assert.deepEqual(rules[0], { name: "install", description: "120 per minute per install", shadow: false });
  assert.equal(rules.at(-1).name, "product-images");
  assert.match(explainRequest("GET /elsewhere").rejection, /^404 not_found/);
});
