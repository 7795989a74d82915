//! Identifies callers: from the isolate's cache, else the location's, else an identity source.

mod callback;
mod claims;
mod identity_cache;
mod ip_limiter;
mod jwks;
mod jwt;
mod origin_lookup;
mod per_token;
mod shared_cache;
mod single_flight;
mod source;
mod token;

use std::{cell::RefCell, rc::Rc};

pub use ip_limiter::parse_network;
pub use jwks::KeySetLocation;
pub use origin_lookup::build_lookup_request;
pub use token::{Token, parse_bearer_token};

use self::{
    identity_cache::{CachedIdentity, IdentityCache},
    ip_limiter::IpLimiter,
    shared_cache::SharedCache,
    single_flight::SingleFlight,
    source::{IdentitySources, Validation},
    token::{TokenHash, TokenHasher},
};
use crate::{
    body::MemoryAccount,
    config::Config,
    error::ErrorKind,
    forwarding::ClientInfo,
    gateway_error::GatewayError,
    http::{Headers, StatusCode},
    idempotency::RecordKey,
    identity::Identity,
    platform::WorkerRuntime,
    rejection::Rejection,
    time::{Duration, SECOND},
};

/// How long a failed lookup is cached, so that an outage is not amplified.
const FAILURE_TTL: Duration = SECOND;

#[derive(Clone)]
pub struct AuthenticatedCaller {
    pub identity: Rc<Identity>,
    token: Rc<Token>,
    /// `None` if the identity is from the `identify` function: it is current, and never cached.
    hash: Option<TokenHash>,
}

impl AuthenticatedCaller {
    pub fn to_record_key(&self, key: String) -> RecordKey {
        RecordKey { scope: self.token.get_record_scope(&self.identity.key_id), key }
    }
}

/// How recently an identity must have been confirmed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Freshness {
    /// The origin checks the token again anyway.
    Forwarding,
    /// Not yet due for a refresh in the background.
    Refresh,
    /// A replay never reaches the origin, so nothing else would notice a revoked token.
    Replay,
}

type Resolution = Result<Rc<Identity>, GatewayError>;

pub struct Authenticator {
    config: Rc<Config>,
    hasher: TokenHasher,
    sources: IdentitySources,
    cache: RefCell<IdentityCache>,
    shared_cache: SharedCache,
    lookups: SingleFlight<(TokenHash, Freshness), Resolution>,
    ip_limiter: RefCell<IpLimiter>,
}

impl Authenticator {
    pub fn new(config: Rc<Config>, memory: MemoryAccount) -> Self {
        Self {
            hasher: TokenHasher::new(&config),
            sources: IdentitySources::new(config.clone(), memory),
            cache: RefCell::default(),
            shared_cache: SharedCache::new(&config),
            lookups: SingleFlight::default(),
            ip_limiter: RefCell::default(),
            config,
        }
    }

    pub async fn authenticate(
        self: &Rc<Self>,
        runtime: &impl WorkerRuntime,
        headers: &Headers,
        client: &ClientInfo,
    ) -> Result<AuthenticatedCaller, GatewayError> {
        if let Some(identity) = self.sources.call_identify(runtime).await {
            let token = Rc::new(Token::without_credential(&self.config.policy.identity, headers));
            return Ok(AuthenticatedCaller { identity: Rc::new(identity?), token, hash: None });
        }
        let token = Rc::new(Token::read(&self.config.policy.identity, headers)?);
        let hash = self.hasher.hash_token(&token);
        let identity = self.resolve(runtime, &token, hash, client, Freshness::Forwarding).await?;
        let caller = AuthenticatedCaller { identity, token, hash: Some(hash) };
        self.refresh_if_due(runtime, &caller, client);
        Ok(caller)
    }

    /// Repeats a lookup shortly before its result expires, so that a busy caller never waits for one.
    fn refresh_if_due(
        self: &Rc<Self>,
        runtime: &impl WorkerRuntime,
        caller: &AuthenticatedCaller,
        client: &ClientInfo,
    ) {
        let Some(hash) = caller.hash else { return };
        let (now, freshness) = (runtime.now(), Freshness::Refresh);
        let is_due = self.cache.borrow_mut().get(&hash, self.get_max_age(freshness), now).is_none()
            && self.cache.borrow().was_confirmed(&hash)
            && !self.lookups.is_running(&(hash, freshness), now)
            && self.sources.get_validation(&caller.token) == Validation::Lookup;
        if is_due {
            let (authenticator, task_runtime) = (self.clone(), runtime.clone());
            let (token, client) = (caller.token.clone(), client.clone());
            // A failure is cached, and reaches the caller once its identity has expired.
            runtime.spawn(async move {
                let _ =
                    authenticator.resolve(&task_runtime, &token, hash, &client, freshness).await;
            });
        }
    }

    fn get_max_age(&self, freshness: Freshness) -> Duration {
        let timing = &self.config.policy.timing;
        match freshness {
            Freshness::Forwarding => timing.identity_ttl,
            Freshness::Refresh => timing.identity_ttl * 5 / 6,
            Freshness::Replay => timing.max_replay_identity_age,
        }
    }

    pub async fn confirm_for_replay(
        &self,
        runtime: &impl WorkerRuntime,
        caller: &AuthenticatedCaller,
        client: &ClientInfo,
    ) -> Result<(), GatewayError> {
        let Some(hash) = caller.hash else { return Ok(()) };
        let current = self.resolve(runtime, &caller.token, hash, client, Freshness::Replay).await?;
        let admitted = &caller.identity;
        let is_same = current.key_id == admitted.key_id
            && current.store_id == admitted.store_id
            && current.install_id == admitted.install_id;
        if !is_same {
            return Err(ErrorKind::Lookup.with_message("the token's identity changed").into());
        }
        Ok(())
    }

    /// Whether a lookup that starts now rejects the caller's credential. One that fails does not.
    pub async fn is_credential_rejected(
        &self,
        runtime: &impl WorkerRuntime,
        caller: &AuthenticatedCaller,
        client: &ClientInfo,
    ) -> bool {
        let Some(hash) = caller.hash else { return false };
        let cached_failure = self.cache.borrow_mut().get_failure(&hash, runtime.now());
        let failure = match cached_failure {
            None => self.query_source(runtime, &caller.token, hash, client).await.err(),
            cached_failure => cached_failure,
        };
        failure.is_some_and(|failure| failure.is_credential_rejection())
    }

    /// Whether only the origin's response to a forwarded request shows that the token is invalid.
    pub fn is_validated_by_forwarding(&self, caller: &AuthenticatedCaller) -> bool {
        self.sources.get_validation(&caller.token) == Validation::Forwarding
    }

    /// For a 401 to a forwarded request. The next lookup decides whether the token is invalid.
    pub async fn handle_unauthorized_response(
        &self,
        runtime: &impl WorkerRuntime,
        caller: &AuthenticatedCaller,
        client: &ClientInfo,
    ) {
        let Some(hash) = caller.hash else { return };
        if self.is_validated_by_forwarding(caller) {
            self.ip_limiter.borrow_mut().count_rejected_token(client, runtime.now());
        }
        self.evict_identity(runtime, hash).await;
    }

    /// Counts a request that has no valid credential against its IP address.
    pub fn admit_anonymous(
        &self,
        runtime: &impl WorkerRuntime,
        client: &ClientInfo,
        limit: u64,
    ) -> Result<(), Rejection> {
        let window = self.config.policy.limits.default_window;
        self.ip_limiter.borrow_mut().admit_anonymous(client, limit, window, runtime.now())
    }

    async fn resolve(
        &self,
        runtime: &impl WorkerRuntime,
        token: &Token,
        hash: TokenHash,
        client: &ClientInfo,
        freshness: Freshness,
    ) -> Resolution {
        let (now, timing) = (runtime.now(), &self.config.policy.timing);
        let max_age = self.get_max_age(freshness);
        let cached = if freshness == Freshness::Replay {
            self.cache.borrow_mut().get_local(&hash, max_age, now)
        } else {
            self.cache.borrow_mut().get(&hash, max_age, now)
        };
        if let Some(cached) = cached {
            return Ok(cached.identity);
        }
        if let Some(failure) = self.cache.borrow_mut().get_failure(&hash, now) {
            return Err(failure);
        }
        let timeout = timing.lookup_timeout + 3 * shared_cache::TIMEOUT;
        let lookup = self.resolve_uncached(runtime, token, hash, client, freshness);
        let resolution =
            Box::pin(self.lookups.run(runtime, (hash, freshness), timeout, lookup)).await;
        resolution.unwrap_or_else(|| {
            Err(ErrorKind::Lookup.with_message("a shared lookup was lost").into())
        })
    }

    async fn resolve_uncached(
        &self,
        runtime: &impl WorkerRuntime,
        token: &Token,
        hash: TokenHash,
        client: &ClientInfo,
        freshness: Freshness,
    ) -> Resolution {
        let validation = self.sources.get_validation(token);
        if validation == Validation::Local {
            return self.query_source(runtime, token, hash, client).await;
        }
        let policy = &self.config.policy;
        let mut was_confirmed = self.cache.borrow().was_confirmed(&hash);
        if validation == Validation::Lookup
            && freshness != Freshness::Replay
            && let Some(shared) = self.shared_cache.get(runtime, hash).await
        {
            was_confirmed = true;
            let now = runtime.now();
            if shared.is_fresh(self.get_max_age(freshness), now)
                && self.cache.borrow_mut().insert_shared(hash, shared.clone(), now)
            {
                return Ok(shared.identity);
            }
        }
        if !was_confirmed {
            self.ip_limiter.borrow_mut().admit_lookup(client, &policy.guard, runtime.now())?;
        }
        self.query_source(runtime, token, hash, client).await
    }

    /// Asks the token's source, and caches the result.
    async fn query_source(
        &self,
        runtime: &impl WorkerRuntime,
        token: &Token,
        hash: TokenHash,
        client: &ClientInfo,
    ) -> Resolution {
        let confirmed_at = runtime.now();
        match self.sources.identify(runtime, token, client).await {
            Ok((identity, expires_at)) => {
                let cached =
                    CachedIdentity { identity: Rc::new(identity), confirmed_at, expires_at };
                let is_current =
                    self.cache.borrow_mut().insert(hash, cached.clone(), runtime.now());
                if is_current && self.sources.get_validation(token) == Validation::Lookup {
                    self.shared_cache.put(runtime, hash, &cached);
                }
                Ok(cached.identity)
            }
            Err(failure) => {
                self.record_failure(runtime, hash, client, &failure).await;
                Err(failure)
            }
        }
    }

    async fn record_failure(
        &self,
        runtime: &impl WorkerRuntime,
        hash: TokenHash,
        client: &ClientInfo,
        failure: &GatewayError,
    ) {
        let (status, now) = (failure.status(), runtime.now());
        let ttl = if status.is_client_error() {
            self.config.policy.timing.rejection_ttl
        } else {
            FAILURE_TTL
        };
        self.cache.borrow_mut().insert_failure(hash, failure.clone(), now..now + ttl);
        if failure.is_credential_rejection() {
            self.ip_limiter.borrow_mut().count_rejected_token(client, now);
        }
        if status == StatusCode::UNAUTHORIZED {
            self.evict_identity(runtime, hash).await;
        }
    }

    async fn evict_identity(&self, runtime: &impl WorkerRuntime, hash: TokenHash) {
        self.cache.borrow_mut().evict(hash, runtime.now());
        self.shared_cache.delete(runtime, hash).await;
    }
}
