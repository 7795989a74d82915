//! Decides which callers this isolate leases permits for, and hands those out.

use std::{cell::RefCell, num::NonZeroUsize, rc::Rc};

use futures_util::future::join_all;
use lru::LruCache;

use super::held_lease::{HeldLease, Permit};
use crate::{
    durable_objects::{CallerAddress, messages::LimitRequest},
    identity::{CallerName, Id},
    platform::Runtime,
    rate_limit::{Check, LimitDecision, MIN_LEASE_SIZE, RecentCount},
    time::{Duration, Timestamp},
};

const CAPACITY: NonZeroUsize = NonZeroUsize::new(1000).unwrap();

/// The requests with the same checks within a second that make a burst.
const BURST_THRESHOLD: u64 = 3;

/// How long a request waits for another's call for permits before it makes its own.
const MAX_GRANT_WAIT: Duration = Duration::from_millis(250);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(4);

/// The least time between two attempts that the object refuses.
const RETRY_DELAY: Duration = Duration::from_millis(250);

/// A caller has at most one lease, for the checks of its latest request. Any other request of that
/// caller returns it, so a caller who is alone always sees exact counts.
pub struct LeasePool(RefCell<LruCache<(Id, CallerName), Burst>>);

struct Burst {
    checks: Vec<Check>,
    recent: RecentCount,
    lease: Option<Rc<HeldLease>>,
    acquired_at: Timestamp,
}

impl Default for LeasePool {
    fn default() -> Self {
        Self(RefCell::new(LruCache::sparse(CAPACITY)))
    }
}

impl LeasePool {
    /// Fails with the caller's lease, if it has one, which the request must then return.
    pub async fn take_permit(
        &self,
        runtime: &impl Runtime,
        address: &CallerAddress,
        checks: &[Check],
    ) -> Result<Permit, Option<Rc<HeldLease>>> {
        let (mut waited, mut interval) = (Duration::ZERO, Duration::from_millis(1));
        loop {
            match self.try_take_permit(runtime, address, checks) {
                // It polls, because a request that another wakes would resume in the wrong I/O context.
                Err(Some(lease)) if lease.is_call_in_flight() && waited < MAX_GRANT_WAIT => {
                    runtime.sleep(interval).await;
                    waited += interval;
                    interval = (interval * 2).min(MAX_POLL_INTERVAL);
                }
                result => return result,
            }
        }
    }

    fn try_take_permit(
        &self,
        runtime: &impl Runtime,
        address: &CallerAddress,
        checks: &[Check],
    ) -> Result<Permit, Option<Rc<HeldLease>>> {
        let mut bursts = self.0.borrow_mut();
        let burst = bursts.get_mut(&address.to_key()).ok_or(None)?;
        let lease = burst.lease.clone().ok_or(None)?;
        if burst.checks != checks {
            return Err(Some(lease));
        }
        let now = runtime.now();
        let permit = lease.take_permit(runtime, burst.recent.get(now) + 1).ok_or(Some(lease))?;
        burst.recent.add(1, now);
        Ok(permit)
    }

    /// For a request that the Store object admitted itself. It starts a lease if that makes a burst.
    pub fn observe_admission(
        &self,
        runtime: &impl Runtime,
        address: &CallerAddress,
        limits: LimitRequest,
        decision: &LimitDecision,
    ) {
        if !limits.checks.iter().all(Check::is_leasable) {
            return;
        }
        let (mut bursts, now) = (self.0.borrow_mut(), runtime.now());
        let burst = bursts.get_or_insert_mut(address.to_key(), Burst::new);
        if burst.lease.as_ref().is_some_and(|lease| lease.is_active(now)) {
            return burst.recent.add(u64::from(burst.checks == limits.checks), now);
        }
        if burst.checks != limits.checks {
            *burst = Burst { checks: limits.checks.clone(), ..Burst::new() };
        }
        burst.recent.add(1, now);

        let recent_count = burst.recent.get(now);
        let was_refused = burst.lease.as_ref().is_some_and(|lease| lease.was_refused());
        let is_backing_off =
            was_refused && (burst.acquired_at..burst.acquired_at + RETRY_DELAY).contains(&now);
        let has_capacity = (decision.usages.iter()).all(|usage| {
            usage.limit > 10 * MIN_LEASE_SIZE && usage.remaining >= 2 * MIN_LEASE_SIZE
        });
        if recent_count >= BURST_THRESHOLD && has_capacity && !is_backing_off {
            let limits = LimitRequest { returned_lease: None, ..limits };
            burst.lease =
                Some(HeldLease::acquire(runtime, address.to_store_object(), limits, recent_count));
            burst.acquired_at = now;
        }
    }

    /// Returns this isolate's leases of one store.
    pub async fn return_leases(&self, runtime: &impl Runtime, store_id: &Id) {
        let leases: Vec<_> = (self.0.borrow().iter())
            .filter_map(|((id, _), burst)| burst.lease.clone().filter(|_| id == store_id))
            .collect();
        join_all(leases.iter().map(|lease| lease.send_return(runtime))).await;
    }
}

impl Burst {
    fn new() -> Self {
        Self {
            checks: Vec::new(),
            recent: RecentCount::default(),
            lease: None,
            acquired_at: Timestamp::EPOCH,
        }
    }
}
