//! The issuer's public keys: fetched on demand, cached, and fetched again at a bounded rate.

use std::{cell::RefCell, rc::Rc};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    origin_lookup::{buffer_response, build_lookup_request},
    single_flight::SingleFlight,
};
use crate::{
    body::MemoryAccount,
    config::Config,
    error::{Error, ErrorKind, Result},
    forwarding::ClientInfo,
    http::{Url, strip_path_prefix},
    platform::{Response, WorkerRuntime},
    time::{Duration, MINUTE, SECOND, Timestamp},
};

/// How long a key that the issuer has withdrawn may stay in use.
const KEY_SET_TTL: Duration = Duration::from_mins(10);

/// The shortest time between two fetches for an unknown key.
const REFETCH_INTERVAL: Duration = Duration::from_secs(5);

/// A JSON Web Key. It serializes to the members that WebCrypto needs.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Jwk {
    pub kty: String,
    #[serde(skip_serializing)]
    pub kid: Option<String>,
    #[serde(skip_serializing)]
    pub alg: Option<String>,
    #[serde(skip_serializing, rename = "use")]
    pub usage: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub crv: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub n: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    e: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    x: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    y: Option<String>,
    /// A shared secret. One that a key set publishes is never read.
    #[serde(skip_serializing_if = "Option::is_none", skip_deserializing)]
    k: Option<String>,
}

impl Jwk {
    pub fn from_secret(base64url_secret: String) -> Self {
        Self { kty: "oct".into(), k: Some(base64url_secret), ..Self::default() }
    }
}

#[derive(Default)]
pub struct KeySetCache {
    state: RefCell<State>,
    fetches: SingleFlight<(), Result<()>>,
}

#[derive(Default)]
struct State {
    keys: Rc<[Jwk]>,
    /// When to fetch again, even though the keys that tokens name are known.
    refresh_at: Timestamp,
    /// No unknown key causes a fetch before then.
    refetch_at: Timestamp,
    last_error: Option<Error>,
}

pub struct KeySetLocation<'a> {
    pub url: &'a str,
    pub config: &'a Config,
    pub client: &'a ClientInfo,
    pub memory: &'a MemoryAccount,
}

impl KeySetCache {
    /// The keys for which `is_candidate` holds. It fails only if there are none and the key set
    /// could not be fetched, so cached keys outlast an outage.
    pub async fn find_keys(
        &self,
        runtime: &impl WorkerRuntime,
        location: KeySetLocation<'_>,
        is_candidate: impl Fn(&Jwk) -> bool,
    ) -> Result<Vec<Jwk>> {
        let should_fetch = {
            let state = self.state.borrow();
            let is_known = state.keys.iter().any(&is_candidate);
            runtime.now() >= if is_known { state.refresh_at } else { state.refetch_at }
        };
        if should_fetch {
            let fetch = self.refresh(runtime, &location);
            let timeout = 2 * location.config.policy.timing.lookup_timeout + SECOND;
            let result = self.fetches.run(runtime, (), timeout, fetch).await;
            let lost = || Err(ErrorKind::Lookup.with_message("a shared JWKS fetch was lost"));
            self.state.borrow_mut().last_error = result.unwrap_or_else(lost).err();
        }
        let state = self.state.borrow();
        let keys: Vec<_> = state.keys.iter().filter(|key| is_candidate(key)).cloned().collect();
        match &state.last_error {
            Some(error) if keys.is_empty() => Err(error.clone()),
            _ => Ok(keys),
        }
    }

    async fn refresh(
        &self,
        runtime: &impl WorkerRuntime,
        location: &KeySetLocation<'_>,
    ) -> Result<()> {
        let result = location.fetch_keys(runtime).await;
        let (mut state, now) = (self.state.borrow_mut(), runtime.now());
        match result {
            Ok(keys) => {
                // The first fetch is not for an unknown key, so it does not delay one that is.
                let is_first = state.refresh_at == Timestamp::EPOCH;
                state.refetch_at = if is_first { now } else { now + REFETCH_INTERVAL };
                (state.keys, state.refresh_at) = (keys, now + KEY_SET_TTL);
                Ok(())
            }
            Err(error) => {
                state.refetch_at =
                    now + if state.keys.is_empty() { SECOND } else { REFETCH_INTERVAL };
                state.refresh_at = state.refresh_at.max(now + MINUTE);
                runtime.log_error(&error);
                Err(error)
            }
        }
    }
}

impl KeySetLocation<'_> {
    /// Fails unless the key set can be fetched now, and has a key.
    pub async fn check_keys(&self, runtime: &impl WorkerRuntime) -> Result<()> {
        if self.fetch_keys(runtime).await?.is_empty() {
            return Err(ErrorKind::Lookup.with_message("the JWKS has no key"));
        }
        Ok(())
    }

    /// A fetch of the Worker's own zone skips Workers or fails, so the origin is asked first for a
    /// key set that it may serve.
    async fn fetch_keys(&self, runtime: &impl WorkerRuntime) -> Result<Rc<[Jwk]>> {
        let mut origin_failure = String::new();
        if let Some(path) = self.find_origin_path() {
            let request = build_lookup_request(self.config, &path, self.client);
            match self.read_keys(runtime, runtime.fetch_origin(request)).await {
                Ok(keys) => return Ok(keys),
                Err(error) => {
                    origin_failure = format!(" from the origin ({error}), nor from its URL")
                }
            }
        }
        let result = self.read_keys(runtime, runtime.fetch_public(self.url)).await;
        result.map_err(|error| {
            error.context(&format!("the JWKS could not be fetched{origin_failure}"))
        })
    }

    /// The key set's path and query at the origin, if its host is the gateway's or the origin's.
    fn find_origin_path(&self) -> Option<String> {
        let (url, policy) = (Url::split(self.url)?, &self.config.policy);
        if !url.host.eq_ignore_ascii_case(&self.client.host) {
            let origin = self.config.origin.as_ref().filter(|origin| origin.is_host_of(&url))?;
            return Some([strip_path_prefix(&origin.path, url.path)?, url.query].concat());
        }
        Some(match policy.find_address(&url).filter(|_| !self.config.has_app()) {
            Some((_, path)) => [&policy.origin_prefix, path, url.query].concat(),
            None => [url.path, url.query].concat(),
        })
    }

    async fn read_keys<R: WorkerRuntime>(
        &self,
        runtime: &R,
        fetch: impl Future<Output = Result<Response<R>>>,
    ) -> Result<Rc<[Jwk]>> {
        #[derive(Deserialize)]
        struct KeySet {
            keys: Vec<Value>,
        }
        let timeout = self.config.policy.timing.lookup_timeout;
        let response = buffer_response(runtime, self.memory, timeout, fetch).await?;
        if !response.status.is_success() {
            return Err(
                ErrorKind::Lookup.with_message(format!("status {}", response.status.as_u16()))
            );
        }
        let key_set: KeySet = serde_json::from_slice(&response.body)
            .map_err(|_| ErrorKind::Lookup.with_message("the response is not a JSON key set"))?;
        // A key of an unknown kind must not make the others unusable.
        Ok(key_set.keys.iter().filter_map(|key| Jwk::deserialize(key).ok()).collect())
    }
}
