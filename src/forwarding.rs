//! What changes in a request on its way to the origin, and in a response on its way back.

mod cors;
mod request;
mod response;
mod rewrite;

use std::collections::HashSet;

pub use cors::{add_cors_headers, build_preflight_headers, is_preflight};
pub use request::{
    ClientInfo, add_gateway_headers, read_client_request_id, remove_untrusted_headers,
    request_decodable_response, request_unencoded_app_response,
};
pub use response::{
    find_cloudflare_error, get_automatic_coding, mark_manual_coding, remove_encoding_headers,
    unmark_manual_coding,
};
pub use rewrite::UrlRewriter;

use crate::http::Headers;

pub const REQUEST_ID_HEADER: &str = "X-Request-Id";
pub const CLIENT_REQUEST_ID_HEADER: &str = "X-Client-Request-Id";

/// The content codings that the runtime decodes as a body is read.
const DECODED_CODINGS: [&str; 2] = ["gzip", "br"];

const HOP_BY_HOP_HEADERS: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
];

/// `Connection` cannot remove a header for which `is_protected` holds, nor `Upgrade`.
pub fn remove_hop_by_hop_headers(headers: &mut Headers, is_protected: impl Fn(&str) -> bool) {
    let named: HashSet<String> = (headers.get_list("connection"))
        .filter(|name| !name.eq_ignore_ascii_case("keep-alive"))
        .filter(|name| !name.eq_ignore_ascii_case("upgrade") && !is_protected(name))
        .map(str::to_ascii_lowercase)
        .collect();
    headers.remove(&HOP_BY_HOP_HEADERS);
    if !named.is_empty() {
        headers.remove_if(|name| named.contains(&name.to_ascii_lowercase()));
    }
}
