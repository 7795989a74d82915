// Authorization schemes, lookups that fail, and requests that have no identity.
import assert from "node:assert/strict";
import { test } from "node:test";
import { countStatuses, runPooled } from "../support/client.js";
import {
  assertRejection,
  createEnvironment,
  createSharedEnvironment,
  getRemaining,
  HOUR,
  isReplay,
  SECOND,
} from "../support/environment.js";
import { respondWith } from "../support/origin.js";
import { STARTER } from "../support/scenarios.js";

const shipped = await createSharedEnvironment();
const starter = await createSharedEnvironment({ toml: STARTER });
const permissive = await createSharedEnvironment({
  toml: STARTER,
  policy: (policy) => Object.assign(policy, { anonymous: { routes: true, requests: 5 } }),
});
const AUTHORIZATIONS = [
  "Token abc",
  "token def",
  "Basic dXNlcjpwYXNzd29yZA==",
  'Token token="abc", user="ann"',
  "ApiKey id:secret",
];

/** Registers `authorization` at the origin, and returns a function that posts an order with it. */
function registerCredential(environment, authorization) {
  environment.origin.identities.set(authorization, { data: { key_id: authorization, store_id: authorization } });
  return () => environment.createAnonymousCaller().postOrder("k", { headers: { authorization } });
}

for (const [name, environment] of Object.entries({ "the starter": starter, "anonymous.routes = true": permissive })) {
  test(`under ${name}, any Authorization scheme is looked up as sent, limited and replayed`, async () => {
    for (const authorization of AUTHORIZATIONS) {
      const postOrder = registerCredential(environment, authorization);
      const [first, retry] = [await postOrder(), await postOrder()];
      assert.deepEqual([first.status, isReplay(retry), getRemaining(retry).store], [201, true, 98], authorization);
      assert.equal(environment.origin.lookups.at(-1).headers.authorization, authorization);
      assert.equal(environment.origin.seen.at(-1).headers.authorization, authorization);
    }
  });
}

test("a token that is valid under one scheme is not valid under another", async () => {
  const caller = starter.createMerchant();
  await caller.postOrder("k");
  const response = await caller.postOrder("k", { headers: { authorization: `Basic ${caller.token}` } });
  assert.deepEqual([response.status, isReplay(response)], [401, false]);
});

test("identity.schemes narrows the schemes, ignoring letter case", async (t) => {
  const environment = await createEnvironment(t, {
    toml: STARTER,
    policy: ({ identity }) => Object.assign(identity, { schemes: ["Token", "Basic"] }),
  });
  for (const authorization of ["Token abc", "TOKEN def", "basic YTpi"]) {
    const response = await registerCredential(environment, authorization)();
    assert.equal(response.status, 201, response.text);
  }
  for (const authorization of ["Bearer abc", "Tokens abc"]) {
    assertRejection(await registerCredential(environment, authorization)(), 401, "unauthorized");
  }
  assert.equal(environment.origin.lookups.length, 3);
});

test("the shipped policy takes only Bearer", async () => {
  assertRejection(await registerCredential(shipped, "Token abc")(), 401, "unauthorized");
});

test("identity.header may be Authorization, whose whole value is then the credential", async (t) => {
  const environment = await createEnvironment(t, {
    toml: STARTER,
    policy: ({ identity }) => Object.assign(identity, { header: "Authorization" }),
  });
  for (const authorization of ["key_without_a_scheme", "Token abc"]) {
    const postOrder = registerCredential(environment, authorization);
    const first = await postOrder();
    assert.deepEqual([first.status, isReplay(await postOrder())], [201, true], first.text);
  }
});

test("the 401 for a missing credential has WWW-Authenticate", async () => {
  for (const [environment, challenge] of [
    [shipped, /^Bearer\b/],
    [starter, /^\w+/],
  ]) {
    const response = await environment.createAnonymousCaller().get();
    assertRejection(response, 401, "unauthorized");
    assert.match(response.headers["www-authenticate"] ?? "", challenge);
  }
});

test("fields that the policy does not name cannot fail a lookup", async () => {
  const fields = {
    "a lone high surrogate": '"name":"Shop \\ud83d"',
    "a lone low surrogate": '"name":"\\udc00"',
    "a lone surrogate in a name": '"\\ud83d":1',
    "invalid UTF-8": '"name":"caf\xe9"',
    "a number out of range": '"balance":1e999',
    "a long integer": `"balance":${"9".repeat(400)}`,
    "deep nesting": `"tree":${"[".repeat(5000)}${"]".repeat(5000)}`,
    "a duplicate name": '"name":1,"name":2',
    "a nested store_id": '"parent":{"store_id":"other","text":"}\\""}',
  };
  const [actual, expected] = [{}, {}];
  for (const [label, field] of Object.entries(fields)) {
    const body = Buffer.from(`{${field},"data":{${field},"key_id":"k","store_id":"shop"}}`, "latin1");
    const caller = shipped.createCaller(respondWith(200, body));
    actual[label] = [(await caller.get()).status, caller.seen[0]?.headers["x-gateway-store"]];
    expected[label] = [200, "shop"];
  }
  assert.deepEqual(actual, expected);
});

for (const status of [401, 403, 429]) {
  test(`a lookup's ${status} is cached unchanged for 5 s`, async () => {
    const headers = { "content-type": "text/plain", "retry-after": "7", "www-authenticate": 'Bearer error="x"' };
    const caller = shipped.createCaller(respondWith(status, "the origin's text", headers));
    const responses = await runPooled(200, 8, () => caller.get());
    await shipped.advance(5 * SECOND - 1);
    responses.push(await caller.get());
    assert.equal(caller.lookups.length, 1);
    for (const response of responses) {
      assert.deepEqual([response.status, response.text], [status, "the origin's text"]);
      assert.partialDeepStrictEqual(response.headers, headers);
    }
    assert.equal(new Set(responses.map((response) => response.headers["x-request-id"])).size, responses.length);
    caller.setIdentity({ data: { key_id: "k", store_id: "restored" } });
    await shipped.advance(1);
    assert.equal((await caller.get()).status, 200);
  });
}

for (const [failure, lookup] of Object.entries({
  "a 500": respondWith(500),
  "a reset": (response) => response.destroy(),
  "invalid JSON": respondWith(200, "<html>"),
})) {
  test(`a lookup that fails with ${failure} is cached for 1 s, for that credential only`, async () => {
    const caller = shipped.createCaller(lookup);
    assert.deepEqual(countStatuses(await runPooled(200, 8, () => caller.get())), { 502: 200 });
    await shipped.advance(SECOND - 1);
    assertRejection(await caller.get(), 502, "server_error", "Key lookup failed, retry shortly");
    // The runtime itself resends a GET that is reset on a reused connection, with the same ID.
    assert.equal(new Set(caller.lookups.map(({ headers }) => headers["x-request-id"])).size, 1);
    assert.equal((await shipped.createMerchant().get()).status, 200);
    caller.setIdentity({ data: { key_id: "k", store_id: "restored" } });
    await shipped.advance(1);
    assert.equal((await caller.get()).status, 200);
  });
}

test("a revoked token gets no replay after the clock steps back", async () => {
  for (const step of [10 * SECOND, HOUR]) {
    const [caller, confirmedAt] = [shipped.createInstall(), shipped.now];
    await caller.postOrder("k");
    caller.setIdentity(undefined);
    await shipped.setClock(confirmedAt - step);
    await shipped.advance(6 * SECOND);
    const retry = await caller.postOrder("k");
    await shipped.setClock(confirmedAt);
    assert.deepEqual([retry.status, isReplay(retry)], [401, false]);
  }
});

test("tokens that get 403 count towards an IP address's limit of rejected tokens", async (t) => {
  const environment = await createEnvironment(t, {
    policy: (policy) => Object.assign(policy, { guard: { bad_tokens_per_minute: 10 } }),
  });
  const sendFrom = (address) =>
    environment.createCaller(respondWith(403)).get("/v1/orders", { headers: { "cf-connecting-ip": address } });
  assert.deepEqual(countStatuses(await runPooled(30, 1, () => sendFrom("203.0.113.9"))), { 403: 15, 429: 15 });
  assert.equal((await sendFrom("203.0.113.10")).status, 403);
});

test("an anonymous route takes a token whose lookup gives 401, within the IP address's limit", async () => {
  const caller = permissive.createCaller(undefined);
  assert.deepEqual(countStatuses(await runPooled(7, 1, () => caller.post("/v1/token/refresh"))), { 201: 5, 429: 2 });
  const [{ headers }] = caller.seen;
  assert.deepEqual([headers.authorization, headers["x-gateway-store"]], [`Bearer ${caller.token}`, undefined]);
  assertRejection(await permissive.createAnonymousCaller().get(), 429, "rate_limited");
});

test("an anonymous route does not take a token whose lookup gives 403 or 429, or fails", async () => {
  for (const [lookupStatus, expectedStatus] of [
    [403, 403],
    [429, 429],
    [500, 502],
  ]) {
    const caller = shipped.createCaller(respondWith(lookupStatus));
    assert.deepEqual([(await caller.get("/v1/ping")).status, caller.seen.length], [expectedStatus, 0]);
  }
});

test("an anonymous caller needs no Idempotency-Key, except on an unrecorded route", async (t) => {
  const environment = await createEnvironment(t, {
    policy: ({ anonymous }) => anonymous.routes.push("POST /v1/forms"),
  });
  for (const caller of [environment.createAnonymousCaller(), environment.createCaller(undefined)]) {
    assert.equal((await caller.post("/v1/forms", { key: undefined })).status, 201);
    assertRejection(await caller.post("/v1/signups", { key: undefined }), 400, "bad_request");
  }
  assertRejection(await environment.createMerchant().post("/v1/forms", { key: undefined }), 400, "bad_request");
});

test("with limits.shadow = true, a caller without a valid credential is forwarded", async (t) => {
  const environment = await createEnvironment(t, { policy: ({ limits }) => Object.assign(limits, { shadow: true }) });
  const lookups = [401, 403].map((status) => respondWith(status));
  for (const caller of [
    environment.createAnonymousCaller(),
    ...lookups.map((lookup) => environment.createCaller(lookup)),
  ]) {
    const headers = { "x-gateway-store": "forged" };
    assert.deepEqual([(await caller.get()).status, (await caller.postOrder("k", { headers })).status], [200, 201]);
    assert.equal(caller.seen[1].headers["x-gateway-store"], undefined);
  }
  await environment.redeploy(({ limits }) => Object.assign(limits, { shadow: ["install"] }));
  assertRejection(await environment.createAnonymousCaller().get(), 401, "unauthorized");
});

test("a passthrough route has no lookup, no key, no record and no limit", async (t) => {
  const environment = await createEnvironment(t, {
    policy(policy) {
      policy.passthrough = ["POST /v1/token/refresh", "POST /v1/hooks/**"];
      policy.anonymous.requests = 1;
    },
  });
  const callers = [
    environment.createAnonymousCaller(),
    environment.createCaller(undefined),
    environment.createInstall(),
  ];
  const cost = await environment.measureCost(async () => {
    for (const caller of callers) {
      for (const path of ["/v1/token/refresh", "/api/v1/hooks/stripe"]) {
        for (const key of [undefined, "k", "k", "not a valid key"]) {
          const response = await caller.post(path, { key, body: "payload", headers: { "x-gateway-store": "forged" } });
          assert.deepEqual([response.status, isReplay(response)], [201, false], response.text);
        }
      }
      assert.equal(caller.seen.length, 8);
      assert.ok(caller.seen.every(({ body, headers }) => `${body}` === "payload" && !headers["x-gateway-store"]));
    }
  });
  assert.deepEqual([cost.trips, environment.origin.lookups.length], [0, 0]);
  assertRejection(await callers[0].get("/v1/token/refresh"), 401, "unauthorized");
});

test("with cors unset, a preflight reaches the origin, and any other OPTIONS needs a credential", async () => {
  const page = { origin: "https://app.example.com" };
  const requestedMethod = { "access-control-request-method": "POST" };
  const origin = respondWith(204, "", { "access-control-allow-origin": page.origin });
  for (const environment of [starter, shipped]) {
    const sendOptions = (headers) =>
      environment.createAnonymousCaller().send("OPTIONS", "/v1/orders", { origin, headers });
    const response = await sendOptions({ ...page, ...requestedMethod });
    assert.deepEqual([response.status, response.headers["access-control-allow-origin"]], [204, page.origin]);
    for (const headers of [{}, page]) assertRejection(await sendOptions(headers), 401, "unauthorized");
    const headers = { ...page, ...requestedMethod };
    assertRejection(await environment.createAnonymousCaller().post("/v1/orders", { headers }), 401, "unauthorized");
  }
});
