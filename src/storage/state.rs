//! Each object's row of state.
//!
//! Any change to a type that is reachable from here needs a new version in `versions`.

use serde::{Deserialize, Serialize};

use super::{AlarmSchedule, EntryMap, Outbox, RecordSweep, entry_map::Entry};
use crate::{
    rate_limit::{Activity, Counter, Lease, OverrideValue, Overrides},
    time::Timestamp,
};

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StoreState {
    /// By [`Check::get_counter_key`](crate::rate_limit::Check::get_counter_key).
    pub counters: EntryMap<Counter>,
    /// By [`CallerName`](crate::identity::CallerName).
    pub callers: EntryMap<CallerState>,
    pub overrides: Overrides,
    pub leases: Vec<Lease>,
    pub activity: Activity,
    /// That of the latest caller. A store learns it only from its callers.
    pub billing_day: Option<u8>,
    pub outbox: Outbox,
    pub cleaned_at: Timestamp,
    pub alarm: AlarmSchedule,
}

/// What a store keeps of one install or merchant key, beside its counters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallerState {
    pub overrides: Overrides,
    /// Its Install object may have records until then.
    pub active_until: Timestamp,
    /// Whether a [`MigratedInstall`] has been applied.
    pub is_migrated: bool,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct InstallState {
    /// Set while the tables of records exist.
    pub sweep: Option<RecordSweep>,
    /// Set until the Store object has imported it.
    pub migrated: Option<MigratedInstall>,
    pub alarm: AlarmSchedule,
}

/// The count and the override that an Install object held in version 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MigratedInstall {
    pub rule: String,
    pub used: u64,
    pub window_ends_at: Timestamp,
    pub limit_override: Option<OverrideValue>,
}

impl Entry for Counter {
    const TABLE: &str = "counters";
    const MAX_INLINE_COUNT: usize = 128;

    fn expires_at(&self) -> Timestamp {
        Counter::expires_at(self)
    }

    fn prepare_for_eviction(&mut self) {
        self.release_preallocation();
    }
}

impl Entry for CallerState {
    const TABLE: &str = "callers";
    const MAX_INLINE_COUNT: usize = 32;

    fn expires_at(&self) -> Timestamp {
        self.active_until.max(self.overrides.expires_at())
    }
}
