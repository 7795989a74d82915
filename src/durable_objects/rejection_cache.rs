//! Rejections that can be repeated without a call, because the request would change no count.

use std::{
    cell::{Cell, RefCell},
    hash::Hash,
    num::NonZeroUsize,
    ops::Range,
    rc::Rc,
};

use lru::LruCache;

use super::{
    CallerAddress,
    messages::{LimitRequest, ReportRejections},
    rpc,
};
use crate::{
    identity::{CallerName, Id},
    platform::Runtime,
    rate_limit::{Check, Denial, LimitDecision},
    time::{Duration, SECOND, Timestamp},
};

const CAPACITY: NonZeroUsize = NonZeroUsize::new(5000).unwrap();

/// How long rejections are added up before the store is told of them.
const REPORT_DELAY: Duration = SECOND;

/// The latest rejection under each key, by default of each caller.
pub struct RejectionCache<Key = (Id, CallerName)>(RefCell<LruCache<Key, Rc<CachedRejection>>>);

struct CachedRejection {
    /// The checks up to the stage that rejected.
    checks: Vec<Check>,
    decision: LimitDecision,
    denial: Denial,
    validity: Range<Timestamp>,
    unreported_count: Cell<u64>,
}

impl<Key: Hash + Eq> Default for RejectionCache<Key> {
    fn default() -> Self {
        Self(RefCell::new(LruCache::sparse(CAPACITY)))
    }
}

fn get_reached_checks<'a>(checks: &'a [Check], denial: &Denial) -> &'a [Check] {
    checks.split_at(checks.partition_point(|check| check.stage <= denial.stage)).0
}

impl RejectionCache {
    /// A hit is counted, and reported to the store in the background. A rejection for which
    /// `is_bypassed` holds is not a hit.
    pub fn get(
        &self,
        runtime: &impl Runtime,
        address: &CallerAddress,
        checks: &[Check],
        is_bypassed: impl FnOnce(&LimitDecision) -> bool,
    ) -> Option<LimitDecision> {
        let (cached, decision) = self.find(&address.to_key(), checks, runtime.now())?;
        if is_bypassed(&decision) {
            return None;
        }
        if cached.unreported_count.replace(cached.unreported_count.get() + 1) == 0 {
            runtime.spawn(report_rejections(runtime.clone(), address.clone(), cached));
        }
        Some(decision)
    }
}

impl<Key: Hash + Eq> RejectionCache<Key> {
    /// Like [`RejectionCache::get`], for a rejection that belongs to no store.
    pub fn get_unreported(
        &self,
        key: &Key,
        checks: &[Check],
        now: Timestamp,
    ) -> Option<LimitDecision> {
        self.find(key, checks, now).map(|(_, decision)| decision)
    }

    fn find(
        &self,
        key: &Key,
        checks: &[Check],
        now: Timestamp,
    ) -> Option<(Rc<CachedRejection>, LimitDecision)> {
        let cached = self.0.borrow_mut().get(key)?.clone();
        if !cached.validity.contains(&now) {
            self.0.borrow_mut().pop(key);
            return None;
        }
        if cached.checks != get_reached_checks(checks, &cached.denial) {
            return None;
        }
        let age = cached.decision.age + (now - cached.validity.start);
        let decision = LimitDecision { age, ..cached.decision.clone() };
        Some((cached, decision))
    }

    /// Keeps `decision` if it is cacheable. `sent_at` is when `request` was sent.
    pub fn insert(
        &self,
        key: Key,
        request: &LimitRequest,
        decision: &LimitDecision,
        sent_at: Timestamp,
    ) {
        let Some(denial) = decision.denial.as_ref().filter(|denial| denial.is_cacheable) else {
            return;
        };
        // Durations, not instants, so that a slow clock here cannot outlast the window.
        let remaining_time = denial.retry_at.unwrap_or(Timestamp::NEVER) - decision.decided_at;
        let ttl = remaining_time.min(request.rejection_ttl).saturating_sub(decision.age);
        let cached = CachedRejection {
            checks: get_reached_checks(&request.checks, denial).to_vec(),
            decision: decision.clone(),
            denial: denial.clone(),
            validity: sent_at..sent_at + ttl,
            unreported_count: Cell::new(0),
        };
        self.0.borrow_mut().put(key, Rc::new(cached));
    }

    pub fn clear(&self) {
        self.0.borrow_mut().clear();
    }
}

async fn report_rejections(
    runtime: impl Runtime,
    address: CallerAddress,
    cached: Rc<CachedRejection>,
) {
    runtime.sleep(REPORT_DELAY).await;
    let report = ReportRejections {
        caller: address.caller.clone(),
        rule: cached.denial.name.clone(),
        count: cached.unreported_count.take(),
    };
    if let Err(error) = rpc::call(&runtime, &address.to_store_object(), &report).await {
        runtime.log_error(&error);
    }
}
