//! Permits that an isolate takes in advance, as the Store object accounts for them.
//!
//! A lease is counted, and durable, before it is granted, so nothing that is lost afterwards can let
//! a window admit too many. Its holder reports totals, not increments, so a report that is repeated
//! or late changes nothing.
//!
//! [`Lease`] is stored. Changing it needs a new version in `storage::versions`.

use serde::{Deserialize, Serialize};

use super::{Check, CheckedCounter, Counter, Meter};
use crate::{
    http::RequestId,
    identity::CallerName,
    time::{Duration, SECOND, Timestamp},
};

/// How long permits are valid unless their lease is renewed.
pub const LEASE_DURATION: Duration = SECOND;

/// A smaller lease saves nothing over the calls that take and return it.
pub const MIN_LEASE_SIZE: u64 = 2;

/// How long past its expiry the return of a lease is waited for.
pub const LEASE_RETURN_TIMEOUT: Duration = Duration::from_millis(400);

/// How long past its expiry a late return is still refunded.
const LEASE_RETENTION: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    /// The ID of the request that caused it.
    pub id: RequestId,
    pub caller: CallerName,
    pub counters: Vec<LeasedCounter>,
    pub expires_at: Timestamp,
    /// Whether it is a tombstone, or has been waited for in vain.
    pub has_ended: bool,
    granted: u64,
    consumed: u64,
    unbilled: u64,
    /// As last reported. Only a crash unloads an object while a lease is open.
    #[serde(skip)]
    pending: u64,
}

/// One window in which each permit of a lease has been counted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LeasedCounter {
    pub key: String,
    pub window_ends_at: Timestamp,
    cost: u64,
    is_billable: bool,
}

/// What the holder of a lease has done with it since it began.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LeaseReport {
    pub id: RequestId,
    pub consumed: u64,
    /// The consumed permits whose requests were not forwarded, such as replays.
    pub unbilled: u64,
    /// The consumed permits that may yet be added to `unbilled`.
    pub pending: u64,
}

/// The permits that a report gives back, and those that it newly declares consumed.
pub struct LeaseSettlement {
    pub newly_consumed: u64,
    unused: u64,
    unbilled: u64,
}

impl Check {
    /// Slots, token buckets and reported costs depend on more than a count.
    pub fn is_leasable(&self) -> bool {
        matches!(self.meter, Meter::Window(_) | Meter::Usage(_))
    }
}

impl LeasedCounter {
    pub fn from_checked(checked: &CheckedCounter) -> Self {
        Self {
            key: checked.key.clone(),
            window_ends_at: checked.counter.get_recovery_time(0).unwrap_or_default(),
            cost: checked.check.cost,
            is_billable: checked.check.is_billable,
        }
    }

    pub fn get_refund(&self, settlement: &LeaseSettlement) -> u64 {
        let unbilled = if self.is_billable { settlement.unbilled } else { 0 };
        (settlement.unused + unbilled).saturating_mul(self.cost)
    }
}

impl Lease {
    pub fn new(id: RequestId, caller: CallerName, counters: Vec<LeasedCounter>) -> Self {
        let expires_at = Timestamp::EPOCH;
        Self {
            id,
            caller,
            counters,
            expires_at,
            has_ended: false,
            granted: 0,
            consumed: 0,
            unbilled: 0,
            pending: 0,
        }
    }

    pub fn granted(&self) -> u64 {
        self.granted
    }

    /// The permits that may still be unused.
    pub fn outstanding(&self) -> u64 {
        self.granted - self.consumed
    }

    pub fn extend(&mut self, permit_count: u64, expires_at: Timestamp) {
        self.granted += permit_count;
        self.expires_at = self.expires_at.max(expires_at);
    }

    /// If `is_return`, the outstanding permits are given back.
    pub fn apply_report(&mut self, report: LeaseReport, is_return: bool) -> LeaseSettlement {
        let consumed = report.consumed.clamp(self.consumed, self.granted);
        let unbilled = report.unbilled.clamp(self.unbilled, consumed);
        let settlement = LeaseSettlement {
            newly_consumed: consumed - self.consumed,
            unused: if is_return { self.granted - consumed } else { 0 },
            unbilled: unbilled - self.unbilled,
        };
        (self.consumed, self.unbilled) = (consumed, unbilled);
        self.granted -= settlement.unused;
        if report.consumed >= consumed {
            self.pending = report.pending;
        }
        settlement
    }

    /// The part of a counter's use that this lease's outstanding permits account for.
    pub fn get_outstanding_cost(&self, checked: &CheckedCounter) -> u64 {
        self.get_cost(checked, self.outstanding())
    }

    /// The part of a counter's use that this lease may still give back.
    pub fn get_refundable_cost(&self, checked: &CheckedCounter) -> u64 {
        let pending = if checked.check.is_billable { self.pending } else { 0 };
        self.get_cost(checked, self.outstanding() + pending)
    }

    fn get_cost(&self, checked: &CheckedCounter, permit_count: u64) -> u64 {
        let leased = self.counters.iter().find(|leased| leased.key == checked.key);
        let leased = leased
            .filter(|leased| Some(leased.window_ends_at) == checked.counter.get_recovery_time(0));
        leased.map_or(0, |leased| leased.cost.saturating_mul(permit_count))
    }

    /// Whether its holder may still use or return it in time to be worth a wait.
    pub fn is_open(&self, now: Timestamp) -> bool {
        !self.has_ended && now < self.expires_at + LEASE_RETURN_TIMEOUT
    }

    pub fn is_refundable(&self, now: Timestamp) -> bool {
        now < self.expires_at + LEASE_RETENTION
    }
}

/// The most permits that `counters` allow to be added to a lease. With those outstanding they stay
/// under a tenth of each limit, and they take at most half of what is left of it.
pub fn get_max_grant(counters: &[CheckedCounter]) -> u64 {
    let get_max_permits = |checked: &CheckedCounter| {
        // A new partition must first be counted against its caller's bound.
        let is_new_partition = checked.check.is_caller_partitioned && checked.counter.used() == 0;
        if !matches!(checked.counter, Counter::Window(_)) || is_new_partition {
            return 0;
        }
        let amount =
            checked.max_reserved().saturating_sub(checked.leased).min(checked.remaining() / 2);
        amount.checked_div(checked.check.cost).unwrap_or(u64::MAX)
    };
    counters.iter().map(get_max_permits).min().unwrap_or(u64::MAX)
}

/// Counts `permit_count` requests. They replace as much of a preallocation, so that both together
/// stay within recent use.
pub fn count_grant(checked: &mut CheckedCounter, permit_count: u64) {
    let amount = permit_count.saturating_mul(checked.check.cost);
    checked.leased += amount;
    let max_preallocated = checked.max_reserved().saturating_sub(checked.leased);
    if let Some(counter) = checked.counter.as_window_mut() {
        let preallocated = counter.preallocated().saturating_sub(amount).min(max_preallocated);
        counter.set_used(counter.used().saturating_add(amount));
        counter.preallocate(preallocated);
    }
}
