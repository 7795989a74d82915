// Tells `bawaba/testing` which objects have run. Without that module, nothing is tracked.

/** @typedef {(binding: "INSTALL" | "STORE", id: DurableObjectId) => void} ObjectListener */

/** @type {ObjectListener | undefined} */
let listener;

/** @param {ObjectListener} newListener called at each object's first event in a wasm instance */
export function setObjectListener(newListener) {
  listener = newListener;
}

/** @type {ObjectListener} */
export const trackObject = (binding, id) => listener?.(binding, id);
