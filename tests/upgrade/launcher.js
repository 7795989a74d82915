// Starts the origin and the gateway for a release's capture script and for its tests.
import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { parse } from "smol-toml";
import { startWorkerd } from "../../scripts/workerd.js";
import { compressCall, decompressCall } from "./fixture.js";

/**
 * @typedef {object} Release
 * @property {string} fixtureDirectory
 * @property {number} captureTime the gateway's clock during the capture
 * @property {boolean} [isClockFrozen] whether the clock stops at `now`, instead of running from it
 * @property {(authorization: string) => object} getIdentity the `data` of the lookup response
 * @property {Record<string, object>} writes those that differ from `POST /v1/orders` with `{}`, by Idempotency-Key
 */

/** Two parts. Every KiB differs, so a lost or reordered part changes the text. */
export const LARGE_BODY = Array.from({ length: 600 }, (_, index) => `${index}`.padEnd(1024, ".")).join("");

/** Request options for a multipart form that is delimited by `boundary`. */
export const encodeForm = (boundary) => ({
  body: `--${boundary}\r\nContent-Disposition: form-data; name="sku"\r\n\r\ntea\r\n--${boundary}--\r\n`,
  headers: { "content-type": `multipart/form-data; boundary=${boundary}` },
});

const RESPONSE_HANDLERS = {
  parts: (response) => response.end(LARGE_BODY),
  omitted: (response) => response.writeHead(201, { "content-length": 100 }).write("cut", () => response.destroy()),
  unknown: (response) => response.destroy(),
  unstored: (response) => response.writeHead(503).end(),
};

/** Selects the handler by `key`, less any "running-" prefix. Any other key gets a 201 that names it. */
export function respondByKey(response, key = "read") {
  const handler = RESPONSE_HANDLERS[key.replace("running-", "")];
  if (handler) handler(response);
  else response.writeHead(201, { etag: '"1"' }).end(`created ${key}`);
}

/** Starts an origin that serves the lookup, and passes every other request to `handleRequest(response, key)`. */
export async function startOrigin(release, handleRequest) {
  const server = createServer(async (request, response) => {
    await request.toArray();
    if (request.url !== "/v1/whoami") return handleRequest(response, request.headers["idempotency-key"]);
    response.end(JSON.stringify({ data: release.getIdentity(request.headers.authorization) }));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  return {
    url: `http://127.0.0.1:${server.address().port}`,
    close: () => server.close().closeAllConnections(),
  };
}

/**
 * Runs the build in `buildDirectory` in bare workerd, on the storage in `directory`, with its clock set to `now`.
 * `configName` is a file in the fixture of `release`.
 */
export async function startGateway(release, options) {
  const { buildDirectory, directory, origin, now, configName = "wrangler.toml", editVars } = options;
  const config = structuredClone(parse(readFileSync(join(release.fixtureDirectory, configName), "utf8")));
  const clock = release.isClockFrozen ? { frozenAt: now } : { clockOffset: now - Date.now() };
  const vars = { ...config.vars, ORIGIN_URL: origin.url, ADMIN_TOKEN: "admin", TEST_CONTROLS: clock };
  editVars?.(vars);
  const modules = {
    "entry.js": join(import.meta.dirname, "entry.js"),
    "worker.js": join(buildDirectory, "worker.js"),
    "bawaba_bg.wasm": join(buildDirectory, "bawaba_bg.wasm"),
  };
  const objects = Object.fromEntries(config.durable_objects.bindings.map(({ name, class_name }) => [name, class_name]));
  const worker = { directory, modules, compatibilityDate: config.compatibility_date, vars, objects };
  const { url, kill } = await startWorkerd(worker, () => {});

  async function send(method, path, { token = "install", headers, body } = {}) {
    const response = await fetch(url + path, {
      method,
      body,
      headers: { authorization: `Bearer ${token}`, ...headers },
    });
    return { status: response.status, headers: Object.fromEntries(response.headers), text: await response.text() };
  }

  async function exchangeJson(method, path, body) {
    const { status, text } = await send(method, path, { token: "admin", body: JSON.stringify(body) });
    assert.equal(status, 200, `${method} ${path}: ${text}`);
    return JSON.parse(text);
  }

  return {
    kill,
    send,
    sendWrite(key, overrides) {
      const { path = "/v1/orders", body = "{}", token, headers } = { ...release.writes[key], ...overrides };
      return send("POST", path, { token, body, headers: { ...headers, "idempotency-key": key } });
    },
    callAdmin: (method, path, body) => exchangeJson(method, `/_gateway${path}`, body),
    /** Assigns to `controls` in entry.js. */
    setControls: (controls) => exchangeJson("POST", "/__controls", controls),
    /** Returns the calls that the Worker has made since the last `takeCalls`. Needs the variable TEST_CAPTURE. */
    takeCalls: async () => (await exchangeJson("GET", "/__calls")).map(compressCall),
    inspectObject: (address) => exchangeJson("POST", "/__inspect", address),
    /** Sends a captured call to its object, and returns the reply in the encoding of `call.reply`. */
    sendCall: (call) => exchangeJson("POST", "/__ask", decompressCall(call)),
  };
}
