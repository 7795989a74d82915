// A real HTTP origin that records its requests, and that each test can script.
import { once } from "node:events";
import http from "node:http";
import { isConnectionReset } from "./client.js";

export function sendJson(response, status, value, headers = {}) {
  const body = JSON.stringify(value);
  response.writeHead(status, {
    "content-type": "application/json",
    "content-length": Buffer.byteLength(body),
    ...headers,
  });
  response.end(body);
}

/** Returns null if the body was truncated. */
async function readBody(request) {
  try {
    return Buffer.concat(await request.toArray());
  } catch (error) {
    if (!isConnectionReset(error) && error.code !== "ERR_STREAM_PREMATURE_CLOSE") throw error;
    return null;
  }
}

export async function startOrigin({ lookup = "/v1/whoami" } = {}) {
  let orderCount = 0;
  const origin = {
    /** Forwarded requests, in order of arrival. */
    seen: [],
    lookups: [],
    /** By token: the lookup response, or a function that writes it. */
    identities: new Map(),
    /** By the request's `x-script` header. */
    scripts: new Map(),
  };

  async function handleRequest(request, response) {
    const { method, url, headers, rawHeaders } = request;
    const token = headers["x-api-key"] ?? headers.authorization?.replace(/^bearer +/i, "");
    const seen = { method, url, headers, rawHeaders, token, closed: once(response, "close") };
    if (url.endsWith(lookup) && !headers["x-script"]) {
      origin.lookups.push(seen);
      const identity = origin.identities.get(token);
      if (typeof identity === "function") return identity(response);
      if (identity) return sendJson(response, 200, identity);
      return sendJson(response, 401, { error: { code: "unauthorized", from: "origin" } });
    }
    origin.seen.push(seen);
    const script = origin.scripts.get(headers["x-script"]);
    if (!script?.respondsEarly) {
      seen.body = await readBody(request);
      seen.complete = request.complete;
      if (!seen.complete) return;
    }
    if (script) return script(response, seen, request);
    sendJson(response, method === "POST" ? 201 : 200, { data: { id: ++orderCount } });
  }

  origin.server = http.createServer({ keepAliveTimeout: 600_000, requestTimeout: 0 }, handleRequest);
  await once(origin.server.listen(0, "127.0.0.1", 2048), "listening");
  origin.url = `http://127.0.0.1:${origin.server.address().port}`;
  origin.close = () => {
    origin.server.close();
    origin.server.closeAllConnections();
  };
  return origin;
}

/** A script that holds each request until the test calls `release`. */
export function createGate() {
  const script = (response) => script.waiting.push(response);
  script.waiting = [];
  script.release = (status = 201, value = { data: "done" }) => {
    for (const response of script.waiting.splice(0)) sendJson(response, status, value);
  };
  return script;
}

/** A script that sends one fixed response. */
export const respondWith =
  (status, body = "", headers = {}) =>
  (response) => {
    response.statusCode = status;
    for (const [name, value] of Object.entries(headers)) response.setHeader(name, value);
    response.end(typeof body === "string" || Buffer.isBuffer(body) ? body : JSON.stringify(body));
  };
