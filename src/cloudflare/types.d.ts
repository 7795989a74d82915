// The library's public types.
import type { Policy } from "bawaba/policy";

/** Who a caller is. Each ID has 1 to 256 bytes. */
export interface Identity {
  /** The tenant, whose callers share its limits. */
  storeId: string;
  /** One credential, never a user. Only requests with the same `keyId` can replay each other's responses. */
  keyId: string;
  /** For rules with `per = "user"`. */
  userId?: string;
  /** Set if the caller is an install. */
  installId?: string;
  /** The name of the store's plan. */
  plan?: string;
}

/** What `identify` returns for a valid caller. A rule's `requests_field` may name a further property. */
export interface IdentityInput {
  storeId: string | number;
  keyId: string | number;
  userId?: string | number | null | undefined;
  installId?: string | number | null | undefined;
  plan?: string | null | undefined;
  /** The day, from 1 to 31, on which the store's month starts. */
  billingDay?: number | null | undefined;
}

/** `null` is an anonymous caller. A `Response` rejects the request, and is sent to the client. */
export type IdentifyResult = IdentityInput | Response | null;

/** The default names of the bindings, variables and secrets that the gateway reads. */
export type BindingName =
  | "INSTALL"
  | "STORE"
  | "EVENTS"
  | "POLICY"
  | "ADMIN_TOKEN"
  | "ADMIN_TOKENS"
  | "JWT_SECRET"
  | "ORIGIN"
  | "ORIGIN_URL"
  | "ORIGIN_SECRET";

export type BindingNames = { [Name in BindingName]?: string };

export interface GatewayOptions<Env = unknown, Context = ExecutionContext> {
  /** The policy, or a function that returns an environment's policy. Default: the `POLICY` variable. */
  policy?: Policy | ((env: Env) => Policy);
  /** Identifies each request's caller, in place of the policy's identity sources. `request` has no body. */
  identify?: (request: Request, env: Env, context: Context) => IdentifyResult | Promise<IdentifyResult>;
  /** Other names for the gateway's bindings, such as `{ STORE: "GATEWAY_STORE" }`. */
  bindings?: BindingNames;
}

export interface ProxyOptions<Env = unknown> extends GatewayOptions<Env> {
  /** The URL of the origin, if there is no `app.fetch`. Default: the `ORIGIN_URL` variable. */
  origin?: string | ((env: Env) => string);
}

/** The app's handlers, with the gateway as `fetch`. */
export interface GatewayHandler<Env = unknown, Message = unknown> extends Omit<ExportedHandler<Env, Message>, "fetch"> {
  fetch(request: Request, env: Env, ctx: ExecutionContext): Promise<Response>;
}
