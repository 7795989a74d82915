// Unmodified stripe-node and openai clients, through the starter policy to a mock origin.
import assert from "node:assert/strict";
import { test } from "node:test";
import OpenAI from "openai";
import Stripe from "stripe";
import { createEnvironment, createSharedEnvironment } from "../support/environment.js";
import { createGate, respondWith } from "../support/origin.js";
import { STARTER, startLossyProxy, waitBriefly, withTimeout } from "../support/scenarios.js";

const environment = await createSharedEnvironment({ toml: STARTER });
const CHAT = { model: "mock", messages: [{ role: "user", content: "Hello" }] };
const JSON_TYPE = { "content-type": "application/json" };

/** Registers an origin script, and returns the request headers that select it. */
function selectScript(script) {
  const name = crypto.randomUUID();
  environment.origin.scripts.set(name, script);
  return { "x-script": name };
}

function createStripe(caller, url = caller.environment.url) {
  const { hostname, port } = new URL(url);
  return new Stripe(caller.token, { host: hostname, port, protocol: "http", telemetry: false, maxNetworkRetries: 1 });
}

const createOpenAi = (caller, options) =>
  new OpenAI({ apiKey: caller.token, baseURL: `${environment.url}/v1`, maxRetries: 0, ...options });

const encodeEvent = (content) => `data: ${JSON.stringify({ choices: [{ index: 0, delta: { content } }] })}\n\n`;

test("stripe-node creates, retrieves and deletes a customer", async () => {
  const caller = environment.createMerchant();
  const { customers } = createStripe(caller);
  await customers.create({ name: "Ann" });
  await customers.retrieve("cus_1");
  await customers.del("cus_1");
  assert.deepEqual(
    caller.seen.map(({ method, url, body }) => `${method} ${url} ${body}`),
    ["POST /v1/customers name=Ann", "GET /v1/customers/cus_1 ", "DELETE /v1/customers/cus_1 "],
  );
});

test("stripe-node's retry after a lost response gets the replay", async (t) => {
  const [caller, proxy] = [environment.createMerchant(), await startLossyProxy(t, environment)];
  const payout = await createStripe(caller, proxy.url).payouts.create({ amount: 10, currency: "usd" });
  assert.deepEqual([payout.lastResponse.headers["idempotency-replay"], proxy.statuses], ["1", [201, 201]]);
  assert.equal(caller.seen.length, 1);
});

test("stripe-node's retry after a 500 does not run again", async () => {
  const caller = environment.createMerchant();
  const headers = selectScript(respondWith(500, { error: { type: "api_error" } }, JSON_TYPE));
  await assert.rejects(createStripe(caller).payouts.create({ amount: 10, currency: "usd" }, { headers }), {
    statusCode: 409,
    code: "outcome_unknown",
  });
  assert.equal(caller.seen.length, 1);
});

test("stripe-node runs one key once for each connected account", async (t) => {
  const environment = await createEnvironment(t, {
    toml: STARTER,
    policy: ({ identity }) => Object.assign(identity, { vary_headers: ["Stripe-Account"] }),
  });
  const caller = environment.createMerchant();
  for (const stripeAccount of ["acct_1", "acct_2", "acct_1"]) {
    await createStripe(caller).payouts.create({ amount: 10, currency: "usd" }, { stripeAccount, idempotencyKey: "k" });
  }
  assert.deepEqual(
    caller.seen.map(({ headers }) => headers["stripe-account"]),
    ["acct_1", "acct_2"],
  );
});

test("openai's POST, which has no key, is forwarded every time", async () => {
  const caller = environment.createMerchant();
  const headers = selectScript(respondWith(200, { choices: [{ message: { content: "Hi" } }] }, JSON_TYPE));
  for (let attempt = 0; attempt < 2; attempt++) {
    const { choices } = await createOpenAi(caller).chat.completions.create(CHAT, { headers });
    assert.equal(choices[0].message.content, "Hi");
  }
  assert.equal(caller.seen.length, 2);
});

test("openai's retry of a keyed streaming call that timed out gets the whole stream, from one run", async () => {
  const [caller, gate] = [environment.createMerchant(), createGate()];
  const countAdmissions = async () => (await environment.sendControl()).counts["Install.Admit"] ?? 0;
  await caller.get();
  const admissionCount = await countAdmissions();

  async function readCompletion() {
    const headers = { ...selectScript(gate), "Idempotency-Key": "k" };
    const client = createOpenAi(caller, { timeout: 1000, maxRetries: 4 });
    const stream = await client.chat.completions.create({ ...CHAT, stream: true }, { headers });
    return (await Array.fromAsync(stream, ({ choices }) => choices[0].delta.content)).join("");
  }

  async function respondAfterRetry() {
    await waitBriefly(async () => (await countAdmissions()) >= admissionCount + 2);
    const response = gate.waiting[0].writeHead(200, { "content-type": "text/event-stream" });
    // The claim is renewed only once the gateway has begun to stream the response.
    await environment.waitForIncrement("Install.RenewClaim", () => response.write(encodeEvent("One")));
    for (const content of [" whole", " completion"]) response.write(encodeEvent(content));
    response.end("data: [DONE]\n\n");
  }

  const [completion] = await withTimeout(
    Promise.all([readCompletion(), respondAfterRetry()]),
    "the completion",
    15_000,
  );
  assert.deepEqual([completion, gate.waiting.length], ["One whole completion", 1]);
});
