// `bawaba/hono`: the gateway as a Hono middleware. The rest of the chain is its origin.
import { waitUntil } from "cloudflare:workers";
import { readIdentity, runGateway } from "./app-call.js";
import { createBindingsResolver } from "./bindings.js";
import { restoreRequest } from "./hono-body.js";

/**
 * `identity` is null for a caller that was not identified.
 * @typedef {{ identity: import("./types.js").Identity | null }} GatewayVariables
 */

/**
 * `app` gets the requests of `identity.look_up`, which a middleware cannot send by itself.
 * @template {object} Bindings
 * @typedef {import("./types.js").GatewayOptions<Bindings, import("hono").Context>
 *   & { app?: { fetch(request: Request, env: any, ctx: any): Response | Promise<Response> } }} MiddlewareOptions
 */

/** The lookups that a gateway has sent to its own app. Every gateway lets them pass. */
const lookups = new WeakSet();

/** `app.request()` is often called without a context, and the getter then throws. */
function getExecutionContext(/** @type {import("hono").Context} */ context) {
  try {
    return context.executionCtx;
  } catch {
    return { waitUntil };
  }
}

/**
 * Applies the gateway to the handlers after it, and sets the variable `identity` for them.
 * @template {object} [Bindings=any]
 * @param {MiddlewareOptions<Bindings>} [options]
 * @returns {import("hono").MiddlewareHandler<{ Bindings: Bindings, Variables: GatewayVariables }>}
 */
export function gateway(options = {}) {
  const { app, identify } = options;
  const resolveBindings = createBindingsResolver(options);
  return async (context, next) => {
    const { req, env } = context;
    context.set("identity", null);
    if (lookups.has(req.raw)) return next();

    const ctx = getExecutionContext(context);
    const request = req.raw.bodyUsed ? await restoreRequest(req) : req.raw;
    let hasAppResponse = false;
    const response = await runGateway(request, resolveBindings(env), ctx, {
      async forward(forwarded) {
        req.raw = forwarded;
        context.set("identity", readIdentity(forwarded));
        await next();
        hasAppResponse = context.finalized;
        if (!hasAppResponse) throw new Error("the handler neither returned a Response nor awaited next()");
        return context.res;
      },
      lookUp(lookup) {
        if (!app) throw new TypeError("identity.look_up needs the app option, as in gateway({ app, policy })");
        lookups.add(lookup);
        return app.fetch(lookup, env, ctx);
      },
      identify:
        identify &&
        (async (bodiless) => {
          const result = await identify(bodiless, env, context);
          if (request.bodyUsed)
            throw new TypeError("identify read the request body; read it in an earlier middleware first");
          return result;
        }),
      // Throwing an HTTPException is Hono's way to send a response on purpose.
      hasHandledException: () => context.error !== undefined && !("getResponse" in context.error),
    });

    // The setter copies the previous response's headers. The app's response has been through the
    // gateway, so it is dropped. Any other needs the headers that earlier middleware has set,
    // which the getter puts in a response.
    if (hasAppResponse) context.res = undefined;
    else void context.res;
    context.res = response;
  };
}
