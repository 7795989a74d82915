//! The operator's API and console under `/_gateway/`. `docs/openapi.json` describes them.

mod audit;
mod console;
mod csv;
mod directory;
mod health;
mod input;
mod overrides;
mod record_search;
mod records;
mod session;
mod stores;
mod tokens;
mod usage_export;
mod views;

use serde::Serialize;
pub use tokens::AdminTokens;

use self::{
    input::Query,
    tokens::{Access, AdminToken},
};
use crate::{
    body::BodyReader,
    config::{ConfigError, LimitPolicy},
    error::Error,
    forwarding::ClientInfo,
    gateway::Gateway,
    gateway_error::GatewayError,
    http::{Headers, Method, StatusCode},
    platform::{Response, WorkerRuntime},
    rejection::Rejection,
};

const PREFIX: &str = "/_gateway";

pub struct AdminRequest<'a, R> {
    pub runtime: &'a R,
    pub gateway: Result<&'a Gateway, &'a ConfigError>,
    pub method: &'a Method,
    /// After the operator's prefix.
    pub path: &'a str,
    pub query: &'a str,
    pub headers: &'a Headers,
    pub client: ClientInfo,
}

/// An authorized request to a gateway whose configuration is valid.
struct AdminContext<'a, R> {
    runtime: &'a R,
    gateway: &'a Gateway,
    limits: &'a LimitPolicy,
    method: &'a Method,
    query: Query,
    headers: &'a Headers,
    body: Vec<u8>,
    client: &'a ClientInfo,
    token: &'a AdminToken,
}

/// The rest of `path`, if it is under the operator's prefix.
pub fn strip_prefix(path: &str) -> Option<&str> {
    path.strip_prefix(PREFIX).filter(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub async fn handle_request<R: WorkerRuntime>(
    request: AdminRequest<'_, R>,
    tokens: &AdminTokens,
    body: &mut BodyReader<R>,
) -> Result<Response<R>, GatewayError> {
    let AdminRequest { runtime, method, path, headers, .. } = request;
    tokens.ensure_enabled()?;
    if matches!(*method, Method::GET | Method::HEAD) && matches!(path, "" | "/") {
        return Ok(console::render_page(runtime));
    }
    let token = tokens.authenticate(headers)?;
    if token.access == Access::Read && method != Method::GET {
        return Err(Rejection::Forbidden("This admin token is read-only").into());
    }

    let segments = input::decode_segments(path)?;
    let segments: Vec<_> = segments.iter().map(String::as_str).collect();
    let is_read_only_path =
        matches!(*segments, ["health" | "session" | "stores" | "overrides" | "audit" | "usage"]);
    if is_read_only_path && method != Method::GET {
        return Err(Rejection::MethodNotAllowed.into());
    }
    if segments == ["health"] {
        return Ok(health::check_health(&request, &tokens.warnings).await);
    }
    let gateway = request.gateway.map_err(Error::from)?;
    let policy = &gateway.config.policy;
    let context = &AdminContext {
        runtime,
        gateway,
        limits: &policy.limits,
        method,
        query: Query::parse(request.query),
        headers,
        body: input::read_body(runtime, policy, body).await?,
        client: &request.client,
        token,
    };
    match *segments {
        ["session"] => Ok(session::describe_session(context)),
        ["stores"] => directory::list_stores(context).await,
        ["overrides"] => directory::list_overrides(context).await,
        ["audit"] => audit::list_audit(context).await,
        ["usage"] => usage_export::export_usage(context).await,
        ["stores", store_id, ref rest @ ..] => {
            stores::route(context, input::parse_id(store_id)?, rest).await
        }
        _ => Err(Rejection::UNKNOWN_PATH.into()),
    }
}

fn to_json_response<R: WorkerRuntime>(value: &impl Serialize) -> Response<R> {
    let json = serde_json::to_string(value).unwrap_or_default();
    Response::from_text(StatusCode::OK, "application/json", &json)
}
