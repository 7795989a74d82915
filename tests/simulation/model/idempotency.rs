//! A key runs once, a stored response is final, and each 409, 422 and 429 for a key has a cause.

use super::{
    bounds::{list_duplicates, may_hold_during, must_hold_at},
    records::{
        get_stored_run_index, has_same_fingerprint, may_be_declined, may_be_stored,
        may_be_stored_without_body, may_have_unknown_outcome,
    },
};
use crate::{
    history::{History, ReceivedResponse, ResponseKind, Run, SentRequest},
    policy::DUPLICATE_WAIT,
};

pub fn check_idempotency(history: &History) {
    for request in &history.requests {
        if let Some(run) = history.get_run(request) {
            check_run(history, request, run);
        }
        if let Some(response) = &request.response {
            check_stored_response(history, request);
            check_cause(history, request, response);
        }
    }
}

fn check_run(history: &History, request: &SentRequest, run: &Run) {
    for other in
        list_duplicates(history, request).filter(|other| other.run_index < request.run_index)
    {
        let Some(earlier) = history.get_run(other) else { continue };
        let (index, other_index) = (request.index, other.index);
        assert!(
            !must_hold_at(history, earlier, run.started_at),
            "request {index} ran while request {other_index} held its key"
        );
        assert!(
            !history.policy.is_at_most_once || may_be_declined(history, other, earlier),
            "request {index} repeats the write of request {other_index} under at_most_once"
        );
    }
}

fn check_stored_response(history: &History, request: &SentRequest) {
    let Some(run_index) = get_stored_run_index(history, request) else { return };
    for other in list_duplicates(history, request) {
        let index = other.index;
        assert!(
            other.run_index <= Some(run_index),
            "request {index} ran after run {run_index} was stored"
        );
        if let Some(ResponseKind::Replayed { run_index: replayed }) = other.get_response_kind() {
            assert_eq!(
                replayed, run_index,
                "request {index} replays another run than the stored one"
            );
        }
    }
}

/// A response that depends on a key's record needs another request that can have left that record.
fn check_cause(history: &History, request: &SentRequest, response: &ReceivedResponse) {
    let mut others =
        list_duplicates(history, request).filter(|other| other.sent_at <= response.headers_at);
    let is_justified = match response.kind {
        ResponseKind::Replayed { run_index } => others.any(|other| {
            other.run_index == Some(run_index)
                && has_same_fingerprint(other, request)
                && may_be_stored(history, other)
        }),
        ResponseKind::ReplayedWithoutBody => others.any(|other| {
            has_same_fingerprint(other, request) && may_be_stored_without_body(history, other)
        }),
        ResponseKind::KeyReused => others.any(|other| {
            !has_same_fingerprint(other, request)
                && (may_hold_during(history, other, request)
                    || may_be_stored(history, other)
                    || may_have_unknown_outcome(history, other))
        }),
        ResponseKind::OutcomeUnknown => others.any(|other| {
            has_same_fingerprint(other, request) && may_have_unknown_outcome(history, other)
        }),
        // A duplicate that a limit rejects also locks the key while it is being decided.
        ResponseKind::KeyBusy => {
            response.headers_at >= request.sent_at + DUPLICATE_WAIT
                && others.any(|other| {
                    may_hold_during(history, other, request)
                        || other.ended_at >= request.sent_at + DUPLICATE_WAIT
                })
        }
        _ => true,
    };
    assert!(is_justified, "request {} got {:?} without a cause", request.index, response.kind);
}

/// Lists what followed a handler's 403.
pub fn add_events(history: &History, events: &mut Vec<&str>) {
    for (request, response) in history.list_responses() {
        if let ResponseKind::Replayed { run_index } = response.kind {
            events.extend(history.runs[run_index].next_lookup_status.map(|status| match status {
                200 => "403: replayed after a successful lookup",
                429 => "403: replayed after a lookup's 429",
                _ => "403: replayed after a lookup's 5xx or reset",
            }));
        }
        let lookup_status = history.get_run(request).and_then(|run| run.next_lookup_status);
        if matches!(lookup_status, Some(401 | 403))
            && list_duplicates(history, request).any(|other| other.run_index > request.run_index)
        {
            events.push("403: ran again after a lookup's 401 or 403");
        }
    }
}
