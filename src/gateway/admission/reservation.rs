//! The slots that an admitted request holds, and the costs that it has yet to report.

use futures_util::future::join_all;

use crate::{
    config::{MAX_COUNT, Route},
    durable_objects::{
        messages::{LimitRequest, ReleaseSlots, RenewSlots, ReportCosts},
        rpc,
    },
    error::ErrorKind,
    gateway::{RequestContext, RequestLog},
    http::Headers,
    identity::CallerName,
    platform::{ObjectAddress, WorkerRuntime},
    rate_limit::{Check, Meter},
    rejection::Rejection,
    time::{Duration, Timestamp},
};

/// It has no `Drop`: the origin may still be working on a request that is lost.
#[must_use = "a slot that is not released stays taken until it expires"]
pub struct Reservation<R: WorkerRuntime> {
    log: RequestLog<R>,
    slots: Vec<HeldSlots>,
    /// An IP rule's rejection that would outlast the request's record. Such a request may be
    /// replayed, but must not be forwarded.
    pub waived_rejection: Option<Rejection>,
}

/// What the request holds in one object.
struct HeldSlots {
    object: ObjectAddress,
    caller: Option<CallerName>,
    admitted_at: Timestamp,
    counter_keys: Vec<String>,
    /// Each rule that has a `cost_header`: that header, and the rule's checks.
    cost_rules: Vec<(String, Vec<Check>)>,
}

impl<R: WorkerRuntime> Reservation<R> {
    pub fn new(context: &RequestContext<R>) -> Self {
        Self { log: context.log.clone(), slots: Vec::new(), waived_rejection: None }
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// Whether a slot counts in a limit, and does not only await a reported cost.
    pub fn has_limited_slot(&self) -> bool {
        let mut keys = self.slots.iter().flat_map(|held| &held.counter_keys);
        keys.any(|key| key.starts_with(Meter::Slots.key_prefix()))
    }

    /// Moves the slots, and the duty to settle them, to a new reservation.
    pub fn take(&mut self) -> Self {
        Self {
            log: self.log.clone(),
            slots: std::mem::take(&mut self.slots),
            waived_rejection: None,
        }
    }

    pub fn add_slots(
        &mut self,
        route: &Route,
        object: ObjectAddress,
        limits: &LimitRequest,
        admitted_at: Timestamp,
    ) {
        let slot_checks = limits.checks.iter().filter(|check| check.meter.takes_slot());
        let counter_keys: Vec<_> =
            slot_checks.map(|check| check.get_counter_key(admitted_at)).collect();
        if counter_keys.is_empty() {
            return;
        }
        let cost_rules = route.rules.iter().filter_map(|rule| {
            let header = rule.cost_header.clone()?;
            let checks: Vec<_> =
                limits.checks.iter().filter(|check| check.name == rule.name).cloned().collect();
            (!checks.is_empty()).then_some((header, checks))
        });
        let (caller, cost_rules) = (limits.caller.clone(), cost_rules.collect());
        self.slots.push(HeldSlots { object, caller, admitted_at, counter_keys, cost_rules });
    }

    /// Reads the real costs from the origin's `headers`. The future reports them.
    pub fn report_costs(&mut self, headers: &Headers) -> impl Future<Output = ()> + use<R> {
        let mut reports = Vec::new();
        for held in &mut self.slots {
            let rules = take_reported_costs(held, headers, &self.log);
            if !rules.is_empty() {
                let (caller, owner) = (held.caller.clone(), self.log.request_id());
                reports.push((
                    held.object.clone(),
                    ReportCosts { caller, owner, admitted_at: held.admitted_at, rules },
                ));
            }
        }
        self.slots.retain(|held| !held.counter_keys.is_empty());
        let log = self.log.clone();
        async move {
            for (object, report) in reports {
                if let Err(error) =
                    Box::pin(rpc::call_with_retry(log.runtime(), &object, &report, None)).await
                {
                    log.add_error(&error.context("a cost could not be reported"));
                }
            }
        }
    }

    pub async fn renew(&self, ttl: Duration) {
        for held in &self.slots {
            let request = RenewSlots {
                owner: self.log.request_id(),
                counter_keys: held.counter_keys.clone(),
                ttl,
            };
            if let Err(error) =
                rpc::call_with_retry(self.log.runtime(), &held.object, &request, None).await
            {
                self.log.add_error(&error.context("a slot could not be renewed"));
            }
        }
    }

    /// Releases the slots. If that fails, they expire.
    pub async fn settle(self) {
        let log = &self.log;
        let release = async |HeldSlots { object, counter_keys, .. }| {
            let request = ReleaseSlots { owner: log.request_id(), counter_keys };
            if let Err(error) = rpc::call_with_retry(log.runtime(), &object, &request, None).await {
                log.add_error(&error.context("a slot could not be released"));
            }
        };
        if !self.slots.is_empty() {
            join_all(self.slots.into_iter().map(release)).await;
        }
    }

    pub fn settle_in_background(self) {
        if !self.is_empty() {
            self.log.runtime().clone().spawn(self.settle());
        }
    }
}

/// Returns each rule whose cost `headers` report, with that cost. A report ends the rule's pending
/// state, so that needs no release.
fn take_reported_costs<R: WorkerRuntime>(
    held: &mut HeldSlots,
    headers: &Headers,
    log: &RequestLog<R>,
) -> Vec<(Vec<Check>, u64)> {
    let mut reported = Vec::new();
    for (header, checks) in std::mem::take(&mut held.cost_rules) {
        let Some(text) = headers.get(&header) else { continue };
        let Some(cost) = text.parse().ok().filter(|cost| *cost <= MAX_COUNT) else {
            let message =
                format!("the origin's {header} is not a whole number from 0 to {MAX_COUNT}");
            log.add_error(&ErrorKind::OriginFailed.with_message(message));
            continue;
        };
        for check in checks.iter().filter(|check| check.meter == Meter::PendingCosts) {
            let pending_key = check.get_counter_key(held.admitted_at);
            held.counter_keys.retain(|key| *key != pending_key);
        }
        reported.push((checks, cost));
    }
    reported
}
