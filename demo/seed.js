// Sample traffic and overrides, so that the demo's console has something to show.

/** By token: what `seedGateway` leaves for the operator to find. */
export const SEEDED_STATES = new Map([
  ["demo-courier", "rejected by the courier budget, which was then raised for a day"],
  ["demo-bakery", "a monthly quota, and a record with the key order-1041"],
  ["demo-scraper", "blocked"],
]);

/**
 * @param {string} url the gateway's
 * @param {string} adminToken
 */
export async function seedGateway(url, adminToken) {
  /** @type {(token: string, method: string, path: string, body?: object, key?: string) => Promise<number>} */
  async function sendRequest(token, method, path, body, key) {
    const headers = { authorization: `Bearer ${token}`, ...(key && { "idempotency-key": key }) };
    const response = await fetch(url + path, { method, headers, body: body && JSON.stringify(body) });
    await response.arrayBuffer();
    return response.status;
  }

  /**
   * It also publishes the store's traffic to the overview.
   * @type {(path: string, change: object) => Promise<void>}
   */
  async function changeLimits(path, change) {
    const status = await sendRequest(adminToken, "PATCH", `/_gateway/stores/${path}/limits`, change);
    if (status !== 200) throw new Error(`PATCH /_gateway/stores/${path}/limits responded ${status}`);
  }

  await sendRequest("demo-merchant", "GET", "/v1/orders");
  await sendRequest("demo-bakery", "POST", "/v1/orders", { sku: "baguette" }, "order-1041");
  await sendRequest("demo-scraper", "GET", "/v1/orders");
  // The budget is 6 a minute, so 13 requests exceed it even if they span two windows.
  for (let index = 0; index < 13; index++) {
    if ((await sendRequest("demo-courier", "POST", "/v1/shipping/rates/sync", {}, `sync-${index}`)) === 429) break;
  }

  const tomorrow = new Date(Date.now() + 86_400_000).toISOString();
  await changeLimits("57", { rules: { courier: 20 }, expires_at: tomorrow, reason: "Importing a new rate table" });
  await changeLimits("63", { requests_per_month: 5000, reason: "Trial" });
  await changeLimits("88/installs/34", { blocked: true, reason: "Scraping the catalogue" });
}
