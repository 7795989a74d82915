//! One seed's scenario from start to end: its policy, its fault rates, its clients and its crashes.

use std::rc::Rc;

use bawaba::{config::Variables, platform::ObjectClass};
use futures_channel::oneshot;
use futures_executor::LocalPool;
use futures_util::{FutureExt, future::join_all};

use crate::{
    calendar::{FEBRUARY_START, list_billing_periods},
    clients::{run_burst, run_client},
    clock::{Clock, MINUTE, Millis, SECOND},
    environment::{FaultRates, TestEnvironment},
    history::{Fault, History},
    limits::{Limit, Meter, Stage, list_limits},
    operator::{clear_overrides, read_exports, read_usage, run_operator},
    policy::{CALLERS, Policy, STORES},
};

const CLIENT_COUNT: usize = 8;
const BURST_COUNT: usize = 5;

#[derive(Clone, Copy, PartialEq)]
enum Workload {
    /// Every route and limit, over minutes.
    Mixed,
    /// A few seconds of bursts that take leases, often across the end of a minute or of the month.
    Bursts,
}

pub fn run_scenario(seed: u64) -> History {
    let (mut pool, mut random) = (LocalPool::new(), fastrand::Rng::with_seed(seed));
    let workload = if random.bool() { Workload::Mixed } else { Workload::Bursts };
    let scale = random.u64(if workload == Workload::Mixed { 1..=2 } else { 2..=4 });
    let policy = sample_policy(&mut random, workload, scale);
    let started_at = sample_start_time(&mut random, workload, &policy);
    let variables = Variables {
        origin_url: Some("https://origin.example".into()),
        admin_token: Some("admin".into()),
        policy: Some(policy.to_json().to_string()),
        ..Variables::default()
    };
    let clock = Clock::new(started_at, &pool);
    let environment = Rc::new(TestEnvironment::new(clock, random, variables));
    environment.history.replace(History { policy, ..History::default() });

    let (sender, mut completion) = oneshot::channel();
    let phases = run_phases(environment.clone(), workload, scale);
    environment.clock.spawn(phases.map(|()| sender.send(()).unwrap()));
    environment.clock.run_until_idle(&mut pool);
    assert_eq!(completion.try_recv(), Ok(Some(())), "the scenario deadlocked");

    let history = environment.history.take();
    // A failed write can leave the tables that were created just before it.
    let allows_empty_tables = history.faults.iter().any(|(_, fault)| *fault == Fault::StorageError);
    for ((_, name), object) in environment.objects.take() {
        object.stop_instance();
        let is_empty = object.storage.is_empty(allows_empty_tables);
        assert!(is_empty || !object.runs_alarms(&environment), "{name} is idle but has storage");
    }
    history
}

fn sample_policy(random: &mut fastrand::Rng, workload: Workload, scale: u64) -> Policy {
    let rule_probability = random.choice([0.0, 0.2, 0.3, 0.7]).unwrap();
    let ip_rule_probability = random.choice([0.0, 0.0, 0.0, 0.5]).unwrap();
    let long_window_probability = random.choice([0.0, 0.0, 0.0, 0.5]).unwrap();
    let mut limits = list_limits(scale);
    limits.retain(|limit| {
        let probability = match (workload, limit.stage, limit.meter) {
            // A request that meets a token bucket is never leased.
            (Workload::Bursts, _, Meter::TokenBucket { .. }) => 0.0,
            _ if limit.is_long_window() => long_window_probability,
            (_, Stage::Ip, _) => ip_rule_probability,
            (_, Stage::Rule, _) => rule_probability,
            _ => 1.0,
        };
        random.f64() < probability
    });
    let billing_days = random.bool().then(|| STORES.map(|_| random.choice([1, 15, 31]).unwrap()));
    let shadow_probability = random.choice([0.0, 0.0, 0.0, 0.0, 0.0, 0.4, 1.0]).unwrap();
    let mut shadow_names: Vec<_> = limits.iter().map(|limit| limit.name).collect();
    shadow_names.dedup();
    shadow_names.retain(|_| random.f64() < shadow_probability);
    limits.iter_mut().for_each(|limit| limit.is_shadow = shadow_names.contains(&limit.name));
    let is_all_shadow = shadow_probability == 1.0;
    Policy { limits, is_at_most_once: random.u8(..3) == 0, is_all_shadow, billing_days }
}

/// Near the start of one store's billing period, or of the calendar month.
fn sample_start_time(random: &mut fastrand::Rng, workload: Workload, policy: &Policy) -> Millis {
    let [_, period] = list_billing_periods(policy.get_billing_day(random.choice(STORES).unwrap()));
    let midnight = random.choice([period.start, period.start, FEBRUARY_START]).unwrap();
    match workload {
        Workload::Mixed => midnight - random.u64(..2 * MINUTE),
        Workload::Bursts => {
            let offset = random.choice([0, 0, 10 * SECOND, MINUTE]).unwrap();
            midnight + offset - random.u64(..4 * SECOND)
        }
    }
}

async fn run_phases(environment: Rc<TestEnvironment>, workload: Workload, scale: u64) {
    let has_platform_faults = environment.sample_bool(0.6);
    let sample_platform_rate =
        |rates| if has_platform_faults { environment.sample_choice(rates) } else { 0.0 };
    // A long window admits few runs, and some must be slow or fail for their repeats to meet it.
    let has_long_window =
        environment.history.borrow().policy.limits.iter().any(Limit::is_long_window);
    let origin_rates = if has_long_window { [0.0, 0.3, 0.5] } else { [0.0, 0.03, 0.2] };
    environment.fault_rates.set(FaultRates {
        origin: environment.sample_choice(&origin_rates),
        slow_client: environment.sample_choice(&[0.0, 0.2]),
        disconnect: sample_platform_rate(&[0.0, 0.0, 0.15]),
        network: sample_platform_rate(match workload {
            Workload::Mixed => &[0.0, 0.02, 0.2],
            Workload::Bursts => &[0.0, 0.0, 0.02],
        }),
        lease_network: sample_platform_rate(&[0.0, 0.05, 0.3]),
        late_return: sample_platform_rate(&[0.0, 0.0, 0.3]),
        repeated_return: environment.sample_choice(&[0.0, 0.5]),
        storage: sample_platform_rate(&[0.0, 0.0, 0.02]),
    });
    let has_crashes = has_platform_faults && environment.sample_bool(0.6);
    let (max_crash_count, max_start_period) = match workload {
        Workload::Mixed => (20, 2 * MINUTE),
        Workload::Bursts => (6, 5 * SECOND),
    };
    let crash_count = if has_crashes { environment.sample_range(1..max_crash_count) } else { 0 };
    let start_period = environment.sample_range(SECOND..max_start_period);
    if environment.sample_bool(0.4) {
        let at = environment.clock.now() + environment.sample_range(0..start_period);
        let token = environment.sample_choice(&CALLERS).token;
        environment.history.borrow_mut().revoked_at.insert(token, at);
    }
    let mut tasks = Vec::new();
    match workload {
        Workload::Mixed => tasks.extend(
            (0..CLIENT_COUNT).map(|_| run_client(&environment, start_period, scale).boxed_local()),
        ),
        Workload::Bursts => tasks.extend(
            (0..BURST_COUNT).map(|_| run_burst(&environment, start_period, scale).boxed_local()),
        ),
    }
    tasks.extend((0..crash_count).map(|_| inject_crash(&environment, start_period).boxed_local()));
    for store in STORES.into_iter().filter(|_| environment.sample_bool(0.4)) {
        tasks.push(run_operator(&environment, store, start_period, scale).boxed_local());
    }
    join_all(tasks).await;

    // Only a fault may leave a slot to expire.
    environment.fault_rates.take();
    environment.clock.sleep(if has_platform_faults { 5 * MINUTE } else { 30 * SECOND }).await;
    let reports = join_all(STORES.map(|store| read_usage(&environment, store))).await;
    // A store publishes within 45 s, by an alarm that may be a minute late.
    environment.clock.sleep(2 * MINUTE).await;
    let exports = read_exports(&environment).await;
    environment.history.borrow_mut().exports = exports;
    environment.history.borrow_mut().usage_reports = reports;
    for store in STORES {
        clear_overrides(&environment, store).await;
    }
}

/// Crashes an object or an isolate just after a request was sent, when most is in flight.
async fn inject_crash(environment: &TestEnvironment, start_period: Millis) {
    let clock = &environment.clock;
    clock.sleep(environment.sample_range(0..start_period)).await;
    let count_requests = || environment.history.borrow().requests.len();
    let (initial_count, deadline) = (count_requests(), clock.now() + 20 * SECOND);
    while count_requests() == initial_count && clock.now() < deadline {
        clock.sleep(200).await;
    }
    clock.sleep(environment.sample_range(0..500)).await;
    let class = environment.sample_choice(&[ObjectClass::Install, ObjectClass::Store]);
    let objects: Vec<_> = (environment.objects.borrow().iter())
        .filter(|((object_class, _), _)| *object_class == class)
        .map(|(_, object)| object.clone())
        .collect();
    if objects.is_empty() || environment.sample_bool(0.25) {
        environment.crash_isolate();
    } else if environment.sample_choice(&objects).stop_instance() {
        environment.record_fault(Fault::ObjectCrashed);
    }
}
