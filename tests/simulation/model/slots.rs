//! Slots stay within their limit, are rejected only when all may be held, and are all released.

use super::bounds::{Counted, get_counted, may_be_active_during, must_fit_limit, must_hold_at};
use crate::{
    history::{History, ResponseKind, SentRequest},
    limits::Meter,
};

pub fn check_slots(history: &History) {
    for (limit_index, limit) in history.policy.limits.iter().enumerate() {
        if limit.meter != Meter::Slots {
            continue;
        }
        for request in history.requests.iter().filter(|request| limit.applies_to(&request.spec)) {
            let (name, index, caller) = (limit.name, request.index, request.spec.caller);
            let slot_count = limit.get_limit(caller) as usize;
            let shares_slots = |other: &&SentRequest| {
                other.index != index
                    && limit.applies_to(&other.spec)
                    && limit.get_counter_id(&other.spec) == limit.get_counter_id(&request.spec)
            };
            let others = history.requests.iter().filter(shares_slots);
            let get_holding_run = |holder: &SentRequest| {
                history.get_run(holder).filter(|_| {
                    must_fit_limit(limit, holder)
                        && get_counted(history, limit, holder) == Counted::Certainly
                })
            };
            if let Some(run) = get_holding_run(request) {
                let runs = others.filter_map(get_holding_run);
                let held =
                    runs.filter(|other| must_hold_at(history, other, run.started_at)).count();
                assert!(held < slot_count, "{name} admitted request {index} beside {held} others");
            } else if request.get_response_kind() == Some(ResponseKind::Limited { limit_index }) {
                // A slot of an IP address is also held during a lookup, a replay or a rejection.
                let may_hold = |other: &&SentRequest| {
                    get_counted(history, limit, other) != Counted::No
                        && may_be_active_during(history, other, request)
                };
                let held = others.filter(may_hold).count();
                assert!(
                    held >= slot_count,
                    "{name} rejected request {index} with {held} slots held"
                );
            }
        }
    }
    for report in &history.usage_reports {
        assert_eq!(report.usage["slots"][0]["used"], 0, "store {} leaked a slot", report.store);
    }
}
