//! The operator's API and console under `/_gateway/`. `docs/openapi.json` describes them.

mod audit;
mod console;
mod context;
mod csv;
mod directory;
mod health;
mod input;
mod limits;
mod overrides;
mod record_search;
mod records;
mod session;
mod stores;
mod tokens;
mod usage_export;
mod views;

pub use context::AdminRequest;
pub use tokens::AdminTokens;

use self::{context::AdminContext, input::Query, tokens::Access};
use crate::{
    body::BodyReader,
    error::Error,
    gateway_error::GatewayError,
    http::Method,
    platform::{Response, WorkerRuntime},
    rejection::Rejection,
};

const PREFIX: &str = "/_gateway";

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
