//! The parts of an HTTP message that the gateway reads: headers, URL, request ID and JSON fields.

mod headers;
mod json;

use std::fmt;

pub use headers::{HeaderEdits, Headers, is_same_header};
pub use http::{Method, StatusCode};
pub use json::{FieldPath, JsonDocument};
use serde::{Deserialize, Serialize};

/// For the gateway's own requests. Common firewalls reject one that has none.
pub const USER_AGENT: &str = concat!("bawaba/", env!("CARGO_PKG_VERSION"));

/// Identifies a request in `X-Request-Id`, and as the owner of its claim and slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64);

impl RequestId {
    /// An ID is random, so this is uniform in `0.0..1.0`.
    pub fn to_fraction(self) -> f64 {
        (self.0 >> 32) as f64 / 2f64.powi(32)
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

/// An absolute URL, split but not decoded, so that its parts can be forwarded as they were sent.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Url<'a> {
    pub scheme: &'a str,
    /// Scheme and host: `https://api.example.com`.
    pub base: &'a str,
    /// With the port, if there is one.
    pub host: &'a str,
    pub path: &'a str,
    /// With its `?`, or empty.
    pub query: &'a str,
}

impl<'a> Url<'a> {
    pub fn split(url: &'a str) -> Option<Self> {
        let (scheme, rest) = url.split_once("://")?;
        let (host, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (path, query) = rest.split_at(rest.find(['?', '#']).unwrap_or(rest.len()));
        let base = url.get(..scheme.len() + "://".len() + host.len())?;
        Some(Self { scheme, base, host, path, query })
    }

    /// The host without its port.
    pub fn hostname(&self) -> &'a str {
        match self.host.rsplit_once(':') {
            Some((hostname, port)) if !port.ends_with(']') => hostname,
            _ => self.host,
        }
    }
}

/// The rest of `path`, if it is under `prefix`. `/v1` contains `/v1/x`, not `/v10`.
pub fn strip_path_prefix<'a>(prefix: &str, path: &'a str) -> Option<&'a str> {
    path.strip_prefix(prefix).filter(|rest| rest.starts_with('/'))
}

pub fn is_write(method: &Method) -> bool {
    !matches!(*method, Method::GET | Method::HEAD | Method::OPTIONS)
}

/// The runtime throws if a response with one of these statuses has a body.
pub fn is_null_body_status(status: StatusCode) -> bool {
    matches!(status.as_u16(), 101 | 204 | 205 | 304)
}

/// Whether `text` is a token as RFC 9110 defines it, such as a header name.
pub fn is_token(text: &str) -> bool {
    http::HeaderName::from_bytes(text.as_bytes()).is_ok()
}

pub fn is_visible_ascii(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic())
}

/// Whether `text` is visible ASCII, possibly with spaces.
pub fn is_printable_ascii(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ')
}
