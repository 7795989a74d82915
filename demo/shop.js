// A small shop API for the gateway to stand in front of. It knows nothing of limits or retries.
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";

/** @typedef {[status: number, body: object]} ShopResponse */

/** The `whoami` response for each token. One without `app` is a merchant key's. */
export const CALLERS = new Map([
  ["demo-app", { store_id: 42, rate_limit_tier: "pro", key_id: "key_app", app: { install_id: 7 } }],
  ["demo-other-app", { store_id: 42, rate_limit_tier: "pro", key_id: "key_other_app", app: { install_id: 8 } }],
  ["demo-merchant", { store_id: 42, rate_limit_tier: "pro", key_id: "key_merchant", app: null }],
  ["demo-courier", { store_id: 57, rate_limit_tier: "enterprise", key_id: "key_courier", app: { install_id: 21 } }],
  ["demo-bakery", { store_id: 63, rate_limit_tier: "pro", key_id: "key_bakery", app: null }],
  ["demo-scraper", { store_id: 88, rate_limit_tier: "pro", key_id: "key_scraper", app: { install_id: 34 } }],
]);

/** @type {(status: number, code: string, message: string) => ShopResponse} */
const buildError = (status, code, message) => [status, { error: { code, message } }];

/** @type {Map<number, { id: number, order: unknown }[]>} */
const ordersByStore = new Map([...CALLERS.values()].map(({ store_id }) => [store_id, []]));

/**
 * @param {{ id: number, order: unknown }[]} orders
 * @param {string} body
 * @returns {ShopResponse}
 */
function createOrder(orders, body) {
  try {
    orders.push({ id: orders.length + 1, order: JSON.parse(body) });
  } catch {
    return buildError(400, "bad_request", "An order is a JSON document");
  }
  return [201, { data: orders.at(-1) }];
}

/**
 * @param {import("node:http").IncomingMessage} request
 * @returns {Promise<ShopResponse>}
 */
async function handleRequest(request) {
  const route = `${request.method} ${request.url?.split("?")[0]}`;
  const caller = CALLERS.get(request.headers.authorization?.replace(/^bearer +/i, "") ?? "");
  const body = await text(request);

  if (route === "GET /v1/ping") return [200, { data: "pong" }];
  if (!caller) return buildError(401, "unauthorized", `Use one of: ${[...CALLERS.keys()].join(", ")}`);
  const orders = ordersByStore.get(caller.store_id) ?? [];
  if (route === "GET /v1/whoami") return [200, { data: caller }];
  if (route === "GET /v1/orders") return [200, { data: orders }];
  if (route === "POST /v1/orders") return createOrder(orders, body);
  if (route === "POST /v1/shipping/rates/sync") return [200, { data: "synced" }];
  if (route === "POST /v1/keys") return [201, { data: { secret: randomBytes(16).toString("hex") } }];
  if (route === "POST /v1/whatsapp/messages") return buildError(402, "no_credit", "No WhatsApp credit is left");
  if (/^POST \/v1\/products\/[^/]+\/images$/.test(route)) return sleep(2000, [201, { data: "uploaded" }]);
  return buildError(404, "not_found", `The demo shop has no ${route}`);
}

/** @returns {Promise<string>} the shop's URL. It stays open for as long as this process has other work. */
export async function startShop() {
  const server = createServer(async (request, response) => {
    const [status, body] = await handleRequest(request).catch(() =>
      buildError(400, "bad_request", "The body was truncated"),
    );
    response.writeHead(status, { "content-type": "application/json" }).end(`${JSON.stringify(body)}\n`);
  });
  await once(server.listen(0, "127.0.0.1").unref(), "listening");
  return `http://127.0.0.1:${/** @type {import("node:net").AddressInfo} */ (server.address()).port}`;
}
