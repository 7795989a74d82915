//! The JSON in which the operator sees the limits of a store or an install.

use serde::Serialize;
use serde_json::{Map, Value};

use super::overrides::{OverrideDetail, OverridesFormat};
use crate::{
    config::LimitPolicy,
    durable_objects::admin_messages::{CounterSnapshot, StoreSnapshot},
    identity::{CallerName, Id},
    rate_limit::{Activity, Check, Dimension, Meter, Rule, RuleSource, Stage},
    time::{MINUTE, Timestamp},
};

/// The rules that have one counter for a store, or one for an install.
pub struct LimitView<'a> {
    policy: &'a LimitPolicy,
    install: Option<&'a CallerName>,
    pub overrides: OverridesFormat<'a>,
    checks: Vec<(&'a Rule, Check)>,
}

#[derive(Serialize)]
pub struct Usage<'a> {
    window: String,
    resets_at: String,
    budgets: Vec<Gauge<'a>>,
    overrides: Map<String, Value>,
    override_details: Vec<OverrideDetail>,
    /// The `ETag` of `…/limits`.
    etag: String,
    /// For an install, also if its store is.
    blocked: bool,
    /// Whether the gateway remembers any request of it.
    known: bool,
    /// In the last day, latest first.
    rejections: Vec<RejectionView>,
    #[serde(flatten)]
    store: Option<StoreUsage<'a>>,
}

#[derive(Serialize)]
struct StoreUsage<'a> {
    slots: Vec<Gauge<'a>>,
    month: Option<MonthUsage>,
    last_seen_at: Option<String>,
    last_hour: Vec<MinuteUsage>,
    installs: Vec<RecentInstall>,
}

#[derive(Serialize)]
struct Gauge<'a> {
    name: &'a str,
    used: u64,
    limit: Option<u64>,
    shadow: bool,
}

#[derive(Serialize)]
struct MonthUsage {
    used: u64,
    quota: Option<u64>,
    resets_at: Option<String>,
}

#[derive(Serialize)]
struct MinuteUsage {
    at: String,
    admitted: u64,
    refused: u64,
}

#[derive(Serialize)]
struct RecentInstall {
    id: String,
    seen_at: String,
}

#[derive(Serialize)]
struct RejectionView {
    #[serde(flatten)]
    caller: CallerView,
    budget: String,
    count: u64,
    first_at: String,
    last_at: String,
}

/// An install's ID, or a merchant key's.
#[derive(Default, Serialize)]
pub struct CallerView {
    install: Option<String>,
    key_id: Option<String>,
}

impl From<&CallerName> for CallerView {
    fn from(caller: &CallerName) -> Self {
        match caller.encoded_install_id() {
            Some(id) => Self { install: Some(Id::decode(id)), key_id: None },
            None => Self { install: None, key_id: Some(Id::decode(caller.split().1)) },
        }
    }
}

fn is_month_budget(rule: &Rule) -> bool {
    rule.window.is_month() && rule.source != RuleSource::Named
}

impl<'a> LimitView<'a> {
    pub fn new(policy: &'a LimitPolicy, install: Option<&'a CallerName>) -> Self {
        let (dimensions, partition) = match install.and_then(CallerName::encoded_install_id) {
            Some(id) => (vec![Dimension::Install], Rule::get_install_partition(id)),
            None => (Vec::new(), String::new()),
        };
        let mut checks = Vec::new();
        for rule in policy.rules.iter().filter(|rule| rule.per == dimensions) {
            for check in rule.get_request_check(None).into_iter().chain(rule.get_slot_check(None)) {
                checks.push((rule, Check { partition: partition.clone(), ..check }));
            }
        }
        Self {
            policy,
            install,
            overrides: OverridesFormat { policy, is_install: install.is_some() },
            checks,
        }
    }

    pub fn get_checks(&self) -> Vec<Check> {
        self.checks.iter().map(|(_, check)| check.clone()).collect()
    }

    /// What resetting a window gives back: all but months and slots. For a store, that includes its
    /// rules by user, path and so on, but not its installs' own budgets.
    pub fn get_resettable_checks(&self) -> Vec<Check> {
        let mut checks = match self.install {
            Some(_) => self.get_checks(),
            None => (self.policy.rules.iter())
                .filter(|rule| rule.stage != Stage::Caller && !rule.counts_across_stores)
                .filter_map(|rule| rule.get_request_check(None))
                .collect(),
        };
        checks.retain(|check| check.meter.window().is_some_and(|window| !window.is_month()));
        checks
    }

    /// What correcting the month sets: its quota's counter, and its total in the usage history.
    pub fn get_month_checks(&self) -> Vec<Check> {
        let months = self.checks.iter().filter(|(rule, _)| is_month_budget(rule));
        months
            .flat_map(|(rule, check)| [Some(check.clone()), rule.get_usage_check(1)])
            .flatten()
            .collect()
    }

    fn describe_rejections(&self, activity: &Activity) -> Vec<RejectionView> {
        let rejections = activity
            .rejections
            .iter()
            .filter(|entry| self.install.is_none_or(|install| entry.caller == *install));
        let views = rejections.map(|entry| RejectionView {
            caller: CallerView::from(&entry.caller),
            budget: entry.rule.to_string(),
            count: entry.count,
            first_at: entry.first_at.to_rfc3339(),
            last_at: entry.last_at.to_rfc3339(),
        });
        views.collect()
    }

    pub fn describe_usage(&self, snapshot: &StoreSnapshot) -> Usage<'a> {
        let (mut budgets, mut slots, mut month) = (Vec::new(), Vec::new(), None);
        for ((rule, check), CounterSnapshot { used, limit, resets_at }) in
            self.checks.iter().zip(&snapshot.counters)
        {
            let gauge =
                Gauge { name: &rule.name, used: *used, limit: *limit, shadow: rule.is_shadow };
            if check.meter == Meter::Slots {
                slots.push(gauge);
            } else if is_month_budget(rule) {
                month = Some(MonthUsage {
                    used: *used,
                    quota: *limit,
                    resets_at: resets_at.map(Timestamp::to_rfc3339),
                });
            } else {
                budgets.push(gauge);
            }
        }
        let (window, activity) = (self.policy.default_window, &snapshot.activity);
        Usage {
            window: window.to_string(),
            resets_at: window.get_bounds(snapshot.now).end.to_rfc3339(),
            budgets,
            overrides: self.overrides.describe_limits(&snapshot.overrides, snapshot.now),
            override_details: self.overrides.describe_details(&snapshot.overrides, snapshot.now),
            etag: snapshot.overrides.get_entity_tag(snapshot.now),
            blocked: snapshot.is_blocked,
            known: snapshot.is_known,
            rejections: self.describe_rejections(activity),
            store: self.install.is_none().then(|| StoreUsage {
                slots,
                month,
                last_seen_at: activity.last_seen_at.map(Timestamp::to_rfc3339),
                last_hour: describe_last_hour(activity, snapshot.now),
                installs: describe_recent_installs(activity),
            }),
        }
    }
}

fn describe_last_hour(activity: &Activity, now: Timestamp) -> Vec<MinuteUsage> {
    let describe_minute = |minutes_ago: u32| {
        let starts_at = now.round_down(MINUTE) - MINUTE * minutes_ago;
        let minute = activity
            .minutes
            .iter()
            .find(|minute| minute.starts_at == starts_at)
            .copied()
            .unwrap_or_default();
        MinuteUsage {
            at: starts_at.to_rfc3339(),
            admitted: minute.admitted,
            refused: minute.rejected,
        }
    };
    (0..60).rev().map(describe_minute).collect()
}

fn describe_recent_installs(activity: &Activity) -> Vec<RecentInstall> {
    let installs = activity.recent_callers.iter().filter_map(|(caller, seen_at)| {
        Some(RecentInstall {
            id: Id::decode(caller.encoded_install_id()?),
            seen_at: seen_at.to_rfc3339(),
        })
    });
    installs.collect()
}
