//! `usage_path`: tells a caller its own limits, usage and reset times, and spends no budget.

use std::{cell::RefCell, num::NonZeroUsize};

use lru::LruCache;
use serde::Serialize;

use super::RequestContext;
use crate::{
    auth::parse_network,
    durable_objects::{
        admin_messages::{CounterSnapshot, InspectStore},
        rpc,
    },
    error_response::ResponseMeta,
    event::Outcome,
    gateway_error::GatewayError,
    http::StatusCode,
    identity::{CallerName, Id, Identity},
    platform::{ObjectAddress, Response, WorkerRuntime},
    rate_limit::{Check, Meter, RecentCount, RuleInput},
    rejection::Rejection,
    time::{SECOND, Timestamp},
};

const CAPACITY: NonZeroUsize = NonZeroUsize::new(1000).unwrap();

/// No budget counts these requests, so each isolate keeps a looping caller from loading its store.
const MAX_REQUESTS_PER_SECOND: u64 = 20;

pub struct UsageReporter(RefCell<LruCache<(Id, CallerName), RecentCount>>);

#[derive(Serialize)]
struct Envelope<'a> {
    data: OwnUsage<'a>,
    meta: ResponseMeta<'a>,
}

#[derive(Serialize)]
struct OwnUsage<'a> {
    plan: Option<&'a str>,
    limits: Vec<LimitUsage<'a>>,
}

#[derive(Serialize)]
struct LimitUsage<'a> {
    name: &'a str,
    /// `None` for concurrent requests.
    window: Option<String>,
    limit: Option<u64>,
    used: u64,
    remaining: Option<u64>,
    resets_at: Option<String>,
}

impl Default for UsageReporter {
    fn default() -> Self {
        Self(RefCell::new(LruCache::sparse(CAPACITY)))
    }
}

impl UsageReporter {
    pub fn admit(&self, identity: &Identity, now: Timestamp) -> Result<(), Rejection> {
        let mut counts = self.0.borrow_mut();
        let recent = counts.get_or_insert_mut(
            (identity.store_id.clone(), identity.caller_name()),
            RecentCount::default,
        );
        if recent.get(now) >= MAX_REQUESTS_PER_SECOND {
            return Err(Rejection::RateLimited {
                message: "Too many requests for this caller's usage".into(),
                retry_after: SECOND,
            });
        }
        recent.add(1, now);
        Ok(())
    }
}

pub async fn report_usage<R: WorkerRuntime>(
    context: &RequestContext<'_, R>,
    identity: &Identity,
) -> Result<Response<R>, GatewayError> {
    let (checks, placement) =
        (build_checks(context, identity), context.policy().limits.placement.clone());
    let object = ObjectAddress::for_store(&identity.store_id, &placement);
    let caller = Some(identity.caller_name());
    let request = InspectStore { caller, checks, has_caller_limits: true, edit: None, placement };
    let snapshot = rpc::call(context.runtime, &object, &request).await?;
    let snapshot = snapshot.filter(|snapshot| !snapshot.is_blocked).ok_or(Rejection::Blocked)?;

    let limits = request.checks.iter().zip(snapshot.counters).map(
        |(check, CounterSnapshot { used, limit, resets_at })| LimitUsage {
            name: &check.name,
            window: check.meter.window().map(|window| window.to_string()),
            limit,
            used,
            remaining: limit.map(|limit| limit.saturating_sub(used)),
            resets_at: resets_at.map(Timestamp::to_rfc3339),
        },
    );
    let data = OwnUsage { plan: identity.plan.as_deref(), limits: limits.collect() };
    let meta = context.policy().get_response_meta(context.client.request_id);
    let json = serde_json::to_string(&Envelope { data, meta }).unwrap_or_default();
    let mut response = Response::from_text(StatusCode::OK, "application/json", &json);
    response.headers.append("Cache-Control", "no-store");
    context.log.set_outcome(Outcome::UsageReported);
    Ok(response)
}

/// The limits of the caller's store on any route, but for those whose counter a request chooses.
fn build_checks<R: WorkerRuntime>(context: &RequestContext<R>, identity: &Identity) -> Vec<Check> {
    let policy = &context.policy().limits;
    let network = parse_network(&context.client);
    let input = RuleInput {
        identity: Some(identity),
        target: &context.route.target,
        headers: context.headers,
        network,
    };
    let mut checks = Vec::new();
    for rule in &policy.rules {
        if !policy.is_exempt(identity)
            && !rule.counts_across_stores
            && !rule.is_caller_partitioned()
        {
            rule.add_checks(input, &mut checks);
        }
    }
    checks.retain(|check| !matches!(check.meter, Meter::Usage(_) | Meter::PendingCosts));
    checks
}
