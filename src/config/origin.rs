//! `ORIGIN_URL`.

use super::{ConfigError, trim_variable};
use crate::http::{Url, is_visible_ascii};

#[derive(Debug, PartialEq)]
pub struct Origin {
    /// Scheme and host, in lower case and without a default port.
    pub base: String,
    /// Empty, or a path with no trailing slash.
    pub path: String,
}

impl Origin {
    pub fn parse(url: Option<&str>) -> Result<Self, ConfigError> {
        // The value is never quoted, because this error reaches clients.
        let to_error = |problem| {
            let problem = format!("{problem}; write it like \"https://origin.example.com\"");
            ConfigError::new("ORIGIN_URL", problem)
        };
        let text = trim_variable(url).ok_or_else(|| to_error("is not set"))?;
        let url = Url::split(text).ok_or_else(|| to_error("has no scheme"))?;
        let base = normalize_base(url.base);
        if !base.starts_with("http://") && !base.starts_with("https://") {
            return Err(to_error("must start with http:// or https://"));
        }
        if url.host.contains('@') || !url.query.is_empty() {
            return Err(to_error("cannot hold a password, a query or a fragment"));
        }
        let is_valid_host = url.host.parse::<http::uri::Authority>().is_ok_and(|authority| {
            let has_valid_port = authority.host() == url.host || authority.port().is_some();
            !authority.host().is_empty() && has_valid_port
        });
        if !is_valid_host || !is_visible_ascii(text) {
            return Err(to_error("is not a valid URL"));
        }
        Ok(Self { base, path: url.path.trim_end_matches('/').to_owned() })
    }

    pub fn url(&self) -> Url<'_> {
        Url::split(&self.base).unwrap_or_default()
    }

    /// Whether `url` has the origin's host and port. An origin behind a TLS proxy often writes
    /// its own URL with `http`, so the scheme may differ.
    pub fn is_host_of(&self, url: &Url) -> bool {
        let base = normalize_base(url.base);
        Url::split(&base).is_some_and(|url| {
            matches!(url.scheme, "http" | "https") && url.host == self.url().host
        })
    }
}

fn normalize_base(base: &str) -> String {
    let base = base.to_ascii_lowercase();
    let default_port = if base.starts_with("https:") { ":443" } else { ":80" };
    base.strip_suffix(default_port).unwrap_or(&base).to_owned()
}
