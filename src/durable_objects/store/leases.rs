//! Grants leases, takes them back, and says when a decision must wait for them.

use super::transaction::Transaction;
use crate::{
    durable_objects::messages::{LeaseGrant, LeaseRequest, ReturnLease},
    error::Result,
    identity::CallerName,
    platform::ObjectRuntime,
    rate_limit::{
        CheckedCounter, LEASE_DURATION, LEASE_RETURN_TIMEOUT, Lease, LeaseReport, LeasedCounter,
        MIN_LEASE_SIZE, count_grant, get_max_grant,
    },
    time::Duration,
};

/// Bounds what leases add to the row of state.
const MAX_LEASED_COUNTERS: usize = 1024;

/// `None` if the lease cannot be started or extended. `is_paused` is whether a call is waiting for
/// all leases to end.
pub fn grant_lease<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    request: LeaseRequest,
    is_paused: bool,
) -> Result<Option<LeaseGrant>> {
    let LeaseRequest { limits, report, is_renewal, target_size } = request;
    let (Some(caller_name), false) = (&limits.caller, is_paused) else { return Ok(None) };
    store.flush_if_overdue()?;
    let (caller, now) = (store.load_caller(Some(caller_name))?, store.now);
    if caller.overrides.is_blocked(now) || store.state.overrides.is_blocked(now) {
        return Ok(None);
    }
    apply_report(store, report, false)?;

    let mut counters = Vec::with_capacity(limits.checks.len());
    for check in &limits.checks {
        let mut checked = store.load_counter(check.clone(), &caller, now)?;
        if let Some(counter) = checked.counter.as_window_mut() {
            counter.observe_request(check.limit, now);
        }
        counters.push(checked);
    }
    let leased_counters: Vec<_> = counters.iter().map(LeasedCounter::from_checked).collect();
    let leases = &store.state.leases;
    let mut lease = match leases.iter().find(|lease| lease.id == report.id) {
        // A lease stays within the windows in which it began.
        Some(lease) if lease.is_open(now) && lease.counters == leased_counters => lease.clone(),
        None if !is_renewal && has_capacity(leases) => {
            Lease::new(report.id, caller_name.clone(), leased_counters)
        }
        _ => return Ok(None),
    };
    let permit_count =
        get_max_grant(&counters).min(target_size.saturating_sub(lease.outstanding()));
    if lease.outstanding() + permit_count < if is_renewal { 1 } else { MIN_LEASE_SIZE } {
        return Ok(None);
    }

    let expires_at = (lease.counters.iter().map(|counter| counter.window_ends_at))
        .chain([caller.overrides.get_next_change(now), store.state.overrides.get_next_change(now)])
        .fold(now + LEASE_DURATION, Ord::min);
    lease.extend(permit_count, expires_at);
    let mut grant =
        LeaseGrant { granted: lease.granted(), ttl: expires_at - now, usages: Vec::new() };
    for mut checked in counters {
        count_grant(&mut checked, permit_count);
        grant.usages.extend(checked.to_usage(now));
        store.put_counter(checked);
    }
    store.state.leases.retain(|other| other.id != lease.id);
    store.state.leases.push(lease);
    store.register_caller(&limits, caller);
    store.commit()?;
    Ok(Some(grant))
}

fn has_capacity(leases: &[Lease]) -> bool {
    leases.iter().map(|lease| lease.counters.len() + 1).sum::<usize>() < MAX_LEASED_COUNTERS
}

pub fn return_lease<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    ReturnLease(report): ReturnLease,
) -> Result<()> {
    if apply_report(store, report, true)? {
        return store.commit();
    }
    // The holder's first call failed but may still arrive. A tombstone keeps it from taking permits
    // that nobody would return.
    if report.consumed > 0 || !has_capacity(&store.state.leases) {
        return Ok(());
    }
    let mut tombstone = Lease::new(report.id, CallerName("".into()), Vec::new());
    (tombstone.expires_at, tombstone.has_ended) = (store.now, true);
    store.state.leases.push(tombstone);
    store.commit()
}

/// Refunds what `report` gives back to the windows that it was taken from. Returns whether the
/// lease was known.
pub fn apply_report<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    report: LeaseReport,
    is_return: bool,
) -> Result<bool> {
    let state = &mut *store.state;
    let Some(lease) = state.leases.iter_mut().find(|lease| lease.id == report.id) else {
        return Ok(false);
    };
    let is_tombstone = lease.granted() == 0;
    let settlement = lease.apply_report(report, is_return);
    if settlement.newly_consumed > 0 {
        state.activity.add_admitted(&lease.caller, settlement.newly_consumed, store.now);
    }
    for leased in &lease.counters {
        let refund = leased.get_refund(&settlement);
        if refund > 0
            && let Some(mut counter) = state.counters.get(store.runtime, &leased.key)?
            && let Some(window) =
                counter.as_window_mut().filter(|window| window.ends_at == leased.window_ends_at)
        {
            window.refund(refund);
            state.counters.put(leased.key.clone(), counter);
        }
    }
    if is_return && report.pending == 0 && !is_tombstone {
        state.leases.retain(|lease| lease.id != report.id);
    }
    Ok(true)
}

/// Whether `checked` is exceeded only because of permits that may yet be returned.
pub fn is_exceeded_by_leases<R>(store: &Transaction<R>, checked: &CheckedCounter) -> bool {
    let open_leases = store.state.leases.iter().filter(|lease| lease.is_open(store.now));
    let returnable: u64 = open_leases.map(|lease| lease.get_refundable_cost(checked)).sum();
    let needed =
        checked.counter.used().saturating_sub(returnable) + checked.check.required_capacity();
    checked.is_exceeded() && checked.capacity().is_some_and(|capacity| needed <= capacity)
}

/// How long it takes for every open lease to be returned or overdue. `None` if none is open.
pub fn get_time_to_last_return<R>(store: &Transaction<R>) -> Option<Duration> {
    let open_leases = store.state.leases.iter().filter(|lease| lease.is_open(store.now));
    let last_expiry = open_leases.map(|lease| lease.expires_at).max()?;
    Some(
        (last_expiry + LEASE_RETURN_TIMEOUT - store.now).min(LEASE_DURATION + LEASE_RETURN_TIMEOUT),
    )
}

/// For after that time has passed with no lease renewed.
pub fn end_overdue_leases<R>(store: &mut Transaction<R>) {
    store.state.leases.iter_mut().for_each(|lease| lease.has_ended = true);
}
