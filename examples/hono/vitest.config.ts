import { cloudflareTest } from "@cloudflare/vitest-plugin";
import { defineConfig } from "vitest/config";

export default defineConfig({
  plugins: [
    cloudflareTest({
      wrangler: { configPath: "./wrangler.jsonc" },
      miniflare: { bindings: { SIGNING_SECRET: "signing-secret-of-the-tests", ADMIN_TOKEN: "admin-token" } },
    }),
  ],
});
