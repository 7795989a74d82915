//! The Store object's calls on a request's path.

use super::{leases, transaction::Transaction};
use crate::{
    durable_objects::messages::{
        LimitRequest, LimitResponse, RefundCosts, ReleaseSlots, RenewSlots, ReportCosts,
        ReportRejections,
    },
    error::Result,
    platform::ObjectRuntime,
    rate_limit::{
        BLOCKED_FIELD, Check, CheckedCounter, Denial, DenialReason, LimitDecision, Meter, Slot,
        SlotSet, Stage, Window, evaluate_checks, preallocate,
    },
    storage::CallerState,
    time::Timestamp,
};

/// `None` if a limit is full only because of open leases. Nothing is then counted.
pub fn admit<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    request: &LimitRequest,
) -> Result<Option<LimitResponse>> {
    store.flush_if_overdue()?;
    let now = store.now;
    let has_refund = match request.returned_lease {
        Some(report) => leases::apply_report(store, report, true)?,
        None => false,
    };
    let caller = store.load_caller(request.caller.as_ref())?;
    let (mut counters, decision) = if let Some(decision) = find_block(store, &caller) {
        (Vec::new(), decision)
    } else {
        let mut counters = load_counters(store, request, &caller)?;
        let slot = Slot { owner: request.request_id, expires_at: now + request.claim_ttl };
        let decision = evaluate_checks(&mut counters, slot, request.record_expires_at, now);
        (counters, decision)
    };
    if let Some(denial) = &decision.denial
        && counters.iter().any(|checked| {
            checked.check.name == denial.name && leases::is_exceeded_by_leases(store, checked)
        })
    {
        if has_refund {
            store.commit()?;
        }
        return Ok(None);
    }

    if let Some(Meter::Usage(Window::Month(billing_day))) = request
        .checks
        .iter()
        .map(|check| check.meter)
        .find(|meter| matches!(meter, Meter::Usage(_)))
    {
        store.state.billing_day = Some(billing_day);
    }
    store.state.outbox.placement.clone_from(&request.placement);
    let has_new_count = counters.iter().any(|checked| checked.needs_commit);
    let is_preallocated = has_new_count && preallocate(&mut counters, now);
    for checked in counters.into_iter().filter(|checked| checked.is_modified) {
        store.put_counter(checked);
    }
    let is_new_caller = record_activity(store, request, caller, &decision);
    let should_commit = has_new_count || has_refund || is_new_caller || !store.has_recent_commit();
    if should_commit {
        store.commit()?;
    }
    if is_preallocated || !should_commit {
        store.mark_dirty();
    }
    Ok(Some(LimitResponse { decision, needs_flush: store.request_flush() }))
}

fn find_block<R: ObjectRuntime>(
    store: &Transaction<R>,
    caller: &CallerState,
) -> Option<LimitDecision> {
    let blocks = [&caller.overrides, &store.state.overrides].into_iter().filter_map(|overrides| {
        overrides.get_layer(BLOCKED_FIELD, store.now).filter(|layer| layer.value.is_some())
    });
    let denial = Denial {
        retry_at: Some(blocks.map(|layer| layer.expires_at).max()?),
        name: BLOCKED_FIELD.into(),
        reason: DenialReason::Blocked,
        stage: Stage::Caller,
        is_cacheable: true,
    };
    Some(LimitDecision { denial: Some(denial), decided_at: store.now, ..LimitDecision::default() })
}

fn load_counters<R: ObjectRuntime>(
    store: &Transaction<R>,
    request: &LimitRequest,
    caller: &CallerState,
) -> Result<Vec<CheckedCounter>> {
    let caller_name = request.caller.as_ref().map_or("", |name| &name.0);
    let mut counters = Vec::with_capacity(request.checks.len());
    for check in &request.checks {
        let checked = store.load_counter(check.clone(), caller, store.now)?;
        if let Some(partition_check) = checked.get_partition_check(caller_name) {
            counters.push(store.load_counter(partition_check, caller, store.now)?);
        }
        counters.push(checked);
    }
    Ok(counters)
}

/// Returns whether the store's list of callers changed, which must be durable.
fn record_activity<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    request: &LimitRequest,
    caller: CallerState,
    decision: &LimitDecision,
) -> bool {
    let Some(name) = &request.caller else { return false };
    if let Some(denial) = &decision.denial {
        store.state.activity.add_rejected(name, &denial.name, 1, store.now);
        return false;
    }
    // A duplicate that runs after waiting comes again with only its billable checks.
    if request.checks.is_empty() || request.checks.iter().any(|check| !check.is_billable) {
        store.state.activity.add_admitted(name, 1, store.now);
    }
    store.register_caller(request, caller)
}

pub fn release_slots<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    ReleaseSlots { owner, counter_keys }: ReleaseSlots,
) -> Result<()> {
    let is_changed = update_slots(store, counter_keys, |slots| slots.release(owner))?;
    if is_changed { store.commit() } else { Ok(()) }
}

pub fn renew_slots<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    RenewSlots { owner, counter_keys, ttl }: RenewSlots,
) -> Result<()> {
    let expires_at = store.now + ttl;
    let is_changed = update_slots(store, counter_keys, |slots| slots.renew(owner, expires_at))?;
    if is_changed { store.commit() } else { Ok(()) }
}

/// Returns whether `update` reported a change to any counter.
fn update_slots<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    counter_keys: Vec<String>,
    update: impl Fn(&mut SlotSet) -> bool,
) -> Result<bool> {
    let mut is_changed = false;
    for key in counter_keys {
        let Some(mut counter) = store.state.counters.get(store.runtime, &key)? else { continue };
        if counter.as_slots_mut().is_some_and(&update) {
            store.state.counters.put(key, counter);
            is_changed = true;
        }
    }
    Ok(is_changed)
}

pub fn report_costs<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    request: ReportCosts,
) -> Result<()> {
    let ReportCosts { caller, owner, admitted_at, rules } = request;
    let caller = store.load_caller(caller.as_ref())?;
    for (checks, actual_cost) in rules {
        let pending_checks = checks.iter().filter(|check| check.meter == Meter::PendingCosts);
        let pending_keys = pending_checks.map(|check| check.get_counter_key(admitted_at)).collect();
        if update_slots(store, pending_keys, |slots| slots.release(owner))? {
            replace_costs(store, &caller, checks, actual_cost, admitted_at)?;
        }
    }
    store.commit()
}

pub fn refund_costs<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    RefundCosts { admitted_at, checks }: RefundCosts,
) -> Result<()> {
    replace_costs(store, &CallerState::default(), checks, 0, admitted_at)?;
    store.commit()
}

fn replace_costs<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    caller: &CallerState,
    checks: Vec<Check>,
    actual_cost: u64,
    admitted_at: Timestamp,
) -> Result<()> {
    for check in checks.into_iter().filter(|check| !check.meter.takes_slot()) {
        let is_usage = matches!(check.meter, Meter::Usage(_));
        let at = if is_usage { admitted_at } else { store.now };
        let mut checked = store.load_counter(check, caller, at)?;
        if !checked.may_be_over_partition_bound() {
            checked.counter.replace_cost(checked.check.cost, actual_cost, admitted_at);
            store.put_counter(checked);
        }
    }
    Ok(())
}

pub fn report_rejections<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    ReportRejections { caller, rule, count }: ReportRejections,
) -> Result<()> {
    store.state.activity.add_rejected(&caller, &rule, count, store.now);
    store.commit()
}
