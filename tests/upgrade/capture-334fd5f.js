// Writes the fixture in release-334fd5f/ by running that release: node tests/upgrade/capture-334fd5f.js BUILD_DIRECTORY
// The output is committed and must not change.
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { saveStorage, writeFixtureJson } from "./fixture.js";
import { respondByKey, startGateway, startOrigin } from "./launcher.js";
import { RELEASE } from "./scenario-334fd5f.js";

const RUNNING_KEYS = ["inline", "parts", "omitted", "unknown", "unstored", "slot"].map((name) => `running-${name}`);

const pendingResponses = new Map();
const origin = await startOrigin(RELEASE, (response, key) =>
  RUNNING_KEYS.includes(key) ? pendingResponses.set(key, response) : respondByKey(response, key),
);
const directory = mkdtempSync(join(tmpdir(), "bawaba-"));
const gateway = await startGateway(RELEASE, {
  buildDirectory: process.argv[2],
  directory,
  origin,
  now: RELEASE.captureTime,
  editVars(vars) {
    vars.TEST_CAPTURE = true;
    // The release's own policy never stores an unknown outcome.
    vars.POLICY.idempotency.at_most_once = ["POST /v1/payments"];
  },
});

try {
  await gateway.callAdmin("PUT", "/stores/42/limits", { requests_per_minute: 1200, requests_per_month: 50000 });
  await gateway.callAdmin("PUT", "/stores/42/installs/7/limits", { requests_per_minute: 200 });
  await gateway.callAdmin("PUT", "/stores/42/month", { used: 1000 });
  for (const key of ["inline", "parts", "omitted", "unknown", "multipart", "query", "merchant"]) {
    await gateway.sendWrite(key);
  }
  await gateway.takeCalls();

  await gateway.send("GET", "/v1/orders");
  await gateway.send("GET", "/v1/orders", { token: "merchant" });
  const runningWrites = new Map();
  for (const key of RUNNING_KEYS) {
    runningWrites.set(key, gateway.sendWrite(key));
    while (!pendingResponses.has(key)) await sleep(10);
  }
  const rpc = { admit: await gateway.takeCalls() };

  // The objects store their exact counts when the burst has ended.
  await sleep(3000);
  saveStorage(RELEASE, directory);

  for (const key of RUNNING_KEYS) {
    respondByKey(pendingResponses.get(key), key);
    await runningWrites.get(key);
    rpc[key] = await gateway.takeCalls();
  }
  writeFixtureJson(RELEASE, "rpc.json", rpc);
} finally {
  origin.close();
  await gateway.kill();
  rmSync(directory, { recursive: true });
}
