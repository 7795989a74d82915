//! Limits as data.
//!
//! The policy compiles to a list of [`Rule`]s. For one request, each matching rule yields
//! [`Check`]s. The Store object evaluates those against its [`Counter`]s and returns a
//! [`LimitDecision`]. The objects therefore hold counts but no policy.

mod activity;
mod check;
mod counter;
mod decision;
mod evaluation;
mod headers;
mod lease;
mod overrides;
mod recent_count;
mod rule;
mod slot_set;
mod token_bucket;
mod window;
mod window_counter;

pub use activity::{Activity, RejectionCount, TrafficBucket};
pub use check::{Check, Meter, Stage};
pub use counter::Counter;
pub use decision::{Denial, DenialReason, LimitDecision, WindowUsage};
pub use evaluation::{CheckedCounter, evaluate_checks, preallocate};
pub use headers::{LIMIT_HEADERS, add_limit_headers};
pub use lease::{
    LEASE_DURATION, LEASE_RETURN_TIMEOUT, Lease, LeaseReport, LeasedCounter, MIN_LEASE_SIZE,
    count_grant, get_max_grant,
};
pub use overrides::{BLOCKED_FIELD, MAX_LAYERS, OverrideLayer, OverrideValue, Overrides};
pub use recent_count::RecentCount;
pub use rule::{Dimension, PlanLimits, Rule, RuleInput, RuleSource};
pub use slot_set::{Slot, SlotSet};
pub use window::Window;
pub use window_counter::WindowCounter;
