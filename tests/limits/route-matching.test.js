// Variants of a path or a method that common frameworks route to the same handler.
import assert from "node:assert/strict";
import { test } from "node:test";
import {
  assertRejection,
  createEnvironment,
  createSharedEnvironment,
  getRemaining,
  isReplay,
} from "../support/environment.js";
import { respondWith } from "../support/origin.js";
import { readPersistedBytes } from "../support/scenarios.js";

const environment = await createSharedEnvironment({
  policy: ({ idempotency }) =>
    Object.assign(idempotency, { key_optional: ["POST /v1/search"], at_most_once: ["POST /v1/payments"] }),
});
const IMAGES = "/v1/products/9/images";
const OVERRIDE_HEADERS = ["x-http-method-override", "x-http-method", "x-method-override"];

/** Requests to `path` with `method` that name `override` as their real method. */
const listOverrides = (method, path, override) => [
  ...OVERRIDE_HEADERS.map((name) => [method, path, { [name]: override }]),
  [method, path, { [OVERRIDE_HEADERS[0]]: override.toLowerCase() }],
  [method, `${path}?_method=${override}`],
  [method, `${path}?a=1&_method=${override.toLowerCase()}`],
  [method, `${path}?%5Fmethod=${override}`],
];

/** Requests with `method` to variants of `path` that have parameters or a format suffix. */
const listPathVariants = (method, path) =>
  [
    ...[".json", ".xml", ".JSON", "%2Ejson", ".json/", ";a=1", ";", ";a=1;b=2", ".json;a=1", ";v=1.2", "/;a=1"].map(
      (suffix) => path + suffix,
    ),
    path.replace(/^(\/v1\/\w+)/, "$1;jsessionid=1"),
    path.replace("/v1/", "/v1/;a=1/"),
  ].map((variant) => [method, variant]);

/** Asserts that `getResult` gives `expectedResult` for each of `requests`, and names all for which it does not. */
async function assertEach(requests, getResult, expectedResult) {
  const mismatches = [];
  for (const request of requests) {
    const result = await getResult(...request);
    if (result !== expectedResult) mismatches.push(`${JSON.stringify(request)}: ${result}`);
  }
  assert.deepEqual(mismatches, []);
}

async function getGroup(method, path, headers) {
  const response = await environment.createMerchant().send(method, path, { key: "k", headers });
  assert.ok(response.status < 300, `${method} ${path}: ${response.text}`);
  return Object.keys(getRemaining(response)).find((name) => !["ceiling", "store"].includes(name));
}

test("no variant of an unrecorded route is replayed or stored", async (t) => {
  const environment = await createEnvironment(t);
  const origin = respondWith(201, "shown-only-once");
  async function countRuns(method, path, headers) {
    const caller = environment.createMerchant();
    for (let attempt = 0; attempt < 2; attempt++) await caller.send(method, path, { key: "k", headers, origin });
    return caller.seen.length;
  }
  const variants = [
    ...listPathVariants("POST", "/v1/keys"),
    ...listOverrides("PUT", "/v1/keys", "POST"),
    ...listOverrides("POST", "/v1/keys", "PATCH"),
  ];
  await assertEach(variants, countRuns, 2);
  await environment.createMerchant().postOrder("k", { origin: respondWith(201, "recorded-body") });
  const persisted = await readPersistedBytes(environment);
  assert.deepEqual([persisted.includes("recorded-body"), persisted.includes("shown-only-once")], [true, false]);
});

test("parameters and a format suffix do not escape a group", async () => {
  const dottedId = ["POST", "/v1/products/1.5;a=1/images.json"];
  await assertEach([...listPathVariants("POST", IMAGES), dottedId], getGroup, "product-images");
  await assertEach(listPathVariants("PUT", "/v1/shipping/providers"), getGroup, "courier");
});

test("a request with a method override meets the group of either method", () =>
  assertEach(
    [
      ...listOverrides("GET", IMAGES, "POST"),
      ...listOverrides("PUT", `${IMAGES}.json`, "POST"),
      ...listOverrides("POST", IMAGES, "GET"),
    ],
    getGroup,
    "product-images",
  ));

test("a path that only resembles a route does not match it", () =>
  assertEach(
    [
      ["POST", `${IMAGES}-list.json`],
      ["POST", `${IMAGES}/1.json`],
      ["POST", "/v1/products/9/other;images"],
      ["GET", `${IMAGES}?payment_method=POST`],
    ],
    getGroup,
    undefined,
  ));

test("no variant of an at_most_once route runs twice", () =>
  assertEach(
    [...listPathVariants("POST", "/v1/payments"), ...listOverrides("PUT", "/v1/payments", "POST")],
    async (method, path, headers) => {
      const caller = environment.createMerchant();
      await caller.send(method, path, { key: "k", headers, origin: (response) => response.destroy() });
      return (await caller.send(method, path, { key: "k", headers })).status;
    },
    409,
  ));

test("the origin gets a variant as it was sent, and a key is bound to that variant", async () => {
  const [caller, path] = [environment.createMerchant(), "/v1/orders;a=1/7.json?_method=PATCH"];
  await caller.post(path, { key: "k", headers: { "x-http-method-override": "PATCH" } });
  const [{ method, url, headers }] = caller.seen;
  assert.deepEqual([method, url, headers["x-http-method-override"]], ["POST", path, "PATCH"]);
  await caller.post("/v1/users/ann.lee", { key: "dotted" });
  assertRejection(await caller.post("/v1/users/ann.kim", { key: "dotted" }), 422, "idempotency_key_reuse");
  assert.ok(isReplay(await caller.post("/v1/users/ann.lee", { key: "dotted" })));
});

const createStatusGetter = (caller) => async (method, path, headers) =>
  (await caller.send(method, path, { headers })).status;

test("an anonymous route gains no matches from a variant", async () => {
  const getStatus = createStatusGetter(environment.createAnonymousCaller());
  assert.equal(await getStatus("GET", "/v1/ping"), 200);
  await assertEach(
    [...listPathVariants("GET", "/v1/ping"), ...listOverrides("PUT", "/v1/ping", "GET")],
    getStatus,
    401,
  );
});

test("a key_optional route gains no matches from a variant", async () => {
  const getStatus = createStatusGetter(environment.createMerchant());
  assert.equal(await getStatus("POST", "/v1/search"), 201);
  const variants = [...listPathVariants("POST", "/v1/search"), ...listOverrides("DELETE", "/v1/search", "POST")];
  await assertEach(variants, getStatus, 400);
});

test("a passthrough route gains no matches from a variant, and does not admit a dot segment", async (t) => {
  const environment = await createEnvironment(t, {
    policy: (policy) => Object.assign(policy, { passthrough: ["POST /v1/login", "POST /v1/hooks/**"] }),
  });
  const getStatus = createStatusGetter(environment.createAnonymousCaller());
  assert.equal(await getStatus("POST", "/v1/login"), 201);
  const variants = [...listPathVariants("POST", "/v1/login"), ...listOverrides("PUT", "/v1/login", "POST")];
  await assertEach(variants, getStatus, 401);
  assert.equal(await getStatus("POST", "/v1/hooks/..;/orders"), 400);
});

test("a dot segment with parameters gets 400 and is not forwarded", async () => {
  const caller = environment.createMerchant();
  const segments = ["..;", "..;a=1", "..;a=1;b=2", ".;", ".;a=1", "%2e%2e;", ".%2E;a", "..%3B"];
  const paths = segments.flatMap((segment) => [`/v1/${segment}/internal/report`, `/api/v1/orders/${segment}`]);
  await assertEach(
    paths.map((path) => ["GET", path]),
    createStatusGetter(caller),
    400,
  );
  assert.equal(caller.seen.length, 0);
});

test("dots that are not a whole segment are forwarded", () =>
  assertEach(
    ["/v1/a..;b", "/v1/...;", "/v1/a;..", "/v1/.well-known", "/v1/a?path=/..;/"].map((path) => ["GET", path]),
    createStatusGetter(environment.createMerchant()),
    200,
  ));
