// The gateway and its two Durable Objects. All that you can change is in wrangler.jsonc.
export { default, Install, Store } from "bawaba";
