//! A shadow limit rejects nothing, and only `limits.shadow = true` forwards an unidentified caller.

use super::{bounds::list_duplicates, identity::may_have_lookup_status, records::may_be_stored};
use crate::history::{History, ReceivedResponse, ResponseKind, SentRequest};

pub fn check_shadow_mode(history: &History) {
    for request in &history.requests {
        if history.is_unidentified(request) {
            check_unidentified_run(history, request);
        }
        if let Some(response) = &request.response {
            check_response(history, request, response);
        }
    }
}

/// A keyed write may have a record, unless the origin rejects its credential.
fn check_unidentified_run(history: &History, request: &SentRequest) {
    let statuses: &[u16] =
        if request.spec.key.is_some() { &[401, 403] } else { &[401, 403, 429, 502] };
    assert!(
        history.policy.is_all_shadow
            && statuses.iter().any(|status| may_have_lookup_status(history, request, *status)),
        "request {} ran unidentified without shadow = true and a lookup status in {statuses:?}",
        request.index
    );
}

fn check_response(history: &History, request: &SentRequest, response: &ReceivedResponse) {
    let (index, limits) = (request.index, &history.policy.limits);
    if let ResponseKind::Limited { limit_index } = response.kind {
        let limit = &limits[limit_index];
        assert!(!limit.is_shadow, "the shadow limit {} rejected request {index}", limit.name);
    }
    if let Some(name) = &response.shadow_name {
        assert!(
            limits.iter().any(|limit| limit.name == name
                && limit.is_shadow
                && limit.applies_to(&request.spec)),
            "X-RateLimit-Shadow of request {index} names {name}, which is not one of its shadow limits"
        );
    }
    if history.policy.is_all_shadow && request.has_lookup_failure() {
        // The lookup that confirms a replay follows the discovery of its record.
        let may_have_record = match response.status {
            401 | 403 => {
                list_duplicates(history, request).any(|other| may_be_stored(history, other))
            }
            _ => request.spec.key.is_some(),
        };
        assert!(may_have_record, "request {index} got {} under shadow = true", response.status);
    }
}

pub fn add_events(history: &History, events: &mut Vec<&str>) {
    let is_all_shadow = history.policy.is_all_shadow;
    for (request, response) in history.list_responses() {
        if response.shadow_name.is_some() {
            events.push(if is_all_shadow {
                "shadow: reported under true"
            } else {
                "shadow: reported by a listed limit"
            });
        }
        if history.is_unidentified(request) {
            events.push(match request.spec.key {
                Some(_) => "shadow: unidentified keyed write",
                None => "shadow: unidentified request without a key",
            });
        }
        if is_all_shadow && request.has_lookup_failure() && !matches!(response.status, 401 | 403) {
            events.push("shadow: keyed write got its lookup's failure");
        }
    }
}
