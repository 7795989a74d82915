//! The count of one fixed window.
//!
//! It is stored. Changing it needs a new version in `storage::versions`.

use serde::{Deserialize, Serialize};

use super::{RecentCount, Window};
use crate::time::{DAY, Duration, MILLISECOND, Timestamp};

/// A usage total outlives its month by more than a month, so that a changed billing day finds it.
const USAGE_RETENTION: Duration = DAY.saturating_mul(35);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WindowCounter {
    /// `None` until a check has said which window this counts.
    window: Option<Window>,
    pub ends_at: Timestamp,
    pub(super) expires_at: Timestamp,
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
    pub(super) fn advance(&mut self, window: Window, now: Timestamp) {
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

    /// A usage total's key names its month, so a changed billing day must not restart it.
    pub(super) fn advance_usage_total(&mut self, window: Window, now: Timestamp) {
        let used = self.used();
        self.advance(window, now);
        self.count = used + self.preallocated;
        self.expires_at = self.ends_at + USAGE_RETENTION;
    }

    pub(super) fn replace_cost(&mut self, estimate: u64, actual: u64, admitted_at: Timestamp) {
        let Some(window) = self.window else { return };
        if window.get_bounds(admitted_at).end == self.ends_at {
            self.set_used(self.used().saturating_add(actual).saturating_sub(estimate));
        } else if !window.is_month() {
            // Otherwise a response that outlasts its window would cost only the estimate.
            self.consume(actual.saturating_sub(estimate));
        }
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
