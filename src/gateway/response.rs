//! The one exit: every response gets the gateway's headers here.

use super::{RequestContext, RequestLog};
use crate::{
    config::{Config, Route},
    event::Outcome,
    forwarding::{
        CLIENT_REQUEST_ID_HEADER, REQUEST_ID_HEADER, UrlRewriter, add_cors_headers,
        build_preflight_headers, is_preflight,
    },
    gateway_error::GatewayError,
    http::{Headers, Method, StatusCode, Url},
    idempotency::{BODY_HEADER, EXCEPTION_HEADER, NO_STORE_HEADER, REPLAY_HEADER},
    platform::{Body, Response, WorkerRuntime},
    rate_limit::{LIMIT_HEADERS, add_limit_headers},
    time::to_millis,
};

/// What a page on an allowed origin may read, beside [`LIMIT_HEADERS`].
const EXPOSED_HEADERS: [&str; 9] = [
    REQUEST_ID_HEADER,
    CLIENT_REQUEST_ID_HEADER,
    REPLAY_HEADER,
    BODY_HEADER,
    "Retry-After",
    "Location",
    "Link",
    "Server-Timing",
    "X-Cache",
];

/// `None` unless the request is a preflight from an allowed origin.
pub fn respond_to_preflight<R: WorkerRuntime>(context: &RequestContext<R>) -> Option<Response<R>> {
    if !is_preflight(context.method, context.headers) {
        return None;
    }
    let headers = build_preflight_headers(&context.policy().cors_origins, context.headers)?;
    context.log.set_outcome(Outcome::Preflight);
    Some(Response { status: StatusCode::NO_CONTENT, headers, body: Body::Empty })
}

pub fn finish_response<R: WorkerRuntime>(
    result: Result<Response<R>, GatewayError>,
    config: &Config,
    method: &Method,
    called_url: &Url,
    request_headers: &Headers,
    route: Option<&Route>,
    log: &RequestLog<R>,
) -> Response<R> {
    let (policy, now) = (&config.policy, log.runtime().now());
    let mut response = result.unwrap_or_else(|error| {
        let meta = policy.get_response_meta(log.request_id());
        let (response, code) = error.to_response(policy.error_format, meta);
        log.set_gateway_error(&error, code);
        response
    });
    let headers = &mut response.headers;
    if let Some(Route { address, rules, .. }) = route {
        if let Some(origin) = &config.origin {
            let origin_prefix = &policy.origin_prefix;
            UrlRewriter { origin, origin_prefix, address, called_url }.rewrite_headers(headers);
        }
        let is_advertised =
            |name: &str| !rules.iter().any(|rule| !rule.is_advertised && *rule.name == *name);
        add_limit_headers(headers, &log.decision(), is_advertised, now);
    }

    headers.remove(&[REQUEST_ID_HEADER, NO_STORE_HEADER, EXCEPTION_HEADER]);
    headers.append(REQUEST_ID_HEADER, log.request_id());
    if let Some(client_request_id) = log.client_request_id() {
        headers.set(CLIENT_REQUEST_ID_HEADER, client_request_id);
    }
    if policy.sets_x_cache {
        headers.remove(&["x-cache"]);
        if method == Method::GET {
            headers.append("X-Cache", "MISS");
        }
    }
    let (gateway_time, origin_time) = log.set_response(response.status, now);
    let (gateway_ms, origin_ms) = (to_millis(gateway_time), to_millis(origin_time));
    headers
        .append("Server-Timing", format_args!("gateway;dur={gateway_ms}, origin;dur={origin_ms}"));
    let exposed_headers = EXPOSED_HEADERS.into_iter().chain(LIMIT_HEADERS);
    add_cors_headers(&policy.cors_origins, request_headers, headers, exposed_headers);
    response
}
