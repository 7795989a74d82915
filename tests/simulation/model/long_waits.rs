//! A limit whose wait would outlast a write's record does not reject a repeat of that write.

use std::collections::BTreeMap;

use super::{
    bounds::{has_ended_cleanly, list_duplicates, must_hold_at},
    counter::Counter,
    identity::may_have_lookup_status,
    records::{get_stored_run_index, has_same_fingerprint, may_be_declined},
};
use crate::{
    history::{History, ResponseKind, SentRequest},
    limits::{Meter, Stage},
    policy::RECORD_TTL,
};

pub fn check_long_waits(history: &History) {
    for (request, response) in history.list_responses() {
        let ResponseKind::Limited { limit_index } = response.kind else { continue };
        let limit = &history.policy.limits[limit_index];
        if limit.meter != Meter::Month && response.retry_after <= Some(RECORD_TTL) {
            continue;
        }
        // A caller whose credential the origin rejects has no access to its records.
        let may_be_unauthorized = limit.stage == Stage::Ip
            && [401, 403]
                .into_iter()
                .any(|status| may_have_lookup_status(history, request, status));
        for other in list_duplicates(history, request) {
            assert!(
                may_be_unauthorized || !must_have_record(history, other, request),
                "{} rejected request {} for longer than the record of request {} lasts",
                limit.name,
                request.index,
                other.index
            );
        }
    }
}

/// Whether `first` shows that `repeat` had a record from its sending to its end.
fn must_have_record(history: &History, first: &SentRequest, repeat: &SentRequest) -> bool {
    let is_stored = get_stored_run_index(history, first).is_some();
    let run = history.get_run(first).filter(|run| run.started_at < repeat.sent_at);
    let is_held = run.is_some_and(|run| {
        let is_final = history.policy.is_at_most_once && !may_be_declined(history, first, run);
        is_final
            || (is_stored && has_ended_cleanly(history, first))
            || must_hold_at(history, run, repeat.ended_at)
    });
    has_same_fingerprint(first, repeat)
        && (is_held || (is_stored && first.ended_at < repeat.sent_at))
}

/// Lists what became of the repeats that met a full long window.
pub fn add_events(history: &History, events: &mut Vec<&str>) {
    let limits = history.policy.limits.iter().enumerate();
    for (index, limit) in limits.filter(|(_, limit)| limit.is_long_window() && !limit.is_shadow) {
        let mut counters = BTreeMap::new();
        for (request, response) in history.list_responses() {
            let (spec, sent_at) = (&request.spec, request.sent_at);
            if spec.key.is_none() || !limit.applies_to(spec) {
                continue;
            }
            let id = limit.get_counter_id(spec);
            let counter = counters.entry(id).or_insert_with(|| Counter::new(history, limit, id));
            let used = counter.get_min_used(&(counter.get_window(sent_at).start..sent_at), sent_at);
            let is_rejected = response.kind == ResponseKind::Limited { limit_index: index };
            if used < limit.get_limit(spec.caller) && !is_rejected {
                continue;
            }
            let is_running = |other| {
                history.get_run(other).is_some_and(|run| must_hold_at(history, run, sent_at))
            };
            let mut others = list_duplicates(history, request);
            events.push(match (response.kind, limit.stage) {
                _ if !limit.outlasts_record(sent_at) => {
                    if !is_rejected
                        || !others.any(|other| must_have_record(history, other, request))
                    {
                        continue;
                    }
                    "long window: rejected a repeat shortly before its end"
                }
                (ResponseKind::Replayed { .. }, Stage::Ip) => {
                    "long window: replay for a full IP address"
                }
                (ResponseKind::Replayed { .. }, _) => "long window: replay for a full store",
                (ResponseKind::KeyBusy, _) => "long window: KeyBusy",
                (ResponseKind::OutcomeUnknown, _) => "long window: OutcomeUnknown",
                _ if is_rejected && others.any(is_running) => {
                    "long window: rejected a duplicate after its wait"
                }
                _ => continue,
            });
        }
    }
}
