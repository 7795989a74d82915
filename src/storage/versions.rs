//! Loads and saves a row of state, and migrates one that an earlier release stored.

use serde::{Serialize, de::DeserializeOwned};

use super::{
    CallerState, InstallState, StoreState,
    encoding::{decode_postcard, decode_versioned, encode_versioned},
    entry_map::Entry,
    sql::try_delete_all,
    v1,
};
use crate::{error::Result, platform::ObjectRuntime, rate_limit::Counter};

/// Each earlier version needs a module like `v1`.
pub const STATE_VERSION: u8 = 2;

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
