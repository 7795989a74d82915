//! The Store object's calls for the operator, and for migration.

use super::transaction::Transaction;
use crate::{
    durable_objects::{
        admin_messages::{
            CounterSnapshot, InspectStore, ListCallers, OverridesChange, StoreEdit, StoreSnapshot,
        },
        messages::ImportInstall,
    },
    error::{ErrorKind, Result},
    identity::CallerName,
    platform::ObjectRuntime,
    rate_limit::{
        BLOCKED_FIELD, Check, Counter, MAX_LAYERS, Meter, OverrideLayer, Overrides, Rule, Stage,
        Window, WindowCounter,
    },
    storage::{AuditEntry, AuditedChange, CallerState, EditAuthor, MigratedInstall},
    time::{DAY, Timestamp},
};

/// Why an edit changed nothing.
pub enum EditRejection {
    PreconditionFailed,
    TooManyLayers,
}

impl EditRejection {
    pub fn into_response(self) -> Result<Option<StoreSnapshot>> {
        match self {
            Self::PreconditionFailed => Ok(None),
            Self::TooManyLayers => Err(ErrorKind::InvalidEdit.with_message(format!(
                "A limit or a block can hold {MAX_LAYERS} values that each return when the one \
                 after it expires. Give this change a later expires_at, or none"
            ))),
        }
    }
}

pub fn inspect_store<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    request: InspectStore,
) -> Result<Result<StoreSnapshot, EditRejection>> {
    let InspectStore { caller: caller_name, checks, has_caller_limits, edit, placement } = request;
    store.state.outbox.placement = placement;
    if edit.is_none() && store.state.outbox.has_overdue_entries(store.now) {
        store.commit()?;
    }
    if let Some((edit, author)) = edit
        && let Err(rejection) = apply_edit(store, caller_name.as_ref(), edit, author)?
    {
        return Ok(Err(rejection));
    }
    let (caller, now) = (store.load_caller(caller_name.as_ref())?, store.now);
    let mut counters = Vec::new();
    for check in checks {
        let check = if has_caller_limits { check } else { apply_recent_limit(store, check)? };
        let checked = store.load_counter(check, &caller, now)?;
        let (used, resets_at) = (checked.counter.used(), checked.counter.get_recovery_time(0));
        counters.push(CounterSnapshot { used, limit: checked.capacity(), resets_at });
    }
    let mut activity = store.state.activity.clone();
    activity.prune(now);
    let is_known = match &caller_name {
        Some(name) => {
            now < caller.active_until
                || activity.rejections.iter().any(|entry| entry.caller == *name)
        }
        None => activity.last_seen_at.is_some(),
    };
    Ok(Ok(StoreSnapshot {
        now,
        counters,
        overrides: store.load_overrides(caller_name.as_ref())?,
        is_blocked: caller.overrides.is_blocked(now) || store.state.overrides.is_blocked(now),
        is_known,
        activity,
    }))
}

/// The operator's checks come from no caller, and a store learns its plan and its billing day only
/// from its callers.
fn apply_recent_limit<R: ObjectRuntime>(store: &Transaction<R>, mut check: Check) -> Result<Check> {
    if let Meter::Window(window) | Meter::Usage(window) = &mut check.meter {
        *window = window.with_billing_day(store.state.billing_day.unwrap_or(1));
    }
    let stored = store.state.counters.get(store.runtime, &check.get_counter_key(store.now))?;
    if let Some(Counter::Window(counter)) = stored
        && check.stage != Stage::Caller
        && !check.ignores_overrides
    {
        check.limit = counter.get_recent_limit(check.limit);
    }
    Ok(check)
}

fn apply_edit<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    caller_name: Option<&CallerName>,
    edit: StoreEdit,
    author: EditAuthor,
) -> Result<Result<(), EditRejection>> {
    let caller = store.load_caller(caller_name)?;
    let change = match edit {
        StoreEdit::ChangeOverrides(change) => {
            let old = store.load_overrides(caller_name)?;
            match build_overrides(&old, change, &author, store.now) {
                Ok(new) => replace_overrides(store, caller_name, caller, &old, new),
                Err(rejection) => return Ok(Err(rejection)),
            }
        }
        StoreEdit::ResetCounters(checks) => reset_counters(store, &caller, checks)?,
        StoreEdit::SetUsed { checks, used } => set_used(store, &caller, checks, used)?,
        StoreEdit::Audit(change) => change,
    };
    let entry = AuditEntry { at: store.now, author, caller: caller_name.cloned(), change };
    store.state.outbox.audit_entries.push(entry);
    store.commit_exact()?;
    Ok(Ok(()))
}

fn build_overrides(
    old: &Overrides,
    OverridesChange { values, is_replacement, expires_at, if_match }: OverridesChange,
    author: &EditAuthor,
    now: Timestamp,
) -> Result<Overrides, EditRejection> {
    if if_match.is_some_and(|tags| !tags.contains(&old.get_entity_tag(now))) {
        return Err(EditRejection::PreconditionFailed);
    }
    let cleared = old.fields.keys().filter(|field| is_replacement && *field != BLOCKED_FIELD);
    let mut new = old.clone();
    for (field, value) in cleared.map(|field| (field.clone(), None)).chain(values) {
        new.set(&field, OverrideLayer { value, expires_at, reason: author.reason.clone() }, now);
    }
    if new.has_too_many_layers() { Err(EditRejection::TooManyLayers) } else { Ok(new) }
}

fn replace_overrides<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    caller_name: Option<&CallerName>,
    caller: CallerState,
    old: &Overrides,
    new: Overrides,
) -> AuditedChange {
    let change = AuditedChange::Overrides {
        old: old.get_current(store.now),
        new: new.get_current(store.now),
    };
    match caller_name {
        Some(name) => store.put_caller(name, CallerState { overrides: new, ..caller }),
        None => store.state.overrides = new,
    }
    store.state.outbox.add_changed_overrides(caller_name);
    change
}

fn reset_counters<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    caller: &CallerState,
    checks: Vec<Check>,
) -> Result<AuditedChange> {
    let mut old = Vec::new();
    for check in checks {
        let checked = store.load_counter(check, caller, store.now)?;
        if checked.counter.used() > 0 {
            old.push((checked.check.name.to_string(), checked.counter.used()));
        }
        if checked.check.partition.is_empty() {
            cancel_refunds(store, |leased_key| leased_key.starts_with(&checked.key));
            store.state.counters.remove_prefix(store.runtime, &checked.key)?;
        } else {
            cancel_refunds(store, |leased_key| leased_key == checked.key);
            store.state.counters.put(checked.key, Counter::new(checked.check.meter));
        }
    }
    Ok(AuditedChange::WindowReset { old })
}

fn set_used<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    caller: &CallerState,
    checks: Vec<Check>,
    used: u64,
) -> Result<AuditedChange> {
    let mut old = 0;
    for check in checks {
        let mut checked =
            store.load_counter(apply_recent_limit(store, check)?, caller, store.now)?;
        old = old.max(checked.counter.used());
        if let Some(counter) = checked.counter.as_window_mut() {
            counter.observe_request(checked.check.limit, store.now);
            counter.set_used(used);
        }
        cancel_refunds(store, |leased_key| leased_key == checked.key);
        store.put_counter(checked);
    }
    Ok(AuditedChange::MonthCorrected { old, new: used })
}

pub fn list_callers<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    ListCallers { page }: ListCallers,
) -> Result<Vec<CallerName>> {
    let callers = store.state.callers.scan(store.runtime, "", &page.after, page.limit as usize)?;
    Ok(callers.into_iter().map(|(name, _)| CallerName(name.into())).collect())
}

/// A late return must not be refunded from a count that no longer includes it.
fn cancel_refunds<R>(store: &mut Transaction<R>, is_replaced: impl Fn(&str) -> bool) {
    for lease in &mut store.state.leases {
        lease.counters.retain(|leased| !is_replaced(&leased.key));
    }
}

/// Adopts the count and the override that an Install object held in state version 1.
pub fn import_install<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    ImportInstall { caller: name, install }: ImportInstall,
) -> Result<()> {
    let MigratedInstall { rule, used, window_ends_at, limit_override } = install;
    let mut caller = store.load_caller(Some(&name))?;
    if caller.is_migrated {
        return Ok(());
    }
    caller.is_migrated = true;
    caller.active_until = caller.active_until.max(store.now + DAY);
    if limit_override.is_some() {
        caller.overrides.set(&rule, OverrideLayer::permanent(limit_override), store.now);
        store.state.outbox.add_changed_overrides(Some(&name));
    }
    store.put_caller(&name, caller);

    let check = Check {
        partition: Rule::get_install_partition(name.split().1),
        ..Check::new(rule.into(), Meter::Window(Window::MINUTE), Stage::Caller)
    };
    let counter = WindowCounter::from_count(used, window_ends_at, None);
    store.state.counters.put(check.get_counter_key(store.now), Counter::Window(counter));
    store.commit()
}
