//! What can be deduced of one request from outside: when it was decided, and what it then held.

use crate::{
    clients::DISCONNECT_GRACE_PERIOD,
    clock::Millis,
    environment::MAX_NETWORK_DELAY,
    history::{History, ResponseKind, Run, SentRequest},
    limits::{Limit, Stage},
    policy::{CLAIM_TTL, DUPLICATE_WAIT, ORIGIN_TIMEOUT},
};

/// How long after its client's last sight of it a request may still be admitted.
const MAX_ADMISSION_LAG: Millis = DISCONNECT_GRACE_PERIOD + DUPLICATE_WAIT + 4 * MAX_NETWORK_DELAY;

/// Whether the request may have been admitted, though it did not run.
fn is_admission_unknown(request: &SentRequest) -> bool {
    request.run_index.is_none()
        && matches!(request.get_response_kind(), None | Some(ResponseKind::Unavailable))
}

pub fn may_be_admitted_to_run(request: &SentRequest) -> bool {
    request.run_index.is_some() || is_admission_unknown(request)
}

/// The latest instant at which the request can have been admitted or rejected.
pub fn get_decision_deadline(history: &History, request: &SentRequest) -> Millis {
    match (history.get_run(request), &request.response) {
        (Some(run), _) => run.started_at,
        (None, Some(response)) if !is_admission_unknown(request) => response.headers_at,
        (None, _) => request.ended_at + MAX_ADMISSION_LAG,
    }
}

/// Whether the client waited for the response's end, and no fault occurred until then.
pub fn has_ended_cleanly(history: &History, request: &SentRequest) -> bool {
    !request.has_disconnected
        && !is_admission_unknown(request)
        && history.count_faults(request.sent_at..=request.ended_at) == 0
}

/// The latest instant at which the request can still hold a slot or a claim.
fn get_release_deadline(history: &History, request: &SentRequest) -> Millis {
    if has_ended_cleanly(history, request) {
        return request.ended_at;
    }
    let last_renewal_at = request.ended_at + MAX_ADMISSION_LAG;
    let active_until = history.get_run(request).map_or(0, |run| run.active_until);
    last_renewal_at.max(active_until + ORIGIN_TIMEOUT + MAX_NETWORK_DELAY) + CLAIM_TTL
}

/// Whether `holder` may have held its store's slots and its claim when `request` was decided.
pub fn may_hold_during(history: &History, holder: &SentRequest, request: &SentRequest) -> bool {
    may_be_admitted_to_run(holder) && may_be_active_during(history, holder, request)
}

/// Whether `request` may have been decided between the arrival of `holder` and its last release.
pub fn may_be_active_during(
    history: &History,
    holder: &SentRequest,
    request: &SentRequest,
) -> bool {
    holder.index != request.index
        && holder.sent_at <= get_decision_deadline(history, request)
        && request.sent_at <= get_release_deadline(history, holder)
}

/// Whether `run` must still hold its slots and claim at `at`. Past the origin timeout that depends
/// on renewals, which a fault can prevent.
pub fn must_hold_at(history: &History, run: &Run, at: Millis) -> bool {
    (run.started_at..run.active_until).contains(&at)
        && (at < run.started_at + ORIGIN_TIMEOUT || history.count_faults(run.started_at..=at) == 0)
}

/// The other requests with the same credential and `Idempotency-Key`. A request that was
/// forwarded without an identity has no record, and so no duplicates.
pub fn list_duplicates<'a>(
    history: &'a History,
    request: &'a SentRequest,
) -> impl Iterator<Item = &'a SentRequest> {
    let spec = &request.spec;
    let uses_key = spec.key.is_some() && !history.is_unidentified(request);
    let candidates = if uses_key { &history.requests[..] } else { &[] };
    candidates.iter().filter(move |other| {
        other.spec.key == spec.key
            && other.spec.caller == spec.caller
            && other.index != request.index
            && !history.is_unidentified(other)
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Counted {
    No,
    Possibly,
    /// It is a repeat, which the limit counted if it had capacity and admitted in any case.
    UnlessFull,
    Certainly,
}

/// Whether `limit`, which applies to `request`, counted it.
pub fn get_counted(history: &History, limit: &Limit, request: &SentRequest) -> Counted {
    if history.is_unidentified(request) && limit.stage != Stage::Ip {
        return Counted::No;
    }
    if request.run_index.is_some() {
        return Counted::Certainly;
    }
    let Some(kind) = request.get_response_kind().filter(|_| !is_admission_unknown(request)) else {
        return Counted::Possibly;
    };
    if limit.is_billable() {
        return Counted::No;
    }
    let counted = match kind {
        ResponseKind::Limited { limit_index } => {
            let rejecting = &history.policy.limits[limit_index];
            let is_counted = match limit.stage {
                Stage::Ip | Stage::Install => rejecting.stage > limit.stage,
                Stage::Store => rejecting.stage == Stage::Forward,
                Stage::Rule | Stage::Forward => false,
            };
            // A duplicate is counted before it waits, and meets the billable limits and a full long
            // window only if it then runs in place of the first.
            let may_have_waited = || {
                list_duplicates(history, request).any(|other| {
                    let overlaps =
                        other.sent_at <= request.ended_at && request.sent_at <= other.ended_at;
                    overlaps || may_hold_during(history, other, request)
                })
            };
            if is_counted {
                Counted::Certainly
            } else if (rejecting.is_billable() || rejecting.is_long_window()) && may_have_waited() {
                Counted::Possibly
            } else {
                Counted::No
            }
        }
        _ if may_end_at_ip_stage(history, request) => Counted::Possibly,
        _ if limit.stage == Stage::Ip => Counted::Certainly,
        // The lookup that confirms a replay follows its admission.
        ResponseKind::LookupRejected | ResponseKind::OriginFailed => match request.spec.key {
            Some(_) => Counted::Possibly,
            None => Counted::No,
        },
        _ => Counted::Certainly,
    };
    let may_be_exempt = request.spec.key.is_some()
        && !limit.is_shadow
        && [request.sent_at, request.ended_at].into_iter().any(|at| limit.outlasts_record(at));
    if counted == Counted::Certainly && may_be_exempt { Counted::UnlessFull } else { counted }
}

/// A full long window of an IP address must look up the caller and wait for its record before it
/// can decide. If either fails, no limit has admitted the request.
fn may_end_at_ip_stage(history: &History, request: &SentRequest) -> bool {
    let is_undecided =
        request.has_lookup_failure() || request.get_response_kind() == Some(ResponseKind::KeyBusy);
    is_undecided
        && request.spec.key.is_some()
        && history.policy.limits.iter().any(|limit| {
            limit.stage == Stage::Ip && limit.is_long_window() && limit.applies_to(&request.spec)
        })
}

/// Whether `request`, if `limit` counted it, had to fit under that limit. A shadow limit may count
/// any number of requests, but must report those that do not fit.
pub fn must_fit_limit(limit: &Limit, request: &SentRequest) -> bool {
    !limit.is_shadow
        || request.response.as_ref().is_some_and(|response| response.shadow_name.is_none())
}
