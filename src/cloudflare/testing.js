// `bawaba/testing`: for Cloudflare's Vitest integration, where tests and objects share one isolate.
import { runInDurableObject } from "cloudflare:test";
import { env } from "cloudflare:workers";
import { replaceSharedCache } from "../../target/bindgen/bawaba.js";
import { getObjectBindings } from "./bindings.js";
import { enterWasm, resetInstance } from "./instance.js";
import { setObjectListener } from "./object-tracking.js";

/** Long enough for a call that was already sent to reach its object. */
const IN_FLIGHT_DELAY_MS = 5;

/**
 * The objects that have run since they were last cleared, by ID.
 * @type {Map<string, { binding: string, name: string }>}
 */
const usedObjects = new Map();
setObjectListener((binding, id) => {
  if (id.name !== undefined) usedObjects.set(id.toString(), { binding, name: id.name });
});

/** @param {{ binding: string, name: string }} object */
const clearObject = ({ binding, name }) =>
  runInDurableObject(getObjectBindings(env)[binding].getByName(name), async (_, { storage }) => {
    await storage.deleteAlarm();
    await storage.deleteAll();
  });

/**
 * Deletes the gateway's counts, records, overrides and caches, and stops its background tasks.
 * The app's own storage is left alone. Call it between tests, while no request is in flight.
 * @returns {Promise<void>}
 */
export async function resetGateway() {
  // An object that runs during a pass is tracked again, and cleared by the next.
  do {
    const objects = [...usedObjects.values()];
    usedObjects.clear();
    resetInstance();
    await Promise.all(objects.map(clearObject));
    // Unlike `setTimeout`, this is not replaced by Vitest's fake timers.
    await scheduler.wait(IN_FLIGHT_DELAY_MS);
  } while (usedObjects.size > 0);
  enterWasm(replaceSharedCache);
}
