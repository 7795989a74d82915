// Forwarding and replay of compressed, empty, streamed and truncated bodies.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { Agent } from "node:http";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { brotliCompressSync, brotliDecompressSync, gunzipSync, gzipSync, zstdCompressSync } from "node:zlib";
import { WebSocket, WebSocketServer } from "ws";
import { allowConnectionReset, waitUntil } from "../support/client.js";
import {
  assertRejection,
  createSharedEnvironment,
  getRemaining,
  HOUR,
  isReplay,
  MIB,
  SECOND,
} from "../support/environment.js";
import { respondWith } from "../support/origin.js";

const environment = await createSharedEnvironment({ bare: true });
const GROUP_PATH = "/v1/store/home-sections";
const countHeldSlots = async (app) =>
  (await environment.sendAdmin("GET", `/stores/${app.store}/usage`)).json.slots[1].used;
const DECODERS = { gzip: gunzipSync, br: brotliDecompressSync, identity: (body) => body };

test("a compressed response replays with the same decoded bytes, in a coding that the retry accepts", async () => {
  const app = environment.createInstall();
  for (const body of [Buffer.from("tea ".repeat(100)), randomBytes(MIB)]) {
    for (const [coding, encode] of [
      ["gzip", gzipSync],
      ["br", brotliCompressSync],
    ]) {
      const origin = respondWith(201, encode(body), { "content-encoding": coding });
      for (const accepted of [coding, "identity", "gzip", "br"]) {
        const response = await app.postOrder(`${coding}-${body.length}`, {
          origin,
          headers: { "accept-encoding": accepted },
        });
        const usedCoding = response.headers["content-encoding"] ?? "identity";
        assert.ok([accepted, "identity"].includes(usedCoding), `${coding} came as ${usedCoding}`);
        assert.ok(DECODERS[usedCoding](response.body).equals(body));
      }
    }
  }
  assert.equal(app.seen.length, 4);
});

test("a response in a coding that was not offered replays unchanged, with its Content-Encoding", async () => {
  const [app, body] = [environment.createInstall(), zstdCompressSync("tea")];
  await app.postOrder("k", { origin: respondWith(201, body, { "content-encoding": "zstd" }) });
  const retryResponse = await app.postOrder("k");
  assert.deepEqual([retryResponse.body, retryResponse.headers["content-encoding"]], [body, "zstd"]);
});

test("a recorded write offers the origin only codings that can be stored decoded", async () => {
  const app = environment.createInstall();
  for (const accepted of ["zstd, gzip;q=0.5, deflate", "*"])
    await app.post("/v1/x", { headers: { "accept-encoding": accepted } });
  assert.deepEqual(
    app.seen.map(({ headers }) => headers["accept-encoding"]),
    ["gzip;q=0.5", "identity"],
  );
});

test("compressed bodies that are not recorded pass byte for byte, both ways", async () => {
  const app = environment.createInstall();
  for (const [coding, body] of [
    ["gzip", gzipSync("tea")],
    ["br", brotliCompressSync("tea")],
    ["zstd", zstdCompressSync("tea")],
  ]) {
    const headers = { "content-encoding": coding, "accept-encoding": coding };
    const response = await app.send("PUT", "/v1/x", {
      body,
      headers,
      origin: respondWith(200, body, { "content-encoding": coding }),
    });
    assert.deepEqual([app.seen.at(-1).body, response.body, response.headers["content-encoding"]], [body, body, coding]);
    await app.post("/v1/x", { body, headers });
    assert.deepEqual([app.seen.at(-1).body, app.seen.at(-1).headers["content-encoding"]], [body, coding]);
  }
});

test("204, 205 and 304 pass and replay without a body, and a response with no type is given none", async () => {
  const app = environment.createInstall();
  for (const status of [200, 204, 205, 304]) {
    const origin = respondWith(status, "", { etag: '"a"' });
    for (const path of ["/v1/x", GROUP_PATH]) {
      const key = `${status}-${path.length}`;
      const responses = [
        await app.send("PUT", path, { origin }),
        await app.post(path, { key, origin }),
        await app.post(path, { key }),
      ];
      for (const response of responses) {
        assert.deepEqual(
          [response.status, response.text, response.headers.etag, response.headers["content-type"]],
          [status, "", '"a"', undefined],
        );
      }
      assert.ok(isReplay(responses[2]));
    }
  }
});

test("a known length stays known: HEAD, ranges, large bodies, and a GET with a body or a length of 0", async () => {
  const [app, body] = [environment.createInstall(), randomBytes(MIB)];
  const head = await app.send("HEAD", "/v1/x", { origin: respondWith(200, "", { "content-length": 1234 }) });
  assert.deepEqual([head.headers["content-length"], head.text], ["1234", ""]);
  const rejectedHead = await environment.createAnonymousCaller().send("HEAD", "/v1/x");
  assert.deepEqual([rejectedHead.status, rejectedHead.text], [401, ""]);

  const part = await app.get("/v1/x", {
    headers: { range: "bytes=0-2" },
    origin: respondWith(206, "tea", { "content-range": "bytes 0-2/9" }),
  });
  assert.deepEqual(
    [part.status, part.headers["content-range"], part.headers["content-length"]],
    [206, "bytes 0-2/9", "3"],
  );

  for (const [method, path, key] of [
    ["GET", "/v1/x"],
    ["PUT", "/v1/x"],
    ["PUT", GROUP_PATH],
    ["PUT", "/v1/x", "k"],
  ]) {
    const response = await app.send(method, path, { key, body, origin: respondWith(200, body) });
    assert.deepEqual(
      [app.seen.at(-1).headers["content-length"], response.headers["content-length"]],
      [`${MIB}`, `${MIB}`],
    );
    assert.ok(app.seen.at(-1).body.equals(body) && response.body.equals(body));
  }
  assert.equal((await app.get("/v1/x", { body: "" })).status, 200);
  await app.post("/v1/x", { body: "" });
  assert.equal(app.seen.at(-1).headers["content-length"], "0");
});

test("server-sent events arrive one by one; unrecorded ones never time out, and keyed ones replay whole", async () => {
  for (const [method, path, key] of [
    ["GET", "/v1/x"],
    ["PUT", GROUP_PATH],
    ["POST", "/v1/x", "k"],
  ]) {
    const app = environment.createInstall();
    let events;
    const origin = (response) => {
      events = response.writeHead(200, { "content-type": "text/event-stream" });
      events.write("data: 1\n\n");
    };
    const call = app.open(method, path, { key, origin });
    call.request.end();
    await waitUntil(() => call.received() === "data: 1\n\n");
    // A recorded body times out after 100 s of silence.
    await environment.advance(key ? 99 * SECOND : HOUR);
    for (let requestCount = 0; requestCount < 10; requestCount++) await app.get();
    events.end("data: 2\n\n");
    const { text, complete } = await call.done;
    assert.deepEqual([text, complete], ["data: 1\n\ndata: 2\n\n", true]);
    if (key) {
      const replay = await app.send(method, path, { key });
      assert.deepEqual(
        [isReplay(replay), replay.text, replay.headers["content-type"]],
        [true, text, "text/event-stream"],
      );
    }
  }
});

test("a WebSocket is counted once, carries messages both ways and is not timed out", async (t) => {
  const app = environment.createInstall();
  const server = new WebSocketServer({ server: environment.origin.server });
  server.on("connection", (socket) => socket.on("message", (message) => socket.send(`echo ${message}`)));
  t.after(() => server.close());
  const socket = new WebSocket(`${environment.url}/v1/live`, ["chat"], {
    headers: { authorization: `Bearer ${app.token}` },
  });
  const [[upgrade]] = await Promise.all([once(socket, "upgrade"), once(socket, "open")]);
  assert.deepEqual([getRemaining(upgrade).install, socket.protocol], [119, "chat"]);
  await environment.advance(HOUR);
  socket.send("tea");
  assert.equal(String((await once(socket, "message"))[0]), "echo tea");
  socket.close();
  await once(socket, "close");
});

const respondTruncated = (status, size, headers) => (response) => {
  response.writeHead(status, headers).write(Buffer.alloc(size), () => setImmediate(() => response.socket.destroy()));
};

/** Truncation within 25 ms of the headers may give 502. Otherwise the client's body is truncated too. */
async function assertTruncationVisible(pendingResponse) {
  const response = await allowConnectionReset(pendingResponse);
  if (response.complete) assertRejection(response, 502, "server_error");
}

test("a response that is truncated never looks complete and is never stored", async () => {
  for (const size of [10, MIB]) {
    for (const headers of [{}, { "content-length": size + 1 }]) {
      const [app, origin] = [environment.createInstall(), respondTruncated(200, size, headers)];
      for (const path of ["/v1/x", GROUP_PATH]) {
        await assertTruncationVisible(app.send("PUT", path, { origin }));
      }
      await waitUntil(async () => (await countHeldSlots(app)) === 0);

      await assertTruncationVisible(app.postOrder("ok", { origin }));
      const retryResponse = await app.postOrder("ok");
      assert.deepEqual([retryResponse.status, retryResponse.headers["idempotency-body"]], [200, "omitted"]);
      await assertTruncationVisible(app.postOrder("bad", { origin: respondTruncated(400, size, headers) }));
      assert.equal((await app.postOrder("bad")).status, 201);
    }
  }
});

test("a compressed response that is truncated inside a complete message is not stored either", async () => {
  const app = environment.createInstall();
  const origin = respondWith(200, gzipSync(randomBytes(5000)).subarray(0, 2000), { "content-encoding": "gzip" });
  await assertTruncationVisible(app.postOrder("k", { origin }));
  assert.equal((await app.postOrder("k")).headers["idempotency-body"], "omitted");
});

test("a replay whose parts cannot be read is truncated", async () => {
  const app = environment.createInstall();
  await app.postOrder("k", { origin: respondWith(200, Buffer.alloc(2 * MIB)) });
  await environment.injectFault("Install.GetPart", "reject");
  const replay = allowConnectionReset(app.postOrder("k"));
  assert.equal((await environment.advanceUntilSettled(replay, SECOND)).complete, false);
  await environment.clearFaults();
  assert.equal((await app.postOrder("k")).body.length, 2 * MIB);
});

test("a request that is truncated never reaches the origin whole, and binds no key", async () => {
  for (const headers of [{}, { "content-length": MIB }]) {
    for (const disconnect of [(request) => request.destroy(), (request) => request.socket.end()]) {
      const app = environment.createInstall();
      await app.get();
      const [keyed, unkeyed] = ["k", undefined].map((key) => app.open("PUT", GROUP_PATH, { key, headers }));
      for (const { request } of [keyed, unkeyed]) request.write("half");
      await waitUntil(() => app.seen.length === 2);
      for (const { request } of [keyed, unkeyed]) disconnect(request);
      await waitUntil(() => app.seen[1].complete === false);
      await waitUntil(async () => (await countHeldSlots(app)) === 0);
      const completeResponse = await app.send("PUT", GROUP_PATH, { key: "k", body: "half and half" });
      assert.deepEqual([completeResponse.status, isReplay(completeResponse), app.seen.length], [200, false, 3]);
    }
  }
});

test("a large upload rejected early leaves the next request on its connection unaffected", async () => {
  const [app, body, agent] = [
    environment.createInstall(),
    Buffer.alloc(8 * MIB),
    new Agent({ keepAlive: true, maxSockets: 1 }),
  ];
  const earlyRejection = Object.assign(respondWith(400, "no"), { respondsEarly: true });
  for (const [status, sendRejectedRequest] of [
    [401, () => environment.createAnonymousCaller().post("/v1/orders", { body, agent })],
    [404, () => app.post("/nowhere", { body, agent })],
    [400, () => app.postOrder("not a key", { body, agent })],
    [400, () => app.postOrder("k", { body, agent, origin: earlyRejection })],
    [400, () => app.send("PUT", "/v1/x", { body: body.subarray(0, MIB), agent, origin: earlyRejection })],
    [401, () => environment.createAnonymousCaller().post("/_gateway/stores/1/limits", { body, agent })],
  ]) {
    assert.equal((await sendRejectedRequest()).status, status);
    assert.equal((await app.post("/v1/orders", { agent })).status, 201);
  }
  agent.destroy();
});

test("an origin's early response to an upload of known length leaves the client's connection open", async () => {
  const [body, longText] = [Buffer.alloc(16 * MIB), "no".repeat(100_000)];
  const headers = { "content-length": body.length + 1 };
  const buildClosingResponse = (text) =>
    `HTTP/1.1 413 No\r\nconnection: close\r\ncontent-length: ${text.length}\r\n\r\n${text}`;
  for (const path of ["/v1/x", GROUP_PATH]) {
    for (const [status, script, text = "no"] of [
      [400, respondWith(400, "no")],
      [202, respondWith(202, "no")],
      [413, ({ socket }) => socket.write(buildClosingResponse("no"))],
      [413, ({ socket }) => socket.end(buildClosingResponse("no"))],
      [413, ({ socket }) => socket.write(buildClosingResponse(longText)), longText],
      [502, (response) => response.destroy()],
    ]) {
      const [app, agent] = [environment.createInstall(), new Agent({ keepAlive: true, maxSockets: 1 })];
      const origin = Object.assign(script, { respondsEarly: true });
      // With the identity cached, the next fetch that settles is the upload's.
      await app.get();
      const call = app.open("PUT", path, { agent, origin, headers });
      // Only the test's clock can end the wait for the upload, so a slow machine changes nothing.
      await environment.advanceToJustBefore(1);
      await environment.waitForIncrement("settledFetches", () => call.request.write("x"));
      assert.equal(app.seen.length, 2);
      call.request.end(body);
      // A short response is read immediately. After a long one, a stalled origin times out in 250 ms.
      if (text === longText) {
        // Polls with backoff, because a fourth step of the clock would reach the drain timeout of 1 s.
        for (const pollInterval of [200, 1000, 5000]) {
          const head = await Promise.race([call.head, sleep(pollInterval)]);
          if (head) break;
          await environment.advanceToJustBefore(SECOND / 4 + 1);
        }
      }
      const response = await call.done;
      assert.equal(response.status, status);
      if (status !== 502) assert.equal(response.text, text);
      const next = app.open("GET", "/v1/orders", { agent });
      next.request.end();
      assert.equal((await next.done).status, 200);
      assert.ok(next.request.socket === call.request.socket, "the connection was closed");
      await waitUntil(async () => (await countHeldSlots(app)) === 0);
      await environment.advanceToNextWindow();
      agent.destroy();
    }
  }
});

test("an origin that accepts an upload early still gets all of it", async () => {
  const [app, body] = [environment.createInstall(), randomBytes(16 * MIB)];
  let pendingChunks;
  const script = (response, _, request) => {
    response.writeHead(202).write("begun");
    // The delay is the input: a slow origin, which exceeds the 250 ms allowed to one that has rejected the upload.
    pendingChunks = sleep(600).then(() => request.toArray());
    pendingChunks.then(() => response.end());
  };
  assert.equal(
    (await app.send("PUT", "/v1/x", { body, origin: Object.assign(script, { respondsEarly: true }) })).status,
    202,
  );
  assert.ok(Buffer.concat(await pendingChunks).equals(body));
});

test("after a disconnect in mid-response, the slot waits for the origin", async () => {
  const app = environment.createInstall();
  let originResponse;
  const origin = (response) => {
    originResponse = response;
    response.write("begun");
  };
  const call = app.open("PUT", GROUP_PATH, { origin });
  call.request.end();
  await waitUntil(() => call.received() === "begun");
  call.request.destroy();
  for (let writes = 0; writes < 20; writes++) {
    originResponse.write("more");
    assert.equal(await countHeldSlots(app), 1);
  }
  originResponse.end();
  await waitUntil(async () => (await countHeldSlots(app)) === 0);
});

test("the memory of a request that the runtime cancelled is released", async () => {
  const [app, body] = [environment.createInstall(), Buffer.alloc(20 * MIB)];
  await environment.sendControl({ set: { cancelOnDisconnect: true } });
  await environment.injectFault("Install.Admit", "delay", 1);
  const lost = app.open("POST", "/v1/orders", { key: "lost" });
  lost.request.end(body);
  await environment.waitForFault();
  lost.request.destroy();
  await environment.sendControl({ set: { cancelOnDisconnect: false } });
  assertRejection(await app.postOrder("k", { body }), 429, "too_many_concurrent");
  for (const uptimeOffset of [2 * SECOND, 200 * SECOND]) {
    await environment.sendControl({ set: { uptimeOffset } });
    await app.get();
  }
  assert.equal((await app.postOrder("k", { body })).status, 201);
});
