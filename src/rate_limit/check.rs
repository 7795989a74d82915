//! One limit as it applies to one request, in the form in which an object receives it.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::Window;
use crate::time::Timestamp;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Check {
    /// The rule's name.
    pub name: Rc<str>,
    pub meter: Meter,
    pub stage: Stage,
    /// `None` counts without a limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<u64>,
    pub cost: u64,
    /// The origin reports the real cost, which then replaces `cost`.
    #[serde(default, skip_serializing_if = "is_false")]
    pub is_estimate: bool,
    /// Selects one of the rule's counters. Empty if the whole store shares one.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub partition: String,
    /// Counts only a request that is forwarded, so not a replay.
    #[serde(default, skip_serializing_if = "is_false")]
    pub is_billable: bool,
    /// Counts and reports, but does not reject.
    #[serde(default, skip_serializing_if = "is_false")]
    pub is_shadow: bool,
    #[serde(default, skip_serializing_if = "is_false")]
    pub ignores_overrides: bool,
    /// The caller chooses `partition`, so the number of counters that it creates is bounded.
    #[serde(default, skip_serializing_if = "is_false")]
    pub is_caller_partitioned: bool,
}

fn is_false(value: &bool) -> bool {
    !value
}

/// How a check counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Meter {
    Window(Window),
    /// A bucket of capacity `burst`, refilled at the check's limit per `window`.
    TokenBucket {
        window: Window,
        burst: u64,
    },
    /// Concurrent requests.
    Slots,
    /// The counters that one caller creates in a window.
    Partitions(Window),
    /// A month's total, kept for the usage history. It never rejects.
    Usage(Window),
    /// The requests whose real cost the origin has yet to report. It makes a report idempotent.
    PendingCosts,
}

/// A request meets the stages in this order, and stops at the first that rejects it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Stage {
    /// Counts a request that a later stage rejects, too.
    Caller,
    /// Counts a request that only `Forward` rejects, too.
    Store,
    /// All checks are evaluated, and the rejection with the longest wait is reported.
    Rule,
    Forward,
}

impl Stage {
    /// Whether this stage counts a request that `rejecting_stage` rejects.
    pub fn counts_rejection_by(self, rejecting_stage: Self) -> bool {
        match self {
            Self::Caller => rejecting_stage != Self::Caller,
            Self::Store => rejecting_stage == Self::Forward,
            Self::Rule | Self::Forward => false,
        }
    }
}

impl Meter {
    pub fn window(self) -> Option<Window> {
        match self {
            Self::Window(window)
            | Self::TokenBucket { window, .. }
            | Self::Partitions(window)
            | Self::Usage(window) => Some(window),
            Self::Slots | Self::PendingCosts => None,
        }
    }

    /// Whether the request occupies a slot that it must release.
    pub fn takes_slot(self) -> bool {
        matches!(self, Self::Slots | Self::PendingCosts)
    }

    /// The first part of a counter's stored key.
    pub fn key_prefix(self) -> &'static str {
        match self {
            Self::Window(_) => "window:",
            Self::TokenBucket { .. } => "bucket:",
            Self::Slots => "slots:",
            Self::Partitions(_) => "partitions:",
            Self::Usage(_) => "usage:",
            Self::PendingCosts => "pending:",
        }
    }
}

impl Check {
    /// A check that costs 1, has no limit, and is shared by the whole store.
    pub fn new(name: Rc<str>, meter: Meter, stage: Stage) -> Self {
        Self {
            name,
            meter,
            stage,
            limit: None,
            cost: 1,
            is_estimate: false,
            partition: String::new(),
            is_billable: false,
            is_shadow: false,
            ignores_overrides: false,
            is_caller_partitioned: false,
        }
    }

    /// The capacity that the request needs. Even one that is estimated at 0 may cost something.
    pub fn required_capacity(&self) -> u64 {
        self.cost.max(self.is_estimate.into())
    }

    /// The stored key of this check's counter. A usage total is keyed by its month's start.
    pub fn get_counter_key(&self, now: Timestamp) -> String {
        let prefix = self.meter.key_prefix();
        match self.meter {
            Meter::Usage(window) => {
                [prefix, &self.name, ":", &window.get_bounds(now).start.to_year_month()].concat()
            }
            _ => [prefix, &self.name, ":", &self.partition].concat(),
        }
    }
}
