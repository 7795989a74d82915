//! What a Store object has yet to tell the directory.
//!
//! A change after a quiet period is published immediately, which needs no alarm. Later changes are
//! batched until an alarm, so a busy store publishes about once a minute.
//!
//! These types are stored. Changing one needs a new version in `versions`.

use serde::{Deserialize, Serialize};

use crate::{
    config::Placement,
    http::RequestId,
    idempotency::RecordKey,
    identity::CallerName,
    rate_limit::Overrides,
    time::{Duration, Timestamp},
};

const QUIET_PERIOD: Duration = Duration::from_secs(10);
const BATCH_DELAY: Duration = Duration::from_secs(45);

/// While the directory is unreachable, edits go on until this many are waiting to be logged.
const MAX_AUDIT_ENTRIES: usize = 20;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outbox {
    /// When the store first changed since its last publication began.
    pub changed_at: Option<Timestamp>,
    pub published_at: Timestamp,
    /// Whether the last publication failed.
    pub has_failed: bool,
    /// Whose overrides have changed. `None` stands for the store itself.
    pub changed_overrides: Vec<Option<CallerName>>,
    pub audit_entries: Vec<AuditEntry>,
    /// Where the directory is. A store learns it only from its callers.
    pub placement: Placement,
}

impl Outbox {
    /// Whether it holds something that exists nowhere else, or that an operator is waiting to see.
    pub fn has_entries(&self) -> bool {
        !self.changed_overrides.is_empty() || !self.audit_entries.is_empty()
    }

    /// Returns whether to publish the change immediately.
    pub fn record_change(&mut self, now: Timestamp) -> bool {
        let is_immediate = match self.changed_at {
            None => self.published_at + QUIET_PERIOD <= now,
            // It is overdue, or it was published immediately and the object has been evicted since.
            Some(changed_at) => changed_at + BATCH_DELAY <= now,
        };
        if is_immediate || self.changed_at.is_none() {
            self.changed_at = Some(now);
        }
        is_immediate
    }

    /// When an alarm must publish the changes so far.
    pub fn get_deadline(&self) -> Option<Timestamp> {
        self.changed_at.map(|changed_at| changed_at + BATCH_DELAY)
    }

    /// True of a migrated store's overrides, for which no alarm has been set.
    pub fn has_overdue_entries(&self, now: Timestamp) -> bool {
        self.has_entries() && self.get_deadline().is_some_and(|deadline| deadline <= now)
    }

    pub fn has_changes(&self) -> bool {
        self.changed_at.is_some() || self.has_entries()
    }

    pub fn is_full(&self) -> bool {
        self.audit_entries.len() >= MAX_AUDIT_ENTRIES
    }

    pub fn add_changed_overrides(&mut self, owner: Option<&CallerName>) {
        if !self.changed_overrides.iter().any(|changed| changed.as_ref() == owner) {
            self.changed_overrides.push(owner.cloned());
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AuditEntry {
    pub at: Timestamp,
    pub author: EditAuthor,
    pub caller: Option<CallerName>,
    pub change: AuditedChange,
}

/// Who makes an edit, and why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EditAuthor {
    pub request_id: RequestId,
    pub token_name: String,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum AuditedChange {
    Overrides {
        old: Overrides,
        new: Overrides,
    },
    /// Each rule that has one counter there, with its count before the reset.
    WindowReset {
        old: Vec<(String, u64)>,
    },
    MonthCorrected {
        old: u64,
        new: u64,
    },
    RecordReleased {
        key: RecordKey,
        old_state: String,
    },
    RecordDeleted {
        key: RecordKey,
        old_state: String,
    },
    RecordsErased,
}
