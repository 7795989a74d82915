// What must compile under strict tsc, and what must not. package.test.js checks it against the packed tarball.
import standalone, { getIdentity, type Policy, withGateway } from "bawaba";
import { gateway } from "bawaba/hono";
import { Hono } from "hono";

type Env = { KEYS: KVNamespace; ENVIRONMENT: string };
const policy = { limits: { plans: { free: { requests: 10 } } } } as const satisfies Policy;
const identify = async (request: Request, env: Env) => {
  const storeId = await env.KEYS.get(request.headers.get("Authorization") ?? "");
  return storeId ? { storeId, keyId: 1 } : null;
};

export const released = {
  fetch: (request, env, ctx) => standalone.fetch(request, env, ctx),
} satisfies ExportedHandler<Env>;

export const wrapped: ExportedHandler<Env> = withGateway<Env>(
  {
    fetch: (request, env) => new Response(`${getIdentity(request)?.storeId} ${env.ENVIRONMENT} ${request.cf?.colo}`),
    scheduled: (_controller, env) => env.KEYS.delete("expired"),
  },
  { policy: (env) => ({ ...policy, api_version: env.ENVIRONMENT }), identify, bindings: { STORE: "GATEWAY_STORE" } },
);
export const wrappedReleased = withGateway(released, { policy, identify });
export const wrappedHono = withGateway(new Hono<{ Bindings: Env }>(), { policy, identify });
export const proxy = withGateway("https://origin.example.com", { policy });

export const chained = new Hono<{ Bindings: Env }>()
  .use(gateway({ policy, identify }))
  .get("/", (c) => c.text(c.var.identity?.storeId ?? c.env.ENVIRONMENT));

// @ts-expect-error: `requests` is misspelled.
withGateway(released, { policy: { limits: { plans: { free: { request: 10 } } } } });
// @ts-expect-error: `keyId` is missing.
gateway({ identify: () => ({ storeId: "1" }) });
// @ts-expect-error: the gateway has no such binding.
gateway({ bindings: { STORES: "GATEWAY_STORE" } });
