// Measures the isolate's heap through its inspector, since workerd does not enforce Cloudflare's 128 MB.
import { once } from "node:events";
import { WebSocket } from "ws";

process.env.MINIFLARE_WORKERD_V8_FLAGS = "--expose-gc";

/** Returns the peak of live bytes in the isolate, over samples taken while `action` ran. */
export async function measurePeakMemory(environment, action) {
  const socket = new WebSocket(new URL("/core:user:bawaba", await environment.runtime.miniflare.getInspectorURL()));
  await once(socket, "open");
  let id = 0;
  async function callInspector(method) {
    socket.send(JSON.stringify({ id: ++id, method }));
    for (;;) {
      const message = JSON.parse((await once(socket, "message"))[0]);
      if (message.id === id) return message.result;
    }
  }

  async function measureHeap() {
    const { wasmBytes } = await environment.sendControl({ collectGarbage: true });
    const { usedSize, embedderHeapUsedSize, backingStorageSize } = await callInspector("Runtime.getHeapUsage");
    return usedSize + embedderHeapUsedSize + backingStorageSize + wasmBytes;
  }

  let [peak, running] = [0, true];
  const pendingAction = action().finally(() => {
    running = false;
  });
  // A rejection is awaited after the sampling loop.
  Promise.allSettled([pendingAction]);
  // Garbage created between a collection and its measurement counts too, so each sample is the minimum of two.
  while (running) peak = Math.max(peak, Math.min(await measureHeap(), await measureHeap()));
  socket.close();
  await pendingAction;
  return peak;
}
