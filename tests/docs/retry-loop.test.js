// The retry loop of docs/clients.md, under the starter and the shipped policy.
import assert from "node:assert/strict";
import { test } from "node:test";
import { getCodeBlocks } from "../support/docs.js";
import { createSharedEnvironment, MIB } from "../support/environment.js";
import { respondWith } from "../support/origin.js";
import { STARTER, startLossyProxy } from "../support/scenarios.js";

const sendOnce = new Function(`return ${getCodeBlocks("docs/clients.md", "js")[0]}`)();
const starter = await createSharedEnvironment({ toml: STARTER });
const shipped = await createSharedEnvironment();

/** Runs the loop through a proxy that loses the first response, and asserts that the origin ran once. */
async function sendThroughLoss(t, environment, request, script = respondWith(201, "created")) {
  const [caller, proxy] = [environment.createMerchant(), await startLossyProxy(t, environment)];
  environment.origin.scripts.set(caller.token, script);
  const headers = new Headers({ authorization: `Bearer ${caller.token}`, "x-script": caller.token });
  const response = await sendOnce(`${proxy.url}/v1/orders`, "k", { ...request, headers }, 3);
  assert.equal(caller.seen.length, 1);
  return { response, statuses: proxy.statuses, forwarded: caller.seen[0] };
}

for (const [name, environment] of Object.entries({ starter, shipped })) {
  test(`${name}: the retry of a FormData body gets the replay`, async (t) => {
    const body = new FormData();
    body.set("sku", "tea");
    body.set("image", new Blob([Uint8Array.of(0, 255, 13, 10)]), "tea.png");
    const { response, statuses, forwarded } = await sendThroughLoss(t, environment, { method: "POST", body });
    assert.deepEqual([statuses, response.body], [[201, 201], "created"]);
    const headers = { "content-type": forwarded.headers["content-type"] };
    const form = await new Response(forwarded.body, { headers }).formData();
    assert.deepEqual([form.get("sku"), [...(await form.get("image").bytes())]], ["tea", [0, 255, 13, 10]]);
  });

  test(`${name}: the retry of a request with no body gets the replay`, async (t) => {
    const { statuses, forwarded } = await sendThroughLoss(t, environment, { method: "DELETE" });
    assert.deepEqual([statuses, forwarded.method, forwarded.body.length], [[201, 201], "DELETE", 0]);
  });
}

for (const [name, environment, expectedStatus] of [
  ["starter", starter, 500],
  ["shipped", shipped, 201],
]) {
  test(`${name}: a replay whose body is omitted is final`, async (t) => {
    const script = respondWith(201, Buffer.alloc(16 * MIB + 1));
    const { response, statuses } = await sendThroughLoss(t, environment, { method: "POST", body: "{}" }, script);
    assert.deepEqual([statuses, response.headers.get("idempotency-body")], [[201, expectedStatus], "omitted"]);
  });
}
