// The peer: what a Workers user assembles from npm for the same job. Hono, its Durable Object rate
// limiter once per install and once per store, and Powertools idempotency over a Durable Object.
// Needs SQLite-backed bindings RATE (DurableObjectRateLimiter) and RECORDS (Records).
import { makeIdempotent } from "@aws-lambda-powertools/idempotency";
import { DurableObjectStore } from "@hono-rate-limiter/cloudflare";
import { Hono } from "hono";
import { rateLimiter } from "hono-rate-limiter";
import { config, Persistence } from "./powertools.js";

export { DurableObjectRateLimiter } from "@hono-rate-limiter/cloudflare";
export { Records } from "./powertools.js";

const callers = new Map();
const rejectRequest = (c, status, code) => c.json({ error: { code } }, status);
const getOriginUrl = (c) => c.env.ORIGIN_URL + c.req.path + new URL(c.req.url).search;
const app = new Hono();

app.use(async (c, next) => {
  const authorization = c.req.header("authorization") ?? "";
  if (!(callers.get(authorization)?.until > Date.now())) {
    const originResponse = await fetch(`${c.env.ORIGIN_URL}/v1/whoami`, { headers: { authorization } });
    if (!originResponse.ok) return originResponse;
    callers.set(authorization, { ...(await originResponse.json()).data, until: Date.now() + 60_000 });
  }
  c.set("caller", callers.get(authorization));
  await next();
});

const getWindowMs = (c) => c.env.PEER_WINDOW_MS ?? 60_000;
const LIMITS = [
  { prefix: "install:", getLimit: (c) => c.env.PEER_INSTALL_LIMIT ?? 120, getId: (caller) => caller.app?.install_id },
  { prefix: "store:", getLimit: () => 600, getId: (caller) => caller.store_id },
];

for (const { prefix, getLimit, getId } of LIMITS) {
  app.use((c, next) => {
    const id = getId(c.get("caller"));
    if (id === undefined) return next();
    const store = new DurableObjectStore({ namespace: c.env.RATE, prefix });
    return rateLimiter({ windowMs: getWindowMs(c), limit: getLimit(c), keyGenerator: () => `${id}`, store })(c, next);
  });
}

app.on(["POST", "PATCH", "DELETE"], "*", async (c) => {
  const key = c.req.header("idempotency-key");
  if (!/^[\w:.-]{1,64}$/.test(key ?? "")) return rejectRequest(c, 400, "bad_request");
  const keyId = c.get("caller").key_id;
  let unstored;
  const runIdempotently = makeIdempotent(
    async ({ method, body }) => {
      const originResponse = await fetch(getOriginUrl(c), { method, body, headers: c.req.raw.headers });
      if (originResponse.status >= 500 || originResponse.status === 429) {
        unstored = originResponse;
        throw new Error("not stored");
      }
      return {
        status: originResponse.status,
        type: originResponse.headers.get("content-type"),
        body: await originResponse.text(),
      };
    },
    { persistenceStore: new Persistence(c.env.RECORDS.getByName(keyId)), config, keyPrefix: "gw" },
  );
  try {
    const response = await runIdempotently({
      keyId,
      key,
      method: c.req.method,
      path: c.req.path,
      body: await c.req.text(),
    });
    const headers = { "content-type": response.type, ...(response.replay && { "idempotency-replay": "1" }) };
    return c.body(response.body || null, response.status, headers);
  } catch (error) {
    const names = `${error.name} ${error.cause?.name}`;
    if (names.includes("AlreadyInProgress")) return rejectRequest(c, 409, "in_progress");
    if (names.includes("Validation")) return rejectRequest(c, 422, "idempotency_key_reuse");
    return unstored ?? rejectRequest(c, 502, "server_error");
  }
});

app.all("*", (c) => fetch(getOriginUrl(c), c.req.raw));

export default app;
