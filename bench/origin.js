// The one origin of all Workers. It does as little as it can.
import { once } from "node:events";
import { createServer } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";
import { JWKS_PATH, KEY_SET } from "./jwt.js";

const CHUNK_INTERVAL = 10;

/** @type {Map<number, Buffer>} */
const documents = new Map();

/**
 * A JSON document of `size` bytes.
 * @param {number} size
 */
export function getDocument(size) {
  const document = documents.get(size) ?? Buffer.from(JSON.stringify({ data: "x".repeat(size - 11) }));
  documents.set(size, document);
  return document;
}

/**
 * A token is `store.install`, or `store.` for a merchant key. A third segment makes another token of one credential.
 * @param {string} token
 */
function buildIdentity(token) {
  const [store_id, install] = token.split(".");
  const key_id = `${store_id}.${install}`;
  const app = install ? { install_id: key_id } : null;
  return Buffer.from(JSON.stringify({ data: { key_id, store_id, rate_limit_tier: "enterprise", app } }));
}

/** @param {import("node:http").IncomingMessage} request */
function getResponseBody({ url = "", headers }) {
  if (url === "/v1/whoami") return buildIdentity(headers.authorization?.slice(7) ?? "");
  if (url === JWKS_PATH) return Buffer.from(JSON.stringify(KEY_SET));
  return getDocument(Number(url.split("?")[1]));
}

/**
 * @param {import("node:http").ServerResponse} response
 * @param {Buffer} body
 * @param {number} chunkCount
 */
async function streamBody(response, body, chunkCount) {
  const chunkSize = Math.ceil(body.length / chunkCount);
  for (let offset = 0; offset < body.length; offset += chunkSize) {
    if (offset > 0) await sleep(CHUNK_INTERVAL);
    response.write(body.subarray(offset, offset + chunkSize));
  }
  response.end();
}

/** Its responses have as many bytes as the query says, start after `X-Delay` ms, and stream in `X-Chunks` chunks. */
export async function startOrigin() {
  const server = createServer({ keepAliveTimeout: 600_000 }, (request, response) => {
    const { method, headers } = request;
    const [body, chunkCount] = [getResponseBody(request), Number(headers["x-chunks"] ?? 0)];
    const sendResponse = () => {
      response.writeHead(method === "POST" ? 201 : 200, {
        "content-type": "application/json",
        ...(chunkCount === 0 && { "content-length": body.length }),
      });
      if (chunkCount === 0) response.end(body);
      else streamBody(response, body, chunkCount);
    };
    request.resume().on("end", () => {
      if (headers["x-delay"]) setTimeout(sendResponse, Number(headers["x-delay"]));
      else sendResponse();
    });
  });
  await once(server.listen(0, "127.0.0.1").unref(), "listening");
  return `http://127.0.0.1:${/** @type {import("node:net").AddressInfo} */ (server.address()).port}`;
}
