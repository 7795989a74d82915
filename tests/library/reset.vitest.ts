// What examples/hono does not cover of `resetGateway`. package.test.js runs it beside that example's tests.
import { createExecutionContext, waitOnExecutionContext } from "cloudflare:test";
import { env } from "cloudflare:workers";
import { withGateway } from "bawaba";
import { resetGateway } from "bawaba/testing";
import { expect, test, vi } from "vitest";

const worker = withGateway("https://origin.example.com", {
  policy: { identity: { look_up: "/whoami", store_id: "store" }, limits: { plans: { free: { requests: 10 } } } },
  bindings: { INSTALL: "GATEWAY_INSTALL", STORE: "GATEWAY_STORE" },
});

async function getStatus() {
  const ctx = createExecutionContext();
  const request = new Request("https://api.example.com/orders", { headers: { Authorization: "Bearer token" } });
  const response = await worker.fetch(request, env, ctx);
  await response.text();
  await waitOnExecutionContext(ctx);
  return response.status;
}

test("resetGateway drops a remote origin's identities from the isolate's cache and the location's", async () => {
  let lookupStatus = 200;
  vi.spyOn(globalThis, "fetch").mockImplementation(async (request) => {
    const status = new Request(request).url.endsWith("/whoami") ? lookupStatus : 200;
    return Response.json({ store: 1 }, { status });
  });
  expect(await getStatus()).toBe(200);
  lookupStatus = 401;
  expect(await getStatus()).toBe(200);
  await resetGateway();
  expect(await getStatus()).toBe(401);
});
