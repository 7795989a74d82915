import assert from "node:assert/strict";
import { readdirSync } from "node:fs";
import { test } from "node:test";
import { send } from "../support/client.js";
import { readPage } from "../support/docs.js";
import { startOrigin } from "../support/origin.js";
import { createTempDirectory, findFreePort, runCommand, startServer } from "../support/process.js";

const findCurlCommands = (text) => text.match(/(?<=^ *)curl .*localhost.*/gm);

test("npm start serves the demo: the README's order is replayed, the printed lines work, Ctrl-C ends it", async (t) => {
  const PORT = await findFreePort();
  const demo = await startServer(t, "npm start", /Ctrl-C/, { env: { PORT } });
  const url = `http://localhost:${PORT}`;

  const [order] = findCurlCommands(readPage("README.md").replaceAll("8787", PORT));
  const [first, second] = [await runCommand(order), await runCommand(order)];
  assert.match(first.stdout, /^HTTP\/1.1 201.*"id":1,/s);
  assert.doesNotMatch(first.stdout, /Idempotency-Replay/i);
  assert.match(second.stdout, /^HTTP\/1.1 201.*Idempotency-Replay: 1.*"id":1,/is);

  const [replay, reuse, loop] = findCurlCommands(demo.output);
  assert.match((await runCommand(replay)).stdout, /Idempotency-Replay: 1/i);
  assert.match((await runCommand(reuse)).stdout, /^HTTP\/1.1 422/);
  assert.match((await runCommand(loop)).stdout, /\d+ 200\n +\d+ 429/);

  const headers = { authorization: "Bearer demo-merchant", "idempotency-key": "k" };
  const post = (path, key) => send(url, path, { method: "POST", headers: { ...headers, "idempotency-key": key } });
  assert.notEqual((await post("/v1/keys", "a")).text, (await post("/v1/keys", "a")).text);
  assert.equal((await post("/v1/whatsapp/messages", "b")).json.error.code, "no_credit");
  const uploads = await Promise.all([..."cdef"].map((key) => post("/v1/products/1/images", key)));
  assert.deepEqual(uploads.map(({ status }) => status).sort(), [201, 201, 201, 429]);

  const [, token] = demo.output.match(/Admin token: (\w+)/);
  assert.equal((await send(url, "/_gateway/health", { headers: { authorization: `Bearer ${token}` } })).status, 200);

  const [, readOnlyToken] = demo.output.match(/Read-only token: (\w+)/);
  const listed = await send(url, "/_gateway/stores", { headers: { authorization: `Bearer ${readOnlyToken}` } });
  const printedIds = new Set(demo.output.match(/(?<=^ {2})\d+(?= .* demo-)/gm));
  assert.equal(printedIds.size, 4);
  assert.deepEqual(new Set(listed.json.stores.map(({ id }) => id)), printedIds);

  await demo.interrupt();
  await assert.rejects(send(url, "/v1/ping", { agent: false }), { code: "ECONNREFUSED" });
});

test("npm start prints no warning", async (t) => {
  const PORT = await findFreePort();
  const demo = await startServer(t, "npm start", /Ctrl-C/, { env: { PORT } });
  assert.equal((await send(`http://localhost:${PORT}`, "/v1/ping")).status, 200);
  await demo.interrupt();
  assert.doesNotMatch(demo.output, /warning|Duplicate key/i);
});

test("with ORIGIN_URL set, npm start fronts that origin", async (t) => {
  const [PORT, origin] = [await findFreePort(), await startOrigin()];
  t.after(origin.close);
  const gateway = await startServer(t, "npm start", /Ctrl-C/, { env: { PORT, ORIGIN_URL: origin.url } });
  assert.equal((await send(`http://localhost:${PORT}`, "/v1/ping")).status, 200);
  assert.equal(origin.seen[0].url, "/v1/ping");
  await gateway.interrupt();
});

test("a dry run of npm run deploy only warns of a missing origin, and builds the upload", async (t) => {
  const directory = createTempDirectory(t);
  const { code, output } = await runCommand(`npm run deploy -- --dry-run --outdir ${directory}`);
  assert.equal(code, 0, output);
  assert.match(output, /warning: ORIGIN_URL: is not set/);
  assert.ok(readdirSync(directory).some((name) => name.endsWith(".wasm")));
});

test("a real deploy with no origin stops before wrangler runs", async () => {
  // The option keeps wrangler from doing anything, should it be reached.
  const { code, output } = await runCommand("npm run deploy -- --no-such-option");
  assert.equal(code, 1);
  assert.match(output, /error: ORIGIN_URL: is not set/);
  assert.doesNotMatch(output, /Unknown argument/);
});
