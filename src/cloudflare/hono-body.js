// Restores a request whose body an earlier Hono middleware has read. Hono 5 caches the bytes or the text. Hono 4
// caches only what was requested, and its own conversion of a form picks a random boundary.

/** @param {string} cause */
const createUnrecoverableError = (cause) =>
  new TypeError(
    `bawaba: the request body is unavailable, because an earlier middleware ${cause}; ` +
      "mount the gateway before that middleware, or make it read a clone, c.req.raw.clone()",
  );

/**
 * Uses the client's boundary, so that equal requests give equal bytes and `Content-Type` stays true.
 * @param {FormData} form
 * @param {string} contentType
 */
function serializeForm(form, contentType) {
  const [, boundary] = /^multipart\/.*?;\s*boundary="?([^";]*[^";\s])/i.exec(contentType) ?? [];
  if (!boundary) return [String(new URLSearchParams(/** @type {Iterable<string[]>} */ (form)))];
  const quote = (/** @type {string} */ name) => `"${name.replace(/["\\]/g, "\\$&")}"`;
  const parts = [...form].flatMap(([name, value]) => {
    let headers = `Content-Disposition: form-data; name=${quote(name)}`;
    if (value instanceof File) headers += `; filename=${quote(value.name)}`;
    if (value instanceof File && value.type) headers += `\r\nContent-Type: ${value.type}`;
    return [`--${boundary}\r\n${headers}\r\n\r\n`, value, "\r\n"];
  });
  return [...parts, `--${boundary}--\r\n`];
}

/**
 * Decoding replaces each invalid sequence with U+FFFD, which almost always changes the length.
 * @param {string} text
 * @param {string | null} contentLength
 */
function encodeText(text, contentLength) {
  const bytes = new TextEncoder().encode(text);
  if (text.includes("\u{fffd}") && contentLength && Number(contentLength) !== bytes.length) {
    throw createUnrecoverableError("called c.req.text() or c.req.json() on bytes that are not UTF-8");
  }
  return bytes;
}

/**
 * @param {import("hono").HonoRequest} request
 * @returns {Promise<Blob>}
 */
async function readCachedBody({ bodyCache, raw: { headers } }) {
  const type = headers.get("content-type") ?? "";
  /** @type {Record<string, (value: any) => (string | Blob | ArrayBuffer | Uint8Array)[]>} in falling order of fidelity */
  const serializers = {
    arrayBuffer: (buffer) => [buffer],
    blob: (blob) => [blob],
    text: (text) => [encodeText(text, headers.get("content-length"))],
    json: (value) => [JSON.stringify(value)],
    formData: (form) => serializeForm(form, type),
  };
  const key = Object.keys(serializers).find((candidate) => candidate in bodyCache);
  if (!key) throw createUnrecoverableError("read it through c.req.raw, which Hono does not cache");
  const value = await Promise.resolve(Reflect.get(bodyCache, key)).catch((error) => {
    throw createUnrecoverableError(`consumed it, and its c.req.${key}() failed with ${error}`);
  });
  return new Blob(serializers[key](value), { type });
}

/**
 * @param {import("hono").HonoRequest} request whose `raw` body is used
 * @returns {Promise<Request>} a copy of `request.raw` that has an unread body
 */
export async function restoreRequest(request) {
  const blob = await readCachedBody(request);
  // Hono 4 converts the cache's first entry to any type that it lacks.
  Object.assign(request, { bodyCache: { blob: Promise.resolve(blob), ...request.bodyCache } });
  // The constructor gives no body to these methods.
  const body = ["GET", "HEAD"].includes(request.method) ? null : blob;
  const restored = new Request(request.raw, { body });
  restored.headers.set("content-length", String(body?.size ?? 0));
  return restored;
}
