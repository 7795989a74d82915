//! The result of evaluating a request's checks.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::Stage;
use crate::time::{Duration, Timestamp};

/// How late a retry may arrive after the wait that it was given.
const RETRY_MARGIN: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LimitDecision {
    /// One for each limited window or token bucket that the request reached.
    pub usages: Vec<WindowUsage>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub denial: Option<Denial>,
    /// The first rule that would have rejected the request, were it not in shadow mode.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shadow_denial: Option<Rc<str>>,
    /// The full rules that neither rejected nor counted a repeated write. See [`Denial::outlasts`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waived_rules: Vec<Rc<str>>,
    /// By the clock of the object that decided.
    pub decided_at: Timestamp,
    /// How long it has been in a cache.
    #[serde(default, skip_serializing_if = "Duration::is_zero")]
    pub age: Duration,
}

/// A window or token bucket as one request left it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WindowUsage {
    pub name: Rc<str>,
    pub limit: u64,
    pub remaining: u64,
    pub window_seconds: u64,
    pub resets_at: Timestamp,
}

/// The check that rejected a request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Denial {
    pub name: Rc<str>,
    pub reason: DenialReason,
    pub stage: Stage,
    /// `None` if the limit does not recover on a schedule.
    pub retry_at: Option<Timestamp>,
    /// The same checks would count nothing and be rejected again, whether or not they are a replay's.
    pub is_cacheable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum DenialReason {
    Quota,
    Concurrency,
    TooManyPartitions,
    Blocked,
    #[serde(other)]
    Rate,
}

impl Denial {
    /// Whether a client that waits for this limit would find its record expired, and so run its
    /// write again.
    pub fn outlasts(&self, record_expires_at: Timestamp) -> bool {
        self.get_limit_recovery().is_some_and(|at| record_expires_at <= at + RETRY_MARGIN)
    }

    /// A block is not a limit, and is never waived.
    fn get_limit_recovery(&self) -> Option<Timestamp> {
        self.retry_at.filter(|_| self.reason != DenialReason::Blocked)
    }
}

impl LimitDecision {
    /// Whether a limit rejected the request with a wait of more than `duration`.
    pub fn has_wait_over(&self, duration: Duration) -> bool {
        let deadline = self.decided_at + duration;
        self.denial.as_ref().and_then(Denial::get_limit_recovery).is_some_and(|at| deadline < at)
    }

    /// Adds the decision on the checks that the request met next.
    pub fn extend(&mut self, next: Self) {
        self.usages.retain(|usage| !self.waived_rules.contains(&usage.name));
        self.usages.extend(next.usages);
        self.denial = next.denial;
        self.shadow_denial = self.shadow_denial.take().or(next.shadow_denial);
        (self.decided_at, self.age) = (next.decided_at, next.age);
    }
}
