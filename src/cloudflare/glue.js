// Sequences of platform calls that Rust makes as one, since each crossing of the boundary has a cost.
// Nothing here decides anything.

/**
 * @param {Promise<unknown>} promise
 * @param {(resolvers: unknown, taskId: number, waitId: number, isFulfilled: boolean, value: unknown) => void} callback
 * @param {unknown} resolvers
 * @param {number} taskId
 * @param {number} waitId
 */
export function watchPromise(promise, callback, resolvers, taskId, waitId) {
  promise.then(
    (value) => callback(resolvers, taskId, waitId, true, value),
    (error) => callback(resolvers, taskId, waitId, false, error),
  );
}

/**
 * For a call whose result changes nothing. Unhandled, its rejection would be logged as an error.
 * @param {Promise<unknown>} promise
 */
export function ignoreRejection(promise) {
  promise.catch(() => {});
}

/**
 * @param {Headers} headers
 * @returns {string} `name:value` lines
 */
export function serializeHeaders(headers) {
  let lines = "";
  headers.forEach((value, name) => {
    lines += `${name}:${value}\n`;
  });
  return lines;
}

/**
 * @param {Headers} headers
 * @param {string} edits a line for each: `name` to delete, or `name:value` to append
 */
export function editHeaders(headers, edits) {
  for (let start = 0, end = 0; start < edits.length; start = end + 1) {
    end = edits.indexOf("\n", start);
    const colon = edits.indexOf(":", start);
    if (colon === -1 || colon > end) headers.delete(edits.slice(start, end));
    else headers.append(edits.slice(start, colon), edits.slice(colon + 1, end));
  }
  return headers;
}

/**
 * @param {Headers | undefined} headers
 * @param {string} edits
 */
export const copyHeaders = (headers, edits) => editHeaders(new Headers(headers), edits);

/**
 * @param {Fetcher | undefined} service
 * @param {string} url
 * @param {string} method
 * @param {Headers} headers
 * @param {BodyInit | undefined} body
 */
export const sendRequest = (service, url, method, headers, body) =>
  (service ?? globalThis).fetch(url, { method, headers, body, redirect: "manual", cache: "no-store" });

/**
 * The one way in which the runtime lets a GET keep its body.
 * @param {Fetcher | undefined} service
 * @param {string} url
 * @param {Request} request
 * @param {Headers} headers
 */
export const resendRequest = (service, url, request, headers) =>
  (service ?? globalThis).fetch(new Request(url, request), { headers, redirect: "manual", cache: "no-store" });

/**
 * @param {number} status
 * @param {Headers | undefined} headers
 * @param {BodyInit | undefined} body
 * @param {Response | undefined} upgraded the origin's response, if it accepted a WebSocket
 * @param {boolean} isEncoded whether `body` is already in its `Content-Encoding`
 */
export const createResponse = (status, headers, body, upgraded, isEncoded) =>
  new Response(body, { status, headers, webSocket: upgraded?.webSocket, encodeBody: isEncoded ? "manual" : undefined });

/**
 * Keeps a response's `encodeBody`, which has no getter.
 * @param {Response} response
 */
export const copyResponse = (response) => new Response(response.body, response);

/**
 * @param {string} url
 * @param {string} userAgent
 */
export const fetchPublic = async (url, userAgent) =>
  fetch(url, { headers: { accept: "application/json", "user-agent": userAgent }, cache: "no-store" });

/**
 * @param {string} algorithmJson
 * @param {string} jwkJson
 * @param {Uint8Array} signature
 * @param {Uint8Array} message
 */
export async function verifySignature(algorithmJson, jwkJson, signature, message) {
  const algorithm = JSON.parse(algorithmJson);
  const key = await crypto.subtle.importKey("jwk", JSON.parse(jwkJson), algorithm, false, ["verify"]);
  return crypto.subtle.verify(algorithm, key, signature, message);
}

/** @param {Uint8Array[]} chunks */
export async function hashChunks(chunks) {
  const stream = new crypto.DigestStream("SHA-256");
  const writer = stream.getWriter();
  for (const chunk of chunks) await writer.write(chunk);
  await writer.close();
  return new Uint8Array(await stream.digest);
}

// A named cache, unlike the default one, is never served to the public.
let cacheName = "bawaba";
const openCache = () => caches.open(cacheName);

export function renameCache() {
  cacheName = `bawaba-${crypto.randomUUID()}`;
}

/** @param {string} url */
export const getCached = async (url) => (await (await openCache()).match(url))?.text();

/**
 * @param {string} url
 * @param {string} text
 * @param {number} ttlSeconds
 */
export const putCached = async (url, text, ttlSeconds) =>
  (await openCache()).put(url, new Response(text, { headers: { "cache-control": `max-age=${ttlSeconds}` } }));

/** @param {string} url */
export const deleteCached = async (url) => (await openCache()).delete(url);

/**
 * @param {AnalyticsEngineDataset} dataset
 * @param {string} index
 * @param {string} blobs one on each line
 * @param {Float64Array} doubles
 */
export const writeDataPoint = (dataset, index, blobs, doubles) =>
  dataset.writeDataPoint({ indexes: [index], blobs: blobs.split("\n"), doubles: [...doubles] });

/**
 * @param {SqlStorage} sql
 * @param {string} statement
 * @param {SqlStorageValue[]} parameters
 */
export const executeSql = (sql, statement, parameters) => [...sql.exec(statement, ...parameters).raw()];
