//! Refunds a request's share of the month.

use super::plan::CallerPlan;
use crate::{
    durable_objects::{messages::RefundCosts, rpc},
    gateway::RequestContext,
    http::Headers,
    identity::Identity,
    platform::WorkerRuntime,
    rate_limit::{Check, Window},
};

/// Takes an admitted request out of the month's limits and usage, except for a cost that the origin
/// reported. Shorter windows keep it, since they protect the origin.
pub async fn refund_month<R: WorkerRuntime>(
    context: &RequestContext<'_, R>,
    identity: &Identity,
    response_headers: &Headers,
) {
    let is_reported = |check: &Check| {
        let rule = context.route.rules.iter().find(|rule| rule.name == check.name);
        rule.and_then(|rule| rule.cost_header.as_ref())
            .is_some_and(|name| response_headers.contains(name))
    };
    let CallerPlan { address, limits } = CallerPlan::for_caller(context, identity);
    let mut checks = limits.checks;
    checks
        .retain(|check| check.meter.window().is_some_and(Window::is_month) && !is_reported(check));
    let request = RefundCosts { admitted_at: context.log.decision().decided_at, checks };
    if let Err(error) = rpc::call(context.runtime, &address.to_store_object(), &request).await {
        context.log.add_error(&error.context("the request could not be refunded"));
    }
}
