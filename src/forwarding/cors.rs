//! Lets pages on the listed origins call the API. With none listed, CORS is left to the origin.

use crate::http::{Headers, Method};

pub fn is_preflight(method: &Method, request: &Headers) -> bool {
    method == Method::OPTIONS
        && request.contains("origin")
        && request.contains("access-control-request-method")
}

/// The request's `Origin`, if it is among `origins`.
fn find_allowed_origin<'a>(origins: &[String], request: &'a Headers) -> Option<&'a str> {
    let origin = request.get("origin")?;
    origins
        .iter()
        .any(|listed| listed == "*" || listed.eq_ignore_ascii_case(origin))
        .then_some(origin)
}

/// The headers of the response to a preflight, if it is from one of `origins`.
pub fn build_preflight_headers(origins: &[String], request: &Headers) -> Option<Headers> {
    find_allowed_origin(origins, request)?;
    let mut response = Headers::default();
    response.append("Access-Control-Allow-Methods", request.get("access-control-request-method")?);
    if let Some(names) = request.get("access-control-request-headers") {
        response.append("Access-Control-Allow-Headers", names);
    }
    response.append("Access-Control-Max-Age", 7200);
    response.append("Vary", "Access-Control-Request-Method, Access-Control-Request-Headers");
    Some(response)
}

/// Lets a page on one of `origins` read the response and the headers in `exposed_headers`.
pub fn add_cors_headers<'a>(
    origins: &[String],
    request: &Headers,
    response: &mut Headers,
    exposed_headers: impl Iterator<Item = &'a str>,
) {
    if origins.is_empty() {
        return;
    }
    response.append("Vary", "Origin");
    // A replay has the headers of a first response that may have been for another page.
    response.remove(&["access-control-allow-origin", "access-control-allow-credentials"]);
    if let Some(origin) = find_allowed_origin(origins, request) {
        let names: Vec<_> = exposed_headers.collect();
        response.append("Access-Control-Allow-Origin", origin);
        response.append("Access-Control-Expose-Headers", names.join(", "));
    }
}
