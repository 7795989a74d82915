import assert from "node:assert/strict";
import { test } from "node:test";
import { sendRaw, waitUntil, withTimeout } from "../support/client.js";
import {
  assertRejection,
  createEnvironment,
  createSharedEnvironment,
  getRemaining,
  isReplay,
  SECOND,
} from "../support/environment.js";
import { createGate, respondWith } from "../support/origin.js";

const environment = await createSharedEnvironment();

test("both addresses go to /v1 and share counters; any other path is 404", async () => {
  const app = environment.createInstall();
  await app.get("/v1/a");
  assert.deepEqual(getRemaining(await app.get("/api/v1/a")), { install: 118, store: 598 });
  for (const path of ["/", "/v1", "/v10/a", "/v2/a", "/api/a", "/V1/a", "//v1/a", "/_gateways"]) {
    assertRejection(await app.get(path), 404, "not_found");
  }
  assert.deepEqual(
    app.seen.map(({ url }) => url),
    ["/v1/a", "/v1/a"],
  );
});

test("the origin gets the path and query as they were sent, malformed escapes too", async () => {
  const app = environment.createInstall();
  const targets = [
    "/v1//Orders/%41/?b=2&a=%20&a=+",
    "/v1/a%2Fb",
    "/v1/%zz/%?%=%e9",
    "/v1/%ff%00",
    "/v1/a;b=c/...",
    "/v1/x?",
  ];
  for (const target of targets) assert.equal((await app.get(target)).status, 200);
  assert.deepEqual(
    app.seen.map(({ url }) => url),
    targets,
  );
});

test("a path that still has a dot segment once decoded gets 400, and no other reaches outside /v1", async () => {
  const app = environment.createInstall();
  for (const path of ["/v1/a%2F..%2Fkeys", "/v1/..%2Fadmin", "/v1/a%2F.", "/v1/%2e%2e%5Cadmin"]) {
    assertRejection(await app.get(path), 400, "bad_request", /segment/);
  }
  for (const path of ["/v1/../admin", "/v1/%2e%2E/admin", "/v1/..\\admin"]) {
    assert.ok([400, 404].includes((await app.get(path)).status), path);
  }
  assert.equal(app.seen.length, 0);
});

test("method, end-to-end headers and body pass unchanged, and hop-by-hop headers do not", async () => {
  const app = environment.createInstall();
  const headers = {
    "x-tag": ["a", "b"],
    cookie: "a=1; b=2",
    range: "bytes=0-1",
    connection: "x-hop",
    "x-hop": "1",
    te: "trailers",
  };
  const body = Buffer.from([0, 255, 13, 10]);
  for (const method of ["POST", "PUT", "DELETE", "PROPFIND", "PURGE", "QUERY"]) {
    const response = await app.send(method, "/v1/x", {
      key: method,
      headers,
      body,
      origin: respondWith(200, body, { "x-own": ["1", "2"] }),
    });
    assert.deepEqual([response.body, response.headers["x-own"]], [body, "1, 2"]);
    const seen = app.seen.at(-1);
    assert.deepEqual([seen.method, seen.body, seen.headers["content-length"]], [method, body, "4"]);
    assert.deepEqual(
      ["x-tag", "cookie", "range", "x-hop", "te", "idempotency-key", "authorization"].map((name) => seen.headers[name]),
      ["a, b", "a=1; b=2", "bytes=0-1", undefined, undefined, method, `Bearer ${app.token}`],
    );
  }
});

test("headers that are not UTF-8 keep their bytes in both directions", async () => {
  const app = environment.createInstall();
  for (const [key, value] of [
    ["a", "caf\xe9 \xff"],
    ["b", Buffer.from("متجر").toString("latin1")],
  ]) {
    const options = {
      headers: { "x-name": value },
      origin: respondWith(200, Buffer.from("-"), { "x-name": value }),
      body: Buffer.from("{}"),
    };
    for (const response of [await app.send("PUT", "/v1/x", options), await app.postOrder(key, options)]) {
      assert.deepEqual([app.seen.at(-1).headers["x-name"], response.headers["x-name"]], [value, value]);
    }
    // A Worker can read a header only as text, so a stored one keeps its bytes only if they are UTF-8.
    const asText = Buffer.from(Buffer.from(value, "latin1").toString()).toString("latin1");
    assert.equal((await app.postOrder(key)).headers["x-name"], asText);
  }
});

test("the origin gets the gateway's headers, and none that a client forged", async () => {
  const app = environment.createInstall();
  const forged = [
    "X-Gateway-Store",
    "x_gateway_install",
    "X-Gateway-Other",
    "X-Forwarded-Proto",
    "x_forwarded_for",
    "Forwarded",
    "X-Real-IP",
    "x_real_ip",
    "X-Original-URL",
  ];
  const headers = {
    ...Object.fromEntries(forged.map((name) => [name, "forged"])),
    "x-request-id": "client-id",
    "cf-connecting-ip": "203.0.113.7",
    host: "api.example.com",
  };
  const response = await app.get("/v1/x", { headers });
  const [seen] = app.seen;
  assert.ok(!seen.rawHeaders.includes("forged"));
  assert.deepEqual(
    ["x-client-request-id", "x-real-ip", "x-forwarded-proto"].map((name) => seen.headers[name]),
    ["client-id", "203.0.113.7", "http"],
  );
  assert.deepEqual(
    [
      "x-request-id",
      "x-forwarded-for",
      "x-forwarded-host",
      "x-gateway-store",
      "x-gateway-install",
      "x-gateway-key",
      "host",
    ].map((name) => seen.headers[name]),
    [
      response.headers["x-request-id"],
      "203.0.113.7",
      "api.example.com",
      `${app.store}`,
      `${app.install}`,
      app.keyId,
      new URL(environment.origin.url).host,
    ],
  );
});

test("the cache is bypassed, and every response to a GET, and no other, has X-Cache: MISS", async () => {
  const app = environment.createInstall();
  const origin = respondWith(200, "", {
    "x-cache": "HIT",
    "cache-control": "public, max-age=600",
    "x-request-id": "theirs",
  });
  for (const response of [
    await app.get("/v1/x", { origin }),
    await app.get("/v1/x", { origin }),
    await app.get("/nowhere"),
    await environment.createAnonymousCaller().get(),
  ]) {
    assert.equal(response.headers["x-cache"], "MISS");
    assert.match(response.headers["x-request-id"], /^[0-9a-f]{16}$/);
  }
  assert.deepEqual(
    app.seen.map(({ headers }) => headers["cache-control"]),
    ["no-cache", "no-cache"],
  );
  for (const method of ["HEAD", "POST", "POST", "OPTIONS"]) {
    assert.equal((await app.send(method, "/v1/x", { key: "k", origin })).headers["x-cache"], undefined);
  }
});

test("redirects are passed on, and a Location under the origin is rewritten to the address called", async () => {
  const app = environment.createInstall();
  for (const [location, rewritten] of [
    [`${environment.origin.url}/v1/a?b#c`, `${environment.url}/api/v1/a?b#c`],
    [`${environment.origin.url}/login`, `${environment.url}/login`],
    ["/v1/a", "/api/v1/a"],
    ["next"],
    ["https://elsewhere.example/v1/a"],
    [`${environment.origin.url}0/v1/a`],
  ]) {
    for (const status of [302, 307]) {
      const response = await app.post("/api/v1/x", { origin: respondWith(status, "", { location }) });
      assert.deepEqual([response.status, response.headers.location], [status, rewritten ?? location]);
    }
  }
  assert.ok(app.seen.every(({ url }) => url === "/v1/x"));
});

test("bodies that are not recorded stream in both directions", async () => {
  const app = environment.createInstall();
  const origin = Object.assign((response, _, request) => request.pipe(response), { respondsEarly: true });
  const call = app.open("PUT", "/v1/x", { origin });
  call.request.write("one");
  await waitUntil(() => call.received() === "one");
  call.request.end(" two");
  assert.equal((await call.done).text, "one two");
});

test("the origin has 100 s for its headers, then the client gets 504 and the key is free", async () => {
  const [app, quick, slow] = [environment.createInstall(), createGate(), createGate()];
  const [inTime, read, write] = [
    app.get("/v1/x", { origin: quick }),
    app.get("/v1/x", { origin: slow }),
    app.postOrder("k", { origin: slow }),
  ];
  await waitUntil(() => app.seen.length === 3 && slow.waiting.length === 2);
  await environment.advanceToJustBefore(100 * SECOND);
  quick.release(200);
  assert.equal((await inTime).status, 200);
  await environment.advance(1);
  for (const late of [read, write]) assertRejection(await withTimeout(late), 504, "server_error");
  await Promise.all(app.seen.map(({ closed }) => closed));
  assert.equal((await app.postOrder("k")).status, 201);
});

test("100 s of silence truncates a recorded response, and no other body", async () => {
  const [app, originResponses] = [environment.createInstall(), []];
  const origin = (response) => {
    originResponses.push(response);
    response.write("begun");
  };
  const read = app.open("GET", "/v1/x", { origin });
  read.request.end();
  await waitUntil(() => read.received() === "begun");
  const write = app.open("POST", "/v1/orders", { key: "k", origin });
  write.request.end("{}");
  await waitUntil(() => write.received() === "begun");

  await environment.advanceToJustBefore(100 * SECOND);
  originResponses[1].write(" and continued");
  await waitUntil(() => write.received() === "begun and continued");
  await app.get();
  await environment.advance(100 * SECOND);
  const truncated = await withTimeout(write.done);
  assert.deepEqual([truncated.status, truncated.complete], [200, false]);
  const replay = await app.postOrder("k");
  assert.deepEqual([isReplay(replay), replay.headers["idempotency-body"]], [true, "omitted"]);

  originResponses[0].end(" and ended");
  assert.equal((await read.done).text, "begun and ended");
});

test("an origin that resets, or that Cloudflare reports as down, gives 502", async () => {
  const app = environment.createInstall();
  for (const origin of [(response) => response.destroy(), respondWith(521), respondWith(522)]) {
    assertRejection(await app.get("/v1/x", { origin }), 502, "server_error");
  }
  assertRejection(await app.get("/v1/x", { origin: respondWith(524) }), 504, "server_error");
});

test("an unreachable origin gives 502, and no query reaches the log", async (t) => {
  const environment = await createEnvironment(t);
  const app = environment.createInstall();
  await app.get();
  environment.origin.close();
  assertRejection(await app.get("/v1/x?card=4111"), 502, "server_error");
  await waitUntil(() => environment.logs.some(({ message }) => message.includes("502")));
  assert.doesNotMatch(JSON.stringify(environment.logs), /card=/);
});

test("an unreachable object gives 503 with Retry-After, and nothing is forwarded", async () => {
  const [app, key] = [environment.createInstall(), environment.createMerchant()];
  for (const [call, callers] of [
    ["Install.Admit", [app]],
    ["Store.Admit", [app, key]],
  ]) {
    for (const faultMode of ["reject", "drop-response"]) {
      await environment.injectFault(call, faultMode);
      for (const caller of callers) {
        for (const response of [await caller.get(), await caller.post("/v1/products/1/images", { key: "k" })]) {
          assertRejection(response, 503, "server_error");
          assert.ok(response.headers["retry-after"]);
        }
      }
    }
  }
  assert.deepEqual([app.seen, key.seen], [[], []]);
  await environment.clearFaults();
  assert.equal((await app.post("/v1/products/1/images", { key: "k" })).status, 201, "nothing is left held");
});

test("an object that does not respond gives 503 after 10 s", async () => {
  const app = environment.createInstall();
  await environment.injectFault("Install.Admit", "delay", 1);
  let isPending = true;
  const pendingResponse = app.get().finally(() => {
    isPending = false;
  });
  await environment.waitForFault();
  await environment.advanceToJustBefore(10 * SECOND);
  await environment.createInstall().get();
  assert.ok(isPending, "the call timed out before 10 s");
  await environment.advance(1);
  assertRejection(await withTimeout(pendingResponse), 503, "server_error");
  assert.equal(app.seen.length, 0);
});

test("a request of HTTP/1.0 is served", async () => {
  const request = `GET /v1/x HTTP/1.0\r\nHost: a\r\nAuthorization: Bearer ${environment.createInstall().token}\r\n\r\n`;
  assert.match(await sendRaw(environment.url, request), /^HTTP\/1.0 200 /);
});
