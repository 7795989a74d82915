//! What the objects store, and how: one row of state each, and SQLite tables beside it.

mod alarm;
mod directory;
mod encoding;
mod entry_map;
mod publication;
mod records;
mod sql;
mod state;
mod v1;
mod versions;

pub use alarm::{AlarmSchedule, CLEANUP_INTERVAL};
pub use directory::{
    DirectoryTables, OverridesEntry, Page, PageRequest, StoreMonth, StoreSummary, StoreUsage,
    UsageTotals,
};
pub use entry_map::EntryMap;
pub use publication::{AuditEntry, AuditedChange, EditAuthor, Outbox};
pub use records::{RecordSweep, RecordTable};
pub use state::{CallerState, InstallState, MigratedInstall, StoreState};
pub use versions::{STATE_VERSION, VersionedState};
