//! The contract, checked from what clients and the origin saw. It shares no code with the gateway,
//! and knows nothing of the calls between the Worker and the objects.
//!
//! A request is admitted at an unknown instant between its sending and its run or response. So the
//! model keeps two bounds on each count: an admission must fit under the lower, and a rejection
//! must be justified by the upper.

mod bounds;
mod counter;
mod idempotency;
mod identity;
mod long_waits;
mod overrides;
mod rate_limits;
mod records;
mod shadow;
mod slots;
mod usage;

use crate::history::{History, ResponseKind};

pub fn check_history(history: &History) {
    rate_limits::check_rate_limits(history);
    usage::check_usage(history);
    slots::check_slots(history);
    idempotency::check_idempotency(history);
    long_waits::check_long_waits(history);
    identity::check_identities(history);
    shadow::check_shadow_mode(history);
    check_responses(history);
}

/// The cases that the checks met in `history`, for the coverage list.
pub fn list_events(history: &History) -> Vec<&'static str> {
    let mut events = Vec::new();
    idempotency::add_events(history, &mut events);
    long_waits::add_events(history, &mut events);
    rate_limits::add_events(history, &mut events);
    shadow::add_events(history, &mut events);
    usage::add_events(history, &mut events);
    events
}

/// Each response is the caller's own and is whole, and each failure has a cause.
fn check_responses(history: &History) {
    for (request, response) in history.list_responses() {
        let index = request.index;
        match response.kind {
            ResponseKind::Forwarded { run_index } | ResponseKind::Replayed { run_index } => {
                let run = &history.runs[run_index];
                let expected_run = Some(run_index).filter(|_| !request.is_replay());
                assert_eq!(
                    request.run_index, expected_run,
                    "request {index} got another's response"
                );
                assert_eq!(Some(response.status), run.status, "request {index} got a wrong status");
                match &response.body {
                    Some(body) => assert_eq!(*body, run.body, "request {index} got a wrong body"),
                    None => assert!(
                        (run.is_body_faulty && !request.is_replay())
                            || !bounds::has_ended_cleanly(history, request),
                        "the response to request {index} was truncated without a fault"
                    ),
                }
            }
            ResponseKind::OriginFailed => {}
            kind => {
                assert_eq!(request.run_index, None, "request {index} ran, but got {kind:?}");
                assert!(
                    kind != ResponseKind::Unavailable
                        || history.count_faults(0..=response.headers_at) > 0,
                    "request {index} got 503 without a fault"
                );
            }
        }
    }
}
