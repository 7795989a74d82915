//! One uninterrupted access to a Store object's state, and when that state is written.
//!
//! The stored counts are never below those that anyone has been told of, so a crash cannot let a
//! window admit too many. In sparse traffic they are exact. In a burst they are preallocated, the
//! next requests write nothing, and a flush makes them exact again a second later.

use crate::{
    durable_objects::{messages::LimitRequest, store_client::FLUSH_DELAY},
    error::Result,
    identity::{CallerName, Id},
    platform::ObjectRuntime,
    rate_limit::{Check, CheckedCounter, Counter, Overrides},
    storage::{CLEANUP_INTERVAL, CallerState, StoreState, VersionedState},
    time::{Duration, HOUR, Timestamp},
};

/// A flush that has not come by then has been lost with its sender.
const FLUSH_TIMEOUT: Duration = FLUSH_DELAY.saturating_mul(2);

pub struct LoadedState {
    state: StoreState,
    write_status: WriteStatus,
}

/// How the state in memory relates to the stored one.
#[derive(Default)]
struct WriteStatus {
    committed_at: Timestamp,
    /// Whether a flush would change what is stored.
    is_dirty: bool,
    flush_requested_at: Option<Timestamp>,
    /// Whether a publication is to start as soon as this transaction has ended.
    is_publication_due: bool,
}

impl LoadedState {
    pub fn load(runtime: &impl ObjectRuntime) -> Result<Self> {
        Ok(Self { state: StoreState::load(runtime)?, write_status: WriteStatus::default() })
    }

    pub fn take_publication_due(&mut self) -> bool {
        std::mem::take(&mut self.write_status.is_publication_due)
    }
}

pub struct Transaction<'a, R> {
    pub runtime: &'a R,
    pub state: &'a mut StoreState,
    pub now: Timestamp,
    /// `None` if the directory does not list this object.
    store_id: Option<&'a Id>,
    write_status: &'a mut WriteStatus,
}

impl<'a, R: ObjectRuntime> Transaction<'a, R> {
    pub fn new(runtime: &'a R, loaded: &'a mut LoadedState, store_id: Option<&'a Id>) -> Self {
        let LoadedState { state, write_status } = loaded;
        Self { runtime, state, now: runtime.now(), store_id, write_status }
    }

    pub fn load_caller(&self, name: Option<&CallerName>) -> Result<CallerState> {
        let Some(name) = name else { return Ok(CallerState::default()) };
        Ok(self.state.callers.get(self.runtime, &name.0)?.unwrap_or_default())
    }

    /// Those of the caller, or of the store if none is named.
    pub fn load_overrides(&self, name: Option<&CallerName>) -> Result<Overrides> {
        match name {
            Some(_) => Ok(self.load_caller(name)?.overrides),
            None => Ok(self.state.overrides.clone()),
        }
    }

    pub fn put_caller(&mut self, name: &CallerName, caller: CallerState) {
        self.state.callers.put(name.0.to_string(), caller);
    }

    /// Lists the caller for as long as its records may last. Returns whether that changed anything.
    pub fn register_caller(&mut self, request: &LimitRequest, caller: CallerState) -> bool {
        let Some(name) = &request.caller else { return false };
        let records_expire_at = self.now + request.claim_ttl + request.record_ttl;
        let is_extended = caller.active_until < records_expire_at;
        if is_extended {
            self.put_caller(name, CallerState { active_until: records_expire_at + HOUR, ..caller });
        }
        is_extended
    }

    /// A copy of the check's counter as of `at`, under the caller's override or else the store's.
    pub fn load_counter(
        &self,
        check: Check,
        caller: &CallerState,
        at: Timestamp,
    ) -> Result<CheckedCounter> {
        let key = check.get_counter_key(at);
        let stored = self.state.counters.get(self.runtime, &key)?;
        let limit_override = (caller.overrides.get_limit(&check, self.now))
            .or_else(|| self.state.overrides.get_limit(&check, self.now));
        let mut checked = CheckedCounter::new(check, key, stored, limit_override, at);
        checked.leased =
            self.state.leases.iter().map(|lease| lease.get_outstanding_cost(&checked)).sum();
        Ok(checked)
    }

    pub fn put_counter(&mut self, checked: CheckedCounter) {
        self.state.counters.put(checked.key, checked.counter);
    }

    /// Whether this is the store of a token that the origin may yet reject as invalid.
    pub fn is_unconfirmed_token(&self) -> bool {
        self.state.outbox.published_at == Timestamp::EPOCH
            && self.store_id.is_some_and(Id::is_token_hash)
    }

    /// Stores a change, and schedules its publication to the directory.
    pub fn commit(&mut self) -> Result<()> {
        if self.is_unconfirmed_token() {
            // Its first publication waits for an alarm, and so for the origin's response.
            self.state.outbox.changed_at.get_or_insert(self.now);
        }
        if self.store_id.is_some() {
            self.write_status.is_publication_due |= self.state.outbox.record_change(self.now);
        }
        self.save()
    }

    /// Stores the state. If nothing is left in it, deletes the storage instead.
    pub fn save(&mut self) -> Result<()> {
        let (runtime, now, state) = (self.runtime, self.now, &mut *self.state);
        self.write_status.committed_at = now;
        state.leases.retain(|lease| lease.is_refundable(now));
        state.counters.evict_excess(runtime, now)?;
        state.callers.evict_excess(runtime, now)?;
        let expiries = [
            state.counters.get_earliest_expiry(),
            state.callers.get_earliest_expiry(),
            Some(state.activity.expires_at()).filter(|expires_at| now < *expires_at),
            (!state.overrides.fields.is_empty()).then(|| state.overrides.get_next_change(now)),
            state.outbox.changed_at.or(state.outbox.has_entries().then_some(now)),
        ];
        let Some(earliest_expiry) = expiries.into_iter().flatten().min() else {
            return state.delete(runtime);
        };
        let is_sweeping = state.counters.is_sweeping() || state.callers.is_sweeping();
        let due_at = if is_sweeping { now } else { earliest_expiry.max(now + CLEANUP_INTERVAL) };
        match state.outbox.get_deadline() {
            Some(deadline) if !self.write_status.is_publication_due => {
                state.alarm.schedule_alarm(runtime, deadline.min(due_at), Duration::ZERO)?;
            }
            _ => state.alarm.schedule_alarm(runtime, due_at, CLEANUP_INTERVAL)?,
        }
        state.save(runtime)
    }

    pub fn clear_publication_due(&mut self) {
        self.write_status.is_publication_due = false;
    }

    /// Notes a change that may stay in memory until the next flush.
    pub fn mark_dirty(&mut self) {
        self.write_status.is_dirty = true;
    }

    /// In a burst, a change that need not be durable is cheaper to flush later than to commit now.
    pub fn has_recent_commit(&self) -> bool {
        self.now < self.write_status.committed_at + FLUSH_DELAY
    }

    /// Returns whether the current caller must send a flush, because nobody else will.
    pub fn request_flush(&mut self) -> bool {
        let status = &mut *self.write_status;
        let needs_flush = status.is_dirty && status.flush_requested_at.is_none();
        if needs_flush {
            status.flush_requested_at = Some(self.now);
        }
        needs_flush
    }

    pub fn flush_if_overdue(&mut self) -> Result<()> {
        let requested_at = self.write_status.flush_requested_at;
        if requested_at.is_some_and(|at| at + FLUSH_TIMEOUT <= self.now) {
            self.flush()
        } else {
            Ok(())
        }
    }

    /// Stores exact counts, if the stored ones are not.
    pub fn flush(&mut self) -> Result<()> {
        self.write_status.flush_requested_at = None;
        if self.write_status.is_dirty { self.commit_exact() } else { Ok(()) }
    }

    pub fn commit_exact(&mut self) -> Result<()> {
        self.state.counters.inline_values_mut().for_each(Counter::release_preallocation);
        self.write_status.is_dirty = false;
        self.commit()
    }

    /// Ends an alarm: deletes what has expired, if that is due, and sets the next alarm.
    pub fn clean_up(&mut self) -> Result<()> {
        let (runtime, now, state) = (self.runtime, self.now, &mut *self.state);
        let is_sweeping = state.counters.is_sweeping() || state.callers.is_sweeping();
        // A usage total is kept until the directory has it.
        if !state.outbox.has_failed && (is_sweeping || state.cleaned_at + CLEANUP_INTERVAL <= now) {
            state.cleaned_at = now;
            state.counters.remove_expired(runtime, now)?;
            state.callers.remove_expired(runtime, now)?;
            state.overrides.prune(now);
            state.activity.prune(now);
        }
        self.save()
    }
}
