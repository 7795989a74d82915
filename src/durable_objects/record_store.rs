//! An Install object's storage: its records, and the state that schedules their cleanup.

use super::{
    admin_messages::{FindRecords, FoundRecords, RecordPhase, RecordSummary},
    messages::Claim,
};
use crate::{
    error::{ErrorKind, Result},
    idempotency::{ClaimOutcome, Record, RecordId, RecordKey, RecordState, RecordStatus},
    platform::ObjectRuntime,
    storage::{
        AlarmSchedule, CLEANUP_INTERVAL, InstallState, MigratedInstall, RecordSweep, RecordTable,
        VersionedState,
    },
    time::Timestamp,
};

pub struct RecordStore<R> {
    runtime: R,
    state: InstallState,
}

impl<R: ObjectRuntime> RecordStore<R> {
    pub fn open(runtime: &R) -> Result<Self> {
        Ok(Self { runtime: runtime.clone(), state: InstallState::load(runtime)? })
    }

    pub fn table(&self) -> RecordTable<'_, R> {
        RecordTable(&self.runtime)
    }

    pub fn has_tables(&self) -> bool {
        self.state.sweep.is_some()
    }

    /// Returns the record with its body, if that is inline.
    pub fn get(&self, id: RecordId, key: &RecordKey) -> Result<Option<(Record, Option<R::Bytes>)>> {
        let row = if self.has_tables() { self.table().get(id)? } else { None };
        // With a million records, one write in ten trillion meets this.
        if row.as_ref().is_some_and(|(record, _)| record.key != *key) {
            return Err(ErrorKind::Storage.with_message("two idempotency keys have the same hash"));
        }
        Ok(row)
    }

    /// Fails unless the key's record is still that of the claim's owner.
    pub fn get_owned(&self, claim: &Claim) -> Result<(RecordId, Record)> {
        let id = claim.key.to_id();
        match self.get(id, &claim.key)? {
            Some((record, _)) if record.owner == claim.owner => Ok((id, record)),
            _ => Err(ErrorKind::ClaimLost.with_message("its claim had expired or been deleted")),
        }
    }

    /// `is_replacement` is whether the key has an old record, which may have parts.
    pub fn insert_claim(
        &mut self,
        id: RecordId,
        claim: &Record,
        is_replacement: bool,
    ) -> Result<()> {
        if !self.has_tables() {
            self.table().create_tables()?;
        } else if is_replacement {
            self.table().delete(&[id])?;
        }
        // `keep_seconds` may have been lowered since the sweep was scheduled.
        let is_swept_in_time = self
            .state
            .sweep
            .is_some_and(|sweep| sweep.due_at <= claim.expires_at + CLEANUP_INTERVAL);
        if !is_swept_in_time {
            self.state.sweep = Some(RecordSweep::new(claim.expires_at));
            self.commit()?;
        }
        self.table().put(id, claim)
    }

    /// Changes nothing if the claim is no longer its owner's, so a late response displaces no other.
    pub fn settle(
        &mut self,
        claim: &Claim,
        outcome: ClaimOutcome,
        body: Option<R::Bytes>,
    ) -> Result<()> {
        if let ClaimOutcome::Completed { response, record_ttl } = &outcome {
            let (id, expires_at) = (claim.key.to_id(), self.runtime.now() + *record_ttl);
            let is_completed = self.has_tables()
                && self.table().complete_claim(id, claim.owner, response, body, expires_at)?;
            // A repeated call finds its own record already completed.
            return if is_completed { Ok(()) } else { self.get_owned(claim).map(drop) };
        }
        let (id, mut record) = match self.get_owned(claim) {
            Err(error) if error.kind == ErrorKind::ClaimLost => return Ok(()),
            owned => owned?,
        };
        if matches!(record.state, RecordState::Completed(_)) {
            Ok(())
        } else if matches!(outcome, ClaimOutcome::Unknown) && record.mark_outcome_unknown() {
            self.table().put(id, &record)
        } else {
            self.table().delete(&[id])?;
            self.advance_sweep_if_empty()
        }
    }

    /// An invalid token's only claim is released, and its storage must not wait for that claim's expiry.
    fn advance_sweep_if_empty(&mut self) -> Result<()> {
        let due_at = self.runtime.now() + CLEANUP_INTERVAL;
        if self.state.sweep.is_some_and(|sweep| due_at < sweep.due_at) && self.table().is_empty()? {
            self.state.sweep = Some(RecordSweep::new(due_at));
            self.commit()?;
        }
        Ok(())
    }

    pub fn find_records(
        &self,
        FindRecords { key, phase, first_id }: FindRecords,
    ) -> Result<FoundRecords> {
        let claims_only = phase.is_some_and(|phase| phase != RecordPhase::Completed);
        let (records, next_id) = if self.has_tables() {
            self.table().search(key.as_deref(), claims_only, first_id)?
        } else {
            Default::default()
        };
        let summaries =
            records.iter().filter_map(|record| summarize_record(record, self.runtime.now()));
        let records =
            summaries.filter(|summary| phase.is_none_or(|phase| summary.phase == phase)).collect();
        Ok(FoundRecords { records, next_id })
    }

    pub fn erase_records(&mut self) -> Result<()> {
        self.table().drop_tables()?;
        self.state.sweep = None;
        self.commit()
    }

    pub fn migrated_install(&self) -> Option<&MigratedInstall> {
        self.state.migrated.as_ref()
    }

    pub fn clear_migrated_install(&mut self) -> Result<()> {
        self.state.migrated = None;
        self.commit()
    }

    /// Handles the alarm: deletes one batch of expired records.
    pub fn clean_up(&mut self) -> Result<()> {
        let now = self.runtime.now();
        self.state.alarm = AlarmSchedule::default();
        if let Some(sweep) = self.state.sweep.filter(|sweep| sweep.due_at <= now) {
            self.state.sweep = self.table().sweep(sweep, now)?;
        }
        self.state
            .migrated
            .take_if(|install| install.limit_override.is_none() && install.window_ends_at <= now);
        self.commit()
    }

    /// Saves the state with an alarm for what can expire. If nothing is left, deletes the storage.
    fn commit(&mut self) -> Result<()> {
        let migration_retry_at =
            self.state.migrated.as_ref().map(|_| self.runtime.now() + CLEANUP_INTERVAL);
        let sweep_due_at = self.state.sweep.map(|sweep| sweep.due_at);
        let Some(due_at) = sweep_due_at.into_iter().chain(migration_retry_at).min() else {
            return self.state.delete(&self.runtime);
        };
        self.state.alarm.schedule_alarm(&self.runtime, due_at, CLEANUP_INTERVAL)?;
        self.state.save(&self.runtime)
    }
}

/// `None` if the key is free.
pub fn summarize_record(record: &Record, now: Timestamp) -> Option<RecordSummary> {
    let (phase, status, expires_at) = match record.get_status(now) {
        RecordStatus::Free => return None,
        RecordStatus::Running { until } => (RecordPhase::Running, None, until),
        RecordStatus::OutcomeUnknown => (RecordPhase::OutcomeUnknown, None, record.expires_at),
        RecordStatus::Completed(response) => {
            (RecordPhase::Completed, Some(response.status), record.expires_at)
        }
    };
    Some(RecordSummary {
        key: record.key.clone(),
        phase,
        method: record.fingerprint.method.clone(),
        path: record.fingerprint.path.clone(),
        status,
        owner: record.owner,
        expires_at,
    })
}
