//! Evaluates a request's checks against their counters.

use super::{Check, Counter, Denial, DenialReason, LimitDecision, Meter, Slot, Stage, WindowUsage};
use crate::time::Timestamp;

/// The most counters that one caller may create for one rule in one window.
const MAX_PARTITIONS_PER_CALLER: u64 = 10_000;

/// Preallocation saves a commit for each request that it covers, and costs a flush.
const MIN_PREALLOCATED_REQUESTS: u64 = 4;

/// A check with a copy of its counter, advanced to the current time.
#[derive(Debug)]
pub struct CheckedCounter {
    pub check: Check,
    pub key: String,
    pub counter: Counter,
    /// The check's limit, or the override that replaces it.
    pub limit: Option<u64>,
    /// The amount that leases may still give back. It is included in the counter's use.
    pub leased: u64,
    /// Whether the evaluation changed `counter`.
    pub is_modified: bool,
    /// Whether that change must be durable before the request proceeds.
    pub needs_commit: bool,
    limit_override: Option<u64>,
    /// Whether `counter` was created, or started a new window, for this request.
    is_new: bool,
    /// Whether the request passes without being counted.
    is_skipped: bool,
}

impl CheckedCounter {
    pub fn new(
        check: Check,
        key: String,
        stored: Option<Counter>,
        limit_override: Option<u64>,
        now: Timestamp,
    ) -> Self {
        let limit = limit_override.or(check.limit);
        // A token bucket that has refilled is still the same counter.
        let is_new = stored.as_ref().is_none_or(|counter| {
            matches!(counter, Counter::Window(_)) && counter.expires_at() <= now
        });
        let mut counter = stored.unwrap_or_else(|| Counter::new(check.meter));
        counter.advance(check.meter, limit, now);
        let (leased, is_modified, needs_commit) = (0, false, false);
        Self {
            check,
            key,
            counter,
            limit,
            leased,
            is_modified,
            needs_commit,
            limit_override,
            is_new,
            is_skipped: false,
        }
    }

    /// The check that bounds the counters of `caller`, if this request would create one more.
    pub fn get_partition_check(&self, caller: &str) -> Option<Check> {
        if !self.check.is_caller_partitioned || !self.is_new {
            return None;
        }
        Some(Check {
            meter: Meter::Partitions(self.check.meter.window()?),
            limit: Some(MAX_PARTITIONS_PER_CALLER),
            cost: 1,
            partition: caller.to_owned(),
            ignores_overrides: true,
            is_caller_partitioned: false,
            ..self.check.clone()
        })
    }

    /// Whether an admitted request may have created no counter, which its cost must not do either.
    pub fn may_be_over_partition_bound(&self) -> bool {
        self.check.is_shadow && self.check.is_caller_partitioned && self.is_new
    }

    /// The most that can be in use. An override that raises a token bucket's rate raises its
    /// capacity in proportion, so that it applies to an empty bucket immediately.
    pub fn capacity(&self) -> Option<u64> {
        let limit = self.limit?;
        let Meter::TokenBucket { burst, .. } = self.check.meter else { return Some(limit) };
        let plan_limit = self.check.limit.unwrap_or(limit).max(1);
        let scaled_burst = (burst.saturating_mul(limit) / plan_limit).max(burst);
        Some(if limit == 0 { 0 } else { scaled_burst })
    }

    pub fn remaining(&self) -> u64 {
        self.capacity().map_or(u64::MAX, |capacity| capacity.saturating_sub(self.counter.used()))
    }

    pub fn is_exceeded(&self) -> bool {
        self.remaining() < self.check.required_capacity()
    }

    /// The most that leases and preallocation together may hold: under a tenth of the lowest limit.
    pub(super) fn max_reserved(&self) -> u64 {
        let Counter::Window(counter) = &self.counter else { return 0 };
        let lowest_limit = self.limit_override.or(counter.lowest_limit);
        lowest_limit.map_or(u64::MAX, |limit| limit.saturating_sub(1) / 10)
    }

    fn consume(&mut self, slot: Slot, now: Timestamp) {
        // Without a limit, or past one in shadow mode, a slot would only grow the list.
        let is_windowed = matches!(self.counter, Counter::Window(_));
        if self.is_skipped || !is_windowed && (self.limit.is_none() || self.is_exceeded()) {
            return;
        }
        self.is_modified = true;
        self.needs_commit = self.counter.consume(self.check.cost, slot);
        if let Some(counter) = self.counter.as_window_mut() {
            counter.recent_use.add(self.check.cost, now);
        }
    }

    fn to_denial(&self) -> Denial {
        let max_used = self.capacity().unwrap_or(0).saturating_sub(self.check.required_capacity());
        let reason = match self.check.meter {
            Meter::Slots | Meter::PendingCosts => DenialReason::Concurrency,
            Meter::Partitions(_) => DenialReason::TooManyPartitions,
            Meter::Window(window) if window.is_month() => DenialReason::Quota,
            _ => DenialReason::Rate,
        };
        Denial {
            name: self.check.name.clone(),
            reason,
            stage: self.check.stage,
            retry_at: self.counter.get_recovery_time(max_used),
            is_cacheable: !self.check.is_billable,
        }
    }

    pub fn to_usage(&self, now: Timestamp) -> Option<WindowUsage> {
        let window = match self.check.meter {
            Meter::Window(window) | Meter::TokenBucket { window, .. } => window,
            _ => return None,
        };
        let limit = self.limit?;
        let bounds = window.get_bounds(now);
        Some(WindowUsage {
            name: self.check.name.clone(),
            limit,
            remaining: self.remaining(),
            window_seconds: (bounds.end - bounds.start).as_secs(),
            resets_at: self.counter.get_recovery_time(0)?,
        })
    }
}

/// Decides on a request, and counts it where its stages say so. `counters` are in stage order.
/// `record_expires_at` is set if the request repeats a write that has a record.
pub fn evaluate_checks(
    counters: &mut [CheckedCounter],
    slot: Slot,
    record_expires_at: Option<Timestamp>,
    now: Timestamp,
) -> LimitDecision {
    let mut decision = LimitDecision { decided_at: now, ..LimitDecision::default() };
    let (mut reached_count, mut is_over_partition_bound) = (0, false);
    for checked in counters.iter_mut() {
        if let Some(denial) = &decision.denial
            && (denial.stage, checked.check.stage) != (Stage::Rule, Stage::Rule)
        {
            break;
        }
        reached_count += 1;
        // A check follows its partition check. Even where that rejects nothing, it bounds storage.
        checked.is_skipped = std::mem::take(&mut is_over_partition_bound);
        if let Some(counter) = checked.counter.as_window_mut() {
            counter.observe_request(checked.check.limit, now);
        }
        if !checked.is_exceeded() {
            continue;
        }
        is_over_partition_bound = matches!(checked.check.meter, Meter::Partitions(_));
        if checked.check.is_shadow {
            decision.shadow_denial.get_or_insert_with(|| checked.check.name.clone());
            continue;
        }
        let denial = checked.to_denial();
        if record_expires_at.is_some_and(|expires_at| denial.outlasts(expires_at)) {
            checked.is_skipped = true;
            decision.waived_rules.push(denial.name);
            continue;
        }
        // Keeps a changed window, and the limit that rejected for the operator to see.
        checked.is_modified = checked.counter.used() > 0;
        if decision.denial.as_ref().is_none_or(|longest| longest.retry_at < denial.retry_at) {
            decision.denial = Some(denial);
        }
    }

    if let Some(denial) = &mut decision.denial {
        // Any other request would get the waived rule's longer wait.
        denial.is_cacheable &= decision.waived_rules.is_empty();
    }
    for checked in counters.iter_mut().take(reached_count) {
        match &mut decision.denial {
            None => checked.consume(slot, now),
            Some(denial) if checked.check.stage.counts_rejection_by(denial.stage) => {
                checked.consume(slot, now);
                denial.is_cacheable = false;
            }
            Some(_) => {}
        }
        decision.usages.extend(checked.to_usage(now));
    }
    decision
}

/// Stores a burst's next requests in advance, so that they need no commit. A crash loses that
/// capacity, so it stays under a tenth of each limit and under each counter's use in the last
/// second. Returns whether anything was preallocated.
pub fn preallocate(counters: &mut [CheckedCounter], now: Timestamp) -> bool {
    let get_max_requests = |checked: &CheckedCounter| {
        let Counter::Window(counter) = &checked.counter else { return 0 };
        let reservable = checked.max_reserved().min(counter.recent_use.get(now));
        let available = if checked.check.is_shadow { u64::MAX } else { checked.remaining() };
        reservable.saturating_sub(checked.leased).min(available) / checked.check.cost.max(1)
    };
    let modified = counters.iter().filter(|checked| checked.is_modified);
    let request_count = modified.map(get_max_requests).min().unwrap_or(0);
    if request_count < MIN_PREALLOCATED_REQUESTS {
        return false;
    }
    for checked in counters.iter_mut().filter(|checked| checked.is_modified) {
        if let Some(counter) = checked.counter.as_window_mut() {
            counter.preallocate(counter.preallocated().max(request_count * checked.check.cost));
        }
    }
    true
}
