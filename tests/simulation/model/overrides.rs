//! An override may apply from when its call is sent, and must apply once that call has returned.

use std::ops::RangeInclusive;

use crate::{clock::Millis, history::History, limits::Limit, policy::Caller};

/// Each override of `limit` that may be in force during `period`. `None` stands for the plan's limit.
pub fn list_possible_overrides(
    history: &History,
    limit: &Limit,
    store: u64,
    period: RangeInclusive<Millis>,
) -> Vec<Option<u64>> {
    let mut values = vec![None];
    for entry in &history.overrides {
        if entry.store != store || entry.sent_at > *period.end() {
            continue;
        }
        if entry.returned_at.is_some_and(|at| at < *period.start()) {
            values.clear();
        }
        values.push(match limit.name {
            "store" => entry.per_minute,
            "month" => entry.per_month,
            _ => None,
        });
    }
    values
}

/// The lowest and the highest value that `limit` may have for `caller` during `period`.
pub fn get_limit_bounds(
    history: &History,
    limit: &Limit,
    caller: Caller,
    period: RangeInclusive<Millis>,
) -> RangeInclusive<u64> {
    let overrides = list_possible_overrides(history, limit, caller.store, period);
    let values = overrides.iter().map(|value| value.unwrap_or(limit.get_limit(caller)));
    values.clone().min().unwrap()..=values.max().unwrap()
}
