//! Turns an object's decision into the rejection that the client gets.

use crate::{
    gateway::RequestContext,
    platform::WorkerRuntime,
    rate_limit::{DenialReason, LimitDecision},
    rejection::Rejection,
};

/// Logs the decision, and turns a denial into its rejection.
pub fn apply_decision<R: WorkerRuntime>(
    context: &RequestContext<R>,
    decision: LimitDecision,
) -> Result<(), Rejection> {
    let rejection = get_rejection(context, &decision);
    context.log.add_decision(decision);
    rejection.map_or(Ok(()), Err)
}

pub fn get_rejection<R: WorkerRuntime>(
    context: &RequestContext<R>,
    decision: &LimitDecision,
) -> Option<Rejection> {
    let (denial, policy) = (decision.denial.as_ref()?, context.policy());
    let Some(rule) = policy.limits.find_rule(&denial.name) else { return Some(Rejection::Blocked) };
    // The Worker's clock is not the object's, so this is kept within what the object saw.
    let retry_after = denial.retry_at.map_or(policy.timing.busy_retry_after, |retry_at| {
        retry_at - context.runtime.now().max(decision.decided_at)
    });
    Some(match denial.reason {
        DenialReason::Rate => Rejection::RateLimited { message: rule.message.clone(), retry_after },
        DenialReason::Quota => Rejection::QuotaExceeded(rule.message.clone()),
        DenialReason::Concurrency => {
            Rejection::TooManyConcurrent { message: rule.concurrency_message.clone(), retry_after }
        }
        DenialReason::TooManyPartitions => Rejection::RateLimited {
            message: format!("This caller has used too many distinct values for {}", rule.name),
            retry_after,
        },
        DenialReason::Blocked => Rejection::Blocked,
    })
}

pub fn build_still_running_rejection<R: WorkerRuntime>(context: &RequestContext<R>) -> Rejection {
    Rejection::TooManyConcurrent {
        message: "A request with this Idempotency-Key is still running, retry with the same key"
            .into(),
        retry_after: context.policy().timing.busy_retry_after,
    }
}
