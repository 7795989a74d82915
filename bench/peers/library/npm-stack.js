// The packages of ../hono-stack.js, as middleware.
import { makeIdempotent } from "@aws-lambda-powertools/idempotency";
import { DurableObjectStore } from "@hono-rate-limiter/cloudflare";
import { rateLimiter } from "hono-rate-limiter";
import { config, Persistence } from "../powertools.js";
import { createApp, INSTALL_LIMIT, identify, STORE_LIMIT } from "./app.js";

export { DurableObjectRateLimiter } from "@hono-rate-limiter/cloudflare";
export { Records } from "../powertools.js";

function setCaller(c, next) {
  c.set("caller", identify(c.req.raw));
  return next();
}

const createLimiter = (field, limit) => (c, next) => {
  const store = new DurableObjectStore({ namespace: c.env.RATE, prefix: `${field}:` });
  return rateLimiter({ windowMs: 60_000, limit, keyGenerator: () => c.get("caller")[field], store })(c, next);
};

async function replayWrites(c, next) {
  const [key, { keyId }] = [c.req.header("idempotency-key"), c.get("caller")];
  if (!key) return next();
  const runIdempotently = makeIdempotent(
    async () => {
      await next();
      return { status: c.res.status, type: c.res.headers.get("content-type"), body: await c.res.clone().text() };
    },
    { persistenceStore: new Persistence(c.env.RECORDS.getByName(keyId)), config, keyPrefix: "gw" },
  );
  const { method, path } = c.req;
  const { replay, body, status, type } = await runIdempotently({ keyId, key, method, path, body: await c.req.text() });
  if (replay) return c.body(body, status, { "content-type": type, "idempotency-replay": "1" });
}

export default createApp(
  setCaller,
  createLimiter("keyId", INSTALL_LIMIT),
  createLimiter("storeId", STORE_LIMIT),
  replayWrites,
);
