//! The state behind a check: a window's count, a token bucket or a set of slots.
//!
//! It is stored. Changing it needs a new version in `storage::versions`.

use serde::{Deserialize, Serialize};

use super::{Meter, Slot, SlotSet, Window, WindowCounter, token_bucket::TokenBucket};
use crate::time::Timestamp;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Counter {
    Window(WindowCounter),
    TokenBucket(TokenBucket),
    Slots(SlotSet),
}

impl Counter {
    pub fn new(meter: Meter) -> Self {
        match meter {
            Meter::Window(_) | Meter::Partitions(_) | Meter::Usage(_) => {
                Self::Window(WindowCounter::default())
            }
            Meter::TokenBucket { .. } => Self::TokenBucket(TokenBucket::default()),
            Meter::Slots | Meter::PendingCosts => Self::Slots(SlotSet::default()),
        }
    }

    /// Applies the time that has passed: starts a new window, refills, or drops expired slots.
    pub fn advance(&mut self, meter: Meter, limit: Option<u64>, now: Timestamp) {
        let window = meter.window().unwrap_or(Window::MINUTE);
        match self {
            Self::Window(counter) if matches!(meter, Meter::Usage(_)) => {
                counter.advance_usage_total(window, now)
            }
            Self::Window(counter) => counter.advance(window, now),
            Self::TokenBucket(bucket) => bucket.refill(window, limit.unwrap_or(u64::MAX), now),
            Self::Slots(slots) => slots.remove_expired(now),
        }
    }

    pub fn used(&self) -> u64 {
        match self {
            Self::Window(counter) => counter.used(),
            Self::TokenBucket(bucket) => bucket.used(),
            Self::Slots(slots) => slots.0.len() as u64,
        }
    }

    /// Counts `cost`. Returns whether the counter must be committed before the request proceeds.
    pub fn consume(&mut self, cost: u64, slot: Slot) -> bool {
        match self {
            Self::Window(counter) => return counter.consume(cost),
            Self::TokenBucket(bucket) => bucket.add_deficit(cost as f64),
            Self::Slots(slots) => slots.0.push(slot),
        }
        true
    }

    /// Replaces a cost that was counted at `admitted_at` with the one that the origin reported.
    pub fn replace_cost(&mut self, estimate: u64, actual: u64, admitted_at: Timestamp) {
        match self {
            Self::Window(counter) => counter.replace_cost(estimate, actual, admitted_at),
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
            Self::Slots(slots) => slots.expires_at(),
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

    pub fn as_slots_mut(&mut self) -> Option<&mut SlotSet> {
        if let Self::Slots(slots) = self { Some(slots) } else { None }
    }
}
