//! Each object's row of state: a version byte, then postcard.
//!
//! Postcard names no fields, so any change to a type that is reachable from here needs a new
//! [`STATE_VERSION`], and a module like `v1` that migrates the old one.

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    AlarmSchedule, EntryMap, Outbox, RecordSweep, entry_map::Entry, sql::try_delete_all, v1,
};
use crate::{
    error::{ErrorKind, Result},
    platform::ObjectRuntime,
    rate_limit::{Activity, Counter, Lease, OverrideValue, Overrides},
    time::Timestamp,
};

pub const STATE_VERSION: u8 = 2;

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

pub trait VersionedState: Default + Serialize + DeserializeOwned {
    /// The tables that an object with this state creates.
    const TABLES: &[&str];

    /// Reads the postcard of an earlier version. `None` if `version` is unknown.
    fn migrate(version: u8, postcard: &[u8]) -> Option<Result<Self>>;

    /// Fails on an unknown version, which is then neither read nor overwritten.
    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let migrated =
            bytes.split_first().and_then(|(version, rest)| Self::migrate(*version, rest));
        migrated.unwrap_or_else(|| decode_versioned(STATE_VERSION, bytes))
    }

    fn to_bytes(&self) -> Result<Vec<u8>> {
        encode_versioned(STATE_VERSION, self)
    }

    fn load(runtime: &impl ObjectRuntime) -> Result<Self> {
        runtime.load_state()?.map_or_else(|| Ok(Self::default()), |bytes| Self::from_bytes(&bytes))
    }

    fn save(&self, runtime: &impl ObjectRuntime) -> Result<()> {
        runtime.save_state(&self.to_bytes()?)
    }

    /// Empties the state, and deletes the object's storage unless that holds something else.
    fn delete(&mut self, runtime: &impl ObjectRuntime) -> Result<()> {
        *self = Self::default();
        if try_delete_all(runtime, Self::TABLES)? { Ok(()) } else { self.save(runtime) }
    }
}

impl VersionedState for StoreState {
    const TABLES: &[&str] = &[Counter::TABLE, CallerState::TABLE];

    fn migrate(version: u8, postcard: &[u8]) -> Option<Result<Self>> {
        (version == 1).then(|| decode_postcard(postcard).map(v1::migrate_store))
    }
}

impl VersionedState for InstallState {
    const TABLES: &[&str] = &["records", "parts"];

    fn migrate(version: u8, postcard: &[u8]) -> Option<Result<Self>> {
        (version == 1).then(|| decode_postcard(postcard).map(v1::migrate_install))
    }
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

pub(super) fn encode_versioned(version: u8, value: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(512);
    bytes.push(version);
    postcard::to_extend(value, bytes)
        .map_err(|error| ErrorKind::Format.with_message(format!("cannot encode state: {error}")))
}

pub(super) fn decode_versioned<T: DeserializeOwned>(
    expected_version: u8,
    bytes: &[u8],
) -> Result<T> {
    match bytes.split_first().unwrap_or((&0, &[])) {
        (version, postcard) if *version == expected_version => decode_postcard(postcard),
        (version, _) => Err(ErrorKind::Format.with_message(format!(
            "stored state has version {version}, and this release reads up to version {expected_version}"
        ))),
    }
}

fn decode_postcard<T: DeserializeOwned>(postcard: &[u8]) -> Result<T> {
    match postcard::take_from_bytes(postcard) {
        Ok((value, [])) => Ok(value),
        _ => Err(ErrorKind::Format.with_message("stored state is malformed")),
    }
}
