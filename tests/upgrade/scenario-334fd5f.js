// What the capture of release 334fd5f and its tests share.
import { join } from "node:path";
import { encodeForm } from "./launcher.js";

const IDENTITIES = {
  "Bearer install": { key_id: "key_app", store_id: 42, rate_limit_tier: "pro", app: { install_id: 7 } },
  "Bearer merchant": { key_id: "key_merchant", store_id: 42, rate_limit_tier: "pro" },
};

/** @type {import("./launcher.js").Release} */
export const RELEASE = {
  fixtureDirectory: join(import.meta.dirname, "release-334fd5f"),
  // The whole capture lies in this minute.
  captureTime: Date.UTC(2040, 0, 2),
  getIdentity: (authorization) => IDENTITIES[authorization],
  writes: {
    merchant: { token: "merchant" },
    multipart: encodeForm("first"),
    query: { path: "/v1/orders?amount=10" },
    unknown: { path: "/v1/payments" },
    "running-unknown": { path: "/v1/payments" },
    "running-slot": { path: "/v1/products/9/images" },
  },
};
