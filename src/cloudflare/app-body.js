// Reads the body of a response that was made in this isolate. It may be a JavaScript stream, which
// has no BYOB reader, and the runtime decodes it only if it came over the network.

/** @param {unknown} chunk */
function toBytes(chunk) {
  if (chunk instanceof ArrayBuffer) return new Uint8Array(chunk);
  if (ArrayBuffer.isView(chunk)) return new Uint8Array(chunk.buffer, chunk.byteOffset, chunk.byteLength);
  throw new TypeError(`a response body's chunk must be bytes, but has type ${typeof chunk}`);
}

/** @type {(firstChunk: Uint8Array, rest: ReadableStreamDefaultReader) => ReadableStreamDefaultReader} */
const decompressGzip = (firstChunk, rest) =>
  new ReadableStream({
    start: (controller) => controller.enqueue(firstChunk),
    async pull(controller) {
      const { done, value } = await rest.read();
      if (done) controller.close();
      else controller.enqueue(value);
    },
    cancel: () => rest.cancel(),
  })
    .pipeThrough(new DecompressionStream("gzip"))
    .getReader();

/** Has the methods of a BYOB reader that `stream.rs` calls. It locks the body at its first use. */
export class AppBodyReader {
  #response;
  /** @type {ReadableStreamDefaultReader | undefined} */
  #reader;
  /** @type {Uint8Array | undefined} */
  #unreadBytes;

  /** @param {Response} response */
  constructor(response) {
    this.#response = response;
  }

  /** Awaits first, because a stream may call the app's code synchronously, and Rust is on the stack. */
  async #getReader() {
    await undefined;
    this.#reader ??= /** @type {ReadableStream} */ (this.#response.body).getReader();
    return this.#reader;
  }

  /** @param {Uint8Array} view */
  async read(view) {
    while (!this.#unreadBytes?.length) {
      const reader = await this.#getReader();
      const { done, value } = await reader.read();
      if (done) return { done };
      const isFirstChunk = !this.#unreadBytes;
      this.#unreadBytes = toBytes(value);
      // `encodeBody` cannot be read, so only gzip's magic number shows that the app has encoded the body.
      const hasMagicNumber = isFirstChunk && this.#unreadBytes[0] === 0x1f && this.#unreadBytes[1] === 0x8b;
      if (hasMagicNumber && this.#response.headers.get("content-encoding") === "gzip") {
        this.#reader = decompressGzip(this.#unreadBytes, reader);
        this.#unreadBytes = new Uint8Array();
      }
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
