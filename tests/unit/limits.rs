//! Checks against counters, with the time as an argument.

use std::collections::BTreeMap;

use bawaba::{
    durable_objects::{messages::ReleaseSlots, rpc},
    http::RequestId,
    rate_limit::{
        Check, CheckedCounter, Counter, Denial, DenialReason, Meter, OverrideValue, Slot, Stage,
        Window, evaluate_checks, preallocate,
    },
    time::{Duration, HOUR, MINUTE, SECOND, Timestamp},
};
use proptest::prelude::*;

use super::{
    START, build_checks, build_limit_request, create_address, create_identity,
    create_proptest_config, fake_runtime::FakeRuntime,
};

const HOURLY: Window = Window::Seconds(3600);

#[derive(Default)]
struct Counters {
    by_key: BTreeMap<String, Counter>,
    commit_count: u64,
}

impl Counters {
    fn admit(&mut self, checks: &[Check], now: Timestamp) -> Option<Denial> {
        let load_counter = |check: &Check| {
            let key = check.get_counter_key(now);
            let stored = self.by_key.get(&key).cloned();
            CheckedCounter::new(check.clone(), key, stored, None, now)
        };
        let mut counters: Vec<_> = checks.iter().map(load_counter).collect();
        let slot = Slot { owner: RequestId(1), expires_at: now + MINUTE };
        let decision = evaluate_checks(&mut counters, slot, None, now);
        if counters.iter().any(|checked| checked.needs_commit) {
            preallocate(&mut counters, now);
            self.commit_count += 1;
        }
        counters.retain(|checked| checked.is_modified);
        self.by_key.extend(counters.into_iter().map(|checked| (checked.key, checked.counter)));
        decision.denial
    }

    fn get_window_counter(&self, rule: &str) -> &Counter {
        &self.by_key[&format!("window:{rule}:")]
    }

    fn get_used(&self, rule: &str) -> u64 {
        self.get_window_counter(rule).used()
    }
}

fn create_window_checks(limit: u64, window: Window) -> [Check; 1] {
    [Check { limit: Some(limit), ..Check::new("rule".into(), Meter::Window(window), Stage::Store) }]
}

#[test]
fn a_rejection_by_the_store_counts_nothing_in_the_ceiling() {
    let (mut counters, checks) =
        (Counters::default(), build_checks(&create_identity(None), "/v1/a"));
    let denials = (0..400).filter_map(|_| counters.admit(&checks, START));
    assert_eq!(denials.map(|denial| denial.name.to_string()).collect::<Vec<_>>(), ["store"; 100]);
    assert_eq!(["ceiling", "store", "month"].map(|rule| counters.get_used(rule)), [300; 3]);
}

#[test]
fn a_rejection_by_a_window_needs_no_commit() {
    let (mut counters, checks) = (Counters::default(), create_window_checks(1, Window::MINUTE));
    assert_eq!((counters.admit(&checks, START).is_some(), counters.commit_count), (false, 1));
    assert_eq!((counters.admit(&checks, START).is_some(), counters.commit_count), (true, 1));
}

#[test]
fn a_request_without_a_slot_counts_in_the_store_but_not_in_the_month_or_its_group() {
    let checks = build_checks(&create_identity(Some("7")), "/v1/products/1/images");
    let mut counters = Counters::default();
    let reasons = [(); 4].map(|()| counters.admit(&checks, START).map(|denial| denial.reason));
    assert_eq!(reasons, [None, None, None, Some(DenialReason::Concurrency)]);
    assert_eq!(["store", "month", "product-images"].map(|rule| counters.get_used(rule)), [4, 3, 3]);
}

#[test]
fn only_its_owner_releases_a_slot_and_only_once() {
    let (runtime, identity) = (FakeRuntime::new(), create_identity(Some("7")));
    let store = create_address(&identity).to_store_object();
    let checks = build_checks(&identity, "/v1/products/1/images");
    let is_admitted = |id| {
        let request = build_limit_request(&identity, &checks, RequestId(id));
        runtime.block_on(rpc::call(&runtime, &store, &request)).unwrap().decision.denial.is_none()
    };
    assert_eq!([1, 2, 3].map(is_admitted), [true; 3]);
    for id in [1, 1, 9] {
        let counter_keys = vec!["slots:product-images:".to_owned()];
        let request = ReleaseSlots { owner: RequestId(id), counter_keys };
        runtime.block_on(rpc::call(&runtime, &store, &request)).unwrap();
    }
    assert_eq!([4, 5].map(is_admitted), [true, false]);
}

#[test]
fn a_rejection_has_the_longest_wait_among_the_rules_that_reject() {
    let create_rule = |name: &str, window, limit| Check {
        limit: Some(limit),
        ..Check::new(name.into(), Meter::Window(window), Stage::Rule)
    };
    let mut checks = [
        create_rule("second", Window::Seconds(1), 1),
        create_rule("hour", HOURLY, 1),
        create_rule("minute", Window::MINUTE, 1),
        create_rule("day", Window::Seconds(86_400), 2),
    ];
    for _ in 0..checks.len() {
        let mut counters = Counters::default();
        assert_eq!(counters.admit(&checks, START), None);
        let denial = counters.admit(&checks, START).unwrap();
        assert_eq!((&*denial.name, denial.retry_at), ("hour", Some(START + HOUR)));
        checks.rotate_left(1);
    }
}

#[test]
fn a_clock_that_steps_back_cannot_reopen_a_full_window() {
    let (mut counters, checks) = (Counters::default(), create_window_checks(1, Window::MINUTE));
    let times = [START, START - SECOND, START + SECOND];
    assert_eq!(times.map(|now| counters.admit(&checks, now).is_none()), [true, false, false]);
}

#[test]
fn a_change_of_window_keeps_the_count_until_the_new_window_ends() {
    for (before, after, length) in
        [(HOURLY, Window::MINUTE, MINUTE), (Window::MINUTE, HOURLY, HOUR)]
    {
        let mut counters = Counters::default();
        assert_eq!(counters.admit(&create_window_checks(1, before), START), None);
        let times = [START, START + length - SECOND, START + length];
        let checks = create_window_checks(1, after);
        assert_eq!(times.map(|now| counters.admit(&checks, now).is_none()), [false, false, true]);
    }
}

#[test]
fn an_override_means_the_same_rate_under_another_window() {
    let value = OverrideValue { limit: 90, window: Some(HOURLY) };
    let windows = [Window::MINUTE, HOURLY, Window::Seconds(86_400)];
    assert_eq!(windows.map(|window| value.scale_to(Some(window))), [2, 90, 2160]);
}

proptest! {
    #![proptest_config(create_proptest_config())]

    #[test]
    fn a_window_admits_exactly_its_first_requests(
        limit in 1..20u64,
        intervals in prop::collection::vec(0..9000u64, 1..200),
    ) {
        let checks = create_window_checks(limit, Window::MINUTE);
        let (mut counters, mut now) = (Counters::default(), START);
        let mut counts_by_minute = BTreeMap::new();
        for millis in intervals {
            now = now + Duration::from_millis(millis);
            let count = counts_by_minute.entry(now.round_down(MINUTE)).or_insert(0);
            *count += 1;
            prop_assert_eq!(counters.admit(&checks, now).is_none(), *count <= limit);
        }
    }

    #[test]
    fn a_stored_count_is_never_behind_a_tenth_ahead_or_past_its_limit(limit in 1..2000u64) {
        let (mut counters, checks) = (Counters::default(), create_window_checks(limit, Window::MINUTE));
        for used in 1..=limit {
            prop_assert_eq!(counters.admit(&checks, START), None);
            let bytes = postcard::to_allocvec(counters.get_window_counter("rule")).unwrap();
            let stored = postcard::from_bytes::<Counter>(&bytes).unwrap().used();
            prop_assert!((used..=limit).contains(&stored) && (stored - used) * 10 < limit);
        }
        prop_assert!(counters.admit(&checks, START).is_some());
        prop_assert!(limit < 100 || counters.commit_count < limit / 2);
    }
}
