//! Gets a request's decision by the shortest path: a leased permit, the Store object, or the
//! Install object. An IP rule's comes from its cached rejection, or from a shared object.

use std::{cell::RefCell, num::NonZeroUsize};

use lru::LruCache;

use super::{
    held_lease::Permit,
    lease_pool::LeasePool,
    plan::{AdmissionPlan, CallerPlan, NetworkPlan},
};
use crate::{
    durable_objects::{
        RejectionCache, StoreClient,
        messages::{AdmitRequest, AdmitResponse, ClaimResult, CountedChecks},
        rpc::{self, WithBody},
    },
    error::Result,
    identity::{CallerName, Id},
    platform::Runtime,
    rate_limit::{Check, LimitDecision},
    time::Duration,
};

const CAPACITY: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();

/// An older request, such as a duplicate that has waited, is no longer its caller's recent use.
const MAX_BURST_REQUEST_AGE: Duration = Duration::from_secs(2);

pub struct LimitClient {
    rejections: RejectionCache,
    /// All tenants share the objects, so a flood must not reach them. The checks name the address.
    network_rejections: RejectionCache<Vec<Check>>,
    pub leases: LeasePool,
    /// The installs whose last request here was admitted. Only their reads go straight to the Store
    /// object. All others go through the Install object, which caches rejections and migrates
    /// its state.
    admitted_installs: RefCell<LruCache<(Id, CallerName), ()>>,
}

impl Default for LimitClient {
    fn default() -> Self {
        let admitted_installs = RefCell::new(LruCache::sparse(CAPACITY));
        Self {
            rejections: RejectionCache::default(),
            network_rejections: RejectionCache::default(),
            leases: LeasePool::default(),
            admitted_installs,
        }
    }
}

impl LimitClient {
    pub fn get_cached_rejection(
        &self,
        runtime: &impl Runtime,
        plan: &CallerPlan,
        is_bypassed: impl FnOnce(&LimitDecision) -> bool,
    ) -> Option<LimitDecision> {
        self.rejections.get(runtime, &plan.address, &plan.limits.checks, is_bypassed)
    }

    pub fn clear_cached_rejections(&self) {
        self.rejections.clear();
    }

    pub async fn admit_network(
        &self,
        runtime: &impl Runtime,
        AdmissionPlan { address, limits }: &NetworkPlan,
    ) -> Result<LimitDecision> {
        let (checks, sent_at) = (&limits.checks, runtime.now());
        let store = StoreClient { runtime, object: address };
        if limits.record_expires_at.is_some() {
            // The decision depends on `record_expires_at`, so no other request may share it.
            return store.admit(limits).await;
        }
        if let Some(cached) = self.network_rejections.get_unreported(checks, checks, sent_at) {
            return Ok(cached);
        }
        let mut decision = store.admit(limits).await?;
        if let Some(denial) = &mut decision.denial {
            // A replay meets billable checks here too, so only a release or a reported cost can
            // end the rejection early.
            let is_estimate = |check: &Check| check.is_estimate && check.name == denial.name;
            denial.is_cacheable = denial.retry_at.is_some() && !checks.iter().any(is_estimate);
            self.network_rejections.insert(checks.clone(), limits, &decision, sent_at);
        }
        Ok(decision)
    }

    /// No call is sent twice, because one that failed may have been counted.
    pub async fn admit<R: Runtime>(
        &self,
        runtime: &R,
        request: &mut AdmitRequest,
    ) -> Result<WithBody<AdmitResponse, R::Bytes>> {
        let lease = match self
            .leases
            .take_permit(runtime, &request.address, &request.limits.checks)
            .await
        {
            Ok(permit) if request.claim.is_some() => {
                return admit_leased_write(runtime, request, permit).await;
            }
            Ok(permit) => {
                return Ok((
                    AdmitResponse { decision: permit.finish(runtime, true), claim_result: None },
                    None,
                ));
            }
            Err(lease) => lease,
        };
        request.limits.returned_lease = lease.as_ref().and_then(|lease| lease.close());
        let sent_at = runtime.now();
        let (response, body) = self.call_objects(runtime, request).await?;

        let AdmitRequest { address, limits, .. } = request;
        if response.decision.denial.is_some() {
            self.admitted_installs.borrow_mut().pop(&address.to_key());
            self.rejections.insert(address.to_key(), limits, &response.decision, sent_at);
            return Ok((response, body));
        }
        if let Some((lease, report)) = lease.zip(limits.returned_lease) {
            lease.acknowledge_return(report);
        }
        self.admitted_installs.borrow_mut().put(address.to_key(), ());
        if runtime.now() < sent_at + MAX_BURST_REQUEST_AGE {
            self.leases.observe_admission(runtime, address, limits.clone(), &response.decision);
        }
        Ok((response, body))
    }

    async fn call_objects<R: Runtime>(
        &self,
        runtime: &R,
        request: &AdmitRequest,
    ) -> Result<WithBody<AdmitResponse, R::Bytes>> {
        let address = &request.address;
        let is_unconfirmed_install = address.caller.encoded_install_id().is_some()
            && !self.admitted_installs.borrow().contains(&address.to_key());
        if request.claim.is_some() || is_unconfirmed_install {
            return rpc::call_with_body(runtime, &address.to_install_object(), request, None).await;
        }
        let decision = StoreClient { runtime, object: &address.to_store_object() }
            .admit(&request.limits)
            .await?;
        Ok((AdmitResponse { decision, claim_result: None }, None))
    }
}

/// Asks the Install object for the key alone.
async fn admit_leased_write<R: Runtime>(
    runtime: &R,
    request: &mut AdmitRequest,
    permit: Permit,
) -> Result<WithBody<AdmitResponse, R::Bytes>> {
    let object = request.address.to_install_object();
    let checks = std::mem::take(&mut request.limits.checks);
    request.counted = CountedChecks::All;
    let result = rpc::call_with_body(runtime, &object, request, None).await;
    let claim_result =
        result.as_ref().ok().and_then(|(response, _)| response.claim_result.as_ref());
    let is_running = matches!(claim_result, Some(ClaimResult::StillRunning));
    let mut decision =
        permit.finish(runtime, matches!(claim_result, Some(ClaimResult::Claimed { .. })));
    let (mut response, mut body) = result?;

    // A permit cannot wait for the first request's outcome, so the duplicate gives back its
    // billable checks, and meets them again if it runs in the first one's place.
    if is_running {
        request.limits.checks = checks.into_iter().filter(|check| check.is_billable).collect();
        request.counted = CountedChecks::Unbillable;
        (response, body) = Box::pin(rpc::call_with_body(runtime, &object, request, None)).await?;
        decision.extend(response.decision);
    }
    Ok((AdmitResponse { decision, claim_result: response.claim_result }, body))
}
