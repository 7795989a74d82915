// Connects two WebSockets. `gateway/websocket.rs` decides when each is closed.

/** These describe a close that had no frame, so they cannot be sent in one. */
const [NO_STATUS, ABNORMAL_CLOSURE] = [1005, 1006];
const INTERNAL_ERROR = 1011;

export class SocketRelay {
  /** @type {WebSocket} */
  #client;
  /** @type {WebSocket} */
  #origin;
  /** @type {[code?: number, reason?: string] | undefined} */
  #closeFrame;
  #maxQueuedBytes = 0;
  #notify = () => {};

  /** @param {Response} response the origin's, with status 101 */
  constructor(response) {
    const [webSocket, client] = Object.values(new WebSocketPair());
    this.response = new Response(null, { status: 101, webSocket });
    [this.#client, this.#origin] = [client, /** @type {WebSocket} */ (response.webSocket)];
    this.#pipeMessages(this.#client, this.#origin);
    this.#pipeMessages(this.#origin, this.#client);
  }

  /**
   * @param {WebSocket} source
   * @param {WebSocket} target
   */
  #pipeMessages(source, target) {
    source.binaryType = "arraybuffer";
    source.accept({ allowHalfOpen: true });
    source.addEventListener("message", ({ data }) => {
      if (this.isClosing) return;
      target.send(data);
      if (this.queuedBytes > this.#maxQueuedBytes) this.#notify();
    });
    source.addEventListener("close", ({ code, reason }) => this.startClosing(code, reason));
    source.addEventListener("error", () => this.startClosing(ABNORMAL_CLOSURE, ""));
  }

  get isClosing() {
    return Boolean(this.#closeFrame);
  }

  get queuedBytes() {
    const sockets = [this.#client, this.#origin].filter(({ readyState }) => readyState !== WebSocket.CLOSED);
    return sockets.reduce((sum, { bufferedAmount }) => sum + bufferedAmount, 0);
  }

  /** @param {number} maxQueuedBytes */
  waitForChange(maxQueuedBytes) {
    this.#maxQueuedBytes = maxQueuedBytes;
    return new Promise((resolve) => {
      this.#notify = () => resolve(undefined);
    });
  }

  /**
   * @param {number} code
   * @param {string} reason
   */
  startClosing(code, reason) {
    if (code === ABNORMAL_CLOSURE) this.#closeFrame ??= [INTERNAL_ERROR, "The connection was lost"];
    this.#closeFrame ??= code === NO_STATUS ? [] : [code, reason];
    this.#notify();
  }

  closeOrigin() {
    this.#origin.close(...(this.#closeFrame ?? []));
  }

  closeClient() {
    this.#client.close(...(this.#closeFrame ?? []));
  }
}
