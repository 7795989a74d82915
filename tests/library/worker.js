// One app behind the library, in the way that the request's X-Entry header selects.
import { getIdentity, withGateway } from "bawaba";
import { gateway } from "bawaba/hono";
import { HTTPException } from "hono/http-exception";
import { HONO_VERSIONS } from "./hono-versions.js";

export { Install as GatewayInstall, Store as GatewayStore } from "bawaba";

const bindings = { INSTALL: "GATEWAY_INSTALL", STORE: "GATEWAY_STORE", ADMIN_TOKEN: "GATEWAY_TOKEN" };
const policy = {
  passthrough: ["GET /runs/{name}", "POST /gates/{name}"],
  anonymous: { routes: ["GET /public"], requests: 1000 },
  identity: { vary_headers: ["X-Account"] },
  limits: {
    window: "day",
    plans: { free: { requests: 3 }, pro: { requests: 1000 } },
    install: { requests: 2 },
    rules: { exports: { routes: ["GET /export", "GET /encoded/slot", "GET /signal/slot"], at_once: 1 } },
  },
  idempotency: {
    at_most_once: true,
    unrecorded: ["POST /signal/unrecorded"],
    error_code: "code",
    unstored_codes: ["no_credit"],
  },
};
const lookupPolicy = {
  identity: { look_up: "/whoami", store_id: "storeId", key_id: "keyId" },
  limits: { plans: { free: { requests: 1000 } } },
};

/** X-Caller is the result as JSON, or the name of a special case. */
async function identify(request) {
  const caller = request.headers.get("x-caller");
  await request.text();
  if (caller === "throw") throw new Error("the key table is unreachable");
  if (caller === "reject") return new Response("revoked", { status: 401, headers: { "x-reason": "revoked" } });
  if (caller === "reject-encoded") return encodeResponse(request, new Response("revoked", { status: 401 }));
  return JSON.parse(caller);
}

const [runCounts, openGates, encoder] = [new Map(), new Set(), new TextEncoder()];

/** Sends one chunk, and the rest when the gate is open. A large chunk exceeds each of the gateway's buffers. */
function createStream(gate, shouldFail) {
  return new ReadableStream({
    start: (controller) => controller.enqueue(encoder.encode("first,")),
    async pull(controller) {
      while (gate && !openGates.has(gate)) await scheduler.wait(5);
      if (shouldFail) throw new Error("the stream failed");
      controller.enqueue(encoder.encode("0123456789".repeat(100_000)));
      controller.close();
    },
  });
}

/** The query's `coding` and `encodeBody` select the encoding, and `init` adds fields. A lookup has no query, so its token holds them. */
function encodeResponse(request, { body, status }) {
  const query = new URL(request.url).search || request.headers.get("authorization")?.split("?")[1];
  const { coding, encodeBody, init: extraInit = "{}" } = Object.fromEntries(new URLSearchParams(query));
  if (!coding) return new Response(body, { status });
  const compressor = encodeBody === "manual" && new CompressionStream(coding === "br" ? "brotli" : coding);
  const init = { status, headers: { "content-encoding": coding }, encodeBody, ...JSON.parse(extraInit) };
  return new Response(compressor ? body.pipeThrough(compressor) : body, init);
}

/** Stops when the signal aborts or the gate opens, and counts a run under `GATE-aborted` or `GATE-completed`. */
async function watchSignal({ signal }, gate) {
  runCounts.set(`${gate}-started`, 1);
  while (!signal.aborted && !openGates.has(gate)) await scheduler.wait(5);
  const outcome = signal.aborted ? "aborted" : "completed";
  runCounts.set(`${gate}-${outcome}`, 1);
  return outcome;
}

async function handleRequest(request, env, ctx, identity) {
  const { pathname, searchParams } = new URL(request.url);
  const [, route, name] = pathname.split("/");
  const key = request.headers.get("idempotency-key");
  if (key) runCounts.set(key, (runCounts.get(key) ?? 0) + 1);
  switch (route) {
    case "runs":
      return Response.json(runCounts.get(name) ?? 0);
    case "gates":
      return Response.json(openGates.add(name).size);
    case "whoami": {
      const token = request.headers.get("authorization");
      const response = token.startsWith("Bearer valid")
        ? Response.json({ storeId: "looked-up", keyId: "key" })
        : new Response("unknown token", { status: 401 });
      return encodeResponse(request, response);
    }
    case "export":
      return new Response(createStream(searchParams.get("gate"), searchParams.has("fail")));
    case "throw":
      throw new Error("the handler failed");
    case "forbidden":
      throw new HTTPException(403, { message: "not yours" });
    case "status":
      return new Response(null, { status: Number(name) });
    case "redirect":
      return Response.redirect("https://example.com/next", 303);
    case "encoded": {
      const body = searchParams.has("large") ? createStream() : await request.arrayBuffer();
      const status = Number(searchParams.get("status") ?? 200);
      return encodeResponse(request, new Response(request.method === "GET" ? "plain text" : body, { status }));
    }
    case "proxy":
      return fetch(searchParams.get("url"), { encodeResponseBody: searchParams.get("encodeBody") });
    case "precompressed": {
      const headers = { "content-encoding": "br" };
      return new Response(createStream(searchParams.get("gate")), { headers, encodeBody: "manual" });
    }
    case "signal": {
      const pending = watchSignal(request, searchParams.get("gate"));
      ctx.waitUntil(pending);
      if (!searchParams.has("stream")) return new Response(await pending);
      const stream = new ReadableStream({
        start: (controller) => controller.enqueue(encoder.encode("first,")),
        async pull(controller) {
          controller.enqueue(encoder.encode(await pending));
          controller.close();
        },
      });
      return new Response(stream);
    }
    case "socket": {
      const [client, server] = Object.values(new WebSocketPair());
      server.accept();
      server.addEventListener("message", ({ data }) => server.send(`echo ${data}`));
      return new Response(null, { status: 101, webSocket: client });
    }
    default: {
      ctx.waitUntil(Promise.resolve());
      const { url, cf, headers } = request;
      const echo = { url, cf, identity, headers: Object.fromEntries(headers), body: await request.text() };
      return Response.json(
        { ...echo, greeting: env.GREETING, nonce: crypto.randomUUID() },
        { status: key ? 201 : 200 },
      );
    }
  }
}

const app = {
  fetch: (request, env, ctx) => handleRequest(request, env, ctx, getIdentity(request)),
  scheduledKey: "scheduled",
  scheduled() {
    runCounts.set(this.scheduledKey, 1);
  },
};

function createHonoApp(Hono, options) {
  const hono = new Hono();
  hono.use(async (context, next) => {
    context.header("X-Before", "set");
    if (context.req.query("read-early")) await context.req.text();
    await next();
  });
  hono.use(gateway({ ...options, app: hono }));
  hono.post("/json", (context) => context.json({}, 201));
  hono.all("*", ({ req, env, executionCtx, get }) => handleRequest(req.raw, env, executionCtx, get("identity")));
  // By its status alone, 503 would leave the key free.
  hono.onError((error, context) => error.getResponse?.() ?? context.text("from onError", 503));
  return hono;
}

const entries = {
  withGateway: withGateway(app, { policy, identify, bindings }),
  "withGateway-lookup": withGateway(app, { policy: () => lookupPolicy, bindings }),
  "policy-variable": withGateway(app, { identify, bindings }),
  "two-sources": withGateway(app, { policy: lookupPolicy, identify, bindings }),
  origin: withGateway({}, { policy, identify, bindings, origin: (env) => env.REMOTE_URL }),
  "wrong-binding": { fetch: () => withGateway(app, { bindings: { ...bindings, STORE: "OTHER" } }) },
  "missing-binding": { fetch: (request, _, ctx) => entries.withGateway.fetch(request, {}, ctx) },
};
for (const [name, { Hono }] of Object.entries(HONO_VERSIONS)) {
  entries[name] = createHonoApp(Hono, { policy, identify, bindings });
  entries[`${name}-lookup`] = createHonoApp(Hono, { policy: lookupPolicy, bindings });
}

export default {
  ...entries.withGateway,
  async fetch(request, env, ctx) {
    try {
      return await entries[request.headers.get("x-entry") ?? "withGateway"].fetch(request, env, ctx);
    } catch (error) {
      return new Response(error.message, { status: 599 });
    }
  },
};
