//! Points the origin's own URLs in a response's headers at the address that was called.

use crate::{
    config::{Address, Origin},
    http::{Headers, Url, strip_path_prefix},
};

pub struct UrlRewriter<'a> {
    pub origin: &'a Origin,
    pub origin_prefix: &'a str,
    pub address: &'a Address,
    pub called_url: &'a Url<'a>,
}

impl UrlRewriter<'_> {
    pub fn rewrite_headers(&self, headers: &mut Headers) {
        let rewrite_url = |url: &str| self.rewrite_url(url);
        rewrite_header(headers, "Location", rewrite_url);
        rewrite_header(headers, "Content-Location", rewrite_url);
        rewrite_header(headers, "Link", |links| Some(self.rewrite_links(links)));
        rewrite_header(headers, "Set-Cookie", |cookie| Some(self.rewrite_cookie(cookie)));
    }

    /// `None` if `url` is not under the origin's URL.
    fn rewrite_url(&self, url: &str) -> Option<String> {
        let absolute_url;
        let (base, target) = if url.starts_with('/') && !url.starts_with("//") {
            ("", url)
        } else {
            let scheme = if url.starts_with("//") { self.origin.url().scheme } else { "" };
            absolute_url = [scheme, if scheme.is_empty() { "" } else { ":" }, url].concat();
            let parts = Url::split(&absolute_url).filter(|parts| self.origin.is_host_of(parts))?;
            (self.called_url.base, absolute_url.get(parts.base.len()..)?)
        };
        let (path, suffix) = target.split_at(target.find(['?', '#']).unwrap_or(target.len()));
        let path = strip_prefix_or_whole(&self.origin.path, path)?;
        let rewritten = match strip_prefix_or_whole(self.origin_prefix, path) {
            Some(rest) => [base, &self.address.prefix, rest, suffix].concat(),
            None => [base, path, suffix].concat(),
        };
        // Stripping a prefix must not turn a path into what a browser reads as another host.
        let names_host =
            rewritten.strip_prefix('/').is_some_and(|rest| rest.starts_with(['/', '\\', '\t']));
        (!names_host && !rewritten.is_empty()).then_some(rewritten)
    }

    /// Rewrites each `<target>` outside quoted strings.
    fn rewrite_links(&self, links: &str) -> String {
        let mut rewritten = String::with_capacity(links.len());
        let (mut is_quoted, mut is_escaped) = (false, false);
        let mut characters = links.chars();
        while let Some(character) = characters.next() {
            rewritten.push(character);
            if is_quoted {
                is_quoted = is_escaped || character != '"';
                is_escaped = !is_escaped && character == '\\';
            } else if character == '"' {
                is_quoted = true;
            } else if character == '<' {
                let Some((target, rest)) = characters.as_str().split_once('>') else { break };
                rewritten.extend([self.rewrite_url(target).as_deref().unwrap_or(target), ">"]);
                characters = rest.chars();
            }
        }
        rewritten + characters.as_str()
    }

    fn rewrite_cookie(&self, cookie: &str) -> String {
        let origin_url = self.origin.url();
        let names_origin = |attribute: &str| {
            attribute.split_once('=').is_some_and(|(name, domain)| {
                let domain = domain.trim().trim_start_matches('.');
                name.trim().eq_ignore_ascii_case("domain")
                    && domain.eq_ignore_ascii_case(origin_url.hostname())
            })
        };
        let mut attributes = cookie.split(';');
        let mut rewritten = attributes.next().unwrap_or_default().to_owned();
        for attribute in attributes {
            if names_origin(attribute) {
                rewritten.extend(["; Domain=", self.called_url.hostname()]);
            } else {
                rewritten.extend([";", attribute]);
            }
        }
        rewritten
    }
}

/// Leaves the header's bytes alone unless `rewrite` changes one of its values.
fn rewrite_header(headers: &mut Headers, name: &str, rewrite: impl Fn(&str) -> Option<String>) {
    let values = headers.get_all(name).map(|value| rewrite(value).unwrap_or_else(|| value.into()));
    let values: Vec<String> = values.collect();
    if !values.iter().eq(headers.get_all(name)) {
        headers.remove(&[name]);
        values.iter().for_each(|value| headers.append(name, value));
    }
}

fn strip_prefix_or_whole<'a>(prefix: &str, path: &'a str) -> Option<&'a str> {
    if prefix == path { Some("") } else { strip_path_prefix(prefix, path) }
}
