import assert from "node:assert/strict";
import { test } from "node:test";
import { createSharedBrowser } from "../support/browser.js";
import { createEnvironment, createSharedEnvironment, getRemaining } from "../support/environment.js";
import { respondWith, startOrigin } from "../support/origin.js";

const [APP, OTHER_APP] = ["https://app.example.com", "https://other.example.com"];
const environment = await createSharedEnvironment({
  policy: (policy) => Object.assign(policy, { cors: { origins: [`${APP}/`, OTHER_APP] } }),
});
const getCorsHeaderNames = ({ headers }) => Object.keys(headers).filter((name) => name.startsWith("access-control-"));

function sendPreflight(targetEnvironment, origin) {
  const preflightHeaders = {
    "access-control-request-method": "PATCH",
    "access-control-request-headers": "idempotency-key",
  };
  return targetEnvironment
    .createAnonymousCaller()
    .send("OPTIONS", "/v1/orders/1", { headers: { origin, ...preflightHeaders } });
}

test("a preflight from a listed origin passes with no token, and reaches no object or origin", async () => {
  const cost = await environment.measureCost(async () => {
    const { status, headers } = await sendPreflight(environment, APP);
    const allowed = ["origin", "methods", "headers"].map((name) => headers[`access-control-allow-${name}`]);
    assert.deepEqual([status, ...allowed], [204, APP, "PATCH", "idempotency-key"]);
  });
  assert.deepEqual([cost.trips, environment.origin.seen], [0, []]);
});

test("with cors unset, a preflight passes through to the origin", async (t) => {
  const environment = await createEnvironment(t);
  const response = await sendPreflight(environment, APP);
  assert.deepEqual([response.status, getCorsHeaderNames(response)], [200, []]);
  assert.deepEqual(
    [environment.origin.seen.map(({ method }) => method), environment.origin.lookups],
    [["OPTIONS"], []],
  );
});

test("a preflight from an origin that is not listed gets no CORS headers", async () => {
  const response = await sendPreflight(environment, `${APP}.example.net`);
  assert.deepEqual([response.status, getCorsHeaderNames(response)], [401, []]);
});

test("an OPTIONS that is no preflight is counted and forwarded", async () => {
  const app = environment.createInstall();
  assert.equal(getRemaining(await app.send("OPTIONS", "/v1/orders", { headers: { origin: APP } })).install, 119);
  assert.equal(app.seen.length, 1);
});

test("a replay is shared with the page that asks now, not with the one that asked first", async () => {
  const [app, origin] = [environment.createInstall(), respondWith(201, "", { "access-control-allow-origin": APP })];
  const getAllowedOrigin = async (page) => {
    const { headers } = await app.postOrder("k", { origin, headers: { origin: page } });
    assert.match(headers.vary, /Origin/);
    return headers["access-control-allow-origin"];
  };
  assert.equal(await getAllowedOrigin(APP), APP);
  assert.equal(await getAllowedOrigin(OTHER_APP), OTHER_APP);
  assert.equal(await getAllowedOrigin("https://example.net"), undefined);
});

test("in Chromium, a listed page reads replays, limit headers and rejections, and another page nothing", async (t) => {
  const [browser, listed, unlisted] = [await createSharedBrowser(), await startOrigin(), await startOrigin()];
  for (const site of [listed, unlisted]) t.after(site.close);
  const environment = await createEnvironment(t, {
    policy(policy) {
      policy.cors = { origins: [listed.url] };
      policy.limits.install.requests = 2;
    },
  });
  const [page, app] = [await browser.newPage(), environment.createInstall()];
  const postOrder = () =>
    page.evaluate(
      async ([url, token]) => {
        const headers = { authorization: `Bearer ${token}`, "idempotency-key": "k" };
        const response = await fetch(`${url}/v1/orders`, { method: "POST", headers, body: "{}" });
        const names = ["idempotency-replay", "x-ratelimit-remaining", "retry-after"];
        const { error } = await response.json();
        return [
          response.status,
          response.headers.has("ratelimit"),
          ...names.map((name) => response.headers.get(name)),
          error?.code,
        ];
      },
      [environment.url, app.token],
    );

  await page.goto(unlisted.url);
  await assert.rejects(postOrder(), /Failed to fetch/);
  await page.goto(listed.url);
  assert.deepEqual(await postOrder(), [201, true, null, "1", null, undefined]);
  assert.deepEqual(await postOrder(), [201, true, "1", "0", null, undefined]);
  assert.deepEqual(await postOrder(), [429, true, null, "0", "60", "rate_limited"]);
});
