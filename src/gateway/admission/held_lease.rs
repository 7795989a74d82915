//! One lease, as the isolate that holds it sees it.

use std::{cell::RefCell, ops::Range, rc::Rc};

use crate::{
    durable_objects::{
        messages::{LeaseGrant, LeaseRequest, LimitRequest, ReturnLease},
        rpc,
    },
    platform::{ObjectAddress, Runtime},
    rate_limit::{Check, LEASE_DURATION, LeaseReport, LimitDecision, WindowUsage},
    time::{Duration, Timestamp, to_millis},
};

/// How long before its expiry a lease is renewed, beside two round trips.
const RENEWAL_MARGIN: Duration = Duration::from_millis(150);

pub struct HeldLease {
    object: ObjectAddress,
    /// The request that caused it. Each permit stands for one more like it.
    limits: LimitRequest,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    granted: u64,
    consumed: u64,
    unbilled: u64,
    /// The consumed permits whose requests may yet turn out to be replays.
    pending: u64,
    /// From when the last granted call was sent, so that it ends before the object's view of it.
    validity: Range<Timestamp>,
    /// As of the last grant, which counted every permit as used.
    usages: Vec<WindowUsage>,
    /// The part of `unbilled` that `usages` already reflects.
    reported_unbilled: u64,
    /// The permits that were available after the last grant.
    size: u64,
    round_trip_time: Duration,
    /// The number of calls made for permits. The task of the latest one ends the lease.
    call_count: u64,
    is_call_in_flight: bool,
    is_renewable: bool,
    /// No permit is taken from a closed lease, so its report of `consumed` is final.
    is_closed: bool,
    /// The last return that the object has acknowledged.
    acknowledged_return: Option<LeaseReport>,
}

impl HeldLease {
    /// Asks for up to `target_size` permits in the background.
    pub fn acquire(
        runtime: &impl Runtime,
        object: ObjectAddress,
        limits: LimitRequest,
        target_size: u64,
    ) -> Rc<Self> {
        let lease = Rc::new(Self { object, limits, state: RefCell::default() });
        lease.request_permits(runtime, target_size);
        lease
    }

    pub fn is_call_in_flight(&self) -> bool {
        let state = self.state.borrow();
        state.is_call_in_flight && !state.is_closed
    }

    /// Whether it can still give a permit, now or once its call has ended.
    pub fn is_active(&self, now: Timestamp) -> bool {
        self.is_call_in_flight() || self.state.borrow().get_available(now) > 0
    }

    /// Whether the object gave nothing when it was first asked.
    pub fn was_refused(&self) -> bool {
        let state = self.state.borrow();
        state.granted == 0 && !state.is_call_in_flight
    }

    /// `recent_count` is the caller's requests in the last second, which bounds a renewal.
    pub fn take_permit(
        self: &Rc<Self>,
        runtime: &impl Runtime,
        recent_count: u64,
    ) -> Option<Permit> {
        let now = runtime.now();
        let mut state = self.state.borrow_mut();
        let available = state.get_available(now).checked_sub(1)?;
        state.consumed += 1;
        state.pending += 1;
        let usages = state.usages.iter().map(|usage| {
            let check = self.find_check(usage);
            let unbilled = if check.is_some_and(|check| check.is_billable) {
                state.unbilled - state.reported_unbilled
            } else {
                0
            };
            let remaining =
                usage.remaining + (available + unbilled) * check.map_or(0, |check| check.cost);
            WindowUsage { remaining, ..usage.clone() }
        });
        let decision =
            LimitDecision { usages: usages.collect(), decided_at: now, ..LimitDecision::default() };
        let should_renew = state.should_renew(available, recent_count, now);
        drop(state);
        if should_renew {
            self.request_permits(runtime, recent_count);
        }
        Some(Permit { lease: self.clone(), decision })
    }

    fn find_check(&self, usage: &WindowUsage) -> Option<&Check> {
        self.limits.checks.iter().find(|check| check.name == usage.name)
    }

    /// Stops giving permits. Returns the report that the object has yet to acknowledge, if any.
    pub fn close(&self) -> Option<LeaseReport> {
        let mut state = self.state.borrow_mut();
        state.is_closed = true;
        let report = self.to_report(&state);
        (state.acknowledged_return != Some(report)).then_some(report)
    }

    pub fn acknowledge_return(&self, report: LeaseReport) {
        let mut state = self.state.borrow_mut();
        // The return may have overtaken a grant.
        if !state.is_call_in_flight {
            state.acknowledged_return = Some(report);
        }
    }

    /// Closes the lease, and gives back what is left of it.
    pub async fn send_return(&self, runtime: &impl Runtime) {
        let Some(report) = self.close() else { return };
        match rpc::call_with_retry(runtime, &self.object, &ReturnLease(report), None).await {
            Ok(_) => self.acknowledge_return(report),
            Err(error) => runtime.log_error(&error),
        }
    }

    fn to_report(&self, state: &State) -> LeaseReport {
        let State { consumed, unbilled, pending, .. } = *state;
        LeaseReport { id: self.limits.request_id, consumed, unbilled, pending }
    }

    fn request_permits(self: &Rc<Self>, runtime: &impl Runtime, target_size: u64) {
        let mut state = self.state.borrow_mut();
        let (report, is_renewal) = (self.to_report(&state), state.call_count > 0);
        let request = LeaseRequest { limits: self.limits.clone(), report, is_renewal, target_size };
        state.is_call_in_flight = true;
        state.call_count += 1;
        drop(state);
        runtime.spawn(self.clone().call_and_expire(runtime.clone(), request));
    }

    /// Makes one call for permits. Unless another follows in time, it then returns the lease.
    async fn call_and_expire(self: Rc<Self>, runtime: impl Runtime, request: LeaseRequest) {
        let (call_count, sent_at) = (self.state.borrow().call_count, runtime.now());
        let result = rpc::call(&runtime, &self.object, &request).await;
        let is_unknown_to_object = !request.is_renewal && matches!(result, Ok(None));
        let grant = result.inspect_err(|error| runtime.log_error(error)).ok().flatten();
        let remaining_time = {
            let (mut state, now) = (self.state.borrow_mut(), runtime.now());
            state.apply_response(grant, request.report, sent_at..now);
            (state.get_available(now) > 0).then(|| state.validity.end - now)
        };
        if is_unknown_to_object {
            return self.close().into_iter().for_each(|report| self.acknowledge_return(report));
        }
        if let Some(remaining_time) = remaining_time {
            runtime.sleep(remaining_time).await;
        }
        if self.state.borrow().call_count == call_count {
            self.send_return(&runtime).await;
        }
    }
}

impl State {
    fn get_available(&self, now: Timestamp) -> u64 {
        if !self.is_closed && self.validity.contains(&now) {
            self.granted - self.consumed
        } else {
            0
        }
    }

    /// Renews early enough for the response to arrive before the permits run out or expire.
    fn should_renew(&self, available: u64, recent_count: u64, now: Timestamp) -> bool {
        if self.is_call_in_flight || !self.is_renewable || available > recent_count {
            return false;
        }
        let needed_in_flight = (2 * recent_count * to_millis(self.round_trip_time)).div_ceil(1000);
        let is_running_out = available <= needed_in_flight.max(1).min(self.size / 2);
        // A shorter lease ends with its window, which no renewal extends.
        let is_extendable = self.validity.end - self.validity.start >= LEASE_DURATION;
        is_running_out
            || (is_extendable
                && self.validity.end - now <= RENEWAL_MARGIN + 2 * self.round_trip_time)
    }

    fn apply_response(
        &mut self,
        grant: Option<LeaseGrant>,
        report: LeaseReport,
        call_time: Range<Timestamp>,
    ) {
        self.is_call_in_flight = false;
        self.is_renewable = grant.is_some();
        let Some(grant) = grant else { return };
        self.granted = self.granted.max(grant.granted);
        self.size = self.granted - self.consumed;
        self.validity = call_time.start..call_time.start + grant.ttl;
        self.round_trip_time = call_time.end - call_time.start;
        (self.usages, self.reported_unbilled) = (grant.usages, report.unbilled);
    }
}

/// The right to admit one request, already counted by the Store object.
#[must_use = "a permit that is not finished is billed"]
pub struct Permit {
    lease: Rc<HeldLease>,
    decision: LimitDecision,
}

impl Permit {
    /// Unless `is_forwarded`, the billable checks are given back. Returns the request's decision.
    pub fn finish(self, runtime: &impl Runtime, is_forwarded: bool) -> LimitDecision {
        let Self { lease, mut decision } = self;
        if !is_forwarded {
            decision
                .usages
                .retain(|usage| lease.find_check(usage).is_some_and(|check| !check.is_billable));
        }
        let mut state = lease.state.borrow_mut();
        state.pending -= 1;
        state.unbilled += u64::from(!is_forwarded);
        let needs_final_report = state.is_closed && state.pending == 0;
        drop(state);
        if needs_final_report {
            let task_runtime = runtime.clone();
            runtime.spawn(async move { lease.send_return(&task_runtime).await });
        }
        decision
    }
}
