//! A store's usage report and the usage export agree with the requests that were counted.

use std::ops::RangeInclusive;

use super::counter::{Counter, get_window};
use crate::{
    history::{History, UsageReport},
    limits::{Limit, Meter},
    policy::CALLERS,
};

pub fn check_usage(history: &History) {
    for (report, limit, bounds) in list_month_totals(history) {
        let gauge = match report.usage["budgets"].as_array().unwrap() {
            _ if limit.name == "month" => &report.usage["month"],
            budgets => budgets.iter().find(|budget| budget["name"] == limit.name).unwrap(),
        };
        let (used, store, name) = (gauge["used"].as_u64().unwrap(), report.store, limit.name);
        assert!(
            bounds.contains(&used),
            "{name} of store {store} ends at {used}, not in {bounds:?}"
        );
        let exported_count = report.exported_count;
        assert!(
            name != "month" || bounds.contains(&exported_count),
            "store {store} is exported with {exported_count} requests, not in {bounds:?}"
        );
    }
}

/// The number of month totals above 0 that the model knows exactly.
pub fn count_exact_month_totals(history: &History) -> usize {
    let is_exact =
        |bounds: &RangeInclusive<u64>| bounds.start() == bounds.end() && *bounds.end() > 0;
    list_month_totals(history).iter().filter(|(.., bounds)| is_exact(bounds)).count()
}

/// The bounds of each month's count in each usage report.
fn list_month_totals(history: &History) -> Vec<(&UsageReport, &Limit, RangeInclusive<u64>)> {
    let mut totals = Vec::new();
    for report in &history.usage_reports {
        let (at, month) = (*report.read_during.end(), Meter::Month);
        let window = get_window(month, at);
        if !window.contains(report.read_during.start()) {
            continue;
        }
        let caller = *CALLERS.iter().find(|caller| caller.store == report.store).unwrap();
        for limit in history.policy.limits.iter().filter(|limit| limit.meter == month) {
            let counter = Counter::new(history, limit, caller);
            let min_used = counter.get_min_used(&window, at);
            totals.push((report, limit, min_used..=counter.get_max_used(&window, at..=at)));
        }
    }
    totals
}
