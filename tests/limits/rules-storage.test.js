// The calls, rows and objects that rules use.
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { runPooled, send, waitUntil } from "../support/client.js";
import {
  createEnvironment,
  createSharedEnvironment,
  getRemaining,
  HOUR,
  ROOT,
  readToml,
  SECOND,
} from "../support/environment.js";
import { startMiniflare } from "../support/miniflare.js";
import { createTempDirectory } from "../support/process.js";
import { createRuleCaller, fromAddress, replacePolicy } from "../support/rules.js";

const RULE_VARIANTS = [{}, { per: "user" }, { per: "key", window: "day" }, { burst: 10 }, { window: "month" }];
const manyRules = Array.from({ length: 50 }, (_, index) => [
  `many-${index}`,
  { routes: ["ANY /many"], window: "hour", requests: 100, ...RULE_VARIANTS[index % RULE_VARIANTS.length] },
]);
const rules = {
  ...Object.fromEntries(manyRules),
  one: { routes: ["ANY /one"], window: "hour", requests: 100 },
  project: { routes: ["GET /projects/{id}"], per: "path.id", window: "hour", requests: 2 },
  model: { routes: ["GET /models"], per: "header.X-Model", requests: 1 },
  login: { routes: ["ANY /login/**"], per: "ip", window: "hour", requests: 5 },
};
const environment = await createSharedEnvironment({
  policy: replacePolicy({ rules }, { passthrough: ["POST /login/password"] }),
});

/** Measures one request that is not part of a burst. */
async function measureSparseRequest(sendRequest) {
  await environment.advance(2 * SECOND);
  const cost = await environment.measureCost(async () => assert.ok((await sendRequest()).status < 300));
  return { trips: cost.trips, calls: cost["Store.Admit"], written: cost["Store.rows"], read: cost["Store.rowsRead"] };
}

async function countCounterRows(object) {
  const [{ rowCount }] = await environment.callObject(object, "sql", "SELECT count(*) AS rowCount FROM counters");
  return rowCount;
}

test("50 rules take one round trip and write one row, as one rule does", async () => {
  for (const [path, ruleCount] of Object.entries({ "/one": 1, "/many": 50 })) {
    const caller = createRuleCaller(environment);
    assert.equal(Object.keys(getRemaining(await caller.get(path))).length, ruleCount);
    assert.deepEqual(await measureSparseRequest(() => caller.get(path)), { trips: 1, calls: 1, written: 1, read: 0 });
    const { trips, calls, written } = await measureSparseRequest(() => caller.post(path));
    assert.deepEqual({ trips, calls, written }, { trips: 2, calls: 1, written: 1 });
  }
});

test("a lone ip rule adds one call, and spreads over the objects ip/0 to ip/63", async () => {
  const [caller, anonymous] = [createRuleCaller(environment), environment.createAnonymousCaller()];
  const logIn = (index) => anonymous.post("/login/password", fromAddress(`2001:db8:${index}::1`));
  const cost = await environment.measureCost(() => runPooled(400, 8, logIn));
  assert.equal(cost["Store.started"], 64);
  await runPooled(64, 8, async (index) => {
    assert.ok((await environment.callObject(`ip/${index}`, "inspect")).state, `ip/${index}`);
  });
  assert.equal((await measureSparseRequest(() => logIn(0))).trips, 1);
  assert.equal((await measureSparseRequest(() => caller.get("/login/token"))).trips, 2);
});

test("a long value is stored as a hash of all of it", async () => {
  const [caller, prefix] = [createRuleCaller(environment), "model".repeat(2000)];
  const getStatus = async (value) => (await caller.get("/models", { headers: { "x-model": value } })).status;
  assert.deepEqual([await getStatus(`${prefix}a`), await getStatus(`${prefix}b`)], [200, 200]);
  assert.equal(await getStatus(`${prefix}a`), 429);
  const state = Buffer.from((await environment.callObject(caller.storeObject, "inspect")).state, "hex");
  assert.ok(state.length < 1000 && !state.includes("modelmodel"), `${state.length} bytes`);
});

test("100,000 live counters add no rows to a request, and are deleted once they expire", async () => {
  await environment.advanceToNextWindow(HOUR);
  const caller = createRuleCaller(environment);
  const getProject = (id) => caller.get(`/projects/${id}`);
  const measureProjects = async (storedId, newId) => [
    await measureSparseRequest(() => getProject(storedId)),
    await measureSparseRequest(() => getProject(newId)),
  ];
  // Enough counters that the oldest move from the row of state to the table.
  for (let id = 0; id < 200; id++) {
    await environment.advance(2 * SECOND);
    await getProject(id);
  }
  const baseline = await measureProjects(0, "new-1");
  await environment.callObject(
    caller.storeObject,
    "sql",
    `WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers LIMIT 100000)
     INSERT INTO counters SELECT key || n, expires_at, value FROM numbers, (SELECT * FROM counters LIMIT 1)`,
  );
  assert.ok((await countCounterRows(caller.storeObject)) > 100_000);
  assert.deepEqual(await measureProjects(1, "new-2"), baseline);
  for (const { written, read } of baseline) assert.ok(written <= 2 && read <= 2, JSON.stringify(baseline));
  assert.equal((await getProject(1)).status, 429);

  await environment.advance(2 * HOUR);
  assert.ok((await environment.triggerDueAlarms(caller.storeObject)) > 1, "the deletion is batched");
  assert.equal(await countCounterRows(caller.storeObject), 0);
});

// workerd ignores a location hint and throws on a jurisdiction, so this entry logs both and passes on neither.
const PLACEMENT_ENTRY = `
import worker, * as built from "./worker.js";
const wrapNamespace = (namespace, jurisdiction) => ({
  jurisdiction: (name) => wrapNamespace(namespace, name),
  getByName(name, options) {
    console.log(["stub", name, options?.locationHint, jurisdiction].join(" "));
    return namespace.getByName(name);
  },
});
const wrapBindings = (env) => ({ ...env, INSTALL: wrapNamespace(env.INSTALL), STORE: wrapNamespace(env.STORE) });
export class Install extends built.Install {
  constructor(ctx, env) { super(ctx, wrapBindings(env)); }
}
export const { Store } = built;
export default { fetch: (request, env, ctx) => worker.fetch(request, wrapBindings(env), ctx) };`;

test("location_hint and jurisdiction are passed for every object", async (t) => {
  const limits = { rules: { login: rules.login }, location_hint: "weur" };
  const hinted = await createEnvironment(t, { policy: replacePolicy(limits) });
  const caller = createRuleCaller(hinted);
  assert.equal((await caller.post("/login")).status, 201);

  const [directory, logs] = [createTempDirectory(t), []];
  writeFileSync(join(directory, "entry.js"), PLACEMENT_ENTRY);
  const settings = {
    directory,
    modules: {
      "entry.js": join(directory, "entry.js"),
      "worker.js": join(ROOT, "dist/worker.js"),
      "bawaba_bg.wasm": join(ROOT, "dist/bawaba_bg.wasm"),
    },
    compatibilityDate: readToml("wrangler.toml").compatibility_date,
    vars: { ...hinted.settings, POLICY: { ...hinted.settings.POLICY, limits: { ...limits, jurisdiction: "eu" } } },
    objects: { INSTALL: "Install", STORE: "Store" },
  };
  const runtime = await startMiniflare(settings, (message) => logs.push(message), {});
  try {
    const headers = { authorization: `Bearer ${caller.token}`, "idempotency-key": "a" };
    assert.equal((await send(runtime.url, "/login", { method: "POST", headers, body: "{}" })).status, 201);
    await waitUntil(() =>
      ["ip", "key", "store"].every((kind) => logs.some((line) => line.startsWith(`stub ${kind}/`))),
    );
  } finally {
    await runtime.kill();
  }
  for (const line of logs.filter((line) => line.startsWith("stub "))) assert.match(line, / weur eu$/);
});
