//! The calls that serve the operator, with the type of each response.

use serde::{Deserialize, Serialize};

use super::{CallerAddress, rpc::rpc_methods};
use crate::{
    config::Placement,
    http::RequestId,
    idempotency::{RecordId, RecordKey},
    identity::{CallerName, Id},
    rate_limit::{Activity, Check, OverrideValue, Overrides},
    storage::{
        AuditEntry, AuditedChange, EditAuthor, OverridesEntry, Page, PageRequest, StoreMonth,
        StoreSummary, StoreUsage,
    },
    time::Timestamp,
};

// The Store object.
rpc_methods! {
    InspectStore as "Inspect" -> Option<StoreSnapshot>;
    PrepareAudit as "PrepareAudit" -> ();
    ListCallers as "ListCallers" -> Vec<CallerName>;
}

// The Install object.
rpc_methods! {
    SyncInstall as "Sync" -> ();
    InspectRecord as "InspectRecord" -> Option<RecordSummary>;
    FindRecords as "FindRecords" -> FoundRecords;
    EraseRecords as "EraseRecords" -> ();
}

// A shard of the directory.
rpc_methods! {
    Publication as "Publish" -> ();
    ListStores as "ListStores" -> Page<StoreSummary>;
    ListUsage as "ListUsage" -> Page<StoreUsage>;
    ListMeteredRules as "ListMeteredRules" -> Page<()>;
    ListOverrides as "ListOverrides" -> Page<OverridesEntry>;
    ListAudit as "ListAudit" -> Page<(Id, AuditEntry)>;
}

/// Applies `edit` to the store, or to `caller`, and then reads the counters of `checks`. The
/// response is `None` if the edit's precondition fails.
#[derive(Serialize, Deserialize)]
pub struct InspectStore {
    pub caller: Option<CallerName>,
    pub checks: Vec<Check>,
    /// Whether `checks` have a real caller's limits and billing day. If not, the store's recent
    /// callers supply those.
    pub has_caller_limits: bool,
    pub edit: Option<(StoreEdit, EditAuthor)>,
    pub placement: Placement,
}

#[derive(Serialize, Deserialize)]
pub enum StoreEdit {
    ChangeOverrides(OverridesChange),
    /// Resets each check's counter or, if it has no partition, all of its rule's counters.
    ResetCounters(Vec<Check>),
    SetUsed {
        checks: Vec<Check>,
        used: u64,
    },
    /// Logs a change that was made in an Install object.
    Audit(AuditedChange),
}

#[derive(Serialize, Deserialize)]
pub struct OverridesChange {
    /// By rule name or `BLOCKED_FIELD`. `None` clears one.
    pub values: Vec<(String, Option<OverrideValue>)>,
    /// Whether it also clears each limit that is not in `values`.
    pub is_replacement: bool,
    pub expires_at: Timestamp,
    /// The entity tags of `If-Match`, one of which must be current.
    pub if_match: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
pub struct StoreSnapshot {
    pub now: Timestamp,
    /// One for each check.
    pub counters: Vec<CounterSnapshot>,
    /// The caller's, if one was named.
    pub overrides: Overrides,
    /// Whether the caller or its store is blocked.
    pub is_blocked: bool,
    /// Whether the store remembers a request of the caller, or of anyone if none was named.
    pub is_known: bool,
    pub activity: Activity,
}

#[derive(Serialize, Deserialize)]
pub struct CounterSnapshot {
    pub used: u64,
    pub limit: Option<u64>,
    pub resets_at: Option<Timestamp>,
}

/// Precedes a change in an Install object, and fails if that change could not be logged.
#[derive(Serialize, Deserialize)]
pub struct PrepareAudit {}

/// The installs and merchant keys that may have records, in order.
#[derive(Serialize, Deserialize)]
pub struct ListCallers {
    pub page: PageRequest,
}

/// Hands any migrated counts to the Store object, and drops cached rejections.
#[derive(Serialize, Deserialize)]
pub struct SyncInstall {
    pub address: CallerAddress,
}

/// Returns the record as it was before `edit`.
#[derive(Serialize, Deserialize)]
pub struct InspectRecord {
    pub key: RecordKey,
    pub edit: Option<RecordEdit>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum RecordEdit {
    /// Deletes the record only if its outcome is unknown.
    Release,
    Delete,
}

/// Scans a bounded number of records, starting at `first_id`.
#[derive(Clone, Serialize, Deserialize)]
pub struct FindRecords {
    pub key: Option<String>,
    pub phase: Option<RecordPhase>,
    pub first_id: RecordId,
}

#[derive(Serialize, Deserialize)]
pub struct FoundRecords {
    pub records: Vec<RecordSummary>,
    /// Where to continue, if the scan has not ended.
    pub next_id: Option<RecordId>,
}

#[derive(Serialize, Deserialize)]
pub struct EraseRecords {}

/// A record without its response's headers and body.
#[derive(Serialize, Deserialize)]
pub struct RecordSummary {
    pub key: RecordKey,
    pub phase: RecordPhase,
    pub method: String,
    pub path: String,
    pub status: Option<u16>,
    pub owner: RequestId,
    pub expires_at: Timestamp,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum RecordPhase {
    Running,
    Completed,
    OutcomeUnknown,
}

/// What a store tells the directory. It is safe to repeat.
#[derive(Serialize, Deserialize)]
pub struct Publication {
    pub store_id: Id,
    pub published_at: Timestamp,
    pub months: Vec<StoreMonth>,
    pub overrides: Vec<OverridesEntry>,
    pub audit_entries: Vec<AuditEntry>,
}

#[derive(Serialize, Deserialize)]
pub struct ListStores {
    pub search: String,
    pub page: PageRequest,
}

#[derive(Serialize, Deserialize)]
pub struct ListUsage {
    pub month: String,
    pub page: PageRequest,
}

#[derive(Serialize, Deserialize)]
pub struct ListMeteredRules {
    pub month: String,
    pub page: PageRequest,
}

#[derive(Serialize, Deserialize)]
pub struct ListOverrides {
    pub page: PageRequest,
}

#[derive(Serialize, Deserialize)]
pub struct ListAudit {
    pub store_id: Option<Id>,
    pub page: PageRequest,
}
