//! A key runs once, a stored response is final, and each 409, 422 and 429 for a key has a cause.

use super::bounds::{
    has_ended_cleanly, list_duplicates, may_be_admitted_to_run, may_hold_during, must_hold_at,
};
use crate::{
    history::{History, ReceivedResponse, ResponseKind, Run, SentRequest},
    policy::{DUPLICATE_WAIT, MAX_STORED_BYTES},
};

pub fn check_idempotency(history: &History) {
    for request in &history.requests {
        if let Some(run) = history.get_run(request) {
            check_run(history, request, run);
        }
        if let Some(response) = &request.response {
            check_stored_response(history, request, response);
            check_cause(history, request, response);
        }
    }
}

fn is_storable(status: Option<u16>) -> bool {
    matches!(status, Some(201 | 400))
}

/// Whether the origin said that the write had no effect.
fn is_declined(run: &Run) -> bool {
    run.has_responded && matches!(run.status, Some(401 | 429 | 503))
}

fn has_same_fingerprint(first: &SentRequest, second: &SentRequest) -> bool {
    (first.spec.route, &first.spec.body) == (second.spec.route, &second.spec.body)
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
            !history.policy.is_at_most_once || is_declined(earlier),
            "request {index} repeats the write of request {other_index} under at_most_once"
        );
    }
}

/// A response is known to be stored if it is a replay, or if it arrived whole with no logged error.
/// A truncated 2xx is stored too, without its body.
fn check_stored_response(history: &History, request: &SentRequest, response: &ReceivedResponse) {
    let run_index = match (response.kind, history.get_run(request)) {
        (ResponseKind::Replayed { run_index }, _) => Some(run_index),
        (_, Some(run)) if run.has_responded && is_storable(run.status) => {
            let is_whole =
                response.body.as_ref() == Some(&run.body) && request.logged_error.is_none();
            let is_stored =
                is_whole || (run.status == Some(201) && has_ended_cleanly(history, request));
            request.run_index.filter(|_| is_stored)
        }
        _ => None,
    };
    let Some(run_index) = run_index else { return };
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

fn may_be_stored(history: &History, request: &SentRequest) -> bool {
    history.get_run(request).is_some_and(|run| run.has_responded && is_storable(run.status))
}

fn may_be_stored_without_body(history: &History, request: &SentRequest) -> bool {
    let is_unstorable = |run: &Run| run.is_body_faulty || run.body.0.len() > MAX_STORED_BYTES;
    may_be_stored(history, request)
        && (history.get_run(request).is_some_and(is_unstorable)
            || !has_ended_cleanly(history, request))
}

fn may_have_unknown_outcome(history: &History, request: &SentRequest) -> bool {
    let is_known = |run: &Run| {
        let is_stored = run.status == Some(201) || (run.status == Some(400) && !run.is_body_faulty);
        is_declined(run) || (run.has_responded && is_stored)
    };
    history.policy.is_at_most_once
        && may_be_admitted_to_run(request)
        && !(has_ended_cleanly(history, request) && history.get_run(request).is_some_and(is_known))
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
