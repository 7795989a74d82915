//! Which rejections a [`RejectionCache`] repeats, and for how long.

use bawaba::{
    durable_objects::{RejectionCache, rpc},
    http::RequestId,
    identity::Identity,
    platform::Runtime,
    rate_limit::Check,
    time::{Duration, SECOND},
};

use super::{
    build_checks, build_limit_request, create_address, create_identity, fake_runtime::FakeRuntime,
};

const MILLISECOND: Duration = Duration::from_millis(1);

/// A cache that was offered a rejection of `identity`.
struct Fixture {
    runtime: FakeRuntime,
    cache: RejectionCache,
    identity: Identity,
    checks: Vec<Check>,
}

impl Fixture {
    /// `full_rule` rejects a request of install 7, `second` seconds into the minute.
    fn new(full_rule: &str, second: u32) -> Self {
        let (runtime, identity) = (FakeRuntime::new(), create_identity(Some("7")));
        runtime.advance_clock(second * SECOND);
        let mut checks = build_checks(&identity, "/v1/orders");
        checks.iter_mut().find(|check| *check.name == *full_rule).unwrap().limit = Some(0);
        let address = create_address(&identity);
        let request = build_limit_request(&identity, &checks, RequestId(1));
        let response = runtime.block_on(rpc::call(&runtime, &address.to_store_object(), &request));
        let decision = response.unwrap().decision;
        assert_eq!(&*decision.denial.as_ref().unwrap().name, full_rule);
        let cache = RejectionCache::default();
        cache.insert(address.to_key(), &request, &decision, runtime.now());
        Self { runtime, cache, identity, checks }
    }

    fn is_hit(&self) -> bool {
        self.cache
            .get(&self.runtime, &create_address(&self.identity), &self.checks, |_| false)
            .is_some()
    }
}

#[test]
fn a_rejection_is_repeated_for_5_seconds_and_never_past_its_window() {
    for (second, ttl) in [(0, 5 * SECOND), (58, 2 * SECOND)] {
        let fixture = Fixture::new("install", second);
        fixture.runtime.advance_clock(ttl - MILLISECOND);
        assert!(fixture.is_hit());
        fixture.runtime.advance_clock(MILLISECOND);
        assert!(!fixture.is_hit());
    }
}

#[test]
fn a_rejection_that_an_earlier_stage_counts_is_not_cached() {
    assert!(!Fixture::new("store", 0).is_hit());
}

#[test]
fn a_rejection_applies_to_the_same_caller_with_the_same_checks_up_to_its_stage() {
    let mut fixture = Fixture::new("install", 0);
    fixture.checks.pop();
    assert!(fixture.is_hit());
    fixture.checks[0].limit = Some(1);
    assert!(!fixture.is_hit());

    let identity = create_identity(Some("8"));
    assert!(!Fixture { identity, ..Fixture::new("install", 0) }.is_hit());
}

#[test]
fn clearing_the_cache_drops_its_rejections() {
    let fixture = Fixture::new("install", 0);
    fixture.cache.clear();
    assert!(!fixture.is_hit());
}

#[test]
fn the_hits_of_one_second_are_reported_in_one_call() {
    let fixture = Fixture::new("install", 0);
    for hit_count in [3, 2] {
        assert!((0..hit_count).all(|_| fixture.is_hit()));
        fixture.runtime.advance_clock(2 * SECOND);
    }
    let reports = fixture.runtime.get_rpc_calls("ReportRejections");
    assert_eq!(reports.iter().map(|report| report["count"].clone()).collect::<Vec<_>>(), [3, 2]);
}
