//! What can be deduced from outside of the record that one keyed write left.

use super::bounds::{has_ended_cleanly, may_be_admitted_to_run};
use crate::{
    history::{History, ResponseKind, Run, SentRequest},
    origin::MAX_LOOKUP_TIME,
    policy::{MAX_STORED_BYTES, REJECTION_TTL},
};

pub fn has_same_fingerprint(first: &SentRequest, second: &SentRequest) -> bool {
    (first.spec.route, &first.spec.body) == (second.spec.route, &second.spec.body)
}

/// Whether the origin said that the write had no effect.
fn is_declined(run: &Run) -> bool {
    let is_caller_rejected = matches!(run.next_lookup_status, Some(401 | 403));
    run.has_responded && (matches!(run.status, Some(401 | 429 | 503)) || is_caller_rejected)
}

/// After a 403, a cached 401 or 403 of an earlier lookup may stand in for a fresh one.
pub fn may_be_declined(history: &History, request: &SentRequest, run: &Run) -> bool {
    let period = run.started_at - REJECTION_TTL..=run.active_until + MAX_LOOKUP_TIME;
    let may_use_cached_rejection = run.has_responded
        && (run.status, run.next_lookup_status) == (Some(403), None)
        && history.failed_lookups.iter().any(|lookup| {
            lookup.token == request.spec.caller.token
                && matches!(lookup.status, 401 | 403)
                && period.contains(&lookup.at)
        });
    is_declined(run) || may_use_cached_rejection
}

fn is_storable(run: &Run) -> bool {
    run.has_responded && matches!(run.status, Some(201 | 400 | 403)) && !is_declined(run)
}

/// The index of the run that `request` shows to be stored. A response is known to be stored if it
/// is a replay, or if it arrived whole with no logged error. A truncated 2xx is stored too, without
/// its body.
pub fn get_stored_run_index(history: &History, request: &SentRequest) -> Option<usize> {
    let response = request.response.as_ref()?;
    if let ResponseKind::Replayed { run_index } = response.kind {
        return Some(run_index);
    }
    let run = history.get_run(request)?;
    let is_whole = response.body.as_ref() == Some(&run.body) && request.logged_error.is_none();
    let is_stored = is_storable(run)
        && !may_be_declined(history, request, run)
        && (is_whole || (run.status == Some(201) && has_ended_cleanly(history, request)));
    request.run_index.filter(|_| is_stored)
}

pub fn may_be_stored(history: &History, request: &SentRequest) -> bool {
    history.get_run(request).is_some_and(is_storable)
}

pub fn may_be_stored_without_body(history: &History, request: &SentRequest) -> bool {
    let is_unstorable = |run: &Run| run.is_body_faulty || run.body.0.len() > MAX_STORED_BYTES;
    may_be_stored(history, request)
        && (history.get_run(request).is_some_and(is_unstorable)
            || !has_ended_cleanly(history, request))
}

pub fn may_have_unknown_outcome(history: &History, request: &SentRequest) -> bool {
    let is_known = |run: &Run| {
        let is_truncated_4xx = matches!(run.status, Some(400 | 403)) && run.is_body_faulty;
        (is_declined(run) || is_storable(run)) && !is_truncated_4xx
    };
    history.policy.is_at_most_once
        && may_be_admitted_to_run(request)
        && !(has_ended_cleanly(history, request) && history.get_run(request).is_some_and(is_known))
}
