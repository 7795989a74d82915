// A policy that consists of rules, and callers whose identities have every field that a rule reads.
import { runPooled } from "./client.js";

const IDENTITY_FIELDS = ["store_id", "key_id", "user_id", "plan", "billing_day"];
let serial = 0;

/** Returns a `policy` option that replaces the shipped policy with `limits` and `otherFields`. */
export const replacePolicy = (limits, otherFields) => (policy) => {
  for (const name of Object.keys(policy)) delete policy[name];
  const identity = { look_up: "/v1/whoami", ...Object.fromEntries(IDENTITY_FIELDS.map((name) => [name, name])) };
  if (Object.values(limits.rules).some(({ per }) => per === "install")) identity.install_id = "install_id";
  Object.assign(policy, structuredClone({ identity, limits, ...otherFields }));
};

/** A new key of a new store on the free plan, unless `fields` says otherwise. */
export function createRuleCaller(environment, fields) {
  const identity = { store_id: `s${++serial}`, key_id: `k${serial}`, plan: "free", ...fields };
  const storeId = identity.store_id;
  return Object.assign(environment.createCaller(identity), { storeId, storeObject: `store/${storeId}` });
}

/** Sends `count` requests in sequence, and returns their statuses. */
export const collectStatuses = (count, sendRequest) =>
  runPooled(count, 1, async (index) => (await sendRequest(index)).status);

/** Returns the limits in `RateLimit-Policy`, by rule. */
export function getLimits(response) {
  const items = [...(response.headers["ratelimit-policy"] ?? "").matchAll(/"([^"]+)";q=(\d+)/g)];
  return Object.fromEntries(items.map(([, name, limit]) => [name, Number(limit)]));
}

/** Request options that set the client's IP address. */
export const fromAddress = (address) => ({ headers: { "cf-connecting-ip": address } });
