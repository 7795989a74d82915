//! What an isolate remembers of tokens.

use std::{num::NonZeroUsize, ops::Range, rc::Rc};

use lru::LruCache;
use serde::{Deserialize, Serialize};

use super::token::TokenHash;
use crate::{
    gateway_error::GatewayError,
    identity::Identity,
    time::{Duration, Timestamp},
};

const CAPACITY: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
const MAX_FAILURE_BYTES: usize = 4 << 20;

/// Concurrent requests see slightly different times. A larger decrease is a clock step.
const CLOCK_JITTER: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CachedIdentity {
    pub identity: Rc<Identity>,
    /// When the lookup started, so that its age is never understated.
    pub confirmed_at: Timestamp,
    /// When the token itself expires.
    pub expires_at: Timestamp,
}

impl CachedIdentity {
    pub fn is_fresh(&self, max_age: Duration, now: Timestamp) -> bool {
        (self.confirmed_at - CLOCK_JITTER..self.expires_at.min(self.confirmed_at + max_age))
            .contains(&now)
    }
}

/// Valid and invalid tokens are held apart, so that a flood of invalid ones evicts no valid one.
pub struct IdentityCache {
    /// Each with the `clock_epoch` in which this isolate confirmed it, if it did. A stale entry
    /// stays, to show the IP limiter that the token was once confirmed.
    identities: LruCache<TokenHash, (CachedIdentity, Option<u32>)>,
    failures: LruCache<TokenHash, (GatewayError, Range<Timestamp>)>,
    failure_bytes: usize,
    /// When each token last got a 401.
    evictions: LruCache<TokenHash, Timestamp>,
    /// The number of times that the clock has stepped back. Ages do not compare across a step.
    clock_epoch: u32,
    last_seen_time: Timestamp,
}

impl Default for IdentityCache {
    fn default() -> Self {
        Self {
            identities: LruCache::sparse(CAPACITY),
            failures: LruCache::sparse(CAPACITY),
            failure_bytes: 0,
            evictions: LruCache::sparse(CAPACITY),
            clock_epoch: 0,
            last_seen_time: Timestamp::EPOCH,
        }
    }
}

impl IdentityCache {
    pub fn get(
        &mut self,
        hash: &TokenHash,
        max_age: Duration,
        now: Timestamp,
    ) -> Option<CachedIdentity> {
        self.observe_clock(now);
        let (cached, _) = self.identities.get(hash)?;
        cached.is_fresh(max_age, now).then(|| cached.clone())
    }

    /// Like [`Self::get`], for an identity whose age this isolate's own clock has measured.
    pub fn get_local(
        &mut self,
        hash: &TokenHash,
        max_age: Duration,
        now: Timestamp,
    ) -> Option<CachedIdentity> {
        let cached = self.get(hash, max_age, now)?;
        let (_, clock_epoch) = self.identities.peek(hash)?;
        (*clock_epoch == Some(self.clock_epoch)).then_some(cached)
    }

    pub fn was_confirmed(&self, hash: &TokenHash) -> bool {
        self.identities.contains(hash)
    }

    /// Returns false, and stores nothing, if the token got a 401 after it was confirmed.
    pub fn insert(&mut self, hash: TokenHash, cached: CachedIdentity, now: Timestamp) -> bool {
        self.observe_clock(now);
        self.insert_entry(hash, cached, Some(self.clock_epoch), now)
    }

    /// Like [`Self::insert`], for an identity that another isolate confirmed.
    pub fn insert_shared(
        &mut self,
        hash: TokenHash,
        cached: CachedIdentity,
        now: Timestamp,
    ) -> bool {
        self.insert_entry(hash, cached, None, now)
    }

    fn insert_entry(
        &mut self,
        hash: TokenHash,
        cached: CachedIdentity,
        clock_epoch: Option<u32>,
        now: Timestamp,
    ) -> bool {
        let is_evicted =
            self.evictions.peek(&hash).is_some_and(|at| (cached.confirmed_at..=now).contains(at));
        if !is_evicted {
            self.identities.put(hash, (cached, clock_epoch));
        }
        !is_evicted
    }

    pub fn evict(&mut self, hash: TokenHash, now: Timestamp) {
        self.identities.pop(&hash);
        self.evictions.put(hash, now);
    }

    pub fn get_failure(&mut self, hash: &TokenHash, now: Timestamp) -> Option<GatewayError> {
        let (failure, validity) = self.failures.get(hash)?;
        validity.contains(&now).then(|| failure.clone())
    }

    pub fn insert_failure(
        &mut self,
        hash: TokenHash,
        failure: GatewayError,
        validity: Range<Timestamp>,
    ) {
        self.failure_bytes += get_buffered_bytes(&failure);
        if let Some((_, (replaced, _))) = self.failures.push(hash, (failure, validity)) {
            self.failure_bytes -= get_buffered_bytes(&replaced);
        }
        while self.failure_bytes > MAX_FAILURE_BYTES
            && let Some((_, (evicted, _))) = self.failures.pop_lru()
        {
            self.failure_bytes -= get_buffered_bytes(&evicted);
        }
    }

    fn observe_clock(&mut self, now: Timestamp) {
        if now + CLOCK_JITTER < self.last_seen_time {
            self.clock_epoch = self.clock_epoch.wrapping_add(1);
        }
        self.last_seen_time = now;
    }
}

fn get_buffered_bytes(failure: &GatewayError) -> usize {
    match failure {
        GatewayError::SourceResponse(response) => response.headers.len() + response.body.len(),
        GatewayError::Rejected(_) | GatewayError::Failed(_) => 0,
    }
}
