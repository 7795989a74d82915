// The library inside a Worker, over HTTP: tests/library/worker.js, through `withGateway` and through Hono.
import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { after, describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { brotliCompressSync, brotliDecompressSync, gunzipSync, gzipSync } from "node:zlib";
import WebSocket from "ws";
import { createSharedBrowser } from "../support/browser.js";
import { allowConnectionReset, open, runConcurrently, send, waitUntil } from "../support/client.js";
import { ADMIN_TOKEN, isReplay } from "../support/environment.js";
import { startOrigin } from "../support/origin.js";
import { HONO_VERSIONS } from "./hono-versions.js";
import { startLibraryWorker } from "./start.js";

const objects = { GATEWAY_INSTALL: "GatewayInstall", GATEWAY_STORE: "GatewayStore" };
const origin = await startOrigin();
after(origin.close);
const { url, miniflare, logs } = await startLibraryWorker("worker.js", {
  vars: {
    GREETING: "hello",
    GATEWAY_TOKEN: ADMIN_TOKEN,
    ADMIN_TOKENS: "viewer:read:named-token",
    REMOTE_URL: origin.url,
    POLICY: { limits: { shadow: true, plans: { pro: { requests: 77 } } } },
  },
  objects,
});
const browser = await createSharedBrowser();

const EXPORT_BODY = `first,${"0123456789".repeat(100_000)}`;
const getRunCount = async (key) => (await send(url, `/runs/${key}`)).json;
const openGate = (name) => send(url, `/gates/${name}`, { method: "POST" });
const waitForLog = (pattern) => waitUntil(() => pattern.test(logs.join("\n")), `a log line with ${pattern}`, 5000);

const ENCODINGS = ["gzip", "br"].flatMap((coding) =>
  ["manual", "automatic"].map((encodeBody) => ({
    coding,
    encodeBody,
    query: `coding=${coding}&encodeBody=${encodeBody}`,
  })),
);
const DECODERS = { gzip: gunzipSync, br: brotliDecompressSync, identity: (body) => body };
const decodeBody = ({ headers, body }) => DECODERS[headers["content-encoding"] ?? "identity"](body);

/** The gateway may drop an automatic coding, but never one that the app has applied. */
function assertEncodedBody(response, expectedBody, { coding, encodeBody, query }) {
  if (encodeBody === "manual") assert.equal(response.headers["content-encoding"], coding, query);
  assert.ok(decodeBody(response).equals(Buffer.from(expectedBody)), query);
}

/** A caller in a store of its own. */
function createCaller(entry, fields) {
  const identity = { storeId: randomUUID(), keyId: "key", plan: "pro", ...fields };
  const headers = { "x-entry": entry, "x-caller": JSON.stringify(identity) };
  return {
    identity,
    headers,
    get: (path, extra) => send(url, path, { headers: { ...headers, ...extra } }),
    post: (path, key, body = "{}", extra = {}) =>
      send(url, path, { method: "POST", body, headers: { ...headers, "idempotency-key": key, ...extra } }),
    openRequest(method, path, extra) {
      const pending = open(url, path, { method, headers: { ...headers, ...extra } });
      pending.request.end();
      return pending;
    },
  };
}

for (const entry of ["withGateway", ...Object.keys(HONO_VERSIONS)]) {
  describe(entry, () => {
    test("the app gets the client's URL, host, cf and body, its own env, and the identity", async () => {
      const caller = createCaller(entry, { storeId: "a store/1", userId: 7 });
      const path = "/orders//a%2Fb?q=%20";
      const { json } = await caller.post(path, randomUUID(), "payload", { "x-gateway-store": "forged" });
      assert.deepEqual(
        [json.url, json.headers.host, json.body, json.greeting, json.headers["x-gateway-store"]],
        [url + path, new URL(url).host, "payload", "hello", "a%20store%2F1"],
      );
      assert.deepEqual(json.identity, { ...caller.identity, userId: "7" });

      const response = await miniflare.dispatchFetch("https://api.example.com/orders", {
        method: "POST",
        body: "{}",
        headers: { ...caller.headers, "idempotency-key": randomUUID() },
        cf: { country: "JO" },
      });
      assert.equal((await response.json()).cf.country, "JO");
    });

    test("a store's plan and an install's limit apply", async () => {
      for (const [fields, expected] of [
        [{ plan: "free" }, [200, 200, 200, 429]],
        [{ installId: 7 }, [200, 200, 429, 429]],
      ]) {
        const [caller, statuses] = [createCaller(entry, fields), []];
        for (const _ of expected) statuses.push((await caller.get("/orders")).status);
        assert.deepEqual(statuses, expected);
      }
    });

    test("concurrent duplicates run once, and records are scoped by keyId and vary_headers", async () => {
      const [caller, key] = [createCaller(entry), randomUUID()];
      const responses = await runConcurrently(5, () => caller.post("/orders", key));
      assert.equal(new Set(responses.map(({ text }) => text)).size, 1);
      assert.deepEqual([responses.filter(isReplay).length, await getRunCount(key)], [4, 1]);
      assert.equal((await caller.post("/orders", key, "another body")).status, 422);

      await createCaller(entry, { ...caller.identity, keyId: "other" }).post("/orders", key);
      await caller.post("/orders", key, "{}", { "x-account": "other" });
      assert.equal(await getRunCount(key), 3);
    });

    test("a large body reaches the app, with or without a key", async () => {
      const [caller, body] = [createCaller(entry), "x".repeat(700_000)];
      assert.equal((await caller.post("/orders", randomUUID(), body)).json.body, body);
      assert.equal((await caller.post("/orders", undefined, body)).json.body, body);
    });

    test("a JavaScript stream is sent as it is produced, and replayed whole", async () => {
      const caller = createCaller(entry);
      for (const key of [undefined, randomUUID()]) {
        const gate = randomUUID();
        const pending = caller.openRequest("POST", `/export?gate=${gate}`, { "idempotency-key": key });
        await waitUntil(() => pending.received() === "first,");
        await openGate(gate);
        assert.equal((await pending.done).text, EXPORT_BODY);
        if (!key) continue;
        const replay = await caller.post(`/export?gate=${gate}`, key, "");
        assert.deepEqual([isReplay(replay), replay.text === EXPORT_BODY], [true, true]);
      }
    });

    test("a write whose stream fails does not run again", async () => {
      const [caller, key] = [createCaller(entry), randomUUID()];
      assert.notEqual((await allowConnectionReset(caller.post("/export?fail", key))).text, EXPORT_BODY);
      await caller.post("/export?fail", key);
      assert.equal(await getRunCount(key), 1);
    });

    test("a slot is held until the stream ends", async () => {
      const [caller, gate] = [createCaller(entry), randomUUID()];
      const pending = caller.openRequest("GET", `/export?gate=${gate}`);
      await pending.head;
      assert.equal((await caller.get("/export")).status, 429);
      await openGate(gate);
      await pending.done;
      assert.equal((await caller.get("/export")).text, EXPORT_BODY);
    });

    /** Disconnects while the handler watches its signal. Returns the gate and the path with its query. */
    async function disconnectRequest(caller, method, path, key) {
      const gate = randomUUID();
      const target = `${path}&gate=${gate}`;
      const pending = caller.openRequest(method, target, { "idempotency-key": key });
      await waitUntil(() => getRunCount(`${gate}-started`));
      if (path.endsWith("stream")) await waitUntil(() => pending.received() === "first,");
      // Until it writes, workerd detects only a reset.
      pending.request.socket.resetAndDestroy();
      return { gate, target };
    }

    test("a disconnect does not abort a recorded write's signal", async () => {
      for (const [path, expectedBody] of [
        ["/signal?", "completed"],
        ["/signal?stream", "first,completed"],
      ]) {
        const [caller, key] = [createCaller(entry), randomUUID()];
        const { gate, target } = await disconnectRequest(caller, "POST", path, key);
        await sleep(200);
        await openGate(gate);
        const replay = await caller.post(target, key, "");
        assert.deepEqual([replay.text, isReplay(replay), await getRunCount(key)], [expectedBody, true, 1]);
      }
    });

    test("a disconnect aborts the signal of a request that is not recorded", async () => {
      for (const [method, path, key] of [
        ["GET", "/signal?", randomUUID()],
        ["GET", "/signal?stream"],
        ["GET", "/signal/slot?"],
        ["POST", "/signal?"],
        ["POST", "/signal/unrecorded?", randomUUID()],
      ]) {
        const { gate } = await disconnectRequest(createCaller(entry), method, path, key);
        await waitUntil(() => getRunCount(`${gate}-aborted`), `the signal of ${method} ${path} to abort`, 5000);
      }
    });

    test("an encoded body is intact when it is passed on, holds a slot, is recorded and is replayed", async () => {
      const caller = createCaller(entry);
      for (const encoding of ENCODINGS) {
        for (const path of ["/encoded", "/encoded/slot"]) {
          assertEncodedBody(await caller.get(`${path}?${encoding.query}`), "plain text", encoding);
        }
        // The last is content that looks encoded.
        for (const [suffix, body] of [
          ["", "plain text"],
          ["", ""],
          ["&large", EXPORT_BODY],
          ["", gzipSync("archive")],
        ]) {
          const key = randomUUID();
          const post = () => caller.post(`/encoded?${encoding.query}${suffix}`, key, suffix ? "" : body);
          const [first, replay] = [await post(), await post()];
          assertEncodedBody(first, body, encoding);
          assertEncodedBody(replay, body, encoding);
          assert.ok(isReplay(replay) && replay.body.equals(first.body), encoding.query);
        }
      }
    });

    test("a manually encoded stream is sent byte for byte as it is produced", async () => {
      const [caller, key, gate] = [createCaller(entry), randomUUID(), randomUUID()];
      const pending = caller.openRequest("POST", `/precompressed?gate=${gate}`, { "idempotency-key": key });
      await waitUntil(() => pending.received() === "first,");
      await openGate(gate);
      for (const { headers, text } of [await pending.done, await caller.post(`/precompressed?gate=${gate}`, key, "")]) {
        assert.deepEqual([headers["content-encoding"], text === EXPORT_BODY], ["br", true]);
      }
    });

    test("an encoded lookup is parsed, and an encoded rejection by a lookup or by identify is intact", async () => {
      for (const encoding of ENCODINGS) {
        const lookUp = (token) =>
          createCaller(`${entry}-lookup`).get("/orders", { authorization: `Bearer ${token}?${encoding.query}` });
        assert.equal((await lookUp("valid")).json.identity?.storeId, "looked-up", encoding.query);
        // The second rejection is cached.
        for (const _ of [1, 2]) assertEncodedBody(await lookUp("invalid"), "unknown token", encoding);
        const rejection = await createCaller(entry).get(`/orders?${encoding.query}`, { "x-caller": "reject-encoded" });
        assertEncodedBody(rejection, "revoked", encoding);
      }
    });

    test("unstored_codes applies to an encoded 4xx, and any other is replayed", async () => {
      const caller = createCaller(entry);
      for (const { query } of ENCODINGS) {
        for (const code of ["no_credit", "invalid"]) {
          const [key, body] = [randomUUID(), JSON.stringify({ code })];
          const post = () => caller.post(`/encoded?${query}&status=402`, key, body);
          const responses = [await post(), await post()];
          assert.deepEqual(responses.map(decodeBody).map(String), [body, body], query);
          assert.equal(isReplay(responses[1]), code === "invalid", query);
        }
      }
    });

    test("a redirect, an empty response and a WebSocket pass", async () => {
      const caller = createCaller(entry);
      assert.equal((await caller.get("/redirect")).headers.location, "https://example.com/next");
      assert.equal((await caller.post("/status/204", randomUUID())).status, 204);
      const socket = new WebSocket(`${url.replace("http", "ws")}/socket`, { headers: caller.headers });
      await once(socket, "open");
      socket.send("ping");
      assert.equal(String((await once(socket, "message"))[0]), "echo ping");
      socket.terminate();
    });

    test("an exception is an unknown outcome, as is a status that Cloudflare uses for an unreachable origin", async () => {
      const caller = createCaller(entry);
      for (const [path, status] of [
        ["/throw", entry === "withGateway" ? 502 : 503],
        ["/status/521", 521],
      ]) {
        const key = randomUUID();
        const [first, retry] = [await caller.post(path, key), await caller.post(path, key)];
        assert.deepEqual([first.status, first.headers["x-gateway-exception"]], [status, undefined]);
        assert.deepEqual([retry.json.error.code, await getRunCount(key)], ["outcome_unknown", 1]);
      }
      if (entry === "withGateway") await waitForLog(/the app threw: the handler failed/);
    });

    test("identify's null is anonymous, its Response is sent, and its failure is a 502", async () => {
      const get = (path, caller) => createCaller(entry).get(path, { "x-caller": caller });
      assert.equal((await get("/public", "null")).json.identity, null);
      assert.equal((await get("/orders", "null")).status, 401);
      for (const path of ["/orders", "/public"]) {
        const { status, text, headers } = await get(path, "reject");
        assert.deepEqual([status, text, headers["x-reason"]], [401, "revoked", "revoked"]);
      }
      assert.equal((await get("/orders", "throw")).status, 502);
      assert.equal((await get("/orders", '{"storeId":1}')).status, 502);
      await waitForLog(/identify failed: the key table is unreachable.*no valid ID at keyId/s);
    });

    test("a revoked caller gets no replay", async () => {
      const [caller, key] = [createCaller(entry), randomUUID()];
      await caller.post("/orders", key);
      assert.equal((await caller.post("/orders", key, "{}", { "x-caller": "reject" })).text, "revoked");
    });

    test("a lookup goes to the app", async () => {
      const get = (token) => createCaller(`${entry}-lookup`).get("/orders", { authorization: `Bearer ${token}` });
      assert.deepEqual((await get("valid")).json.identity, { storeId: "looked-up", keyId: "key" });
      assert.equal((await get("invalid")).text, "unknown token");
    });

    test("the admin API reports health and overrides a limit", async () => {
      const caller = createCaller(entry);
      const headers = { "x-entry": entry, authorization: `Bearer ${ADMIN_TOKEN}` };
      assert.equal((await caller.get("/_gateway/health")).status, 401);
      assert.equal((await send(url, "/_gateway/health", { headers })).json.ok, true);
      const namedHeaders = { ...headers, authorization: "Bearer named-token" };
      assert.equal((await send(url, "/_gateway/session", { headers: namedHeaders })).json.name, "viewer");
      const path = `/_gateway/stores/${caller.identity.storeId}/limits`;
      const override = await send(url, path, { method: "PUT", headers, body: '{"requests_per_day":55}' });
      assert.equal(override.status, 200, override.text);
      assert.equal((await caller.get("/orders")).headers["x-ratelimit-limit"], "55");
    });

    test("the console shows a store's usage", async (t) => {
      const caller = createCaller(entry);
      await runConcurrently(2, () => caller.get("/orders"));
      const page = await browser.newPage({ extraHTTPHeaders: { "x-entry": entry } });
      t.after(() => page.close());
      await page.goto(`${url}/_gateway/#/stores/${caller.identity.storeId}`);
      await page.getByLabel("Admin token").fill(ADMIN_TOKEN);
      await page.keyboard.press("Enter");
      assert.match(await page.getByRole("region", { name: "Budgets" }).innerText(), /\b2 of 1,000/);
    });
  });
}

test("Hono: an earlier middleware's header is on a response, a replay and a rejection, once", async () => {
  const [caller, key] = [createCaller("hono", { installId: 1 }), randomUUID()];
  const responses = [await caller.post("/json", key), await caller.post("/json", key), await caller.post("/json")];
  assert.deepEqual(
    responses.map(({ status, headers }) => `${status} ${headers["x-before"]}`),
    ["201 set", "201 set", "429 set"],
  );
});

test("Hono: a body that an earlier middleware has read is fingerprinted and forwarded", async () => {
  const [caller, key] = [createCaller("hono"), randomUUID()];
  assert.equal((await caller.post("/orders?read-early=1", key, "payload")).json.body, "payload");
  assert.equal((await caller.post("/orders?read-early=1", key, "changed")).status, 422);
});

test("Hono: an HTTPException is a response, and is replayed", async () => {
  const [caller, key] = [createCaller("hono"), randomUUID()];
  await caller.post("/forbidden", key);
  const replay = await caller.post("/forbidden", key);
  assert.deepEqual([replay.status, replay.text, isReplay(replay)], [403, "not yours", true]);
});

test("a recorded body's encoding is detected whatever else its Response holds, and if it was fetched", async (t) => {
  const server = createServer((request, response) => {
    const coding = request.url.slice(1);
    response.writeHead(200, { "content-encoding": coding, "set-cookie": ["a=1", "b=2"] });
    response.end((coding === "br" ? brotliCompressSync : gzipSync)("plain text"));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
  const worker = await startLibraryWorker("worker.js", { bare: true, objects });
  const inits = [{ statusText: "" }, { statusText: "Custom" }, { status: 201, cf: { city: "عمان", list: [1.5] } }];
  for (const encoding of ENCODINGS) {
    for (const path of [
      ...inits.map((init) => `/encoded?init=${encodeURIComponent(JSON.stringify(init))}`),
      `/proxy?url=http://127.0.0.1:${server.address().port}/${encoding.coding}`,
    ]) {
      const headers = { ...createCaller("withGateway").headers, "idempotency-key": randomUUID() };
      const response = await send(worker.url, `${path}&${encoding.query}`, {
        method: "POST",
        headers,
        body: "plain text",
      });
      assertEncodedBody(response, "plain text", encoding);
    }
  }
});

test("the app's other handlers are kept", async () => {
  await (await miniflare.getWorker()).scheduled();
  assert.equal(await getRunCount("scheduled"), 1);
});

test("without the policy option POLICY applies, and its shadow mode does not override identify's Response", async () => {
  const caller = createCaller("policy-variable");
  assert.equal((await caller.get("/orders", { "x-caller": "null" })).json.identity, null);
  assert.equal((await caller.get("/orders", { "x-caller": "reject" })).text, "revoked");
});

test("an origin URL stands in for the app", async () => {
  const [caller, key] = [createCaller("origin"), randomUUID()];
  const [first, second] = [await caller.post("/orders", key), await caller.post("/orders", key)];
  assert.deepEqual([first.status, isReplay(second), origin.seen.length], [201, true, 1]);
});

test("a wrong option is named", async () => {
  for (const [entry, pattern] of [
    ["two-sources", /beside the `identify` option/],
    ["wrong-binding", /bindings\.STORE must be the same/],
    ["missing-binding", /env\.GATEWAY_INSTALL is not a Durable Object namespace/],
  ]) {
    assert.match((await createCaller(entry).get("/orders")).text, pattern);
  }
});
