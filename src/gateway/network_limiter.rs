//! Applies the rules that count by IP address across all stores, before the caller is identified.

use std::rc::Rc;

use super::{
    RequestContext, SlotGuard,
    admission::{
        apply_decision, build_limit_request, build_still_running_rejection, get_rejection,
        handle_failed_admission,
    },
};
use crate::{
    auth::{Authenticator, parse_network},
    durable_objects::{
        CallerAddress, RejectionCache, StoreClient,
        admin_messages::{InspectRecord, RecordPhase},
        messages::LimitRequest,
        rpc,
    },
    error::Result,
    gateway_error::GatewayError,
    platform::{ObjectAddress, WorkerRuntime},
    rate_limit::{Check, LimitDecision},
    rejection::Rejection,
    time::{Duration, Timestamp},
};

/// A record is looked for only if the wait exceeds this fraction of its lifetime: an hour of a day.
/// That takes a lookup, which these rules are there to prevent.
const UNCHECKED_WAIT_DIVISOR: u32 = 24;
const RUNNING_RECORD_POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct NetworkLimiter {
    /// All tenants share the objects, so a flood must not reach them. The checks name the address.
    rejections: RejectionCache<Vec<Check>>,
}

impl NetworkLimiter {
    /// Returns the rejection that was waived because its wait would outlast the request's record.
    /// Such a request may be replayed, but must not run.
    pub async fn admit<R: WorkerRuntime>(
        &self,
        context: &RequestContext<'_, R>,
        authenticator: &Rc<Authenticator>,
        slots: &mut SlotGuard<R>,
    ) -> Result<Option<Rejection>, GatewayError> {
        if !context.route.rules.iter().any(|rule| rule.counts_across_stores) {
            return Ok(None);
        }
        let mut limits = build_limit_request(context, None, |rule| rule.counts_across_stores);
        let network = parse_network(&context.client);
        let object = ObjectAddress::for_network(network, &context.policy().limits.placement);
        let mut result = Box::pin(self.get_decision(context.runtime, &object, &limits)).await;
        let mut waived = None;
        if let Ok(decision) = &result
            && let Some(denial) = &decision.denial
            && decision.has_wait_over(limits.record_ttl / UNCHECKED_WAIT_DIVISOR)
            && let Some(expires_at) = Box::pin(find_record_expiry(context, authenticator)).await?
            && denial.outlasts(expires_at)
        {
            // The other rules still count the request, and may reject it.
            (waived, limits.record_expires_at) =
                (get_rejection(context, decision), Some(expires_at));
            result =
                Box::pin(StoreClient { runtime: context.runtime, object: &object }.admit(&limits))
                    .await;
        }
        let decision = match result {
            Ok(decision) => decision,
            Err(error) => {
                handle_failed_admission(context, object, &limits, error)?;
                return Ok(waived);
            }
        };
        waived.take_if(|_| decision.waived_rules.is_empty());
        let admitted_at = decision.decided_at;
        apply_decision(context, decision)?;
        slots.add_admitted_checks(context.route, object, &limits, admitted_at);
        Ok(waived)
    }

    async fn get_decision(
        &self,
        runtime: &impl WorkerRuntime,
        object: &ObjectAddress,
        limits: &LimitRequest,
    ) -> Result<LimitDecision> {
        let (checks, sent_at) = (&limits.checks, runtime.now());
        if let Some(cached) = self.rejections.get_unreported(checks, checks, sent_at) {
            return Ok(cached);
        }
        let mut decision = StoreClient { runtime, object }.admit(limits).await?;
        if let Some(denial) = &mut decision.denial {
            // A replay meets billable checks here too, so only a release or a reported cost can
            // end the rejection early.
            let is_estimate = |check: &Check| check.is_estimate && check.name == denial.name;
            denial.is_cacheable = denial.retry_at.is_some() && !checks.iter().any(is_estimate);
            self.rejections.insert(checks.clone(), limits, &decision, sent_at);
        }
        Ok(decision)
    }
}

/// When the record of the request's key expires, if it has one. It waits for one that is running.
async fn find_record_expiry<R: WorkerRuntime>(
    context: &RequestContext<'_, R>,
    authenticator: &Rc<Authenticator>,
) -> Result<Option<Timestamp>, GatewayError> {
    let (runtime, policy) = (context.runtime, context.policy());
    let Some(key) = context.get_recorded_key().filter(|_| !context.is_passthrough()) else {
        return Ok(None);
    };
    let caller = match authenticator.authenticate(runtime, context.headers, &context.client).await {
        Err(error) if error.is_credential_rejection() => return Ok(None),
        result => result?,
    };
    let object = CallerAddress::new(&caller.identity, &policy.limits.placement).to_install_object();
    let request = InspectRecord { key: caller.to_record_key(key), edit: None };
    let deadline = runtime.now() + policy.timing.duplicate_wait;
    while let Some(record) = rpc::call(runtime, &object, &request).await? {
        if record.phase != RecordPhase::Running {
            return Ok(Some(record.expires_at));
        }
        if runtime.now() >= deadline {
            return Err(build_still_running_rejection(context).into());
        }
        runtime.sleep(RUNNING_RECORD_POLL_INTERVAL).await;
    }
    Ok(None)
}
