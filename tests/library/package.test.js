// The packed tarball, used as the README says by someone who has no Rust.
import assert from "node:assert/strict";
import { cpSync, readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { countStatuses, runConcurrently, send } from "../support/client.js";
import { getCodeBlocks } from "../support/docs.js";
import { isReplay, ROOT } from "../support/environment.js";
import { startOrigin } from "../support/origin.js";
import { createTempDirectory, findFreePort, runCommand, startServer } from "../support/process.js";

/** A PATH without this checkout's npm packages, and on which Rust is not found. */
function createPathWithoutRust(directory) {
  for (const tool of ["cargo", "rustc"]) writeFileSync(join(directory, tool), "#!/bin/sh\nexit 127", { mode: 0o755 });
  return [directory, ...process.env.PATH.split(":").filter((entry) => !entry.includes("node_modules"))].join(":");
}

test("installed in an empty directory, the package has types, and limits and replays under wrangler dev", async (t) => {
  const [tarballDirectory, cwd, origin, port] = [
    createTempDirectory(t),
    createTempDirectory(t),
    await startOrigin(),
    await findFreePort(),
  ];
  t.after(origin.close);
  const userOptions = { cwd, env: { PATH: createPathWithoutRust(createTempDirectory(t)) } };
  const assertSucceeds = async (line, options = userOptions) => {
    const { code, output } = await runCommand(line, options);
    assert.equal(code, 0, output);
  };

  await assertSucceeds(`npm pack --pack-destination ${tarballDirectory}`, {});
  const steps = getCodeBlocks("README.md", "sh").find((block) => block.includes("bawaba init"));
  const [install, init, dev] = steps.replace(/ *#.*/g, "").split("\n");
  await assertSucceeds(install.replace(/\S+\.tgz/, join(tarballDirectory, readdirSync(tarballDirectory)[0])));
  await assertSucceeds(init.replace(/https:\S+/, origin.url));

  const types = `${ROOT}/node_modules/@cloudflare/workers-types/index.d.ts`;
  writeFileSync(
    join(cwd, "typed.ts"),
    `import gateway, { Install } from "bawaba";
    export const uses: [ExportedHandler, DurableObjectNamespace<Install>?] = [gateway];
    // @ts-expect-error
    gateway.noSuchHandler;`,
  );
  await assertSucceeds(`tsc --noEmit --strict --module preserve --lib esnext ${types} typed.ts`, { cwd });

  await startServer(t, `${dev} --port ${port} --inspector-port 0`, /Ready on/, userOptions);

  origin.identities.set("token", { data: { key_id: "key_1", store_id: 42 } });
  const headers = { authorization: "Bearer token", "idempotency-key": "order-1" };
  const postOrder = () => send(`http://localhost:${port}`, "/orders", { method: "POST", headers, body: "{}" });
  const [first, second] = [await postOrder(), await postOrder()];
  assert.deepEqual([first.status, isReplay(second), second.text], [201, true, first.text]);

  // The clock is real here, so a window may end among these.
  const responses = [first, second, ...(await runConcurrently(210, postOrder))];
  const admitted = Object.groupBy(
    responses.filter(({ status }) => status === 201),
    ({ headers }) => headers["x-ratelimit-reset"],
  );
  assert.equal(Math.max(...Object.values(admitted).map(({ length }) => length)), 100);
  assert.deepEqual(Object.keys(countStatuses(responses)), ["201", "429"]);
  assert.equal(origin.seen.length, 1);
});

test("a copy of examples/hono passes strict tsc, its Vitest tests and a dry-run deploy of each environment", async (t) => {
  const [tarballDirectory, cwd] = [createTempDirectory(t), createTempDirectory(t)];
  const env = { PATH: createPathWithoutRust(createTempDirectory(t)), NO_COLOR: "1" };
  const runStep = async (line, options = { cwd, env }) => {
    const { code, output } = await runCommand(line, options);
    assert.equal(code, 0, output);
    return output;
  };

  // dist/ is already built, so `prepare` is skipped.
  await runStep(`npm pack --ignore-scripts --pack-destination ${tarballDirectory}`, {});
  const tarball = join(tarballDirectory, readdirSync(tarballDirectory)[0]);
  await runStep(`tar -xzf ${tarball} --strip-components=3 package/examples/hono`);
  await runStep(`npm install --prefer-offline --no-audit --no-fund ${tarball}`);

  cpSync(join(ROOT, "tests/library/types.ts"), join(cwd, "test/types.ts"));
  cpSync(join(ROOT, "tests/library/reset.vitest.ts"), join(cwd, "test/reset.test.ts"));
  await runStep("npm run check");
  assert.match(await runStep("npm test"), /Tests +7 passed/);
  for (const environment of ["staging", "production"]) {
    assert.match(await runStep(`npx wrangler deploy --env ${environment} --dry-run`), /GATEWAY_STORE \(Store\)/);
  }
});
