//! Windows, months and token buckets admit no more than their limits, and reject no earlier.

use std::collections::BTreeSet;

use super::{
    bounds::{get_decision_deadline, list_duplicates},
    counter::{Charge, Counter},
    overrides::get_limit_bounds,
};
use crate::{
    clock::{MINUTE, Millis, SECOND},
    environment::MAX_CLOCK_SKEW,
    history::{History, ResponseKind, SentRequest},
    limits::{Limit, Meter, Stage},
    policy::REJECTION_TTL,
};

pub fn check_rate_limits(history: &History) {
    for (limit_index, limit) in history.policy.limits.iter().enumerate() {
        if limit.meter == Meter::Slots {
            continue;
        }
        let ids = history.requests.iter().map(|request| limit.get_counter_id(&request.spec));
        for id in ids.collect::<BTreeSet<_>>() {
            let counter = Counter::new(history, limit, id);
            counter.check_admissions_in_order();
            if !limit.has_cost_header {
                counter.check_admissions();
            }
            for request in &history.requests {
                match request
                    .get_response_kind()
                    .filter(|_| limit.get_counter_id(&request.spec) == id)
                {
                    Some(ResponseKind::Limited { limit_index: index }) if index == limit_index => {
                        counter.check_rejection(request)
                    }
                    Some(ResponseKind::Limited { limit_index: index }) => {
                        counter.check_longest_wait(request, &history.policy.limits[index])
                    }
                    Some(_) => counter.check_shadow_report(request),
                    None => {}
                }
            }
        }
    }
}

/// Classifies each rejection of an IP address's window by the earlier requests that it counted.
pub fn add_events(history: &History, events: &mut Vec<&str>) {
    for (request, response) in history.list_responses() {
        let ResponseKind::Limited { limit_index } = response.kind else { continue };
        let limit = &history.policy.limits[limit_index];
        let (Stage::Ip, Meter::Window(length)) = (limit.stage, limit.meter) else { continue };
        let earlier = history.requests[..request.index].iter().filter(|other| {
            other.spec.ip_address == request.spec.ip_address
                && other.sent_at / length == request.sent_at / length
        });
        let is_other_store =
            |other: &SentRequest| other.spec.caller.store != request.spec.caller.store;
        if earlier.clone().any(|other| other.run_index.is_some() && is_other_store(other)) {
            events.push("ip: rejected after another store's request");
        }
        if earlier.clone().any(SentRequest::is_replay) {
            events.push("ip: rejected after a replay");
        }
        if earlier
            .clone()
            .any(|other| other.get_response_kind() == Some(ResponseKind::LookupRejected))
        {
            events.push("ip: rejected after a failed lookup");
        }
    }
}

impl Counter<'_> {
    /// The most that may be admitted from `start` to `end` inclusive, under `limit`.
    fn get_capacity(&self, limit: u64, start: Millis, end: Millis) -> u64 {
        match self.limit.meter {
            Meter::Window(length) => limit * (end / length - start / length + 1),
            Meter::TokenBucket { burst } => burst + limit * (end - start) / MINUTE,
            _ => limit * (1 + u64::from(self.get_window(start).end <= end)),
        }
    }

    /// No period holds more certain charges than its capacity. Where callers' limits differ, those
    /// with a higher one are left out of a lower one's sum.
    fn check_admissions(&self) {
        for first in self.list_certain_charges() {
            let (start, mut total) = (first.earliest_at, 0);
            for charge in self.list_certain_charges() {
                if !charge.must_fit || charge.earliest_at < start || charge.limit > first.limit {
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
    /// may then be admitted, but not those sent later. The same holds for a long window that repeats
    /// have filled.
    fn check_admissions_in_order(&self) {
        let is_applicable = |charge: &&Charge| {
            charge.must_fit
                && (self.limit.has_cost_header
                    || charge.is_overridden
                    || self.limit.is_long_window())
        };
        for charge in self.list_certain_charges().filter(is_applicable) {
            let window = self.get_window(charge.earliest_at);
            let earlier = self.list_certain_charges().filter(|other| {
                // A permit that was leased earlier is not reported, though later requests were.
                (other.must_fit || !self.limit.is_shadow)
                    && window.contains(&other.earliest_at)
                    && other.latest_at < charge.earliest_at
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

    /// A rejection may be a cached copy of an earlier one, and so predate its request.
    fn get_earliest_rejection_time(&self, request: &SentRequest) -> Millis {
        let spec = &request.spec;
        let ttl = match (self.limit.stage, self.limit.meter) {
            (Stage::Ip, Meter::Window(length)) => length,
            _ => REJECTION_TTL,
        };
        let sources = self.history.requests.iter().filter(|other| {
            let kind = other.get_response_kind();
            let shares_cache = match self.limit.stage {
                Stage::Ip => other.spec.ip_address == spec.ip_address,
                _ => {
                    (other.spec.caller.store, other.spec.caller.install)
                        == (spec.caller.store, spec.caller.install)
                }
            };
            shares_cache
                && matches!(
                    kind,
                    None | Some(ResponseKind::Unavailable | ResponseKind::Limited { .. })
                )
                && request.sent_at <= get_decision_deadline(self.history, other) + ttl
        });
        sources.map(|source| source.sent_at).fold(request.sent_at, Millis::min)
    }

    /// If the rule `rejecting` is reported while this rule is full too, its wait is no shorter.
    fn check_longest_wait(&self, request: &SentRequest, rejecting: &Limit) {
        let (limit, spec, response) =
            (self.limit, &request.spec, request.response.as_ref().unwrap());
        let is_applicable = limit.stage == rejecting.stage
            && matches!(limit.stage, Stage::Ip | Stage::Rule)
            && matches!(limit.meter, Meter::Window(_))
            && !limit.is_shadow
            && limit.applies_to(spec);
        // A duplicate meets the billable rules apart from the others.
        if !is_applicable || list_duplicates(self.history, request).next().is_some() {
            return;
        }
        let decided_after = self.get_earliest_rejection_time(request);
        let window = self.get_window(response.headers_at);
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

    /// A shadow window reports a request only if it is full. It does not wait for the return of
    /// leases, which hold under a tenth of the limit.
    fn check_shadow_report(&self, request: &SentRequest) {
        let (limit, spec, response) =
            (self.limit, &request.spec, request.response.as_ref().unwrap());
        // A group's window has the same name as its slots.
        let is_applicable = response.shadow_name.as_deref() == Some(limit.name)
            && limit.name != "images"
            && matches!(limit.meter, Meter::Window(_) | Meter::Month);
        if !is_applicable {
            return;
        }
        let period = request.sent_at..=response.headers_at;
        let limit_bounds = get_limit_bounds(self.history, limit, spec.caller, period.clone());
        let windows =
            self.get_window(request.sent_at).start..self.get_window(response.headers_at).end;
        let max_used = self.get_max_used(&windows, period) + limit_bounds.end() / 10;
        assert!(
            max_used + limit.get_cost(spec) > *limit_bounds.start(),
            "the shadow limit {} reported request {} with at most {max_used} used",
            limit.name,
            request.index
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
        let mut window = self.get_window(request.sent_at);
        while self.get_max_used(&window, period.clone()) + cost <= limit {
            assert!(window.end <= response.headers_at, "{name} rejected request {index} early");
            window = self.get_window(window.end);
        }
        if self.limit.meter == Meter::Month {
            assert_eq!(response.retry_after, None, "the 402 of request {index} has Retry-After");
            return;
        }
        // `window` is the first that can have been full, and the last is the one at the response.
        let retry_after = response.retry_after.unwrap();
        let last_end = self.get_window(response.headers_at).end;
        assert!(
            response.headers_at + retry_after + MAX_CLOCK_SKEW >= window.end
                && request.sent_at + retry_after <= last_end + SECOND + MAX_CLOCK_SKEW,
            "Retry-After of request {index} is {retry_after} ms, which is not the end of {name}"
        );
    }
}
