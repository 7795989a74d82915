//! What every handler of the admin API receives, and how it responds.

use serde::Serialize;

use super::{
    input::{self, Query},
    tokens::AdminToken,
};
use crate::{
    config::{ConfigError, LimitPolicy},
    forwarding::ClientInfo,
    gateway::Gateway,
    http::{Headers, Method, StatusCode},
    platform::{Response, WorkerRuntime},
    rejection::Rejection,
    storage::EditAuthor,
};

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
pub struct AdminContext<'a, R> {
    pub runtime: &'a R,
    pub gateway: &'a Gateway,
    pub limits: &'a LimitPolicy,
    pub method: &'a Method,
    pub query: Query,
    pub headers: &'a Headers,
    pub body: Vec<u8>,
    pub client: &'a ClientInfo,
    pub token: &'a AdminToken,
}

/// The reason is the body's, or else the query's.
pub fn get_author<R>(
    context: &AdminContext<R>,
    reason: Option<String>,
) -> Result<EditAuthor, Rejection> {
    Ok(EditAuthor {
        request_id: context.client.request_id,
        token_name: context.token.name.clone(),
        reason: reason.or(input::parse_reason(context.query.get("reason"))?),
    })
}

pub fn to_json_response<R: WorkerRuntime>(value: &impl Serialize) -> Response<R> {
    let json = serde_json::to_string(value).unwrap_or_default();
    Response::from_text(StatusCode::OK, "application/json", &json)
}
