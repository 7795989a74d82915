//! The validated policy, and its smaller tables.

use serde_json::Value;

use super::{
    ConfigError, IdempotencyPolicy, IdentityPolicy, LimitPolicy, Timing,
    error::ensure,
    file,
    lint::lint_limits,
    values::{MAX_REQUEST_BYTES, MAX_RESPONSE_BYTES, MAX_STORAGE_BYTES},
};
use crate::{
    error_response::{ErrorFormat, ResponseMeta},
    http::{RequestId, Url, is_visible_ascii, strip_path_prefix},
    routing::{RoutePattern, RouteSet},
};

pub struct Policy {
    pub origin_prefix: String,
    /// Never empty.
    pub addresses: Vec<Address>,
    pub passthrough: RouteSet,
    /// After `origin_prefix`.
    pub usage_path: Option<String>,
    pub api_version: Option<String>,
    pub error_format: ErrorFormat,
    pub sets_x_cache: bool,
    pub identity: IdentityPolicy,
    pub anonymous: Option<AnonymousPolicy>,
    pub limits: LimitPolicy,
    pub idempotency: IdempotencyPolicy,
    pub timing: Timing,
    pub sizes: Sizes,
    pub guard: LookupThrottle,
    /// Without trailing slashes.
    pub cors_origins: Vec<String>,
    pub log_sample_rate: f64,
    /// What `bawaba check` rejects, although a deployed Worker accepts it.
    pub lint_error: Option<ConfigError>,
}

/// A host and path prefix at which clients call.
pub struct Address {
    pub prefix: String,
    pub host: Option<String>,
    pub has_ceiling: bool,
}

pub struct AnonymousPolicy {
    pub routes: RouteSet,
    pub requests_per_window: u64,
    pub is_shadow: bool,
}

#[derive(Clone, Copy)]
pub struct Sizes {
    pub request_bytes: u64,
    pub response_bytes: u64,
    pub storage_bytes: u64,
}

#[derive(Clone, Copy)]
pub struct LookupThrottle {
    pub rejected_tokens_per_minute: u64,
    pub lookups_per_second: u64,
}

impl Policy {
    pub fn parse(json: Option<&str>) -> Result<Self, ConfigError> {
        Self::parse_with(json, false)
    }

    /// With `has_identify`, the library's `identify` function is the only identity source.
    pub fn parse_with(json: Option<&str>, has_identify: bool) -> Result<Self, ConfigError> {
        let missing = "is not set; add it to vars in wrangler's configuration file";
        let json = json.ok_or_else(|| ConfigError::in_policy("", missing))?;
        let tables: Value = serde_json::from_str(json).map_err(|error| {
            ConfigError::in_policy("", format!("is not a table, nor JSON: {error}"))
        })?;
        let file = serde_path_to_error::deserialize(&tables).map_err(|error| {
            ConfigError::in_policy(&error.path().to_string(), error.inner().to_string())
        })?;
        let policy = Self::from_file(file, has_identify)?;
        policy.validate_route_prefixes()?;
        Ok(policy)
    }

    fn from_file(file: file::Policy, has_identify: bool) -> Result<Self, ConfigError> {
        let timing = Timing::from_file(&file.timing);
        let identity = IdentityPolicy::from_file(file.identity, &file.limits, has_identify)?;
        let anonymous = file.anonymous.map(|anonymous| AnonymousPolicy {
            routes: anonymous.routes.0,
            requests_per_window: anonymous.requests.0,
            is_shadow: file.limits.shadow.contains(super::ANONYMOUS_BUDGET),
        });
        let problem = "must be from 0 (errors only) to 1 (every request)";
        ensure((0.0..=1.0).contains(&file.logs.sample), "logs.sample", problem)?;
        Ok(Self {
            addresses: parse_addresses(file.addresses, &file.origin_prefix.0)?,
            usage_path: file
                .usage_path
                .map(|path| parse_usage_path(&path.0, &file.origin_prefix.0))
                .transpose()?,
            origin_prefix: file.origin_prefix.0,
            passthrough: file.passthrough.0,
            api_version: file.api_version,
            error_format: file.errors,
            sets_x_cache: file.x_cache,
            lint_error: lint_limits(&file.limits).err(),
            limits: LimitPolicy::from_file(file.limits, &identity)?,
            identity,
            anonymous,
            idempotency: IdempotencyPolicy::from_file(file.idempotency, &timing)?,
            timing,
            sizes: Sizes::from_file(&file.sizes),
            guard: LookupThrottle {
                rejected_tokens_per_minute: file.guard.bad_tokens_per_minute.map_or(600, |n| n.0),
                lookups_per_second: file.guard.look_ups_per_second.map_or(5, |n| n.0),
            },
            cors_origins: parse_cors_origins(&file.cors.origins)?,
            log_sample_rate: file.logs.sample,
        })
    }

    /// A route that can never match would silently lift a limit or get a secret stored.
    fn validate_route_prefixes(&self) -> Result<(), ConfigError> {
        let validate = |field_path: &str, pattern: &RoutePattern| {
            let (text, prefix) = (&pattern.text, &self.origin_prefix);
            let problem = format!("{text:?} can never match; a route's path starts with {prefix}/");
            ensure(pattern.is_reachable_under(prefix), field_path, &problem)
        };
        let no_routes = RouteSet::default();
        for (field_path, routes) in [
            ("passthrough", &self.passthrough),
            ("anonymous.routes", self.anonymous.as_ref().map_or(&no_routes, |table| &table.routes)),
            ("idempotency.unrecorded", &self.idempotency.unrecorded),
            ("idempotency.key_optional", &self.idempotency.key_optional),
            ("idempotency.at_most_once", &self.idempotency.at_most_once),
        ] {
            routes.patterns().iter().try_for_each(|pattern| validate(field_path, pattern))?;
        }
        for rule in &self.limits.rules {
            let table = LimitPolicy::get_field_path(rule);
            for pattern in rule.routes.patterns() {
                validate(&format!("{table}.routes"), pattern)?;
            }
            for (pattern, _) in &rule.costs {
                validate(&format!("{table}.cost"), pattern)?;
            }
        }
        Ok(())
    }

    pub fn get_response_meta(&self, request_id: RequestId) -> ResponseMeta<'_> {
        ResponseMeta::new(request_id, self.api_version.as_deref())
    }
}

impl Sizes {
    fn from_file(file: &file::Sizes) -> Self {
        Self {
            request_bytes: file.request_bytes.map_or(MAX_REQUEST_BYTES, |count| count.0),
            response_bytes: file.answer_bytes.map_or(MAX_RESPONSE_BYTES, |count| count.0),
            storage_bytes: file.storage_bytes.map_or(MAX_STORAGE_BYTES, |count| count.0),
        }
    }
}

fn parse_addresses(
    entries: Vec<file::Address>,
    origin_prefix: &str,
) -> Result<Vec<Address>, ConfigError> {
    let mut addresses: Vec<Address> = Vec::new();
    for (index, file::Address { prefix, host, ceiling }) in entries.into_iter().enumerate() {
        let field_path = format!("addresses[{index}]");
        let is_bare_host =
            host.as_deref().is_none_or(|host| is_visible_ascii(host) && !host.contains(['/', '*']));
        let problem = "must be a host's name alone, like \"api.example.com\"";
        ensure(is_bare_host, &format!("{field_path}.host"), problem)?;
        let is_duplicate =
            addresses.iter().any(|earlier| earlier.prefix == prefix.0 && earlier.host == host);
        ensure(!is_duplicate, &field_path, "repeats an earlier address; remove it")?;
        let is_reserved = prefix.0.split('/').nth(1) == Some("_gateway");
        ensure(
            !is_reserved,
            &format!("{field_path}.prefix"),
            "is the gateway's own; choose another",
        )?;
        addresses.push(Address { prefix: prefix.0, host, has_ceiling: ceiling.unwrap_or(true) });
    }
    if addresses.is_empty() {
        addresses.push(Address { prefix: origin_prefix.to_owned(), host: None, has_ceiling: true });
    }
    Ok(addresses)
}

fn parse_usage_path(path: &str, origin_prefix: &str) -> Result<String, ConfigError> {
    let problem = || {
        ConfigError::in_policy(
            "usage_path",
            format!("can never match; write it like \"{origin_prefix}/usage\""),
        )
    };
    strip_path_prefix(origin_prefix, path).map(str::to_owned).ok_or_else(problem)
}

fn parse_cors_origins(origins: &[String]) -> Result<Vec<String>, ConfigError> {
    let parse_origin = |text: &String| {
        let origin = text.trim_end_matches('/');
        let is_plain = Url::split(origin).is_some_and(|url| {
            is_visible_ascii(url.host) && !url.host.contains('*') && url.base == origin
        });
        let problem = format!(
            "{text:?} must be \"*\" or a scheme and a host, like \"https://app.example.com\""
        );
        ensure(is_plain || text == "*", "cors.origins", &problem)?;
        Ok(origin.to_owned())
    };
    origins.iter().map(parse_origin).collect()
}
