// A WebSocket holds its slot until it has closed, and the relay that this takes is transparent.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { after, test } from "node:test";
import { WebSocket, WebSocketServer } from "ws";
import { waitUntil, withTimeout } from "../support/client.js";
import { createSharedEnvironment, MIB, SECOND } from "../support/environment.js";
import { createRuleCaller, replacePolicy } from "../support/rules.js";

const environment = await createSharedEnvironment({
  bare: true,
  policy: replacePolicy({ rules: { live: { routes: ["GET /live"], at_once: 2 } } }),
});
const server = new WebSocketServer({ server: environment.origin.server, perMessageDeflate: true });
after(() => {
  for (const socket of server.clients) socket.terminate();
});

/** Returns the two ends of a new WebSocket, or the status that rejected it. */
async function connect(caller) {
  let origin;
  const setOrigin = (socket) => {
    origin = socket;
  };
  server.on("connection", setOrigin);
  const client = new WebSocket(`${environment.url}/live`, ["chat"], {
    headers: { authorization: `Bearer ${caller.token}` },
  });
  const [, response] = await Promise.race([once(client, "open"), once(client, "unexpected-response")]);
  server.off("connection", setOrigin);
  return response ? { status: response.resume().statusCode } : { status: 101, client, origin };
}

const countSlots = async (caller) =>
  (await environment.sendAdmin("GET", `/stores/${caller.storeId}/usage`)).json.slots[0].used;

test("at_once limits open WebSockets, however long they stay open", async () => {
  const caller = createRuleCaller(environment);
  const sockets = [await connect(caller), await connect(caller), await connect(caller)];
  assert.deepEqual(
    sockets.map(({ status }) => status),
    [101, 101, 429],
  );
  for (let step = 0; step < 5; step++) {
    await environment.waitForIncrement("Store.RenewSlots", () => environment.advance(60 * SECOND), 2);
    await environment.waitUntilIdle();
  }
  assert.equal((await connect(caller)).status, 429);
  sockets[0].client.close();
  await once(sockets[0].client, "close");
  assert.deepEqual([(await connect(caller)).status, (await connect(caller)).status], [101, 429]);
});

test("text and binary messages pass both ways, in order", async () => {
  const { client, origin } = await connect(createRuleCaller(environment));
  assert.equal(client.protocol, "chat");
  origin.on("message", (data, isBinary) => origin.send(data, { binary: isBinary }));
  const [sent, received] = [["شاي", randomBytes(3), "", randomBytes(MIB), "last"], []];
  client.on("message", (data, isBinary) => received.push(isBinary ? data : String(data)));
  for (const message of sent) client.send(message);
  await waitUntil(() => received.length === sent.length);
  assert.deepEqual(received, sent);
});

for (const [closer, observer] of [
  ["client", "origin"],
  ["origin", "client"],
]) {
  test(`the ${closer}'s close or reset reaches the ${observer}, and frees the slot`, async () => {
    for (const [close, expected] of [
      [(socket) => socket.close(4001, "done"), [4001, "done"]],
      [(socket) => socket.close(), [1005, ""]],
      [(socket) => socket.terminate(), [1011, "The connection was lost"]],
    ]) {
      const caller = createRuleCaller(environment);
      const ends = await connect(caller);
      assert.equal(await countSlots(caller), 1);
      close(ends[closer]);
      const [code, reason] = await withTimeout(once(ends[observer], "close"));
      assert.deepEqual([code, String(reason)], expected);
      await waitUntil(async () => (await countSlots(caller)) === 0 && ends[closer].readyState === WebSocket.CLOSED);
    }
  });
}

test("a WebSocket whose client stops reading is closed when its queue exceeds the caller's memory", async () => {
  const caller = createRuleCaller(environment);
  const [{ client, origin }, message] = [await connect(caller), randomBytes(MIB)];
  client.pause();
  const closed = once(origin, "close");
  let sentCount = 0;
  while (origin.readyState === WebSocket.OPEN && ++sentCount < 100) {
    await new Promise((resolve) => origin.send(message, { compress: false }, resolve));
  }
  assert.equal((await withTimeout(closed))[0], 1013);
  await waitUntil(async () => (await countSlots(caller)) === 0);
  client.terminate();
  await waitUntil(
    async () => {
      await environment.advance(SECOND);
      return (await caller.post("/orders", { body: Buffer.alloc(8 * MIB) })).status === 201;
    },
    "the queue's memory to be released",
    300,
  );
});
