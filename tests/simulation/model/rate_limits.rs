//! Windows, months and token buckets admit no more than their limits, and reject no earlier.

use std::ops::{Range, RangeInclusive};

use super::{
    bounds::{Counted, get_counted, get_decision_deadline, has_ended_cleanly, list_duplicates},
    overrides::{get_limit_bounds, list_possible_overrides},
};
use crate::{
    clock::{MINUTE, Millis, SECOND},
    environment::{MAX_CLOCK_SKEW, MAX_NETWORK_DELAY, MAX_RETURN_DELAY},
    history::{Fault, History, ResponseKind, SentRequest, UsageReport},
    policy::{CALLERS, Caller, Limit, MONTH_START, Meter, REJECTION_TTL, Stage},
};

/// A fault loses no more than was admitted within this time of it: 2 s of use, and the delay between
/// reserving that capacity and returning it.
const LOSS_PERIOD: Millis = 4 * SECOND;

/// What one request may have added to one counter.
struct Charge {
    request_index: usize,
    earliest_at: Millis,
    latest_at: Millis,
    /// The highest that may have applied to it.
    limit: u64,
    /// Whether an override certainly applied to it.
    is_overridden: bool,
    is_certain: bool,
    /// The cost at admission.
    estimate: u64,
    /// The cost that the origin reported, or else `estimate`.
    actual: u64,
    /// From then on, the counter certainly holds `actual`.
    reported_by: Millis,
}

impl Charge {
    /// The costs that the counter can hold for this request from `at` on.
    fn get_cost_bounds(&self, at: Millis) -> RangeInclusive<u64> {
        let other = if self.reported_by < at { self.actual } else { self.estimate };
        self.actual.min(other)..=self.actual.max(other)
    }
}

/// The capacity that one fault can have taken from a counter.
struct Loss {
    /// It can affect the windows that overlap this.
    period: RangeInclusive<Millis>,
    max_amount: u64,
    /// From then on, the counter has certainly got it back.
    refunded_by: Millis,
}

/// One counter of a limit, with its charges in the order of their `latest_at`.
struct Counter<'a> {
    history: &'a History,
    limit: &'a Limit,
    charges: Vec<Charge>,
    losses: Vec<Loss>,
}

pub fn check_rate_limits(history: &History) {
    for (limit_index, limit) in history.limits.iter().enumerate() {
        if limit.meter == Meter::Slots {
            continue;
        }
        for (position, caller) in CALLERS.iter().enumerate() {
            let shares_counter =
                |other: &Caller| limit.get_counter_id(*other) == limit.get_counter_id(*caller);
            if CALLERS[..position].iter().any(shares_counter) {
                continue;
            }
            let counter = Counter::new(history, limit, *caller);
            counter.check_admissions_in_order();
            if !limit.has_cost_header {
                counter.check_admissions();
            }
            for request in &history.requests {
                match request.get_response_kind().filter(|_| shares_counter(&request.spec.caller)) {
                    Some(ResponseKind::Limited { limit_index: index }) if index == limit_index => {
                        counter.check_rejection(request)
                    }
                    Some(ResponseKind::Limited { limit_index: index }) => {
                        counter.check_longest_wait(request, &history.limits[index])
                    }
                    _ => {}
                }
            }
        }
    }
    for (report, limit, bounds) in list_month_totals(history) {
        let gauge = match report.usage["budgets"].as_array().unwrap() {
            _ if limit.name == "month" => &report.usage["month"],
            budgets => budgets.iter().find(|budget| budget["name"] == limit.name).unwrap(),
        };
        let (used, store, name) = (gauge["used"].as_u64().unwrap(), report.store, limit.name);
        assert!(
            bounds.contains(&used),
            "{name} of store {store} ends at {used}, not in {bounds:?}"
        );
        let exported_count = report.exported_count;
        assert!(
            name != "month" || bounds.contains(&exported_count),
            "store {store} is exported with {exported_count} requests, not in {bounds:?}"
        );
    }
}

/// The number of month totals above 0 that the model knows exactly.
pub fn count_exact_month_totals(history: &History) -> usize {
    let is_exact =
        |bounds: &RangeInclusive<u64>| bounds.start() == bounds.end() && *bounds.end() > 0;
    list_month_totals(history).iter().filter(|(.., bounds)| is_exact(bounds)).count()
}

/// The bounds of each month's count in each usage report.
fn list_month_totals(history: &History) -> Vec<(&UsageReport, &Limit, RangeInclusive<u64>)> {
    let mut totals = Vec::new();
    for report in &history.usage_reports {
        let (at, month) = (*report.read_during.end(), Meter::Month);
        let window = get_window(month, at);
        if !window.contains(report.read_during.start()) {
            continue;
        }
        let caller = *CALLERS.iter().find(|caller| caller.store == report.store).unwrap();
        for limit in history.limits.iter().filter(|limit| limit.meter == month) {
            let counter = Counter::new(history, limit, caller);
            let min_used = counter.get_min_used(&window, at);
            totals.push((report, limit, min_used..=counter.get_max_used(&window, at..=at)));
        }
    }
    totals
}

fn get_window(meter: Meter, at: Millis) -> Range<Millis> {
    match meter {
        Meter::Window(length) => at / length * length..(at / length + 1) * length,
        _ if at < MONTH_START => 0..MONTH_START,
        _ => MONTH_START..Millis::MAX,
    }
}

impl<'a> Counter<'a> {
    fn new(history: &'a History, limit: &'a Limit, caller: Caller) -> Self {
        let mut charges = Vec::new();
        for request in &history.requests {
            let spec = &request.spec;
            if !limit.applies_to(spec)
                || limit.get_counter_id(spec.caller) != limit.get_counter_id(caller)
            {
                continue;
            }
            let counted = get_counted(history, limit, request);
            if counted == Counted::No {
                continue;
            }
            let run =
                history.get_run(request).filter(|run| limit.has_cost_header && run.has_responded);
            let is_reported = run.is_some() && has_ended_cleanly(history, request);
            let latest_at = get_decision_deadline(history, request);
            let period = request.sent_at..=latest_at;
            let overrides = list_possible_overrides(history, limit, caller.store, period.clone());
            charges.push(Charge {
                request_index: request.index,
                earliest_at: request.sent_at,
                latest_at,
                limit: *get_limit_bounds(history, limit, spec.caller, period).end(),
                is_overridden: !overrides.contains(&None),
                is_certain: counted == Counted::Certainly,
                estimate: limit.get_cost(spec),
                actual: run.and_then(|run| run.reported_cost).unwrap_or(limit.get_cost(spec)),
                reported_by: if is_reported { request.ended_at } else { Millis::MAX },
            });
        }
        charges.sort_by_key(|charge| charge.latest_at);
        let max_limit = charges.iter().map(|charge| charge.limit).max().unwrap_or(0);
        let get_max_loss = |at: Millis| {
            let recent = charges.iter().filter(|charge| {
                charge.earliest_at <= at + LOSS_PERIOD && at <= charge.latest_at + LOSS_PERIOD
            });
            recent.map(|charge| charge.estimate).sum::<u64>().min(max_limit / 10)
        };
        let to_loss = |&(at, fault): &(Millis, Fault)| {
            // A late call for permits takes them from the window in which it arrives.
            let is_late = matches!(fault, Fault::CallDelayed | Fault::LeaseRepeated);
            let duration = if is_late { MAX_NETWORK_DELAY } else { LOSS_PERIOD };
            let is_refunded = fault == Fault::ReturnDelayed;
            Loss {
                period: at..=at + duration,
                max_amount: get_max_loss(at),
                refunded_by: if is_refunded {
                    at + MAX_RETURN_DELAY + REJECTION_TTL
                } else {
                    Millis::MAX
                },
            }
        };
        let losses = history.faults.iter().map(to_loss).collect();
        Self { history, limit, charges, losses }
    }

    fn list_certain_charges(&self) -> impl Iterator<Item = &Charge> {
        self.charges.iter().filter(|charge| charge.is_certain)
    }

    /// The most that may be admitted from `start` to `end` inclusive, under `limit`.
    fn get_capacity(&self, limit: u64, start: Millis, end: Millis) -> u64 {
        match self.limit.meter {
            Meter::Window(length) => limit * (end / length - start / length + 1),
            Meter::TokenBucket { burst } => burst + limit * (end - start) / MINUTE,
            _ => limit * (1 + u64::from(start < MONTH_START && MONTH_START <= end)),
        }
    }

    /// No period holds more certain charges than its capacity. Where callers' limits differ, those
    /// with a higher one are left out of a lower one's sum.
    fn check_admissions(&self) {
        for first in self.list_certain_charges() {
            let (start, mut total) = (first.earliest_at, 0);
            for charge in self.list_certain_charges() {
                if charge.earliest_at < start || charge.limit > first.limit {
                    continue;
                }
                total += charge.estimate;
                let capacity = self.get_capacity(first.limit, start, charge.latest_at);
                assert!(
                    total <= capacity,
                    "{} admitted {total} from request {} to request {}, above {capacity}",
                    self.limit.name,
                    first.request_index,
                    charge.request_index
                );
            }
        }
    }

    /// A count can be above its limit after a reported cost or a lower override. Requests in flight
    /// may then be admitted, but not those sent later.
    fn check_admissions_in_order(&self) {
        let is_applicable = |charge: &&Charge| self.limit.has_cost_header || charge.is_overridden;
        for charge in self.list_certain_charges().filter(is_applicable) {
            let window = get_window(self.limit.meter, charge.earliest_at);
            let earlier = self.list_certain_charges().filter(|other| {
                window.contains(&other.earliest_at) && other.latest_at < charge.earliest_at
            });
            let used: u64 =
                earlier.map(|other| *other.get_cost_bounds(charge.earliest_at).start()).sum();
            assert!(
                used + charge.estimate <= charge.limit || !window.contains(&charge.latest_at),
                "{} admitted request {} with {used} used",
                self.limit.name,
                charge.request_index
            );
        }
    }

    fn get_min_used(&self, window: &Range<Millis>, at: Millis) -> u64 {
        self.list_certain_charges()
            .filter(|charge| {
                window.contains(&charge.earliest_at) && window.contains(&charge.latest_at)
            })
            .map(|charge| *charge.get_cost_bounds(at).start())
            .sum()
    }

    /// The highest count of `window` during `period`.
    fn get_max_used(&self, window: &Range<Millis>, period: RangeInclusive<Millis>) -> u64 {
        let (start, end) = period.into_inner();
        let charges = self.charges.iter().filter(|charge| {
            charge.earliest_at <= end.min(window.end - 1) && window.start <= charge.latest_at
        });
        let losses = self.losses.iter().filter(|loss| {
            window.start <= *loss.period.end()
                && *loss.period.start() <= end
                && start <= loss.refunded_by
        });
        charges.map(|charge| charge.get_cost_bounds(start).into_inner().1).sum::<u64>()
            + losses.map(|loss| loss.max_amount).sum::<u64>()
    }

    /// The most tokens that can be missing during `period`, in units of 1 / `MINUTE` token.
    fn get_max_deficit(&self, limit: u64, period: RangeInclusive<Millis>) -> u64 {
        let (mut total, mut max_deficit) = (0, 0);
        for charge in self.charges.iter().rev().filter(|charge| charge.earliest_at <= *period.end())
        {
            total += charge.estimate * MINUTE;
            let refill = limit * period.start().saturating_sub(charge.latest_at);
            max_deficit = total.saturating_sub(refill).max(max_deficit);
        }
        max_deficit
    }

    /// A rejection may be a cached copy of an earlier one, and so predate its request.
    fn get_earliest_rejection_time(&self, request: &SentRequest) -> Millis {
        let spec = &request.spec;
        let sources = self.history.requests.iter().filter(|other| {
            let kind = other.get_response_kind();
            (other.spec.caller.store, other.spec.caller.install)
                == (spec.caller.store, spec.caller.install)
                && matches!(
                    kind,
                    None | Some(ResponseKind::Unavailable | ResponseKind::Limited { .. })
                )
                && request.sent_at <= get_decision_deadline(self.history, other) + REJECTION_TTL
        });
        sources.map(|source| source.sent_at).fold(request.sent_at, Millis::min)
    }

    /// If the rule `rejecting` is reported while this rule is full too, its wait is no shorter.
    fn check_longest_wait(&self, request: &SentRequest, rejecting: &Limit) {
        let (limit, spec, response) =
            (self.limit, &request.spec, request.response.as_ref().unwrap());
        let is_applicable = (limit.stage, rejecting.stage) == (Stage::Rule, Stage::Rule)
            && matches!(limit.meter, Meter::Window(_))
            && limit.applies_to(spec);
        // A duplicate meets the billable rules apart from the others.
        if !is_applicable || list_duplicates(self.history, request).next().is_some() {
            return;
        }
        let decided_after = self.get_earliest_rejection_time(request);
        let window = get_window(limit.meter, response.headers_at);
        let used = self.get_min_used(&(window.start..decided_after), request.sent_at);
        let is_full = used + limit.get_cost(spec) > limit.get_limit(spec.caller);
        let is_too_short = |wait| response.headers_at + wait + MAX_CLOCK_SKEW < window.end;
        assert!(
            !is_full || !response.retry_after.is_some_and(is_too_short),
            "Retry-After of request {} is shorter than the wait for {}",
            request.index,
            limit.name
        );
    }

    fn check_rejection(&self, request: &SentRequest) {
        let (name, index, spec) = (self.limit.name, request.index, &request.spec);
        assert!(self.limit.applies_to(spec), "{name} does not apply to request {index}");
        let response = request.response.as_ref().unwrap();
        let period = request.sent_at..=response.headers_at;
        let decided_after =
            self.get_earliest_rejection_time(request).max(request.sent_at - REJECTION_TTL);
        let decision_period = decided_after..=response.headers_at;
        let limit =
            *get_limit_bounds(self.history, self.limit, spec.caller, decision_period).start();
        let cost = self.limit.get_cost(spec);
        if let Meter::TokenBucket { burst } = self.limit.meter {
            let deficit = self.get_max_deficit(limit, period);
            assert!(deficit > (burst - cost) * MINUTE, "{name} rejected request {index} early");
            return;
        }
        let mut window = get_window(self.limit.meter, request.sent_at);
        while self.get_max_used(&window, period.clone()) + cost <= limit {
            assert!(window.end <= response.headers_at, "{name} rejected request {index} early");
            window = get_window(self.limit.meter, window.end);
        }
        if self.limit.meter == Meter::Month {
            assert_eq!(response.retry_after, None, "the 402 of request {index} has Retry-After");
            return;
        }
        // `window` is the first that can have been full, and the last is the one at the response.
        let retry_after = response.retry_after.unwrap();
        let last_end = get_window(self.limit.meter, response.headers_at).end;
        assert!(
            response.headers_at + retry_after + MAX_CLOCK_SKEW >= window.end
                && request.sent_at + retry_after <= last_end + SECOND + MAX_CLOCK_SKEW,
            "Retry-After of request {index} is {retry_after} ms, which is not the end of {name}"
        );
    }
}
