//! The lower and the upper bound of one counter, from the requests and faults of a history.

use std::ops::{Range, RangeInclusive};

use super::{
    bounds::{Counted, get_counted, get_decision_deadline, has_ended_cleanly, must_fit_limit},
    overrides::{get_limit_bounds, list_possible_overrides},
};
use crate::{
    calendar::get_billing_period,
    clock::{MINUTE, Millis, SECOND},
    environment::{MAX_NETWORK_DELAY, MAX_RETURN_DELAY},
    history::{Fault, History},
    limits::{CounterId, Limit, Meter},
    policy::REJECTION_TTL,
};

/// A fault loses no more than was admitted within this time of it: 2 s of use, and the delay between
/// reserving that capacity and returning it.
const LOSS_PERIOD: Millis = 4 * SECOND;

/// What one request may have added to one counter.
pub struct Charge {
    pub request_index: usize,
    pub earliest_at: Millis,
    pub latest_at: Millis,
    /// The highest that may have applied to it.
    pub limit: u64,
    /// Whether an override certainly applied to it.
    pub is_overridden: bool,
    /// Whether the counter holds it, or else was full.
    is_certain: bool,
    /// Whether it had to fit under `limit`.
    pub must_fit: bool,
    /// The cost at admission.
    pub estimate: u64,
    /// The cost that the origin reported, or else `estimate`.
    actual: u64,
    /// From then on, the counter certainly holds `actual`.
    reported_by: Millis,
}

impl Charge {
    /// The costs that the counter can hold for this request from `at` on.
    pub fn get_cost_bounds(&self, at: Millis) -> RangeInclusive<u64> {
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
pub struct Counter<'a> {
    pub history: &'a History,
    pub limit: &'a Limit,
    billing_day: u64,
    charges: Vec<Charge>,
    losses: Vec<Loss>,
}

impl<'a> Counter<'a> {
    pub fn new(history: &'a History, limit: &'a Limit, id: CounterId) -> Self {
        let mut charges = Vec::new();
        for request in &history.requests {
            let spec = &request.spec;
            if !limit.applies_to(spec) || limit.get_counter_id(spec) != id {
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
            let overrides =
                list_possible_overrides(history, limit, spec.caller.store, period.clone());
            charges.push(Charge {
                request_index: request.index,
                earliest_at: request.sent_at,
                latest_at,
                limit: *get_limit_bounds(history, limit, spec.caller, period).end(),
                is_overridden: !overrides.contains(&None),
                is_certain: counted != Counted::Possibly,
                must_fit: must_fit_limit(limit, request) && counted != Counted::UnlessFull,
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
        let billing_day = match id {
            CounterId::Ip(_) => 1,
            CounterId::Store { store, .. } => history.policy.get_billing_day(store),
        };
        Self { history, limit, billing_day, charges, losses }
    }

    pub fn get_window(&self, at: Millis) -> Range<Millis> {
        match self.limit.meter {
            Meter::Window(length) => at / length * length..(at / length + 1) * length,
            _ => get_billing_period(self.billing_day, at),
        }
    }

    pub fn list_certain_charges(&self) -> impl Iterator<Item = &Charge> {
        self.charges.iter().filter(|charge| charge.is_certain)
    }

    pub fn get_min_used(&self, window: &Range<Millis>, at: Millis) -> u64 {
        self.list_certain_charges()
            .filter(|charge| {
                window.contains(&charge.earliest_at) && window.contains(&charge.latest_at)
            })
            .map(|charge| *charge.get_cost_bounds(at).start())
            .sum()
    }

    /// The highest count of `window` during `period`.
    pub fn get_max_used(&self, window: &Range<Millis>, period: RangeInclusive<Millis>) -> u64 {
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
    pub fn get_max_deficit(&self, limit: u64, period: RangeInclusive<Millis>) -> u64 {
        let (mut total, mut max_deficit) = (0, 0);
        for charge in self.charges.iter().rev().filter(|charge| charge.earliest_at <= *period.end())
        {
            total += charge.estimate * MINUTE;
            let refill = limit * period.start().saturating_sub(charge.latest_at);
            max_deficit = total.saturating_sub(refill).max(max_deficit);
        }
        max_deficit
    }
}
