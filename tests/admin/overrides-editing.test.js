// PATCH of overrides: partial changes, expiry, concurrent edits, and overrides of named rules.
import assert from "node:assert/strict";
import { test } from "node:test";
import { createAdminClient, formatTimestamp } from "../support/admin.js";
import { countStatuses, runConcurrently } from "../support/client.js";
import { assertRejection, createEnvironment, createSharedEnvironment, HOUR, MINUTE } from "../support/environment.js";
import { collectStatuses, createRuleCaller, getLimits, replacePolicy } from "../support/rules.js";

const RULES = {
  search: { routes: ["GET /search"], requests: { free: 2, pro: 20 } },
  sync: { routes: ["GET /sync"], per: "install", requests: 3 },
  builds: { routes: ["GET /builds"], window: "hour", requests: 10, burst: 2 },
  exports: { routes: ["GET /exports"], at_once: 1 },
  login: { routes: ["GET /login"], per: "ip", requests: 5 },
};
const environment = await createSharedEnvironment({ policy: replacePolicy({ rules: RULES }) });
const admin = createAdminClient(environment);
const NONE = { requests_per_minute: null, requests_per_month: null };
const formatExpiry = (duration) => formatTimestamp(environment.now + duration);

function createCaller(fields) {
  const caller = createRuleCaller(environment, fields);
  const storePath = `/stores/${caller.storeId}`;
  return Object.assign(caller, { storePath, limitsPath: `${storePath}/limits` });
}

test("PATCH changes only the fields given, and null clears one", async () => {
  const { limitsPath } = createCaller();
  await admin.patch(limitsPath, { requests_per_month: 500, rules: { search: 7, builds: 30 } });
  await admin.patch(limitsPath, { requests_per_minute: 9, rules: { search: 8 } });
  const expected = { requests_per_minute: 9, requests_per_month: 500, rules: { search: 8, builds: 30 } };
  assert.deepEqual(await admin.read(limitsPath), expected);
  await admin.patch(limitsPath, { requests_per_minute: null, rules: { builds: null } });
  assert.deepEqual(await admin.read(limitsPath), { ...expected, requests_per_minute: null, rules: { search: 8 } });
  assert.deepEqual(await admin.call("PUT", limitsPath, {}), NONE);
});

test("a PATCH with one invalid value gets 400, and changes and logs nothing", async () => {
  const { limitsPath, storeId } = createCaller();
  const before = await admin.patch(limitsPath, { requests_per_minute: 9 });
  const invalidExpiries = ["", "tomorrow", "2050-01-01", "2050-02-30T00:00:00Z", "2050-01-01T00:00:00", 5];
  for (const [fields, cause] of [
    ...["abc", "5", "", 0, -1, 1.5, 1e13, false, [], {}].flatMap((value) => [
      [{ requests_per_minute: value }, /requests_per_minute must be a whole number/],
      [{ rules: { search: value } }, /rules.search must be a whole number/],
    ]),
    ...["serch", "store", "month", "login", "(blocked)"].map((name) => [{ rules: { [name]: 5 } }, /is not a group/]),
    ...[null, 5, []].map((rules) => [{ rules }, /rules must be an object/]),
    ...[...invalidExpiries, formatExpiry(0)].map((expires_at) => [{ expires_at }, /expires_at must be/]),
    [{ blocked: "false" }, /blocked must be true or false/],
    [{ reason: "x".repeat(501) }, /at most 500/],
    [{ block: true }, /Unknown field block/],
  ]) {
    const response = await environment.sendAdmin("PATCH", limitsPath, { requests_per_month: 1, ...fields });
    assertRejection(response, 400, "bad_request", cause);
  }
  for (const body of [{}, { rules: {} }, { reason: "only" }, { expires_at: formatExpiry(HOUR) }]) {
    assertRejection(await environment.sendAdmin("PATCH", limitsPath, body), 400, "bad_request", /names no limit/);
  }
  assert.deepEqual(await admin.read(limitsPath), before);
  assert.equal((await admin.read(`/audit?store=${storeId}`)).entries.length, 1);
});

test("expires_at takes an offset and a fraction of a second", async () => {
  const { limitsPath } = createCaller();
  for (const expires_at of ["2050-01-01T01:00:00+01:00", "2049-12-31T23:30:00-00:30", "2050-01-01T00:00:00.000Z"]) {
    assert.equal((await admin.patch(limitsPath, { blocked: true, expires_at })).expires_at, "2050-01-01T00:00:00Z");
  }
});

test("each nested change reverts to the value that it replaced, also across a restart", async () => {
  const caller = createCaller();
  const patchSearch = (search, fields) => admin.patch(caller.limitsPath, { rules: { search }, ...fields });
  await patchSearch(10);
  await patchSearch(20, { expires_at: formatExpiry(3 * HOUR) });
  await patchSearch(null, { expires_at: formatExpiry(2 * HOUR) });
  await patchSearch(30, { expires_at: formatExpiry(HOUR), reason: "sale" });
  assert.deepEqual((await admin.read(`${caller.storePath}/usage`)).override_details, [
    { field: "rules.search", value: 30, expires_at: formatExpiry(HOUR), reason: "sale", reverts_to: null },
  ]);
  await environment.restart();
  for (const expected of [30, 2, 20, 10]) {
    assert.equal(getLimits(await caller.get("/search")).search, expected);
    await environment.advance(HOUR - 1);
    await environment.triggerDueAlarms(caller.storeObject);
    assert.equal(getLimits(await caller.get("/search")).search, expected);
    await environment.advance(1);
  }
});

test("a change replaces those that would expire before it", async () => {
  const { limitsPath } = createCaller();
  await admin.patch(limitsPath, { requests_per_minute: 20, expires_at: formatExpiry(HOUR) });
  await admin.patch(limitsPath, { requests_per_minute: 30, expires_at: formatExpiry(2 * HOUR) });
  await environment.advance(HOUR);
  assert.equal((await admin.read(limitsPath)).requests_per_minute, 30);
  await environment.advance(HOUR);
  assert.deepEqual(await admin.read(limitsPath), NONE);
});

test("seven temporary values nest on a permanent one and each returns, and an eighth gets 400", async () => {
  const { limitsPath } = createCaller();
  await admin.patch(limitsPath, { requests_per_minute: 5 });
  const buildChange = (minutes) => ({ requests_per_minute: 100 + minutes, expires_at: formatExpiry(minutes * MINUTE) });
  for (let minutes = 8; minutes > 1; minutes--) await admin.patch(limitsPath, buildChange(minutes));
  for (const method of ["PATCH", "PUT"]) {
    assertRejection(
      await environment.sendAdmin(method, limitsPath, buildChange(1)),
      400,
      "bad_request",
      /hold 8 values/,
    );
  }
  for (const expected of [102, 102, 103, 104, 105, 106, 107, 108, 5]) {
    assert.equal((await admin.read(limitsPath)).requests_per_minute, expected);
    await environment.advance(MINUTE);
  }
});

test("when a PUT expires, all that it replaced returns", async () => {
  const { limitsPath } = createCaller();
  const before = await admin.patch(limitsPath, { requests_per_month: 500, rules: { search: 7 } });
  const temporary = { requests_per_minute: 9, expires_at: formatExpiry(HOUR) };
  assert.deepEqual(await admin.call("PUT", limitsPath, temporary), { ...NONE, ...temporary });
  await environment.advance(HOUR);
  assert.deepEqual(await admin.read(limitsPath), before);
});

test("If-Match takes a weak tag, a list or *, and fails once a change has expired", async () => {
  const { limitsPath, storePath } = createCaller();
  const patchIfMatch = (tag, fields) =>
    environment.sendAdmin("PATCH", limitsPath, { requests_per_minute: 5, ...fields }, { "if-match": tag });
  let { etag } = await admin.read(`${storePath}/usage`);
  for (const formatTag of [(tag) => tag, (tag) => `W/${tag}`, (tag) => `"other", ${tag}`, () => "*"]) {
    const response = await patchIfMatch(formatTag(etag), { reason: etag, expires_at: formatExpiry(HOUR) });
    assert.equal(response.status, 200);
    assert.notEqual(response.headers.etag, etag);
    etag = response.headers.etag;
  }
  await environment.advance(HOUR);
  for (const tag of [etag, "unquoted"]) assertRejection(await patchIfMatch(tag), 412, "precondition_failed");
});

test("of concurrent edits with one If-Match, exactly one applies", async () => {
  const { limitsPath, storePath } = createCaller();
  const headers = { "if-match": (await admin.read(`${storePath}/usage`)).etag };
  const responses = await runConcurrently(10, (index) =>
    environment.sendAdmin("PATCH", limitsPath, { requests_per_minute: index + 1 }, headers),
  );
  assert.deepEqual(countStatuses(responses), { 200: 1, 412: 9 });
  assert.deepEqual(await admin.read(limitsPath), responses.find(({ status }) => status === 200).json);
});

test("concurrent edits of different fields all apply", async () => {
  const { limitsPath } = createCaller();
  const changes = [{ requests_per_minute: 1 }, { requests_per_month: 2 }, { rules: { search: 3 } }, { blocked: true }];
  await Promise.all(changes.map((change) => admin.patch(limitsPath, change)));
  assert.deepEqual(await admin.read(limitsPath), Object.assign({}, ...changes));
});

test("a rule's override applies to every install of its store, unless the install has its own", async () => {
  const first = createCaller({ install_id: 1 });
  const second = createCaller({ store_id: first.storeId, install_id: 2 });
  const stranger = createCaller({ install_id: 1 });
  await admin.patch(first.limitsPath, { rules: { sync: 2 } });
  await admin.patch(`${first.storePath}/installs/1/limits`, { rules: { sync: 1 } });
  assert.deepEqual(await collectStatuses(2, () => first.get("/sync")), [200, 429]);
  assert.deepEqual(await collectStatuses(3, () => second.get("/sync")), [200, 200, 429]);
  assert.deepEqual(await collectStatuses(4, () => stranger.get("/sync")), [200, 200, 200, 429]);
});

test("raising a token bucket's rate admits the next request of an empty bucket", async () => {
  const caller = createCaller();
  assert.deepEqual(await collectStatuses(3, () => caller.get("/builds")), [200, 200, 429]);
  await admin.patch(caller.limitsPath, { rules: { builds: 20 } });
  assert.deepEqual(await collectStatuses(3, () => caller.get("/builds")), [200, 200, 429]);
});

test("the override of a rule without requests replaces its at_once", async () => {
  const { limitsPath, storePath } = createCaller();
  await admin.patch(limitsPath, { rules: { exports: 4 } });
  assert.deepEqual((await admin.read(`${storePath}/usage`)).slots, [
    { name: "exports", used: 0, limit: 4, shadow: false },
  ]);
});

test("the override of a rule that has left the policy is still listed, and can be cleared", async (t) => {
  const changing = await createEnvironment(t, { policy: replacePolicy({ rules: RULES }) });
  const { patch, read } = createAdminClient(changing);
  await patch("/stores/1/limits", { rules: { search: 7 } });
  await changing.redeploy((policy) => delete policy.limits.rules.search);
  assert.equal((await read("/overrides")).overrides[0].field, "rules.search");
  assert.deepEqual(await patch("/stores/1/limits", { rules: { search: null } }), NONE);
  assert.deepEqual((await read("/overrides")).overrides, []);
});

test("the list of overrides has each one in force once, across its pages", async (t) => {
  const fresh = await createEnvironment(t);
  const { call, patch, readPages } = createAdminClient(fresh);
  const listOverrides = async () =>
    (await readPages("/overrides?limit=2", "overrides"))
      .flat()
      .map(({ store, install, field, value }) => `${store}|${install}|${field}|${value}`);
  await patch("/stores/a/limits", { requests_per_month: 5, blocked: true });
  await patch("/stores/a/installs/x%2Fy/limits", { requests_per_minute: 6 });
  await patch("/stores/b/limits", { rules: { courier: 7 }, expires_at: formatTimestamp(fresh.now + HOUR) });
  await patch("/stores/c%20d/limits", { requests_per_minute: 8 });
  const expected = [
    "a|null|blocked|true",
    "a|null|requests_per_month|5",
    "a|x/y|requests_per_minute|6",
    "b|null|rules.courier|7",
    "c d|null|requests_per_minute|8",
  ];
  assert.deepEqual(await listOverrides(), expected);
  await call("DELETE", "/stores/a/limits");
  await fresh.advance(HOUR);
  assert.deepEqual(await listOverrides(), [expected[2], expected[4]]);

  await fresh.advance(-MINUTE);
  await patch("/stores/c%20d/limits", { requests_per_minute: 9 });
  await fresh.advance(-MINUTE);
  await patch("/stores/c%20d/limits", { requests_per_minute: 10 });
  assert.equal((await listOverrides()).at(-1), "c d|null|requests_per_minute|10", "after the clock stepped back");
});
