//! Hands a token to the identity source that accepts it.

use std::rc::Rc;

use super::{
    Token,
    callback::call_identify,
    jwks::KeySetCache,
    jwt::{Jwt, JwtVerifier},
    origin_lookup::look_up_identity,
    per_token::find_store_id,
};
use crate::{
    body::MemoryAccount,
    config::{Config, IdentitySource},
    forwarding::ClientInfo,
    gateway_error::GatewayError,
    identity::Identity,
    platform::WorkerRuntime,
    time::Timestamp,
};

pub struct IdentitySources {
    config: Rc<Config>,
    memory: MemoryAccount,
    key_set: KeySetCache,
}

/// What it takes to find out that a token is invalid.
#[derive(Clone, Copy, PartialEq)]
pub enum Validation {
    /// The gateway can tell by itself.
    Local,
    /// A lookup, whose result the location's isolates share.
    Lookup,
    /// A forwarded request.
    Forwarding,
}

impl IdentitySources {
    pub fn new(config: Rc<Config>, memory: MemoryAccount) -> Self {
        Self { config, memory, key_set: KeySetCache::default() }
    }

    /// The first source that accepts the token's form. The last accepts any.
    fn select_source(&self, token: &Token) -> Option<&IdentitySource> {
        let sources = &self.config.policy.identity.sources;
        let accepts_token = |source: &&IdentitySource| {
            !matches!(source, IdentitySource::Jwt(_)) || Jwt::parse(token.secret()).is_some()
        };
        sources.iter().find(accepts_token).or(sources.last())
    }

    pub fn get_validation(&self, token: &Token) -> Validation {
        match self.select_source(token) {
            Some(IdentitySource::Lookup { .. }) => Validation::Lookup,
            Some(IdentitySource::PerToken) => Validation::Forwarding,
            Some(IdentitySource::Jwt(_) | IdentitySource::Callback(_)) | None => Validation::Local,
        }
    }

    /// The result of the library's `identify` function, or `None` if that is not the source.
    pub async fn call_identify(
        &self,
        runtime: &impl WorkerRuntime,
    ) -> Option<Result<Identity, GatewayError>> {
        let fields = self.config.policy.identity.callback_fields()?;
        Some(Box::pin(call_identify(runtime, &self.config.policy, fields, &self.memory)).await)
    }

    /// Returns the identity, and when the token expires.
    pub async fn identify(
        &self,
        runtime: &impl WorkerRuntime,
        token: &Token,
        client: &ClientInfo,
    ) -> Result<(Identity, Timestamp), GatewayError> {
        let Self { config, memory, key_set } = self;
        match self.select_source(token) {
            Some(IdentitySource::Jwt(policy)) => {
                JwtVerifier { config, policy, key_set, memory, client }.verify(runtime, token).await
            }
            Some(IdentitySource::Lookup { path, fields }) => {
                let lookup = look_up_identity(runtime, config, memory, path, fields, token, client);
                Ok((lookup.await?, Timestamp::NEVER))
            }
            Some(IdentitySource::PerToken) => {
                let id = find_store_id(runtime, config, token).await?;
                Ok((Identity::new(id.clone(), id), Timestamp::NEVER))
            }
            Some(IdentitySource::Callback(_)) | None => {
                Err(Token::to_rejection(&config.policy.identity, "The token is not valid").into())
            }
        }
    }
}
