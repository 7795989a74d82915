// Hono apps in which a middleware reads the body before the gateway, and the handler reads it again.
// The query's `before` and `after` name the readers, `version` names Hono, and `exact` compares boundaries.
import { gateway } from "bawaba/hono";
import { HONO_VERSIONS } from "./hono-versions.js";

export { Install, Store } from "bawaba";

let runCount = 0;

/** Calls `reader`, which is a method of `c.req`, `raw.METHOD` or `validator.TARGET`. */
async function readBody(context, validator, reader) {
  const [method, owner] = reader.split(".").reverse();
  if (owner !== "validator") return (owner === "raw" ? context.req.raw : context.req)[method]();
  await validator(method, (value) => value)(context, async () => {});
  return context.req.valid(method);
}

/** Converts what a reader returned to JSON. Bytes become an array of numbers. */
async function serializeValue(value) {
  if (value instanceof File) return { name: value.name, type: value.type, bytes: [...(await value.bytes())] };
  if (value instanceof Blob) return [...(await value.bytes())];
  if (value instanceof ArrayBuffer) return [...new Uint8Array(value)];
  if (typeof value !== "object") return value;
  const entries = value instanceof FormData ? [...value] : Object.entries(value);
  return Promise.all(entries.map(async ([name, field]) => [name, await serializeValue(field)]));
}

function createApp({ Hono, validator }, isExact) {
  const app = new Hono();
  const policy = {
    limits: { plans: { free: { requests: 1_000_000 } } },
    idempotency: { ignore_multipart_boundary: !isExact },
  };
  app.use(async (context, next) => {
    const reader = context.req.query("before");
    if (reader) await readBody(context, validator, reader).catch(() => {});
    await next();
  });
  async function identify(_request, _env, context) {
    if (context.req.query("identify")) await readBody(context, validator, context.req.query("identify"));
    return { storeId: 1, keyId: 1 };
  }
  app.use(gateway({ policy, identify }));
  app.all("*", async (context) => {
    runCount++;
    const values = [];
    for (const reader of context.req.queries("after") ?? []) {
      values.push(await serializeValue(await readBody(context, validator, reader)));
    }
    return context.json({ values, headers: context.req.header() });
  });
  app.onError((error, context) => context.text(error.message, 500));
  return app;
}

const apps = Object.fromEntries(
  Object.entries(HONO_VERSIONS).map(([name, version]) => [name, [createApp(version, false), createApp(version, true)]]),
);

export default {
  fetch(request, env, ctx) {
    const { pathname, searchParams } = new URL(request.url);
    if (pathname === "/runs") return Response.json(runCount);
    return apps[searchParams.get("version")][Number(searchParams.has("exact"))].fetch(request, env, ctx);
  },
};
