//! A store's usage report and the usage export agree with the requests that were counted.

use std::ops::{Range, RangeInclusive};

use serde_json::Value;

use super::counter::Counter;
use crate::{
    calendar::{FEBRUARY_START, PERIOD_NAMES, list_billing_periods},
    clock::Millis,
    history::{History, UsageReport},
    limits::{CounterId, Limit, Meter, Stage},
    policy::get_plan_index,
};

pub fn check_usage(history: &History) {
    for (report, counter) in list_reported_counters(history) {
        check_report(report, &counter);
        if counter.limit.meter == Meter::Month {
            check_exports(history, report, &counter);
        }
    }
}

fn list_reported_counters(history: &History) -> Vec<(&UsageReport, Counter<'_>)> {
    let mut counters = Vec::new();
    for report in &history.usage_reports {
        let id = CounterId::Store { store: report.store, partition: None };
        let is_reported = |limit: &&Limit| {
            limit.meter == Meter::Month || (limit.is_long_window() && limit.stage != Stage::Ip)
        };
        for limit in history.policy.limits.iter().filter(is_reported) {
            counters.push((report, Counter::new(history, limit, id)));
        }
    }
    counters
}

/// The bounds of the count of `window` when `report` was read.
fn get_total_bounds(
    report: &UsageReport,
    counter: &Counter,
    window: &Range<Millis>,
) -> RangeInclusive<u64> {
    let at = *report.read_during.end();
    counter.get_min_used(window, at)..=counter.get_max_used(window, at..=at)
}

fn check_report(report: &UsageReport, counter: &Counter) {
    let (store, name) = (report.store, counter.limit.name);
    let window = counter.get_window(*report.read_during.end());
    if !window.contains(report.read_during.start()) {
        return;
    }
    let gauge = match report.usage["budgets"].as_array().unwrap() {
        _ if name == "month" => &report.usage["month"],
        budgets => budgets.iter().find(|budget| budget["name"] == name).unwrap(),
    };
    let used = gauge["used"].as_u64().unwrap();
    let mut bounds = get_total_bounds(report, counter, &window);
    if counter.limit.is_long_window() && !counter.limit.is_shadow {
        // It admits repeats when it is full, but does not count them.
        let limit = counter.limit.by_plan[get_plan_index(store)];
        bounds = limit.min(*bounds.start())..=limit.min(*bounds.end());
    }
    assert!(bounds.contains(&used), "{name} of store {store} ends at {used}, not in {bounds:?}");
}

fn check_exports(history: &History, report: &UsageReport, counter: &Counter) {
    let (store, name) = (report.store, counter.limit.name);
    let periods = list_billing_periods(history.policy.get_billing_day(store));
    for ((period, page), month) in periods.iter().zip(&history.exports).zip(PERIOD_NAMES) {
        let id = store.to_string();
        let row = page["stores"].as_array().unwrap().iter().find(|row| row["id"] == id);
        let row = row.unwrap_or(&Value::Null);
        let total = if name == "month" { &row["requests"] } else { &row["costs"][name] };
        let (total, bounds) =
            (total.as_u64().unwrap_or(0), get_total_bounds(report, counter, period));
        assert!(
            bounds.contains(&total),
            "{name} of store {store} is exported for {month} as {total}, not in {bounds:?}"
        );
    }
}

/// Lists the totals above 0 that the model knows exactly, and those above a shadow quota.
pub fn add_events(history: &History, events: &mut Vec<&str>) {
    let has_leases = history.event_counts.contains_key("lease: granted");
    for (report, counter) in list_reported_counters(history) {
        if counter.limit.meter != Meter::Month {
            continue;
        }
        let billing_day = history.policy.get_billing_day(report.store);
        let [is_first_exact, is_second_exact] = list_billing_periods(billing_day).map(|period| {
            let (min_total, max_total) = get_total_bounds(report, &counter, &period).into_inner();
            min_total == max_total && max_total > 0
        });
        if is_first_exact || is_second_exact {
            events.push(if has_leases {
                "exact month total after leases"
            } else {
                "exact month total"
            });
        }
        let (limit, month) = (counter.limit, &report.usage["month"]);
        if limit.is_shadow
            && limit.name == "month"
            && month["quota"].as_u64().is_some_and(|quota| month["used"].as_u64() > Some(quota))
        {
            events.push("shadow: month counted past its quota");
        }
        let spans_calendar_months = [0..FEBRUARY_START, FEBRUARY_START..Millis::MAX]
            .iter()
            .all(|month| counter.get_min_used(month, 0) > 0);
        events.extend(match (billing_day, is_first_exact, is_second_exact) {
            (15, true, true) => Some("billing day 15: exact totals in both periods"),
            (31, true, true) => Some("billing day 31: exact totals in both periods"),
            (_, true, false) if spans_calendar_months => {
                Some("billing day: exact total across the 1st")
            }
            _ => None,
        });
    }
}
