//! A revoked token stops working in time, and a caller is rejected only after a failed lookup.

use crate::{
    clock::{MINUTE, Millis, SECOND},
    environment::MAX_CLOCK_SKEW,
    history::{History, ResponseKind},
    origin::MAX_LOOKUP_TIME,
    policy::REJECTION_TTL,
};

const IDENTITY_TTL: Millis = MINUTE;
const MAX_REPLAY_IDENTITY_AGE: Millis = 5 * SECOND;
const FAILURE_TTL: Millis = SECOND;

pub fn check_identities(history: &History) {
    for (request, response) in history.list_responses() {
        let (index, token) = (request.index, request.spec.caller.token);
        if let Some(revoked_at) = history.revoked_at.get(&token) {
            assert!(
                !request.is_replay() || response.headers_at <= revoked_at + MAX_REPLAY_IDENTITY_AGE,
                "request {index} got a replay {} ms after its token was revoked",
                response.headers_at - revoked_at
            );
            // Isolates with different clocks share cached identities.
            let expires_at = revoked_at + IDENTITY_TTL + 2 * MAX_CLOCK_SKEW;
            assert!(
                request.run_index.is_none() || request.sent_at <= expires_at,
                "request {index} was forwarded after its revoked identity had expired"
            );
        }
        let (ttl, statuses) = match response.kind {
            ResponseKind::LookupRejected => (REJECTION_TTL, response.status..=response.status),
            ResponseKind::OriginFailed if request.run_index.is_none() => (FAILURE_TTL, 500..=599),
            _ => continue,
        };
        let period = request.sent_at - ttl - MAX_LOOKUP_TIME..=response.headers_at;
        let has_failed_lookup = history.failed_lookups.iter().any(|lookup| {
            lookup.token == token
                && statuses.contains(&lookup.status)
                && period.contains(&lookup.at)
        });
        // A lookup that several requests share is lost with the invocation that made it.
        let may_be_lost = response.status == 502 && history.count_faults(period) > 0;
        assert!(
            has_failed_lookup || may_be_lost,
            "request {index} got {} without a failed lookup",
            response.status
        );
    }
}
