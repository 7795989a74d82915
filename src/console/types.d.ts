// The admin API's responses, as docs/openapi.json describes them, and the types that the views share.

export interface Rule {
  name: string;
  window: string | null;
  per: string[];
  store_field: string | null;
  install_field: string | null;
}

export interface Session {
  name: string;
  access: "read" | "write";
  now: string;
  window: string;
  ceiling: number | null;
  rules: Rule[];
}

export interface Health {
  policy: { problem: string | null };
  objects: { problem: string | null };
  origin: { problem: string | null };
  keys?: { problem: string | null };
  warnings: string[];
}

export interface Gauge {
  name: string;
  used: number;
  limit: number | null;
  shadow?: boolean;
}

export interface Minute {
  at: string;
  admitted: number;
  refused: number;
}

/** An install, or else a merchant key. */
export interface Caller {
  install: string | null;
  key_id: string | null;
}

export interface Rejection extends Caller {
  budget: string;
  count: number;
  first_at: string;
  last_at: string;
}

export interface Override {
  field: string;
  value: number | boolean | null;
  expires_at: string | null;
  reason: string | null;
  reverts_to: number | boolean | null;
}

/** The optional fields are a store's only. */
export interface Usage {
  budgets: Gauge[];
  override_details: Override[];
  etag: string;
  blocked: boolean;
  known: boolean;
  rejections: Rejection[];
  slots?: Gauge[];
  month?: { used: number; quota: number | null; resets_at: string | null } | null;
  last_seen_at?: string | null;
  last_hour?: Minute[];
  installs?: { id: string; seen_at: string }[];
}

export interface StoreSummary {
  id: string;
  admitted: number;
  refused: number;
  last_seen_at: string;
}

export interface MonthlyUsage {
  id: string;
  requests: number;
  costs: Record<string, number>;
}

export interface IdempotencyRecord {
  install: string | null;
  key_id: string;
  key: string;
  scope: string | null;
  state: string;
  method: string;
  path: string;
  status: number | null;
  request_id: string;
  expires_at: string;
}

export interface AuditEntry extends Caller {
  at: string;
  actor: string;
  action: string;
  store: string;
  record: { key: string } | null;
  old: Record<string, unknown> | null;
  new: Record<string, unknown> | null;
  reason: string | null;
}

/** A store, or one of its installs. */
export interface Subject {
  store: string;
  install?: string | null;
}

/** One visit to one URL. */
export interface View {
  /** Aborted when another view replaces this one. */
  signal: AbortSignal;
  /** Its `now` advances with each `refreshSession`. */
  session: Session;
  /** Reloads each of the view's loaders. */
  refreshers: (() => Promise<void>)[];
  /** Shows the result of an action. */
  notify(message: string, isError?: boolean): void;
}

/** `false`, `null` and `undefined` render nothing. A string is always a text node. */
export type Child = Node | string | false | null | undefined;

export type Query = Record<string, string | null | undefined>;
export type FormValues = Record<string, string>;
