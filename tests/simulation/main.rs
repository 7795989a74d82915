//! The real Worker and objects in virtual time, under faults, checked against a black-box model.
//!
//! A seed decides everything. `SEEDS=7..8 cargo test --test simulation` repeats seed 7, and
//! `PRINT_HISTORY=1` prints what happened in it.
#![cfg(test)]

mod calendar;
mod clients;
mod clock;
mod environment;
mod history;
mod invocation;
mod lease_observer;
mod limits;
mod model;
mod objects;
mod operator;
mod origin;
mod pipe;
mod policy;
mod scenario;
mod storage;

use std::{env, ops::Range, panic::catch_unwind, thread};

use history::{EventCounts, add_count};
use scenario::run_scenario;

const DEFAULT_SEEDS: &str = "0..1500";

/// With this many seeds, each of `EXPECTED_EVENTS` and each limit's rejection must occur.
const MIN_SEEDS_FOR_COVERAGE: usize = 500;

const EXPECTED_EVENTS: &[&str] = &[
    "fault: CallDelayed",
    "fault: CallLost",
    "fault: InvocationCancelled",
    "fault: IsolateLost",
    "fault: ObjectCrashed",
    "fault: ResponseLost",
    "fault: StorageError",
    "Lease: CallDelayed",
    "Lease: CallLost",
    "Lease: ResponseLost",
    "Lease: repeated",
    "ReturnLease: CallDelayed",
    "ReturnLease: CallLost",
    "ReturnLease: ResponseLost",
    "ReturnLease: repeated",
    "fault: ReturnDelayed",
    "lease: ends with its window",
    "lease: granted",
    "lease: lost with its isolate",
    "lease: renewed",
    "lease: returned",
    "lease: returned with a request",
    "lease: used for a replay",
    "lease: awaited by Admit",
    "lease: awaited by Inspect",
    "exact month total after leases",
    "disconnect",
    "eviction",
    "exact month total",
    "large replay",
    "lookup status 401",
    "lookup status 403",
    "lookup status 429",
    "replay",
    "replay without its body",
    "stream longer than a claim",
    "KeyBusy",
    "KeyReused",
    "OutcomeUnknown",
    "Unavailable",
    "status 502",
    "status 504",
    "billing day 15: exact totals in both periods",
    "billing day 31: exact totals in both periods",
    "billing day: exact total across the 1st",
    "ip: rejected after a failed lookup",
    "ip: rejected after a replay",
    "ip: rejected after another store's request",
    "403: ran again after a lookup's 401 or 403",
    "403: replayed after a lookup's 429",
    "403: replayed after a lookup's 5xx or reset",
    "403: replayed after a successful lookup",
    "shadow: keyed write got its lookup's failure",
    "shadow: month counted past its quota",
    "shadow: reported by a listed limit",
    "shadow: reported under true",
    "shadow: unidentified keyed write",
    "shadow: unidentified request without a key",
    "long window: KeyBusy",
    "long window: OutcomeUnknown",
    "long window: rejected a duplicate after its wait",
    "long window: rejected a repeat shortly before its end",
    "long window: replay for a full IP address",
    "long window: replay for a full store",
];

fn get_seeds() -> Range<u64> {
    let range = env::var("SEEDS").unwrap_or(DEFAULT_SEEDS.into());
    let (start, end) = range.split_once("..").expect("SEEDS is a range, such as 0..2000");
    start.parse().unwrap()..end.parse().unwrap()
}

fn check_seed(seed: u64) -> EventCounts {
    let result = catch_unwind(|| {
        let history = run_scenario(seed);
        if env::var_os("PRINT_HISTORY").is_some() {
            history.print();
        }
        model::check_history(&history);
        history.count_events()
    });
    result
        .unwrap_or_else(|_| panic!("seed {seed} failed; repeat it with SEEDS={seed}..{}", seed + 1))
}

#[test]
fn the_contract_holds_under_faults() {
    let thread_count = thread::available_parallelism().unwrap().get();
    let spawn_thread = |offset| {
        let seeds = get_seeds().skip(offset).step_by(thread_count);
        thread::spawn(move || seeds.flat_map(check_seed).fold(EventCounts::new(), add_count))
    };
    let threads: Vec<_> = (0..thread_count).map(spawn_thread).collect();
    let counts = threads.into_iter().flat_map(|thread| thread.join().unwrap());
    let counts = counts.fold(EventCounts::new(), add_count);
    println!("{} seeds: {counts:#?}", get_seeds().count());

    // A simulation in which nothing happens would pass too.
    if get_seeds().count() >= MIN_SEEDS_FOR_COVERAGE {
        let rejections = limits::list_limits(1).into_iter().map(|limit| limit.describe_rejection());
        for event in rejections.chain(EXPECTED_EVENTS.iter().map(ToString::to_string)) {
            assert!(counts.contains_key(&event), "no seed led to {event:?}");
        }
    }
}

#[test]
fn a_seed_always_gives_the_same_history() {
    for seed in 0..10 {
        assert_eq!(format!("{:?}", run_scenario(seed)), format!("{:?}", run_scenario(seed)));
    }
}
