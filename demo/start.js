// `npm start`: the gateway under `wrangler dev`, in front of ORIGIN_URL or else the demo shop.
import { spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { readSettings } from "../cli/config.js";
import { SEEDED_STATES, seedGateway } from "./seed.js";
import { CALLERS, startShop } from "./shop.js";

const configuredOrigin = process.env.ORIGIN_URL || readSettings({}).vars.ORIGIN_URL;
const origin = configuredOrigin || (await startShop());
const [adminToken, readOnlyToken] = [randomBytes(12).toString("hex"), randomBytes(12).toString("hex")];

// The shop loses its orders when it exits, so the gateway must not keep its records.
const storage = mkdtempSync(join(tmpdir(), "bawaba-"));
const options = [
  ["--port", process.env.PORT ?? "8787"],
  ["--inspector-port", "0"],
  ["--var", `ORIGIN_URL:${origin}`, `ADMIN_TOKEN:${adminToken}`, `ADMIN_TOKENS:support:read:${readOnlyToken}`],
  configuredOrigin ? [] : ["--persist-to", storage],
  ["--show-interactive-dev-session=false"],
];
const wrangler = spawn("wrangler", ["dev", ...options.flat()], { stdio: ["ignore", "inherit", "inherit", "ipc"] });

for (const signal of /** @type {const} */ (["SIGINT", "SIGTERM", "SIGHUP"])) {
  process.on(signal, () => wrangler.kill("SIGTERM"));
}
wrangler.on("exit", (code) => {
  rmSync(storage, { recursive: true, force: true });
  process.exit(code ?? 0);
});
wrangler.on("message", async (message) => {
  const { event, port } = JSON.parse(String(message));
  if (event !== "DEV_SERVER_READY") return;
  if (!configuredOrigin) {
    await seedGateway(`http://localhost:${port}`, adminToken).catch((error) =>
      console.error(`The demo's sample traffic failed: ${error.message}`),
    );
  }
  console.log(formatBanner(`localhost:${port}`));
});

function formatCallers() {
  const rows = [...CALLERS].map(([token, { store_id, key_id, app }]) => [
    `${store_id}`,
    app ? `install ${app.install_id}` : key_id,
    token,
    SEEDED_STATES.get(token) ?? "",
  ]);
  return [["Store", "Caller", "Token", "In the console"], ...rows]
    .map(([store, caller, token, state]) => `  ${store.padEnd(7)}${caller.padEnd(14)}${token.padEnd(16)}${state}`)
    .map((line) => line.trimEnd())
    .join("\n");
}

/** @param {string} host */
function formatBanner(host) {
  const order = `curl -i ${host}/v1/orders -H 'Authorization: Bearer demo-app' -H 'Idempotency-Key: order-1'`;
  const examples = `
Create an order. Send it again, and it is replayed (Idempotency-Replay: 1):
  ${order} -d '{"sku":"tea"}'

Reuse its key for another order (422):
  ${order} -d '{"sku":"coffee"}'

Run past an install's 120 requests a minute (429):
  curl -s '${host}/v1/orders?n=[1-250]' -H 'Authorization: Bearer demo-other-app' -o /dev/null -w '%{http_code}\\n' | uniq -c

The shop also takes POST /v1/products/1/images (slow), /v1/keys (shown once) and /v1/whatsapp/messages (no credit).

${formatCallers()}
`;
  return `
Bawaba is at http://${host}, in front of ${configuredOrigin || "a demo shop"}.
${configuredOrigin ? "" : examples}
Console: http://${host}/_gateway/   Admin token: ${adminToken}   Read-only token: ${readOnlyToken}
Ctrl-C ends everything.`;
}
