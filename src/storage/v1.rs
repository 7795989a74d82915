//! Version 1 of the objects' state, and its migration. These types and names must never change.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{AlarmSchedule, InstallState, MigratedInstall, RecordSweep, StoreState};
use crate::{
    http::RequestId,
    identity::CallerName,
    rate_limit::{
        self, Check, Counter, Meter, OverrideLayer, OverrideValue, SlotSet, Stage, TrafficBucket,
        Window, WindowCounter,
    },
    time::{HOUR, MINUTE, SECOND, Timestamp},
};

#[derive(Deserialize)]
pub struct State<Counts> {
    counts: Counts,
    sweep: Option<Sweep>,
    alarm_at: Option<Timestamp>,
}

/// A pass that was in progress starts again.
#[derive(Deserialize)]
struct Sweep {
    due_at: Timestamp,
    _next_id: u64,
    _earliest_expiry: Option<Timestamp>,
}

#[derive(Deserialize)]
pub struct InstallCounts {
    window_ends_at: Timestamp,
    used: u64,
    rate_override: Option<Rate>,
}

#[derive(Deserialize)]
pub struct StoreCounts {
    window_ends_at: Timestamp,
    ceiling_used: u64,
    store_used: u64,
    groups_used: BTreeMap<String, u64>,
    slots: Vec<Slot>,
    month_ends_at: Timestamp,
    month_used: u64,
    rate_override: Option<Rate>,
    quota_override: Option<u64>,
    minutes: Vec<Minute>,
    recent_installs: Vec<(String, Timestamp)>,
    plan_requests: Option<u64>,
    plan_quota: Option<u64>,
}

#[derive(Deserialize)]
struct Slot {
    group: String,
    owner: [u8; 8],
    expires_at: Timestamp,
}

#[derive(Deserialize)]
struct Minute {
    ends_at: Timestamp,
    admitted: u64,
    rejected: u64,
}

#[derive(Deserialize)]
struct Rate {
    requests: u64,
    period: Period,
}

#[derive(Deserialize)]
enum Period {
    Minute,
    Hour,
    Day,
}

impl From<Rate> for OverrideValue {
    fn from(rate: Rate) -> Self {
        let seconds = match rate.period {
            Period::Minute => 60,
            Period::Hour => 3600,
            Period::Day => 86_400,
        };
        Self { limit: rate.requests, window: Some(Window::Seconds(seconds)) }
    }
}

pub fn migrate_install(State { counts, sweep, alarm_at }: State<InstallCounts>) -> InstallState {
    let has_counts = counts.used > 0 || counts.rate_override.is_some();
    let migrated = has_counts.then(|| MigratedInstall {
        rule: "install".into(),
        used: counts.used,
        window_ends_at: counts.window_ends_at,
        limit_override: counts.rate_override.map(Into::into),
    });
    let sweep = sweep.map(|sweep| RecordSweep::new(sweep.due_at));
    InstallState { sweep, migrated, alarm: AlarmSchedule(alarm_at) }
}

pub fn migrate_store(State { counts, alarm_at, .. }: State<StoreCounts>) -> StoreState {
    let mut state = StoreState { alarm: AlarmSchedule(alarm_at), ..StoreState::default() };
    migrate_counters(&counts, &mut state);
    migrate_activity(&counts, &mut state);
    let quota_override = counts.quota_override.map(|limit| OverrideValue { limit, window: None });
    for (rule, value) in
        [("store", counts.rate_override.map(Into::into)), ("month", quota_override)]
    {
        state.overrides.set(rule, OverrideLayer::permanent(value), Timestamp::EPOCH);
    }
    state.outbox.changed_at = Some(Timestamp::EPOCH);
    if !state.overrides.fields.is_empty() {
        state.outbox.add_changed_overrides(None);
    }
    state
}

fn migrate_counters(counts: &StoreCounts, state: &mut StoreState) {
    let in_month = counts.month_ends_at - SECOND;
    let get_key =
        |rule: &str, meter| Check::new(rule.into(), meter, Stage::Store).get_counter_key(in_month);
    let (window_end, month_end) = (counts.window_ends_at, counts.month_ends_at);
    let month = WindowCounter::from_count(counts.month_used, month_end, counts.plan_quota);
    let budgets = [
        ("ceiling", WindowCounter::from_count(counts.ceiling_used, window_end, None)),
        ("store", WindowCounter::from_count(counts.store_used, window_end, counts.plan_requests)),
        // Under a billing day, a new month may have begun since the last request.
        ("month", month.with_requests_before(window_end)),
    ];
    let groups = (counts.groups_used.iter())
        .map(|(group, used)| (group.as_str(), WindowCounter::from_count(*used, window_end, None)));
    for (rule, counter) in
        budgets.into_iter().chain(groups).filter(|(_, counter)| counter.used() > 0)
    {
        state.counters.put(get_key(rule, Meter::Window(Window::MINUTE)), Counter::Window(counter));
    }

    if counts.month_used > 0 {
        let meter = Meter::Usage(Window::Month(1));
        let mut usage =
            Counter::Window(WindowCounter::from_count(counts.month_used, month_end, None));
        usage.advance(meter, None, in_month);
        state.counters.put(get_key("month", meter), usage);
    }

    let mut slots_by_group = BTreeMap::<_, Vec<_>>::new();
    for Slot { group, owner, expires_at } in &counts.slots {
        let slot = rate_limit::Slot {
            owner: RequestId(u64::from_be_bytes(*owner)),
            expires_at: *expires_at,
        };
        slots_by_group.entry(group).or_default().push(slot);
    }
    for (group, slots) in slots_by_group {
        state.counters.put(get_key(group, Meter::Slots), Counter::Slots(SlotSet(slots)));
    }
}

fn migrate_activity(counts: &StoreCounts, state: &mut StoreState) {
    let activity = &mut state.activity;
    for Minute { ends_at, admitted, rejected } in &counts.minutes {
        let starts_at = *ends_at - MINUTE;
        activity.add_to_history(TrafficBucket {
            starts_at,
            admitted: *admitted,
            rejected: *rejected,
        });
    }
    for (install_id, seen_at) in &counts.recent_installs {
        let caller = CallerName(["install/", install_id].concat().into());
        let active_until = *seen_at + crate::time::DAY + HOUR;
        state
            .callers
            .put(caller.0.to_string(), super::CallerState { active_until, ..Default::default() });
        activity.recent_callers.push_back((caller, *seen_at));
    }
}
