//! The headers of a request to the origin.

use super::{
    CLIENT_REQUEST_ID_HEADER, DECODED_CODINGS, REQUEST_ID_HEADER, remove_hop_by_hop_headers,
};
use crate::{
    config::{Config, IdentityPolicy},
    http::{Headers, RequestId, is_same_header, is_visible_ascii},
    idempotency::KEY_HEADER,
    identity::{Id, Identity},
};

const MAX_CLIENT_REQUEST_ID_LENGTH: usize = 128;

const RESERVED_PREFIXES: [&str; 2] = ["x-gateway-", "x-forwarded-"];
const RESERVED_HEADERS: [&str; 7] =
    ["host", "expect", "forwarded", "x-real-ip", "x-original-url", "x-rewrite-url", "x-request-id"];

/// What the gateway tells the origin about a client's connection.
#[derive(Clone, Debug)]
pub struct ClientInfo {
    pub request_id: RequestId,
    /// From `CF-Connecting-IP`.
    pub ip_address: Option<String>,
    pub host: String,
    pub scheme: String,
}

/// The client's own `X-Request-Id`, if it is valid.
pub fn read_client_request_id(headers: &Headers) -> Option<&str> {
    (headers.get(REQUEST_ID_HEADER))
        .filter(|id| id.len() <= MAX_CLIENT_REQUEST_ID_LENGTH && is_visible_ascii(id))
}

/// Removes what the client must not tell the origin.
pub fn remove_untrusted_headers(headers: &mut Headers, identity: &IdentityPolicy) {
    if let Some(id) = read_client_request_id(headers).map(str::to_owned) {
        headers.set(CLIENT_REQUEST_ID_HEADER, id);
    }
    // The origin must see exactly the headers that identified the caller and the record.
    let decisive_headers = || {
        (identity.vary_headers.iter().map(String::as_str)).chain([&*identity.header, KEY_HEADER])
    };
    remove_hop_by_hop_headers(headers, |name| {
        decisive_headers().any(|decisive| decisive.eq_ignore_ascii_case(name))
    });
    let is_alias = |name: &str| {
        decisive_headers()
            .any(|decisive| is_same_header(decisive, name) && !decisive.eq_ignore_ascii_case(name))
    };
    if !headers.get("upgrade").is_some_and(|protocol| protocol.eq_ignore_ascii_case("websocket")) {
        headers.remove(&["upgrade"]);
    }
    headers.remove_if(|name| is_reserved(name) || is_alias(name));
}

fn is_reserved(name: &str) -> bool {
    let has_prefix =
        |prefix: &&str| name.get(..prefix.len()).is_some_and(|start| is_same_header(start, prefix));
    RESERVED_PREFIXES.iter().any(has_prefix)
        || RESERVED_HEADERS.iter().any(|reserved| is_same_header(name, reserved))
}

pub fn add_gateway_headers(
    headers: &mut Headers,
    config: &Config,
    client: &ClientInfo,
    identity: Option<&Identity>,
) {
    let get_id = |select: fn(&Identity) -> Option<&Id>| identity.and_then(select).map(Id::as_str);
    headers.append(REQUEST_ID_HEADER, client.request_id);
    for (name, value) in [
        ("Host", config.has_app().then_some(client.host.as_str())),
        ("X-Forwarded-For", client.ip_address.as_deref()),
        ("X-Real-IP", client.ip_address.as_deref()),
        ("X-Forwarded-Host", Some(&client.host)),
        ("X-Forwarded-Proto", Some(&client.scheme)),
        ("X-Gateway-Store", get_id(|identity| Some(&identity.store_id))),
        ("X-Gateway-Install", get_id(|identity| identity.install_id.as_ref())),
        ("X-Gateway-Key", get_id(|identity| Some(&identity.key_id))),
        ("X-Gateway-User", get_id(|identity| identity.user_id.as_ref())),
        ("X-Gateway-Secret", config.origin_secret.as_deref()),
    ] {
        if let Some(value) = value {
            headers.append(name, value);
        }
    }
}

/// The runtime decodes nothing that an app in this isolate has encoded itself, so a response that
/// the gateway will read is requested unencoded.
pub fn request_unencoded_app_response(config: &Config, headers: &mut Headers) {
    if config.has_app() {
        headers.set("Accept-Encoding", "identity");
    }
}

/// A recorded response is stored decoded, so the origin may use only codings that can be decoded.
pub fn request_decodable_response(headers: &mut Headers) {
    headers.remove(&["upgrade"]);
    let is_decodable = |item: &&str| {
        let coding = item.split(';').next().unwrap_or_default().trim();
        DECODED_CODINGS.iter().chain(&["identity"]).any(|known| coding.eq_ignore_ascii_case(known))
    };
    if headers.get_list("accept-encoding").all(|item| is_decodable(&item)) {
        return;
    }
    let codings =
        headers.get_list("accept-encoding").filter(is_decodable).collect::<Vec<_>>().join(", ");
    headers.set("Accept-Encoding", if codings.is_empty() { "identity" } else { &codings });
}
