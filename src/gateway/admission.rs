//! Turns a request's limits and key into what it may do next, or into its rejection.

use super::{
    RequestContext, SlotGuard, claim_guard::ClaimGuard, limit_client::LimitClient, replay::Replay,
};
use crate::{
    auth::parse_network,
    body::{MemoryAccount, MemoryBudget},
    durable_objects::{
        CallerAddress,
        messages::{
            AdmitRequest, AdmitResponse, Claim, ClaimResult, CountedChecks, LimitRequest,
            RefundCosts,
        },
        rpc,
    },
    error::{Error, ErrorKind, Result},
    event::Outcome,
    gateway_error::GatewayError,
    http::Headers,
    idempotency::ClaimRequest,
    identity::{CallerName, Identity},
    platform::{ObjectAddress, WorkerRuntime},
    rate_limit::{DenialReason, LimitDecision, Rule, RuleInput, Window},
    rejection::Rejection,
    routing::MethodSet,
    time::{Duration, Timestamp},
};

/// A keyed write gets a cached rejection only if its wait is within this fraction of a record's
/// lifetime: a minute of a day. A longer one is left to the Install object, which has the record.
const CACHED_WAIT_DIVISOR: u32 = 1440;

#[derive(Default)]
pub struct AdmissionClient {
    pub limits: LimitClient,
}

/// The limits that one identified request meets.
pub struct PendingAdmission {
    address: CallerAddress,
    limits: LimitRequest,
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

impl PendingAdmission {
    pub fn open_memory_account(&self, budget: &MemoryBudget) -> MemoryAccount {
        budget.open_account(self.address.store_id.to_shared_str(), self.address.caller.0.clone())
    }

    pub fn takes_slot(&self) -> bool {
        self.limits.takes_slot()
    }
}

impl AdmissionClient {
    /// Fails if this isolate has the caller's rejection in its cache.
    pub fn prepare_admission<R: WorkerRuntime>(
        &self,
        context: &RequestContext<R>,
        identity: &Identity,
    ) -> Result<PendingAdmission, Rejection> {
        let policy = &context.policy().limits;
        let address = CallerAddress::new(identity, &policy.placement);
        let is_exempt = policy.is_exempt(identity);
        let limits = build_limit_request(context, Some((identity, &address.caller)), |rule| {
            !rule.counts_across_stores && !is_exempt
        });
        let needs_record_search = |decision: &LimitDecision| {
            decision.has_wait_over(limits.record_ttl / CACHED_WAIT_DIVISOR)
                && context.get_recorded_key().is_some()
        };
        if let Some(decision) = self.limits.get_cached_rejection(
            context.runtime,
            &address,
            &limits.checks,
            needs_record_search,
        ) {
            apply_decision(context, decision)?;
        }
        Ok(PendingAdmission { address, limits })
    }

    /// An invalid request is counted like a replay, and a limit's rejection takes precedence.
    pub async fn count_invalid<R: WorkerRuntime>(
        &self,
        context: &RequestContext<'_, R>,
        mut request: PendingAdmission,
        error: GatewayError,
    ) -> GatewayError {
        request.limits.checks.retain(|check| !check.is_billable);
        let mut no_slots = SlotGuard::new(context);
        Box::pin(self.admit(context, request, None, &mut no_slots)).await.err().unwrap_or(error)
    }

    pub async fn admit<R: WorkerRuntime>(
        &self,
        context: &RequestContext<'_, R>,
        PendingAdmission { address, limits }: PendingAdmission,
        claim: Option<ClaimRequest>,
        slots: &mut SlotGuard<R>,
    ) -> Result<Admission<R>, GatewayError> {
        let (runtime, sent_at) = (context.runtime, context.runtime.now());
        let mut request = AdmitRequest { address, limits, claim, counted: CountedChecks::None };
        let result = self.limits.admit(runtime, &mut request).await;
        let AdmitRequest { address, limits, claim, .. } = request;
        let claim = claim.map(|claim| {
            ClaimGuard::new(
                runtime,
                address.to_install_object(),
                Claim { key: claim.key, owner: limits.request_id },
            )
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
            slots.add_admitted_checks(
                context.route,
                address.to_store_object(),
                &limits,
                admitted_at,
            );
        }
        Ok(admission)
    }
}

pub fn build_limit_request<R: WorkerRuntime>(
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

/// Takes an admitted request out of the month's limits and usage, except for a cost that the origin
/// reported. Shorter windows keep it, since they protect the origin.
pub async fn refund_month<R: WorkerRuntime>(
    context: &RequestContext<'_, R>,
    identity: &Identity,
    response_headers: &Headers,
) {
    let address = CallerAddress::new(identity, &context.policy().limits.placement);
    let LimitRequest { mut checks, .. } =
        build_limit_request(context, Some((identity, &address.caller)), |rule| {
            let is_reported =
                rule.cost_header.as_ref().is_some_and(|name| response_headers.contains(name));
            !rule.counts_across_stores && !is_reported
        });
    checks.retain(|check| check.meter.window().is_some_and(Window::is_month));
    let request = RefundCosts { admitted_at: context.log.decision().decided_at, checks };
    if let Err(error) = rpc::call(context.runtime, &address.to_store_object(), &request).await {
        context.log.add_error(&error.context("the request could not be refunded"));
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
pub fn handle_failed_admission<R: WorkerRuntime>(
    context: &RequestContext<R>,
    object: ObjectAddress,
    limits: &LimitRequest,
    error: Error,
) -> Result<()> {
    let mut slots = SlotGuard::new(context);
    slots.add_admitted_checks(context.route, object, limits, Timestamp::EPOCH);
    slots.release_in_background();
    let is_write = context.route.target.effective_methods.intersects(MethodSet::WRITE);
    if is_write || !context.policy().limits.fails_open_on_reads {
        return Err(error);
    }
    context.log.set_outcome(Outcome::Uncounted);
    context.log.add_error(&error);
    Ok(())
}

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

pub fn build_still_running_rejection<R: WorkerRuntime>(context: &RequestContext<R>) -> Rejection {
    Rejection::TooManyConcurrent {
        message: "A request with this Idempotency-Key is still running, retry with the same key"
            .into(),
        retry_after: context.policy().timing.busy_retry_after,
    }
}
