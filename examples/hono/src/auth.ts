import type { IdentifyResult } from "bawaba";
import { verify } from "hono/jwt";

/** An API key is a signed token that names its team and plan. */
export async function identify(request: Request, env: Cloudflare.Env): Promise<IdentifyResult> {
  const token = request.headers.get("Authorization")?.replace(/^Bearer /, "");
  if (!token) return null;
  const claims = await verify(token, env.SIGNING_SECRET, "HS256").catch(() => null);
  if (!claims) return Response.json({ error: "The API key is not valid" }, { status: 401 });
  const { team, key, plan } = claims as { team: string; key: string; plan: string };
  return { storeId: team, keyId: key, plan };
}
