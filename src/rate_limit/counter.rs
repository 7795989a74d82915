//! The state behind a check: a window's count, a token bucket or a set of slots.
//!
//! These types are stored. Changing one needs a new version in `storage::state`.

use serde::{Deserialize, Serialize};

use super::{Meter, RecentCount, Window};
use crate::{
    http::RequestId,
    time::{DAY, Duration, MILLISECOND, Timestamp, to_millis},
};

/// A usage total outlives its month by more than a month, so that a changed billing day finds it.
const USAGE_RETENTION: Duration = DAY.saturating_mul(35);

/// Absorbs the rounding of a token bucket's refills.
const TOKEN_EPSILON: f64 = 1e-6;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Counter {
    Window(WindowCounter),
    TokenBucket(TokenBucket),
    Slots(Vec<Slot>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WindowCounter {
    /// `None` until a check has said which window this counts.
    window: Option<Window>,
    pub ends_at: Timestamp,
    expires_at: Timestamp,
    last_request_at: Timestamp,
    /// Includes `preallocated`, so that the stored count is never below the real one.
    count: u64,
    /// The lowest limit that a plan gave this counter in the last window in which it was used.
    pub lowest_limit: Option<u64>,
    /// Stored as used, but still available. Requests that it covers need no commit.
    #[serde(skip)]
    preallocated: u64,
    #[serde(skip)]
    pub(super) recent_use: RecentCount,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TokenBucket {
    /// The tokens taken and not yet refilled. Raising the capacity thus applies immediately.
    deficit: f64,
    updated_at: Timestamp,
    full_at: Timestamp,
    #[serde(skip)]
    millis_per_token: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slot {
    pub owner: RequestId,
    pub expires_at: Timestamp,
}

impl Counter {
    pub fn new(meter: Meter) -> Self {
        match meter {
            Meter::Window(_) | Meter::Partitions(_) | Meter::Usage(_) => {
                Self::Window(WindowCounter::default())
            }
            Meter::TokenBucket { .. } => Self::TokenBucket(TokenBucket::default()),
            Meter::Slots | Meter::PendingCosts => Self::Slots(Vec::new()),
        }
    }

    /// Applies the time that has passed: starts a new window, refills, or drops expired slots.
    pub fn advance(&mut self, meter: Meter, limit: Option<u64>, now: Timestamp) {
        let window = meter.window().unwrap_or(Window::MINUTE);
        match self {
            Self::Window(counter) => {
                let used = counter.used();
                counter.advance(window, now);
                if matches!(meter, Meter::Usage(_)) {
                    // Its key names its month, so a changed billing day must not restart it.
                    counter.count = used + counter.preallocated;
                    counter.expires_at = counter.ends_at + USAGE_RETENTION;
                }
            }
            Self::TokenBucket(bucket) => bucket.refill(window, limit.unwrap_or(u64::MAX), now),
            Self::Slots(slots) => slots.retain(|slot| now < slot.expires_at),
        }
    }

    pub fn used(&self) -> u64 {
        match self {
            Self::Window(counter) => counter.used(),
            Self::TokenBucket(bucket) => (bucket.deficit - TOKEN_EPSILON).ceil().max(0.0) as u64,
            Self::Slots(slots) => slots.len() as u64,
        }
    }

    /// Counts `cost`. Returns whether the counter must be committed before the request proceeds.
    pub fn consume(&mut self, cost: u64, slot: Slot) -> bool {
        match self {
            Self::Window(counter) => return counter.consume(cost),
            Self::TokenBucket(bucket) => bucket.add_deficit(cost as f64),
            Self::Slots(slots) => slots.push(slot),
        }
        true
    }

    /// Replaces a cost that was counted at `admitted_at` with the one that the origin reported.
    pub fn replace_cost(&mut self, estimate: u64, actual: u64, admitted_at: Timestamp) {
        match self {
            Self::Window(counter) => {
                let Some(window) = counter.window else { return };
                if window.get_bounds(admitted_at).end == counter.ends_at {
                    counter
                        .set_used(counter.used().saturating_add(actual).saturating_sub(estimate));
                } else if !window.is_month() {
                    // Otherwise a response that outlasts its window would cost only the estimate.
                    counter.consume(actual.saturating_sub(estimate));
                }
            }
            Self::TokenBucket(bucket) => bucket.add_deficit(actual as f64 - estimate as f64),
            Self::Slots(_) => {}
        }
    }

    /// When the use will have fallen to `max_used`. `None` for slots, which have no schedule.
    pub fn get_recovery_time(&self, max_used: u64) -> Option<Timestamp> {
        match self {
            Self::Window(counter) => Some(counter.ends_at),
            Self::TokenBucket(bucket) => Some(bucket.get_refill_time(max_used as f64)),
            Self::Slots(_) => None,
        }
    }

    /// When this becomes equivalent to a new counter.
    pub fn expires_at(&self) -> Timestamp {
        match self {
            Self::Window(counter) => counter.expires_at,
            Self::TokenBucket(bucket) => bucket.full_at,
            Self::Slots(slots) => {
                slots.iter().map(|slot| slot.expires_at).max().unwrap_or_default()
            }
        }
    }

    /// Makes the count that is stored next exact.
    pub fn release_preallocation(&mut self) {
        if let Self::Window(counter) = self {
            counter.set_used(counter.used());
        }
    }

    pub fn as_window_mut(&mut self) -> Option<&mut WindowCounter> {
        if let Self::Window(counter) = self { Some(counter) } else { None }
    }

    pub fn as_slots_mut(&mut self) -> Option<&mut Vec<Slot>> {
        if let Self::Slots(slots) = self { Some(slots) } else { None }
    }
}

impl WindowCounter {
    /// A count whose window length is unknown. The next check adopts it.
    pub fn from_count(count: u64, ends_at: Timestamp, lowest_limit: Option<u64>) -> Self {
        let last_request_at = ends_at - MILLISECOND;
        Self {
            count,
            ends_at,
            expires_at: ends_at,
            last_request_at,
            lowest_limit,
            ..Self::default()
        }
    }

    /// For a count that is known to have no request from `instant` on.
    pub fn with_requests_before(self, instant: Timestamp) -> Self {
        Self { last_request_at: self.last_request_at.min(instant - MILLISECOND), ..self }
    }

    /// A window never moves back, so a clock that steps back cannot reopen a spent one. If the
    /// policy's window has changed, the count carries over if its last request is in the new one.
    fn advance(&mut self, window: Window, now: Timestamp) {
        if self.window == Some(window) && now < self.ends_at {
            return;
        }
        // A migrated count's last request is an upper bound, which may lie past its window's end.
        *self = self.with_requests_before(self.ends_at);
        let bounds = window.get_bounds(now);
        let overlaps = bounds.start <= self.last_request_at;
        self.set_used(if overlaps { self.used() } else { 0 });
        (self.window, self.ends_at, self.expires_at) = (Some(window), bounds.end, bounds.end);
    }

    /// The limit of the latest callers, or `default` if that was never stored.
    pub fn get_recent_limit(&self, default: Option<u64>) -> Option<u64> {
        self.lowest_limit.or(default.filter(|_| self.window.is_none()))
    }

    pub fn observe_request(&mut self, limit: Option<u64>, now: Timestamp) {
        self.last_request_at = self.last_request_at.max(now);
        let earlier_limit = self.lowest_limit.filter(|_| self.used() > 0);
        self.lowest_limit = earlier_limit.into_iter().chain(limit).min();
    }

    pub fn used(&self) -> u64 {
        self.count - self.preallocated
    }

    pub fn set_used(&mut self, used: u64) {
        (self.count, self.preallocated) = (used, 0);
    }

    pub fn refund(&mut self, amount: u64) {
        self.count -= amount.min(self.used());
    }

    /// Returns whether the preallocation did not cover `cost`.
    pub(super) fn consume(&mut self, cost: u64) -> bool {
        let uncovered = cost.saturating_sub(self.preallocated);
        self.preallocated = self.preallocated.saturating_sub(cost);
        self.count = self.count.saturating_add(uncovered);
        uncovered > 0
    }

    pub(super) fn preallocated(&self) -> u64 {
        self.preallocated
    }

    /// The counter must be committed before another request relies on this.
    pub(super) fn preallocate(&mut self, amount: u64) {
        self.count = self.used().saturating_add(amount);
        self.preallocated = amount;
    }
}

impl TokenBucket {
    fn refill(&mut self, window: Window, tokens_per_window: u64, now: Timestamp) {
        let window_millis = to_millis(window.nominal_length()) as f64;
        self.millis_per_token = window_millis / tokens_per_window.max(1) as f64;
        let elapsed_millis = to_millis(now - self.updated_at) as f64;
        self.updated_at = self.updated_at.max(now);
        self.add_deficit(-elapsed_millis / self.millis_per_token);
    }

    fn add_deficit(&mut self, tokens: f64) {
        self.deficit = (self.deficit + tokens).max(0.0);
        self.full_at = self.get_refill_time(0.0);
    }

    fn get_refill_time(&self, max_deficit: f64) -> Timestamp {
        let missing_tokens = (self.deficit - max_deficit - TOKEN_EPSILON).max(0.0);
        let millis = (missing_tokens * self.millis_per_token).ceil();
        self.updated_at + Duration::from_millis(millis as u64)
    }
}
