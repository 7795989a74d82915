//! The checks that one request meets in one scope.

use crate::{
    auth::parse_network,
    durable_objects::{CallerAddress, messages::LimitRequest},
    gateway::RequestContext,
    identity::{CallerName, Identity},
    platform::{ObjectAddress, WorkerRuntime},
    rate_limit::{Rule, RuleInput},
};

pub struct AdmissionPlan<Address> {
    pub address: Address,
    pub limits: LimitRequest,
}

/// The rules of the caller's store.
pub type CallerPlan = AdmissionPlan<CallerAddress>;

/// The rules that count by IP address across all stores.
pub type NetworkPlan = AdmissionPlan<ObjectAddress>;

impl CallerPlan {
    pub fn for_caller<R: WorkerRuntime>(context: &RequestContext<R>, identity: &Identity) -> Self {
        let policy = &context.policy().limits;
        let address = CallerAddress::new(identity, &policy.placement);
        let is_exempt = policy.is_exempt(identity);
        let limits = build_limit_request(context, Some((identity, &address.caller)), |rule| {
            !rule.counts_across_stores && !is_exempt
        });
        Self { address, limits }
    }

    /// For a request that will not be forwarded.
    pub fn without_billable_checks(mut self) -> Self {
        self.limits.checks.retain(|check| !check.is_billable);
        self
    }
}

impl NetworkPlan {
    /// `None` if the route has no such rule.
    pub fn for_network<R: WorkerRuntime>(context: &RequestContext<R>) -> Option<Self> {
        let is_included = |rule: &Rule| rule.counts_across_stores;
        context.route.rules.iter().any(|rule| is_included(rule)).then(|| Self {
            address: ObjectAddress::for_network(
                parse_network(&context.client),
                &context.policy().limits.placement,
            ),
            limits: build_limit_request(context, None, is_included),
        })
    }
}

fn build_limit_request<R: WorkerRuntime>(
    context: &RequestContext<R>,
    caller: Option<(&Identity, &CallerName)>,
    is_included: impl Fn(&Rule) -> bool,
) -> LimitRequest {
    let (policy, route) = (context.policy(), context.route);
    let (identity, caller) = caller.unzip();
    let input = RuleInput {
        identity,
        target: &route.target,
        headers: context.headers,
        network: parse_network(&context.client),
    };
    let mut checks = Vec::with_capacity(route.rules.len() + 1);
    for rule in route.rules.iter().filter(|rule| is_included(rule)) {
        rule.add_checks(input, &mut checks);
    }
    LimitRequest {
        caller: caller.cloned(),
        request_id: context.client.request_id,
        checks,
        claim_ttl: policy.timing.claim_ttl(),
        record_ttl: policy.idempotency.record_ttl,
        rejection_ttl: policy.timing.rejection_ttl,
        record_expires_at: None,
        returned_lease: None,
        placement: policy.limits.placement.clone(),
    }
}
