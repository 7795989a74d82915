// The client of the admin API.

/** @import { Health, Query, Subject, View } from "./types.js" */

/**
 * @typedef {object} CallOptions
 * @property {string} [method]
 * @property {Query} [query] empty values are omitted
 * @property {object} [body]
 * @property {string} [etag] sent as `If-Match`
 * @property {AbortSignal} [signal]
 * @property {number} [timeout] in milliseconds
 * @property {number} [allowedStatus] an error status whose body is returned
 */

const CALL_TIMEOUT = 10_000;
const UNKNOWN_RESULT = " The change may or may not have been made: check the audit log before you repeat it.";

let adminToken = "";

export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} status 0 if there was no complete response
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** @type {(error: unknown, status: number) => boolean} */
export const hasStatus = (error, status) => error instanceof ApiError && error.status === status;

/** @param {string} token */
export function setAdminToken(token) {
  adminToken = token;
}

/**
 * A URL parser resolves "." and "..", even percent-encoded, so they would address another resource.
 * @param {string} id
 */
export function encodeSegment(id) {
  if (id === "") throw new Error("Enter an ID.");
  if (id === "." || id === "..") throw new Error(`"${id}" cannot be used as an ID or a key in a URL.`);
  return encodeURIComponent(id);
}

/** @param {Subject} subject */
export const getSubjectPath = ({ store, install }) => ["stores", store, ...(install ? ["installs", install] : [])];

/**
 * @param {Response} response
 * @param {string} text its body
 */
function describeFailure({ status }, text) {
  if (status === 401) return "The gateway does not accept this admin token. Sign in with a current one.";
  let detail = "";
  try {
    const body = JSON.parse(text);
    detail = body.detail ?? body.error.message ?? "";
  } catch {
    // A proxy's error page has no message that is worth showing.
  }
  const sentence = detail && ` ${detail.replace(/\.?$/, ".")}`;
  return `The gateway ${status < 500 ? "rejected" : "could not complete"} the call (${status}).${sentence}`;
}

/**
 * Returns the whole body, or throws an error whose message can be shown.
 * @param {string[]} path segments under /_gateway/
 * @param {CallOptions} [options]
 */
export async function fetchBody(path, options = {}) {
  const { method = "GET", query = {}, body, etag, signal, timeout = CALL_TIMEOUT } = options;
  const url = new URL(`/_gateway/${path.map(encodeSegment).join("/")}`, location.origin);
  for (const [name, value] of Object.entries(query)) if (value) url.searchParams.set(name, value);
  const timeoutSignal = AbortSignal.timeout(timeout);
  const suffix = method === "GET" ? "" : UNKNOWN_RESULT;
  try {
    const response = await fetch(url, {
      method,
      headers: { authorization: `Bearer ${adminToken}`, ...(etag && { "if-match": etag }) },
      body: body && JSON.stringify(body),
      cache: "no-store",
      signal: signal ? AbortSignal.any([signal, timeoutSignal]) : timeoutSignal,
    });
    if (response.ok || response.status === options.allowedStatus) return await response.blob();
    const message = describeFailure(response, await response.text());
    throw new ApiError(response.status < 500 ? message : message + suffix, response.status);
  } catch (error) {
    if (error instanceof ApiError) throw error;
    const problem = timeoutSignal.aborted
      ? `The gateway did not respond within ${timeout / 1000} seconds.`
      : "The connection to the gateway failed.";
    throw new ApiError(problem + suffix, 0);
  }
}

/** @type {(path: string[], options?: CallOptions) => Promise<any>} */
export async function callApi(path, options) {
  const text = await (await fetchBody(path, options)).text();
  try {
    return JSON.parse(text);
  } catch {
    throw new ApiError("The response is not JSON. Check for a proxy or a login page in front of the gateway.", 0);
  }
}

/**
 * Reads the gateway's clock, since the browser's may be wrong.
 * @param {View} view
 */
export async function refreshSession(view) {
  view.session = await callApi(["session"], { signal: view.signal });
  return view.session;
}

/**
 * Returns the health check's failures and warnings.
 * @param {AbortSignal} [signal]
 */
export async function checkHealth(signal) {
  /** @type {Health} */
  const health = await callApi(["health"], { signal, allowedStatus: 503, timeout: 30_000 });
  const problems = /** @type {const} */ (["policy", "objects", "origin", "keys"]).flatMap((name) =>
    health[name]?.problem ? [`The health check of the ${name} failed: ${health[name].problem}.`] : [],
  );
  return { problems, warnings: health.warnings ?? [] };
}
