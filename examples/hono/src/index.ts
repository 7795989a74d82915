import { type GatewayVariables, gateway } from "bawaba/hono";
import { type Context, Hono } from "hono";
import { HTTPException } from "hono/http-exception";
import { identify } from "./auth";
import policy from "./policy";

export { Install, Store } from "bawaba";
export { Notebook } from "./notebook";

type AppEnv = { Bindings: Cloudflare.Env; Variables: GatewayVariables };

function getNotebook(c: Context<AppEnv>) {
  const identity = c.get("identity");
  if (!identity) throw new HTTPException(401);
  return c.env.NOTEBOOK.getByName(identity.storeId);
}

const app = new Hono<AppEnv>();

app.use(gateway({ policy, identify, bindings: { INSTALL: "GATEWAY_INSTALL", STORE: "GATEWAY_STORE" } }));

app.get("/health", (c) => c.text("ok"));

app.get("/notes", async (c) => c.json({ notes: await getNotebook(c).listNotes() }));

app.post("/notes", async (c) => {
  const body = await c.req.json<{ text?: unknown } | null>().catch(() => null);
  if (typeof body?.text !== "string") return c.json({ error: "text must be a string" }, 400);
  return c.json(await getNotebook(c).addNote(body.text), 201);
});

export default app;
