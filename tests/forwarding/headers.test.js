// Headers that the gateway rewrites, adds or removes, in both directions.
import assert from "node:assert/strict";
import { test } from "node:test";
import { createEnvironment, createSharedEnvironment, isReplay } from "../support/environment.js";
import { respondWith } from "../support/origin.js";
import { STARTER, waitBriefly } from "../support/scenarios.js";

const environment = await createSharedEnvironment({ vars: { TEST_EVENTS: true } });
const [ORIGIN, HOST] = [environment.origin.url, "api.example.com"];
const CALLED = `http://${HOST}`;

/** The value of the header `name` that a client of the alias gets when the origin sends `value`. */
async function getRewritten(name, value) {
  const options = { headers: { host: HOST }, origin: respondWith(200, "", { [name]: value }) };
  return (await environment.createMerchant().get("/api/v1/orders", options)).headers[name];
}

test("every URL under the origin in a Link is rewritten to the address that was called", async () => {
  for (const [link, expected = link] of [
    [`<${ORIGIN}/v1/orders?page=2>; rel="next"`, `<${CALLED}/api/v1/orders?page=2>; rel="next"`],
    [
      `<${ORIGIN}/v1/a?ids=1,2;3>; rel="next"; title="a, b",<https://docs.example/v1/a>; rel=help, <${ORIGIN}/v1/b>`,
      `<${CALLED}/api/v1/a?ids=1,2;3>; rel="next"; title="a, b",<https://docs.example/v1/a>; rel=help, <${CALLED}/api/v1/b>`,
    ],
    [
      [`<${ORIGIN}/v1/a>; rel=prev`, `<${ORIGIN}/v1/b>; rel=next`],
      `<${CALLED}/api/v1/a>; rel=prev, <${CALLED}/api/v1/b>; rel=next`,
    ],
    ["</v1/orders?page=2>; rel=next", "</api/v1/orders?page=2>; rel=next"],
    [`<${ORIGIN}0/v1/a>; rel=next`],
    ["<?page=2>; rel=next"],
    ["<unterminated"],
  ]) {
    assert.equal(await getRewritten("link", link), expected);
  }
});

test("a Content-Location under the origin is rewritten", async () => {
  for (const [location, expected = location] of [
    [`${ORIGIN}/v1/orders/7?a#b`, `${CALLED}/api/v1/orders/7?a#b`],
    ["/v1/orders/7", "/api/v1/orders/7"],
    ["https://elsewhere.example/v1/orders/7"],
  ]) {
    assert.equal(await getRewritten("content-location", location), expected);
  }
});

test("a replay's URLs name the address that the retry called", async () => {
  const caller = environment.createMerchant();
  const getUrlHeaders = (url) => ({ location: url, "content-location": url, link: `<${url}>; rel=self` });
  const origin = respondWith(201, "", getUrlHeaders(`${ORIGIN}/v1/orders/7`));
  await caller.post("/v1/orders", { key: "k", origin });
  const retry = await caller.post("/api/v1/orders", { key: "k", headers: { host: HOST } });
  assert.ok(isReplay(retry));
  assert.partialDeepStrictEqual(retry.headers, getUrlHeaders(`${CALLED}/api/v1/orders/7`));
});

test("the path of ORIGIN_URL is removed from a rewritten URL", async (t) => {
  const environment = await createEnvironment(t, { originPath: "/backend" });
  const origin = respondWith(200, "", { link: `<${environment.origin.url}/backend/v1/a>; rel=next` });
  const { headers } = await environment.createMerchant().get("/v1/a", { origin });
  assert.equal(headers.link, `<${environment.url}/v1/a>; rel=next`);
});

test("a cookie's Domain is rewritten only where it names the origin's host", async () => {
  const { hostname } = new URL(ORIGIN);
  const unchanged = [
    "c=3; Domain=elsewhere.example",
    `d=Domain=${hostname}; Expires=Wed, 21 Oct 2043 07:28:00 GMT`,
    `e=5; Domain=${hostname}0`,
  ];
  const cookies = [`a=1; Domain=${hostname}; Path=/; HttpOnly`, `b=2;domain=.${hostname}`, ...unchanged];
  const [first, second, ...rest] = await getRewritten("set-cookie", cookies);
  assert.equal(first, `a=1; Domain=${HOST}; Path=/; HttpOnly`);
  assert.match(second, /^b=2; ?domain=\.?api\.example\.com$/i);
  assert.deepEqual(rest, unchanged);
});

test("by default, the origin's X-Cache passes and none is added", async (t) => {
  const starter = await createEnvironment(t, { toml: STARTER });
  const [caller, origin] = [starter.createMerchant(), respondWith(200, "", { "x-cache": "HIT from cdn" })];
  const responses = [
    await caller.get("/v1/orders", { origin }),
    await caller.post("/v1/orders", { origin }),
    await caller.get(),
    await starter.createAnonymousCaller().get(),
  ];
  assert.deepEqual(
    responses.map(({ headers }) => headers["x-cache"]),
    ["HIT from cdn", "HIT from cdn", undefined, undefined],
  );
});

test("the origin gets X-Forwarded-Proto and X-Real-IP from the gateway, never from the client", async () => {
  const forged = { "x-forwarded-proto": "forged", "x-real-ip": "forged", "x-gateway-user": "forged" };
  for (const caller of [environment.createMerchant(), environment.createAnonymousCaller()]) {
    await caller.get("/v1/ping", { headers: { ...forged, "cf-connecting-ip": "203.0.113.7" } });
    const { headers } = caller.seen.at(-1);
    assert.deepEqual(
      Object.keys(forged).map((name) => headers[name]),
      ["http", "203.0.113.7", undefined],
    );
  }
});

test("a client's X-Request-Id reaches the origin, the response and the event as X-Client-Request-Id", async () => {
  for (const clientId of ["trace-1", "!~".repeat(64)]) {
    const caller = environment.createMerchant();
    const { headers } = await caller.get("/v1/orders", { headers: { "x-request-id": clientId } });
    const forwarded = caller.seen[0].headers;
    assert.deepEqual([forwarded["x-client-request-id"], headers["x-client-request-id"]], [clientId, clientId]);
    assert.match(headers["x-request-id"], /^[0-9a-f]{16}$/);
    assert.equal(forwarded["x-request-id"], headers["x-request-id"]);
    const event = await waitBriefly(async () =>
      (await environment.sendControl()).events.find(({ blobs }) => blobs[0] === headers["x-request-id"]),
    );
    assert.ok(event.blobs.includes(clientId), JSON.stringify(event));
  }
});

test("a replay and a rejection carry the X-Client-Request-Id of their own request", async () => {
  const caller = environment.createMerchant();
  const origin = respondWith(201, "", { "x-client-request-id": "first" });
  const results = [];
  for (const [clientId, body] of [
    ["first", "{}"],
    ["second", "{}"],
    [undefined, "{}"],
    ["third", "other"],
  ]) {
    const { status, headers } = await caller.postOrder("k", { origin, body, headers: { "x-request-id": clientId } });
    results.push([status, headers["x-client-request-id"]]);
  }
  assert.deepEqual(results, [
    [201, "first"],
    [201, "second"],
    [201, undefined],
    [422, "third"],
  ]);
});

test("an X-Request-Id that is too long or not visible ASCII is dropped", async () => {
  for (const clientId of ["a".repeat(129), "two words", "caf\xe9", ""]) {
    const caller = environment.createMerchant();
    const { status, headers } = await caller.get("/v1/orders", { headers: { "x-request-id": clientId } });
    assert.deepEqual(
      [status, headers["x-client-request-id"], caller.seen[0].headers["x-client-request-id"]],
      [200, undefined, undefined],
    );
  }
});

test("a Connection of 13,500 options removes each of the 1,500 headers that it names, and no other", async () => {
  const caller = environment.createMerchant();
  const names = Array.from({ length: 1500 }, (_, index) => `h${index.toString(36).padStart(3, "0")}`);
  const connection = [...Array(12_000).fill("hzzz"), ...names].join(",");
  const headers = { ...Object.fromEntries(names.map((name) => [name, "1"])), connection, hzzy: "kept" };
  assert.equal((await caller.get("/v1/orders", { headers })).status, 200);
  const forwarded = caller.seen[0].headers;
  assert.deepEqual([names.filter((name) => name in forwarded), forwarded.hzzy], [[], "kept"]);
});
