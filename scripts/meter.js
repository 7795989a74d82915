// Counts, inside workerd, what Cloudflare bills for objects. The tests and the benchmark load it.

/** @type {Record<string, number>} */
export const counts = {};

/** @param {string} name */
export function count(name, increment = 1) {
  counts[name] = (counts[name] ?? 0) + increment;
}

/**
 * @param {any} target
 * @param {string} method
 * @param {(result: any, ...values: any[]) => void} onCall called after each call
 */
export function spyOn(target, method, onCall) {
  const original = target[method].bind(target);
  target[method] = (/** @type {unknown[]} */ ...values) => {
    const result = original(...values);
    onCall(result, ...values);
    return result;
  };
}

/**
 * Counts `kind.rows` and `kind.alarms`. Each is billed as a row written.
 * @param {string} kind
 * @param {any} storage an object's
 * @param {() => void} [onWrite] called after each operation that writes
 */
export function meterStorage(kind, storage, onWrite) {
  /** @type {(name: string, rowCount: number) => void} */
  const countWrite = (name, rowCount) => {
    count(`${kind}.${name}`, rowCount);
    if (rowCount > 0) onWrite?.();
  };
  for (const target of [storage, storage.kv]) {
    for (const method of ["put", "delete"]) spyOn(target, method, () => countWrite("rows", 1));
  }
  spyOn(storage, "setAlarm", () => countWrite("alarms", 1));
  spyOn(storage.sql, "exec", (cursor) => countWrite("rows", cursor.rowsWritten));
}

/**
 * Bindings like `env`, whose calls to objects go through `intercept`.
 * @param {Record<string, any>} env
 * @param {(sendCall: () => unknown) => unknown} intercept returns the call's result
 */
export function interceptCalls(env, intercept) {
  /** @type {(target: any, wrapCall: (call: () => any) => unknown) => any} */
  const wrapMethods = (target, wrapCall) =>
    new Proxy(
      {},
      {
        get:
          (_, method) =>
          (/** @type {unknown[]} */ ...values) =>
            wrapCall(() => target[method](...values)),
      },
    );
  const wrapIfStub = (/** @type {any} */ value) => (value.id ? wrapMethods(value, intercept) : value);
  const bindings = Object.entries(env).map(([key, value]) => [
    key,
    value?.getByName ? wrapMethods(value, (call) => wrapIfStub(call())) : value,
  ]);
  return Object.fromEntries(bindings);
}

/**
 * Bindings like `env`, whose calls to objects are counted under `name`.
 * @param {string} name
 * @param {Record<string, any>} env
 */
export function meterCalls(name, env) {
  return interceptCalls(env, (sendCall) => {
    const response = sendCall();
    count(name);
    return response;
  });
}
