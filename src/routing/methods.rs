//! Sets of HTTP methods, and method overrides.

use std::ops::BitOr;

use percent_encoding::percent_decode_str;

use crate::http::{Headers, Method, is_same_header};

/// The methods that a policy can name. The first three are reads.
const KNOWN_METHODS: [&str; 8] =
    ["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE", "QUERY"];

const OVERRIDE_HEADERS: [&str; 3] =
    ["x-http-method-override", "x-http-method", "x-method-override"];

/// One bit for each of [`KNOWN_METHODS`], and one more for all others, which count as writes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MethodSet(u16);

impl MethodSet {
    pub const ANY: Self = Self(0b1_1111_1111);
    pub const WRITE: Self = Self(0b1_1111_1000);

    pub fn from_name(name: &str) -> Self {
        let index = KNOWN_METHODS.iter().position(|known| known.eq_ignore_ascii_case(name));
        Self(1 << index.unwrap_or(KNOWN_METHODS.len()))
    }

    /// Adds HEAD to GET, since frameworks run the handler of GET for it.
    pub(super) fn with_implied_head(self) -> Self {
        if self.contains(Self::from_name("GET")) { self | Self::from_name("HEAD") } else { self }
    }

    /// The methods that a framework may run in place of the request's own.
    pub(super) fn from_overrides(query: &str, headers: &Headers) -> Self {
        let mut methods = Self::default();
        let mut add_list = |list: &str| {
            for name in list.split(',').map(str::trim).filter(|name| !name.is_empty()) {
                methods = methods | Self::from_name(name);
            }
        };
        for (name, value) in headers.iter() {
            if OVERRIDE_HEADERS.iter().any(|header| is_same_header(header, name)) {
                add_list(value);
            }
        }
        let parameters = query.split(['?', '&', ';']).filter_map(|pair| pair.split_once('='));
        for (name, value) in parameters {
            if percent_decode_str(name).decode_utf8_lossy().eq_ignore_ascii_case("_method") {
                add_list(&percent_decode_str(value).decode_utf8_lossy());
            }
        }
        methods
    }

    pub fn contains(self, other: Self) -> bool {
        self | other == self
    }

    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl BitOr for MethodSet {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Parses a method that a policy names, in any letter case.
pub fn parse_method(text: &str) -> Result<Method, String> {
    let name = KNOWN_METHODS.iter().find(|known| known.eq_ignore_ascii_case(text.trim()));
    name.and_then(|name| name.parse().ok())
        .ok_or_else(|| format!("{text:?} is not a method; use one of {}", KNOWN_METHODS.join(", ")))
}
