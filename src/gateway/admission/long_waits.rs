//! Decides when a rejected write must look for its record, which the limit's wait could outlast.

use std::rc::Rc;

use super::rejection::build_still_running_rejection;
use crate::{
    auth::Authenticator,
    durable_objects::{
        CallerAddress,
        admin_messages::{InspectRecord, RecordPhase},
        rpc,
    },
    gateway::RequestContext,
    gateway_error::GatewayError,
    platform::WorkerRuntime,
    rate_limit::LimitDecision,
    time::{Duration, Timestamp},
};

/// A keyed write gets a cached rejection only if its wait is within this fraction of a record's
/// lifetime: a minute of a day. A longer one is left to the Install object, which has the record.
const CACHED_WAIT_DIVISOR: u32 = 1440;

/// Under an IP rule, the search takes a lookup, which those rules are there to prevent. So it is
/// made only if the wait exceeds this fraction of a record's lifetime: an hour of a day.
const NETWORK_WAIT_DIVISOR: u32 = 24;
const RUNNING_RECORD_POLL_INTERVAL: Duration = Duration::from_millis(500);

pub fn should_bypass_cache<R: WorkerRuntime>(
    context: &RequestContext<R>,
    cached: &LimitDecision,
) -> bool {
    cached.has_wait_over(context.policy().idempotency.record_ttl / CACHED_WAIT_DIVISOR)
        && context.get_recorded_key().is_some()
}

/// When the request's record expires, if it has one that the wait of an IP rule's `decision` would
/// outlast. It waits for a record that is running.
pub async fn find_outlasted_record_expiry<R: WorkerRuntime>(
    context: &RequestContext<'_, R>,
    authenticator: &Rc<Authenticator>,
    decision: &LimitDecision,
) -> Result<Option<Timestamp>, GatewayError> {
    let (runtime, policy) = (context.runtime, context.policy());
    let is_long = decision.has_wait_over(policy.idempotency.record_ttl / NETWORK_WAIT_DIVISOR);
    let Some(denial) = decision.denial.as_ref().filter(|_| is_long) else { return Ok(None) };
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
            return Ok(denial.outlasts(record.expires_at).then_some(record.expires_at));
        }
        if runtime.now() >= deadline {
            return Err(build_still_running_rejection(context).into());
        }
        runtime.sleep(RUNNING_RECORD_POLL_INTERVAL).await;
    }
    Ok(None)
}
