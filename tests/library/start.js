// Bundles a Worker of this directory with the built library, and runs it for a whole test file.
import assert from "node:assert/strict";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after } from "node:test";
import { build } from "esbuild";
import { startWorkerd } from "../../scripts/workerd.js";
import { ROOT, readToml } from "../support/environment.js";
import { startMiniflare } from "../support/miniflare.js";

/** `bare` runs workerd without miniflare, which decodes the responses to outgoing requests. */
export async function startLibraryWorker(
  fileName,
  { bare, vars = {}, objects = { INSTALL: "Install", STORE: "Store" } } = {},
) {
  const [directory, logs] = [mkdtempSync(join(tmpdir(), "bawaba-")), []];
  await build({
    entryPoints: [join(import.meta.dirname, fileName)],
    outfile: join(directory, "worker.js"),
    bundle: true,
    format: "esm",
    external: ["cloudflare:*", "./bawaba_bg.wasm"],
  });
  const { url, miniflare, kill } = await (bare ? startWorkerd : startMiniflare)(
    {
      directory,
      modules: { "worker.js": join(directory, "worker.js"), "bawaba_bg.wasm": join(ROOT, "dist/bawaba_bg.wasm") },
      compatibilityDate: readToml("wrangler.toml").compatibility_date,
      vars,
      objects,
    },
    (message) => logs.push(message),
    { worker: { compatibilityFlags: ["service_binding_extra_handlers"] } },
  );
  after(async () => {
    await kill();
    rmSync(directory, { recursive: true, force: true });
    assert.doesNotMatch(logs.join("\n"), /panic|RuntimeError|different request|hung|instance was replaced/i);
  });
  return { url, miniflare, logs };
}
