//! The policy as the operator writes it. `docs/policy.md` describes each field, and the doc
//! comments here are published in the JSON Schema and the TypeScript type.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::values::{
    Count, Dimensions, HeaderName, LimitByPlan, MAX_COUNT, MAX_REQUEST_BYTES, MAX_RESPONSE_BYTES,
    MAX_SLOTS, MAX_STORAGE_BYTES, MethodName, PathPrefix, Routes, Seconds, Selection, WindowName,
};
use crate::{error_response::ErrorFormat, http::FieldPath};

/// The gateway's policy.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Policy {
    /// What the origin sees in place of an address's prefix.
    #[serde(default)]
    pub origin_prefix: PathPrefix,
    /// Where clients call. Default: `origin_prefix` alone.
    #[serde(default)]
    pub addresses: Vec<Address>,
    /// Routes that are forwarded with no lookup, key or record, such as logins and webhooks.
    #[serde(default)]
    pub passthrough: Routes,
    /// A path at which callers read their own limits and usage, such as `/v1/usage`.
    pub usage_path: Option<PathPrefix>,
    /// Named in the `meta` of the gateway's own responses.
    pub api_version: Option<String>,
    /// The format of the gateway's own errors.
    #[serde(default)]
    pub errors: ErrorFormat,
    /// Whether each response to a GET has `X-Cache: MISS`. Default: false.
    #[serde(default)]
    pub x_cache: bool,
    /// How callers are identified.
    #[serde(default)]
    pub identity: Identity,
    /// Routes that also take callers with no valid credential.
    pub anonymous: Option<Anonymous>,
    /// Rate limits, quotas and concurrency limits.
    pub limits: Limits,
    /// How writes are recorded and replayed by `Idempotency-Key`.
    #[serde(default)]
    pub idempotency: Idempotency,
    /// Timeouts and cache lifetimes.
    #[serde(default)]
    pub timing: Timing,
    /// Size limits. They can only be lowered.
    #[serde(default)]
    pub sizes: Sizes,
    /// Slows lookups for an IP address that sends many invalid tokens.
    #[serde(default)]
    pub guard: Guard,
    /// The web pages that may call the API.
    #[serde(default)]
    pub cors: Cors,
    /// What is sent to Workers Logs.
    #[serde(default)]
    pub logs: Logs,
    /// The location of the JSON Schema, for an editor. The gateway ignores it.
    #[serde(rename = "$schema")]
    _schema: Option<String>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Address {
    /// The start of the path.
    pub prefix: PathPrefix,
    /// The only host at which this address is served. Default: any.
    pub host: Option<String>,
    /// Whether `limits.ceiling` applies. Default: true.
    pub ceiling: Option<bool>,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Identity {
    /// The header that holds the credential. Default: `Authorization`.
    pub header: Option<HeaderName>,
    /// The `Authorization` schemes that are credentials. Default: all.
    #[serde(default)]
    pub schemes: Vec<String>,
    /// Headers that select an account under one token, such as `Stripe-Account`.
    #[serde(default)]
    pub vary_headers: Vec<HeaderName>,
    /// Verifies JSON Web Tokens in the gateway. Other tokens go to `look_up` or `per_token`.
    pub jwt: Option<Jwt>,
    /// Makes each token its own store, so that the origin needs no lookup.
    #[serde(default)]
    pub per_token: bool,
    /// The path at the origin that says whom a credential belongs to.
    pub look_up: Option<String>,
    /// The field path of the tenant's ID in the lookup's response.
    pub store_id: Option<FieldPath>,
    /// The field path of the ID of one credential, never of a user. Default: each token is its own.
    pub key_id: Option<FieldPath>,
    /// The field path of the user's ID, for rules with `per = "user"`.
    pub user_id: Option<FieldPath>,
    /// The field path of the plan's name.
    pub plan: Option<FieldPath>,
    /// The field path of the day, from 1 to 31, on which the store's month starts.
    pub billing_day: Option<FieldPath>,
    /// The field path that marks an identity as an install's. Default: `install_id`.
    pub install: Option<FieldPath>,
    /// The field path of the install's ID.
    pub install_id: Option<FieldPath>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Jwt {
    /// The URL of the issuer's key set. Without it, only HS256 with `JWT_SECRET` is accepted.
    pub jwks_url: Option<String>,
    /// The exact value of the `iss` claim.
    pub issuer: String,
    /// A value that the `aud` claim must have or contain.
    pub audience: String,
    /// The claim path of the tenant's ID.
    pub store_id: FieldPath,
    /// The claim path of one credential's ID. Default: the issuer, subject, client and scope.
    pub key_id: Option<FieldPath>,
    /// The claim path of the user's ID, for rules with `per = "user"`.
    pub user_id: Option<FieldPath>,
    /// The claim path of the plan's name.
    pub plan: Option<FieldPath>,
    /// The claim path of the day, from 1 to 31, on which the store's month starts.
    pub billing_day: Option<FieldPath>,
    /// The claim path of the install's ID.
    pub install_id: Option<FieldPath>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Anonymous {
    /// The routes, or `true` for all.
    pub routes: Routes,
    /// The approximate limit of one IP address in a window.
    pub requests: Count,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Limits {
    /// The window of each limit that has none of its own. Default: `minute`.
    pub window: Option<WindowName>,
    /// The budgets and rules that count and report, but do not reject: `true`, or their names.
    #[serde(default)]
    pub shadow: Selection,
    /// Forwards a read uncounted if an object is unreachable.
    #[serde(default)]
    pub fail_open_reads: bool,
    /// Plans whose callers meet no limit of their store, and spend none.
    #[serde(default)]
    pub exempt_plans: Vec<String>,
    /// Where Cloudflare should create the Durable Objects, such as `weur`.
    pub location_hint: Option<String>,
    /// The jurisdiction to which Cloudflare restricts the Durable Objects, such as `eu`.
    pub jurisdiction: Option<String>,
    /// The limit of each install.
    pub install: Option<Budget>,
    /// A limit of each store that no plan or override lifts.
    pub ceiling: Option<Budget>,
    /// Settings of the limit that `plans` gives each store.
    #[serde(default)]
    pub store: StoreBudget,
    /// The limit of each store, by plan.
    #[serde(default)]
    pub plans: BTreeMap<String, Plan>,
    /// Routes that share a limit and a concurrency limit in each store.
    #[serde(default)]
    pub groups: BTreeMap<String, Group>,
    /// Limits in their general form, by name.
    #[serde(default)]
    pub rules: BTreeMap<String, Rule>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table with `requests`")]
pub struct Budget {
    /// The limit in a window.
    pub requests: Count,
    /// The text of its 429.
    pub message: Option<String>,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct StoreBudget {
    /// The plan that an install's requests get. Default: the caller's own.
    pub install_plan: Option<String>,
    /// The text of its 429.
    pub message: Option<String>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table with `requests`")]
pub struct Plan {
    /// The store's limit in a window.
    pub requests: Count,
    /// The store's quota of forwarded requests in a month.
    pub per_month: Option<Count>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Group {
    /// The routes that share the limits.
    pub routes: Routes,
    /// The limit in a window.
    pub requests: Count,
    /// The limit of concurrent requests.
    pub at_once: Count<MAX_SLOTS>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Rule {
    /// The routes to which the rule applies. Default: all.
    pub routes: Option<Routes>,
    /// `second`, `minute`, `hour`, `day`, `month`, or a multiple such as `15m`.
    pub window: Option<WindowName>,
    /// The limit in a window: a number or `"unlimited"`, or a table of those by plan.
    pub requests: Option<LimitByPlan>,
    /// A field path in the identity whose value, if present, replaces `requests`.
    pub requests_field: Option<FieldPath>,
    /// The limit of concurrent requests: a number or `"unlimited"`, or a table of those by plan.
    pub at_once: Option<LimitByPlan<MAX_SLOTS>>,
    /// `store`, `install`, `key`, `user`, `ip`, `path.NAME`, `header.NAME`, or a list of them.
    #[serde(default)]
    pub per: Dimensions,
    /// Makes the rule a token bucket of this capacity, refilled at `requests` a window.
    pub burst: Option<Count>,
    /// The cost of a request, by route. Default: 1.
    #[serde(default)]
    pub cost: BTreeMap<String, Count<MAX_COUNT, 0>>,
    /// A response header in which the origin reports the real cost.
    pub cost_header: Option<HeaderName>,
    /// The text of its 429 or 402.
    pub message: Option<String>,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Idempotency {
    /// Methods that need an `Idempotency-Key`.
    pub required: Vec<MethodName>,
    /// Methods that may send one. Default: none if `required` is set, else all four writes.
    pub optional: Option<Vec<MethodName>>,
    /// Routes on which a required key may be omitted.
    pub key_optional: Routes,
    /// The maximum length of a key. Default: 255.
    pub key_length: Option<Count<1024>>,
    /// What a key may contain beside letters and digits. Default: all ASCII punctuation.
    pub key_punctuation: Option<String>,
    /// Also accepts a key as a quoted string.
    pub quoted_keys: bool,
    /// How long a response is replayed. Default: 86,400.
    pub keep_seconds: Option<Seconds<31_622_400>>,
    /// Routes that run every time and are never stored, such as those that show a secret once.
    pub unrecorded: Routes,
    /// The origin's 4xx error codes that mean that no handler ran.
    pub unstored_codes: Vec<String>,
    /// The field path of that code in the origin's errors.
    pub error_code: Option<FieldPath>,
    /// The origin's 4xx statuses that leave the key free. Default: 409 and 423.
    pub unstored_statuses: Option<Vec<Count<499, 400>>>,
    /// Routes on which a key with an unknown outcome never runs again. Default: all.
    pub at_most_once: Option<Routes>,
    /// Binds a key to the query too. Default: true.
    pub compare_query: Option<bool>,
    /// Treats a form that is sent again with a new boundary as the same body. Default: true.
    pub ignore_multipart_boundary: Option<bool>,
    /// What a repeat gets if the first response's body was not stored.
    pub omitted_body: OmittedBody,
}

/// What a repeat gets if the first response's body was not stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum OmittedBody {
    /// 500 `response_unavailable`.
    #[default]
    Error,
    /// The first status, and `{"data":null,"meta":{…}}`.
    NullData,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Timing {
    /// The timeout for the origin's headers, and for silence in a recorded body. Default: 100.
    pub origin_seconds: Option<Seconds>,
    /// How long past that timeout a lost request holds its claim and slots. Default: 15.
    pub claim_grace_seconds: Option<Seconds>,
    /// How long a duplicate waits for the first response. Default: 25.
    pub duplicate_wait_seconds: Option<Seconds>,
    /// The longest silence in a keyed upload. Default: 30.
    pub upload_stall_seconds: Option<Seconds>,
    /// The `Retry-After` of `too_many_concurrent`. Default: 5.
    pub busy_retry_seconds: Option<Seconds>,
    /// The lookup's timeout. Default: 10.
    pub look_up_seconds: Option<Seconds>,
    /// How long an identity is cached. Default: 60.
    pub identity_seconds: Option<Seconds>,
    /// The maximum age of an identity that is given a replay. Default: 5.
    pub replay_identity_seconds: Option<Seconds>,
    /// How long a rejected token or a full window is cached. Default: 5.
    pub refusal_seconds: Option<Seconds>,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Sizes {
    /// The largest body of a recorded write. Default: 32 MiB.
    pub request_bytes: Option<Count<MAX_REQUEST_BYTES>>,
    /// The largest response that is replayed whole. Default: 16 MiB.
    pub answer_bytes: Option<Count<MAX_RESPONSE_BYTES>>,
    /// The most that the records of one install or merchant key may fill. Default: 9 GB.
    pub storage_bytes: Option<Count<MAX_STORAGE_BYTES>>,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Guard {
    /// How many rejected tokens an IP address may send before it is slowed. Default: 600.
    pub bad_tokens_per_minute: Option<Count>,
    /// The lookups that it then gets for tokens that were never confirmed. Default: 5.
    pub look_ups_per_second: Option<Count>,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Cors {
    /// Origins such as `https://app.example.com`, or `*`.
    pub origins: Vec<String>,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Logs {
    /// The fraction of requests that is logged beside the errors, from 0 to 1.
    #[cfg_attr(test, schemars(range(min = 0, max = 1)))]
    pub sample: f64,
}
