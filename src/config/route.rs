//! What the policy says of one request, before its caller is known.

use std::rc::Rc;

use super::{Address, Policy};
use crate::{
    http::{Headers, Method, Url, strip_path_prefix},
    rate_limit::{Rule, RuleSource},
    rejection::Rejection,
    routing::{NormalizedPath, RouteTarget},
};

pub struct Route<'a> {
    pub address: &'a Address,
    /// The path after the address's prefix, as it was sent.
    pub path: &'a str,
    pub target: RouteTarget,
    /// The first route of the policy that matches, for the event.
    pub pattern: Option<Rc<str>>,
    /// The rules that apply, in order.
    pub rules: Vec<&'a Rule>,
    /// Whether it asks for the caller's own usage, which the gateway serves itself.
    pub is_usage_request: bool,
    pub is_passthrough: bool,
    pub allows_anonymous: bool,
    pub key_requirement: KeyRequirement,
    pub is_unrecorded: bool,
    pub is_at_most_once: bool,
}

/// Whether a request needs an `Idempotency-Key`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyRequirement {
    Required,
    Optional,
    Ignored,
}

impl Policy {
    pub fn match_route<'a>(
        &'a self,
        method: &Method,
        url: &Url<'a>,
        headers: &Headers,
    ) -> Result<Route<'a>, Rejection> {
        let (address, path) = self.find_address(url).ok_or(Rejection::UNKNOWN_PATH)?;
        let normalized_path = NormalizedPath::parse(&[&self.origin_prefix, path].concat())
            .ok_or_else(|| {
                Rejection::BadRequest("The path cannot have a . or .. segment".into())
            })?;
        let target = RouteTarget::new(method, normalized_path, url.query, headers);

        let rules = self.limits.rules.iter().filter(|rule| {
            (address.has_ceiling || rule.source != RuleSource::Ceiling)
                && rule.routes.matches(&target)
        });
        let rules: Vec<_> = rules.collect();
        let idempotency = &self.idempotency;
        let anonymous_routes = self.anonymous.as_ref().map(|anonymous| &anonymous.routes);
        let pattern = (rules.iter().map(|rule| &rule.routes))
            .chain([&idempotency.unrecorded, &idempotency.at_most_once, &idempotency.key_optional])
            .chain(anonymous_routes)
            .chain([&self.passthrough])
            .find_map(|routes| routes.find(&target));
        Ok(Route {
            address,
            path,
            pattern: pattern.map(|pattern| pattern.text.clone()),
            is_usage_request: method == Method::GET
                && self.usage_path.as_deref() == Some(path.trim_end_matches('/')),
            is_passthrough: self.passthrough.matches_literally(&target),
            allows_anonymous: anonymous_routes
                .is_some_and(|routes| routes.matches_literally(&target)),
            key_requirement: self.get_key_requirement(method, &target),
            is_unrecorded: idempotency.unrecorded.matches(&target),
            is_at_most_once: idempotency.at_most_once.matches(&target),
            rules,
            target,
        })
    }

    /// The address with the longest prefix, and the rest of the path.
    pub fn find_address<'a>(&'a self, url: &Url<'a>) -> Option<(&'a Address, &'a str)> {
        (self.addresses.iter().filter(|address| address.is_served_at(url)))
            .filter_map(|address| Some((address, strip_path_prefix(&address.prefix, url.path)?)))
            .min_by_key(|(address, rest)| (rest.len(), address.host.is_none()))
    }

    fn get_key_requirement(&self, method: &Method, target: &RouteTarget) -> KeyRequirement {
        let idempotency = &self.idempotency;
        let is_required = idempotency.required_methods.contains(method);
        if is_required && !idempotency.key_optional.matches_literally(target) {
            KeyRequirement::Required
        } else if is_required || idempotency.optional_methods.contains(method) {
            KeyRequirement::Optional
        } else {
            KeyRequirement::Ignored
        }
    }
}

impl Address {
    /// A host that is named without a port is served on every port.
    fn is_served_at(&self, url: &Url) -> bool {
        self.host.as_ref().is_none_or(|host| {
            host.eq_ignore_ascii_case(url.host)
                || host.eq_ignore_ascii_case(url.hostname().trim_end_matches('.'))
        })
    }
}
