//! Reserves a plan's checks and a write's key, and returns what the request may do next.

use std::rc::Rc;

use super::{
    limit_client::LimitClient,
    long_waits,
    plan::{AdmissionPlan, CallerPlan, NetworkPlan},
    rejection::{apply_decision, build_still_running_rejection, get_rejection},
    reservation::Reservation,
};
use crate::{
    auth::Authenticator,
    durable_objects::messages::{
        AdmitRequest, AdmitResponse, Claim, ClaimResult, CountedChecks, LimitRequest,
    },
    error::{Error, ErrorKind, Result},
    event::Outcome,
    gateway::{
        RequestContext,
        recording::{ClaimGuard, Replay},
    },
    gateway_error::GatewayError,
    idempotency::ClaimRequest,
    identity::Identity,
    platform::{ObjectAddress, WorkerRuntime},
    rejection::Rejection,
    routing::MethodSet,
    time::{Duration, Timestamp},
};

#[derive(Default)]
pub struct AdmissionClient {
    pub limits: LimitClient,
}

pub enum Admission<R: WorkerRuntime> {
    /// The request has no key.
    Unrecorded,
    Claimed(ClaimGuard<R>),
    Replay(Replay<R>),
    /// The first request got `status`, under other permissions.
    Withheld {
        status: u16,
    },
}

impl AdmissionClient {
    /// Reserves the rules that count by IP address, which precede the lookup.
    pub async fn reserve_network<R: WorkerRuntime>(
        &self,
        context: &RequestContext<'_, R>,
        authenticator: &Rc<Authenticator>,
        reservation: &mut Reservation<R>,
    ) -> Result<(), GatewayError> {
        let Some(mut plan) = NetworkPlan::for_network(context) else { return Ok(()) };
        let mut result = Box::pin(self.limits.admit_network(context.runtime, &plan)).await;
        let mut waived = None;
        if let Ok(decision) = &result
            && let Some(expires_at) =
                Box::pin(long_waits::find_outlasted_record_expiry(context, authenticator, decision))
                    .await?
        {
            // The other rules still count the request, and may reject it.
            (waived, plan.limits.record_expires_at) =
                (get_rejection(context, decision), Some(expires_at));
            result = Box::pin(self.limits.admit_network(context.runtime, &plan)).await;
        }
        let AdmissionPlan { address, limits } = plan;
        let decision = match result {
            Ok(decision) => decision,
            Err(error) => return Ok(handle_failed_admission(context, address, &limits, error)?),
        };
        reservation.waived_rejection = waived.filter(|_| !decision.waived_rules.is_empty());
        let admitted_at = decision.decided_at;
        apply_decision(context, decision)?;
        reservation.add_slots(context.route, address, &limits, admitted_at);
        Ok(())
    }

    /// Fails if this isolate has the caller's rejection in its cache.
    pub fn create_plan_or_reject<R: WorkerRuntime>(
        &self,
        context: &RequestContext<R>,
        identity: &Identity,
    ) -> Result<CallerPlan, Rejection> {
        let plan = CallerPlan::for_caller(context, identity);
        let is_bypassed = |decision: &_| long_waits::should_bypass_cache(context, decision);
        if let Some(decision) =
            self.limits.get_cached_rejection(context.runtime, &plan, is_bypassed)
        {
            apply_decision(context, decision)?;
        }
        Ok(plan)
    }

    /// An invalid request is counted like a replay, and a limit's rejection takes precedence.
    pub async fn count_invalid<R: WorkerRuntime>(
        &self,
        context: &RequestContext<'_, R>,
        plan: CallerPlan,
        error: GatewayError,
    ) -> GatewayError {
        let (plan, mut no_slots) = (plan.without_billable_checks(), Reservation::new(context));
        Box::pin(self.reserve(context, plan, None, &mut no_slots)).await.err().unwrap_or(error)
    }

    pub async fn reserve<R: WorkerRuntime>(
        &self,
        context: &RequestContext<'_, R>,
        AdmissionPlan { address, limits }: CallerPlan,
        claim: Option<ClaimRequest>,
        reservation: &mut Reservation<R>,
    ) -> Result<Admission<R>, GatewayError> {
        let (runtime, sent_at) = (context.runtime, context.runtime.now());
        let mut request = AdmitRequest { address, limits, claim, counted: CountedChecks::None };
        let result = self.limits.admit(runtime, &mut request).await;
        let AdmitRequest { address, limits, claim, .. } = request;
        let claim = claim.map(|claim| {
            let claim = Claim { key: claim.key, owner: limits.request_id };
            ClaimGuard::new(runtime, address.to_install_object(), claim)
        });
        let checked_result = result.and_then(|(response, body)| {
            ensure_timely(context, &response, &limits, sent_at).map(|()| (response, body))
        });
        let (AdmitResponse { decision, claim_result }, body) = match checked_result {
            Ok(response) => response,
            Err(error) => {
                claim.into_iter().for_each(ClaimGuard::release_in_background);
                handle_failed_admission(context, address.to_store_object(), &limits, error)?;
                return Ok(Admission::Unrecorded);
            }
        };
        let admitted_at = decision.decided_at;
        apply_decision(context, decision)?;

        let admission = match claim.zip(claim_result) {
            None => Admission::Unrecorded,
            Some((claim, result)) => interpret_claim_result(context, claim, result, body)?,
        };
        if matches!(admission, Admission::Unrecorded | Admission::Claimed(_)) && limits.takes_slot()
        {
            reservation.add_slots(context.route, address.to_store_object(), &limits, admitted_at);
        }
        match (admission, reservation.waived_rejection.take()) {
            // The record for which an IP rule was waived has expired since.
            (Admission::Claimed(claim), Some(rejection)) => {
                claim.release_in_background();
                Err(rejection.into())
            }
            (admission, _) => Ok(admission),
        }
    }
}

/// The grace period is all that keeps a claim or a slot alive until the origin's timeout.
fn ensure_timely<R: WorkerRuntime>(
    context: &RequestContext<R>,
    response: &AdmitResponse,
    limits: &LimitRequest,
    sent_at: Timestamp,
) -> Result<()> {
    let takes_slot = response.decision.denial.is_none() && limits.takes_slot();
    let wait_time = match response.claim_result {
        Some(ClaimResult::Claimed { wait_time }) => wait_time,
        None if takes_slot => Duration::ZERO,
        _ => return Ok(()),
    };
    let deadline = sent_at + wait_time + context.policy().timing.claim_grace_period / 2;
    if context.runtime.now() > deadline {
        return Err(ErrorKind::Rpc.with_message("a claim or slot was granted too late to be used"));
    }
    Ok(())
}

/// Releases any slot that the failed call took. Succeeds if the request may fail open.
fn handle_failed_admission<R: WorkerRuntime>(
    context: &RequestContext<R>,
    object: ObjectAddress,
    limits: &LimitRequest,
    error: Error,
) -> Result<()> {
    let mut reservation = Reservation::new(context);
    reservation.add_slots(context.route, object, limits, Timestamp::EPOCH);
    reservation.settle_in_background();
    let is_write = context.route.target.effective_methods.intersects(MethodSet::WRITE);
    if is_write || !context.policy().limits.fails_open_on_reads {
        return Err(error);
    }
    context.log.set_outcome(Outcome::Uncounted);
    context.log.add_error(&error);
    Ok(())
}

fn interpret_claim_result<R: WorkerRuntime>(
    context: &RequestContext<R>,
    guard: ClaimGuard<R>,
    result: ClaimResult,
    body: Option<R::Bytes>,
) -> Result<Admission<R>, GatewayError> {
    match result {
        ClaimResult::Claimed { .. } => Ok(Admission::Claimed(guard)),
        ClaimResult::Replay { owner, response } => {
            Ok(Admission::Replay(Replay { record: guard.into_record_of(owner), response, body }))
        }
        ClaimResult::Withheld { status } => Ok(Admission::Withheld { status }),
        ClaimResult::KeyReused => Err(Rejection::KeyReused.into()),
        ClaimResult::OutcomeUnknown => Err(Rejection::OutcomeUnknown.into()),
        ClaimResult::StillRunning => Err(build_still_running_rejection(context).into()),
        ClaimResult::StorageFull => Err(ErrorKind::StorageFull
            .with_message("the caller's records fill sizes.storage_bytes")
            .into()),
    }
}
