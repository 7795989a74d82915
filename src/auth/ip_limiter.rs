//! The two approximate limits by IP address. Each isolate counts for itself.

use std::{
    net::{IpAddr, Ipv6Addr},
    num::NonZeroUsize,
};

use lru::LruCache;

use crate::{
    config::LookupThrottle, forwarding::ClientInfo, rate_limit::Window, rejection::Rejection,
    time::Timestamp,
};

const CAPACITY: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();

/// Requests without an address share the key `None`.
pub struct IpLimiter(LruCache<Option<IpAddr>, NetworkCounts>);

#[derive(Default)]
struct NetworkCounts {
    anonymous_requests: WindowCount,
    rejected_tokens: WindowCount,
    lookups: WindowCount,
}

#[derive(Default)]
struct WindowCount {
    ends_at: Timestamp,
    count: u64,
}

impl WindowCount {
    /// Returns the new count of the window that contains `now`.
    fn add(&mut self, amount: u64, window: Window, now: Timestamp) -> u64 {
        let ends_at = window.get_bounds(now).end;
        if ends_at != self.ends_at {
            *self = Self { ends_at, count: 0 };
        }
        self.count += amount;
        self.count
    }

    fn admit(
        &mut self,
        limit: u64,
        window: Window,
        now: Timestamp,
        message: &str,
    ) -> Result<(), Rejection> {
        if self.add(1, window, now) > limit {
            return Err(Rejection::RateLimited {
                message: message.into(),
                retry_after: self.ends_at - now,
            });
        }
        Ok(())
    }
}

impl Default for IpLimiter {
    fn default() -> Self {
        Self(LruCache::sparse(CAPACITY))
    }
}

impl IpLimiter {
    pub fn admit_anonymous(
        &mut self,
        client: &ClientInfo,
        limit: u64,
        window: Window,
        now: Timestamp,
    ) -> Result<(), Rejection> {
        let message = "Too many requests without a token from this address";
        self.get_counts(client).anonymous_requests.admit(limit, window, now, message)
    }

    /// For a token that was never confirmed.
    pub fn admit_lookup(
        &mut self,
        client: &ClientInfo,
        guard: &LookupThrottle,
        now: Timestamp,
    ) -> Result<(), Rejection> {
        let counts = self.get_counts(client);
        if counts.rejected_tokens.add(0, Window::MINUTE, now) < guard.rejected_tokens_per_minute {
            return Ok(());
        }
        let message = "Too many invalid tokens from this address";
        counts.lookups.admit(guard.lookups_per_second, Window::Seconds(1), now, message)
    }

    pub fn count_rejected_token(&mut self, client: &ClientInfo, now: Timestamp) {
        self.get_counts(client).rejected_tokens.add(1, Window::MINUTE, now);
    }

    fn get_counts(&mut self, client: &ClientInfo) -> &mut NetworkCounts {
        self.0.get_or_insert_mut(parse_network(client), NetworkCounts::default)
    }
}

/// The client's IPv4 address, or its IPv6 /64, all of which one subscriber holds.
pub fn parse_network(client: &ClientInfo) -> Option<IpAddr> {
    Some(match client.ip_address.as_ref()?.parse::<IpAddr>().ok()?.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    })
}
