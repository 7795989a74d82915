// The Hono app that every variant serves, and the limits that each applies to it.
import { Hono } from "hono";

/** No request reaches them. */
export const [INSTALL_LIMIT, STORE_LIMIT] = [100_000, 500_000];

export const policy = {
  limits: { install: { requests: INSTALL_LIMIT }, plans: { pro: { requests: STORE_LIMIT } } },
};

export function identify(request) {
  const [storeId, installId] = request.headers.get("authorization").split(".");
  return { storeId, installId, keyId: `${storeId}.${installId}` };
}

export function createApp(...middleware) {
  const app = new Hono();
  for (const handler of middleware) app.use(handler);
  app.get("/orders", (c) => c.json({ orders: [] }));
  app.post("/orders", async (c) => c.json({ id: crypto.randomUUID(), ...(await c.req.json()) }, 201));
  return app;
}
