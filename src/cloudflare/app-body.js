// Reads the body of a response that was made in this isolate. It may be a JavaScript stream, which
// has no BYOB reader, and the runtime decodes it only if it came over the network.

/** Above the limit of 16 KiB on a WebSocket's attachment. */
const OVERSIZED_ATTACHMENT_BYTES = 64 << 10;

/** @param {unknown} chunk */
function toBytes(chunk) {
  if (chunk instanceof ArrayBuffer) return new Uint8Array(chunk);
  if (ArrayBuffer.isView(chunk)) return new Uint8Array(chunk.buffer, chunk.byteOffset, chunk.byteLength);
  throw new TypeError(`a response body's chunk must be bytes, but has type ${typeof chunk}`);
}

/**
 * Whether `response` has `encodeBody: "manual"`. That field has no getter, but it is copied by the constructor and
 * serialized by a structured clone. So a copy has the serialized size of a manual equivalent only if it is manual too.
 * @param {Response} response
 */
export function isManuallyEncoded(response) {
  const [socket, padding] = [new WebSocketPair()[0], new ArrayBuffer(OVERSIZED_ATTACHMENT_BYTES)];
  // The error for an oversized attachment is the only API that reports a serialized size synchronously.
  const describeSize = (/** @type {ResponseInit} */ init) => {
    try {
      socket.serializeAttachment([new Response(null, init), padding]);
    } catch (error) {
      return String(error);
    }
  };
  const { status, statusText, headers, cf } = response;
  const size = describeSize(response);
  // An absent status text reads as an empty one, but is serialized differently.
  const hasSizeOf = (/** @type {"manual" | "automatic"} */ encodeBody) =>
    (statusText ? [statusText] : [undefined, ""]).some(
      (text) => size === describeSize({ status, statusText: text, headers, cf, encodeBody }),
    );
  // A runtime that reports no size matches both, and the default is then the safer assumption.
  return hasSizeOf("manual") && !hasSizeOf("automatic");
}

/** Has the methods of a BYOB reader that `stream.rs` calls. It locks the body at its first use. */
export class AppBodyReader {
  #response;
  #format;
  /** @type {ReadableStreamDefaultReader | undefined} */
  #reader;
  /** @type {Uint8Array | undefined} */
  #unreadBytes;

  /**
   * @param {Response} response
   * @param {"gzip" | "brotli" | undefined} format from which to decompress the body
   */
  constructor(response, format) {
    this.#response = response;
    this.#format = format;
  }

  /** Awaits first, because a stream may call the app's code synchronously, and Rust is on the stack. */
  async #getReader() {
    await undefined;
    const body = /** @type {ReadableStream} */ (this.#response.body);
    this.#reader ??= (this.#format ? body.pipeThrough(new DecompressionStream(this.#format)) : body).getReader();
    return this.#reader;
  }

  /** @param {Uint8Array} view */
  async read(view) {
    while (!this.#unreadBytes?.length) {
      const reader = await this.#getReader();
      const { done, value } = await reader.read();
      if (done) return { done };
      this.#unreadBytes = toBytes(value);
    }
    const chunk = this.#unreadBytes.subarray(0, view.length);
    this.#unreadBytes = this.#unreadBytes.subarray(chunk.length);
    view.set(chunk);
    return { done: false, value: view.subarray(0, chunk.length) };
  }

  async cancel() {
    await (await this.#getReader()).cancel();
  }
}
