//! The identities that the isolates of one Cloudflare location share.

use super::{identity_cache::CachedIdentity, token::TokenHash};
use crate::{
    config::Config,
    platform::WorkerRuntime,
    time::{Duration, SECOND},
};

/// The cache only saves a lookup, so it is not waited for long.
pub const TIMEOUT: Duration = SECOND;

pub struct SharedCache {
    /// Only a name: nothing is fetched from it. It ends in the version of what is cached.
    ///
    /// An app has no URL that would keep its identities apart from those of another Worker in the
    /// zone, so they are not shared.
    url_prefix: Option<String>,
    ttl: Duration,
}

impl SharedCache {
    pub fn new(config: &Config) -> Self {
        let url_prefix =
            config.origin.as_ref().map(|origin| format!("{}/_gateway/identities/2/", origin.base));
        Self { url_prefix, ttl: config.policy.timing.identity_ttl }
    }

    pub async fn get(
        &self,
        runtime: &impl WorkerRuntime,
        hash: TokenHash,
    ) -> Option<CachedIdentity> {
        let json = runtime.with_timeout(TIMEOUT, runtime.cache_get(&self.get_url(hash)?)).await??;
        serde_json::from_str(&json).ok()
    }

    /// Writes in the background.
    pub fn put(&self, runtime: &impl WorkerRuntime, hash: TokenHash, cached: &CachedIdentity) {
        let Some(url) = self.get_url(hash) else { return };
        let Ok(json) = serde_json::to_string(cached) else { return };
        let (task_runtime, ttl) = (runtime.clone(), self.ttl);
        runtime.spawn(async move {
            task_runtime.with_timeout(TIMEOUT, task_runtime.cache_put(&url, &json, ttl)).await;
        });
    }

    pub async fn delete(&self, runtime: &impl WorkerRuntime, hash: TokenHash) {
        let Some(url) = self.get_url(hash) else { return };
        runtime.with_timeout(TIMEOUT, runtime.cache_delete(&url)).await;
    }

    fn get_url(&self, hash: TokenHash) -> Option<String> {
        Some([self.url_prefix.as_deref()?, &hex::encode(hash.0)].concat())
    }
}
