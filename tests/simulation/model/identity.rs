//! A revoked token stops working in time, and a caller is rejected only after a failed lookup.

use super::bounds::get_decision_deadline;
use crate::{
    clock::{MINUTE, Millis, SECOND},
    environment::MAX_CLOCK_SKEW,
    history::{History, ReceivedResponse, SentRequest},
    limits::{Meter, Stage},
    origin::MAX_LOOKUP_TIME,
    policy::REJECTION_TTL,
};

const IDENTITY_TTL: Millis = MINUTE;
const MAX_REPLAY_IDENTITY_AGE: Millis = 5 * SECOND;
const FAILURE_TTL: Millis = SECOND;

/// The round trip and the commit that release a slot, without a fault.
const MAX_RELEASE_TIME: Millis = 110;

pub fn check_identities(history: &History) {
    for (request, response) in history.list_responses() {
        let (index, token) = (request.index, request.spec.caller.token);
        if let Some(revoked_at) = history.revoked_at.get(&token) {
            let confirmed_at = get_earliest_replay_confirmation(history, request, response);
            assert!(
                !request.is_replay() || confirmed_at <= revoked_at + MAX_REPLAY_IDENTITY_AGE,
                "request {index} got a replay {} ms after its token was revoked",
                confirmed_at - revoked_at
            );
            // Isolates with different clocks share cached identities.
            let expires_at = revoked_at + IDENTITY_TTL + 2 * MAX_CLOCK_SKEW;
            assert!(
                history.get_run(request).is_none_or(|run| !run.is_identified)
                    || request.sent_at <= expires_at,
                "request {index} was forwarded after its revoked identity had expired"
            );
        }
        assert!(
            !request.has_lookup_failure()
                || may_have_lookup_status(history, request, response.status),
            "request {index} got {} without a failed lookup",
            response.status
        );
    }
}

/// A replay is sent when its identity has been checked, unless it must first release a slot of its
/// IP address.
fn get_earliest_replay_confirmation(
    history: &History,
    request: &SentRequest,
    response: &ReceivedResponse,
) -> Millis {
    let mut limits = history.policy.limits.iter();
    if !limits.any(|limit| (limit.stage, limit.meter) == (Stage::Ip, Meter::Slots)) {
        response.headers_at
    } else if history.count_faults(request.sent_at..=response.headers_at) == 0 {
        response.headers_at - MAX_RELEASE_TIME
    } else {
        request.sent_at
    }
}

/// Whether a lookup for `request`, perhaps a cached one, can have failed with `status`. The status
/// 502 stands for each 5xx and for a reset.
pub fn may_have_lookup_status(history: &History, request: &SentRequest, status: u16) -> bool {
    let (ttl, statuses) =
        if status == 502 { (FAILURE_TTL, 500..=599) } else { (REJECTION_TTL, status..=status) };
    let period = request.sent_at - ttl - MAX_LOOKUP_TIME..=get_decision_deadline(history, request);
    let has_failed_lookup = history.failed_lookups.iter().any(|lookup| {
        lookup.token == request.spec.caller.token
            && statuses.contains(&lookup.status)
            && period.contains(&lookup.at)
    });
    // A lookup that several requests share is lost with the invocation that made it.
    has_failed_lookup || (status == 502 && history.count_faults(period) > 0)
}
