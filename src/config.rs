//! Parses the Worker's variables into a valid [`Config`], or a [`ConfigError`] that names a field.
//!
//! `file` mirrors what the operator writes, and is private. The rest of the crate sees [`Policy`].

mod budgets;
mod error;
mod explain;
mod file;
mod idempotency;
mod identity;
mod limits;
mod lint;
mod origin;
mod policy;
mod route;
mod rules;
#[cfg(test)]
mod schema;
mod timing;
mod values;

pub use budgets::ANONYMOUS_BUDGET;
pub use error::ConfigError;
pub use explain::{Explanation, explain};
pub use file::OmittedBody;
pub use idempotency::IdempotencyPolicy;
pub use identity::{IdentityPolicy, IdentitySource, JwtPolicy};
pub use limits::{LimitPolicy, Placement};
pub use origin::Origin;
pub use policy::{Address, AnonymousPolicy, LookupThrottle, Policy, Sizes};
pub use route::{KeyRequirement, Route};
pub use timing::Timing;
pub use values::{MAX_COUNT, MAX_REQUEST_BYTES, MAX_SLOTS, trim_variable};

use crate::http::is_printable_ascii;

/// The Worker's variables and secrets as they were given. `policy` is JSON.
#[derive(Clone, Default, PartialEq)]
pub struct Variables {
    pub origin_url: Option<String>,
    pub origin_secret: Option<String>,
    pub admin_token: Option<String>,
    pub admin_tokens: Option<String>,
    pub jwt_secret: Option<String>,
    pub policy: Option<String>,
    /// Whether the origin is an app in the gateway's own isolate.
    pub has_app: bool,
    /// Whether the library was given an `identify` function.
    pub has_identify: bool,
}

pub struct Config {
    /// `None` if the origin is an app in this isolate.
    pub origin: Option<Origin>,
    pub origin_secret: Option<String>,
    pub jwt_secret: Option<String>,
    pub policy: Policy,
}

impl Config {
    /// Whether the origin is an app in this isolate.
    pub fn has_app(&self) -> bool {
        self.origin.is_none()
    }

    pub fn parse(variables: &Variables) -> Result<Self, ConfigError> {
        let policy = Policy::parse_with(variables.policy.as_deref(), variables.has_identify)?;
        let origin = (!variables.has_app)
            .then(|| Origin::parse(variables.origin_url.as_deref()))
            .transpose()?;
        let origin_secret = trim_variable(variables.origin_secret.as_deref());
        if origin_secret.is_some_and(|secret| !is_printable_ascii(secret)) {
            let problem = "must be one line of ASCII, as it is sent in a header";
            return Err(ConfigError::new("ORIGIN_SECRET", problem));
        }
        let jwt_secret = trim_variable(variables.jwt_secret.as_deref());
        policy.identity.validate_jwt_secret(jwt_secret)?;
        Ok(Self {
            origin,
            origin_secret: origin_secret.map(str::to_owned),
            jwt_secret: jwt_secret.map(str::to_owned),
            policy,
        })
    }
}
