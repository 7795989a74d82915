// Bawaba with a dataset that drops its events, since bare workerd has no Analytics Engine.
const bawaba = "./worker.js";
const built = await import(bawaba);

export const { Install, Store } = built;

/** @type {object} */
let bindings;

/** @type {ExportedHandler<object>} */
export default {
  fetch(request, env, ctx) {
    bindings ??= { ...env, EVENTS: { writeDataPoint() {} } };
    return built.default.fetch(request, bindings, ctx);
  },
};
