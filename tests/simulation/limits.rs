//! The limits that a scenario's policy can have, and what each one counts.

use serde_json::{Value, json};

use crate::{
    clock::{DAY, MINUTE, Millis, SECOND},
    history::RequestSpec,
    policy::{COST_HEADER, Caller, PLANS, RECORD_TTL, Route, get_plan_index},
};

/// In the order in which a request meets them.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Stage {
    /// A rule with a lone `per = "ip"`, which applies before the caller is identified.
    Ip,
    Install,
    Store,
    Rule,
    Forward,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Meter {
    Window(Millis),
    Month,
    /// Refilled at the limit per minute.
    TokenBucket {
        burst: u64,
    },
    Slots,
}

/// Requests with equal IDs share a limit's counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CounterId {
    Ip(&'static str),
    /// `partition` is an install or a user.
    Store {
        store: u64,
        partition: Option<u64>,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub name: &'static str,
    pub stage: Stage,
    pub meter: Meter,
    pub by_plan: [u64; 2],
    /// If set, it applies only to the writes of this route.
    pub route: Option<Route>,
    pub is_per_user: bool,
    pub route_cost: Option<(Route, u64)>,
    pub has_cost_header: bool,
    pub is_shadow: bool,
}

/// `scale` raises the budgets and windows, because a count is only preallocated or leased under a
/// large limit.
pub fn list_limits(scale: u64) -> Vec<Limit> {
    let create_rule = |name, meter, by_plan| Limit {
        name,
        stage: Stage::Rule,
        meter,
        by_plan,
        route: None,
        is_per_user: false,
        route_cost: None,
        has_cost_header: false,
        is_shadow: false,
    };
    let create_budget = |name, stage, meter, by_plan: [u64; 2]| Limit {
        stage,
        ..create_rule(name, meter, by_plan.map(|limit| limit * scale))
    };
    let create_group = |meter, limit| Limit {
        stage: Stage::Forward,
        route: Some(Route::Images),
        ..create_rule("images", meter, [limit; 2])
    };
    let create_ip_rule =
        |name, meter, limit| Limit { stage: Stage::Ip, ..create_rule(name, meter, [limit; 2]) };
    let (minute, route_cost) = (Meter::Window(MINUTE), Some((Route::Batch, 5)));
    let thirty_days = Meter::Window(30 * DAY);
    vec![
        create_budget("install", Stage::Install, minute, [30, 30]),
        create_budget("ceiling", Stage::Store, minute, [50, 50]),
        create_budget("store", Stage::Store, minute, [40, 60]),
        create_budget("month", Stage::Forward, Meter::Month, [70, 90]),
        create_group(Meter::Slots, 2),
        create_group(minute, 5),
        create_rule("per-second", Meter::Window(SECOND), [12 * scale, 16 * scale]),
        create_rule("per-10s", Meter::Window(10 * SECOND), [22 * scale, 20 * scale]),
        Limit { is_per_user: true, ..create_rule("per-user", minute, [22 * scale; 2]) },
        Limit {
            is_per_user: true,
            ..create_rule("bucket", Meter::TokenBucket { burst: 10 }, [30, 120])
        },
        Limit { route_cost, ..create_rule("weighted", minute, [42 * scale, 33 * scale]) },
        Limit {
            route_cost,
            ..create_rule("weighted-bucket", Meter::TokenBucket { burst: 17 }, [60, 20])
        },
        Limit { route_cost, ..create_rule("credits", Meter::Month, [110 * scale, 80 * scale]) },
        Limit {
            route: Some(Route::Completions),
            route_cost: Some((Route::Completions, 3)),
            has_cost_header: true,
            ..create_rule("tokens", Meter::Month, [60, 40])
        },
        Limit {
            route: Some(Route::Completions),
            is_per_user: true,
            ..create_rule("streams", Meter::Slots, [3, 2])
        },
        create_ip_rule("ip-window", Meter::Window(20 * SECOND), 30 * scale),
        create_ip_rule("ip-concurrent", Meter::Slots, 6),
        Limit { route: Some(Route::Orders), ..create_rule("per-30d", thirty_days, [8, 14]) },
        Limit { route: Some(Route::Orders), ..create_ip_rule("ip-30d", thirty_days, 10) },
    ]
}

impl Limit {
    pub fn applies_to(&self, spec: &RequestSpec) -> bool {
        match self.name {
            "install" => spec.caller.install.is_some(),
            "ceiling" => !spec.uses_alias,
            _ => self.route.is_none_or(|route| route == spec.route && spec.method != "GET"),
        }
    }

    pub fn get_counter_id(&self, spec: &RequestSpec) -> CounterId {
        let Caller { store, install, user, .. } = spec.caller;
        match self.stage {
            Stage::Ip => CounterId::Ip(spec.ip_address),
            Stage::Install => CounterId::Store { store, partition: install },
            _ => CounterId::Store { store, partition: self.is_per_user.then_some(user) },
        }
    }

    pub fn get_limit(&self, caller: Caller) -> u64 {
        let uses_install_plan = self.name == "store" && caller.install.is_some();
        self.by_plan[if uses_install_plan { 1 } else { get_plan_index(caller.store) }]
    }

    pub fn get_cost(&self, spec: &RequestSpec) -> u64 {
        self.route_cost.filter(|(route, _)| *route == spec.route).map_or(1, |(_, cost)| cost)
    }

    /// Whether it counts only requests that are forwarded.
    pub fn is_billable(&self) -> bool {
        self.stage == Stage::Forward
            || self.route_cost.is_some()
            || (self.stage != Stage::Ip && matches!(self.meter, Meter::Month | Meter::Slots))
    }

    /// Whether it is a fixed window that is longer than a record's lifetime.
    pub fn is_long_window(&self) -> bool {
        matches!(self.meter, Meter::Window(length) if length > RECORD_TTL)
    }

    /// Whether it is a long window whose wait would outlast a record that was made at `at`.
    pub fn outlasts_record(&self, at: Millis) -> bool {
        matches!(self.meter, Meter::Window(length) if length - at % length > RECORD_TTL)
    }

    pub fn describe_rejection(&self) -> String {
        format!("rejected: {}{}", self.name, if self.meter == Meter::Slots { " slots" } else { "" })
    }

    pub fn to_rule_json(self) -> Value {
        let field = if self.meter == Meter::Slots { "at_once" } else { "requests" };
        let mut rule = if self.stage == Stage::Ip {
            json!({ field: self.by_plan[0], "per": "ip" })
        } else {
            json!({ field: { PLANS[0]: self.by_plan[0], PLANS[1]: self.by_plan[1] } })
        };
        match self.meter {
            Meter::Window(length) => rule["window"] = json!(format!("{}s", length / SECOND)),
            Meter::Month => rule["window"] = json!("month"),
            Meter::TokenBucket { burst } => rule["burst"] = json!(burst),
            Meter::Slots => {}
        }
        if let Some(route) = self.route {
            rule["routes"] = json!([route.to_pattern()]);
        }
        if let Some((route, cost)) = self.route_cost {
            rule["cost"] = json!({ route.to_pattern(): cost });
        }
        if self.is_per_user {
            rule["per"] = json!("user");
        }
        if self.has_cost_header {
            rule["cost_header"] = json!(COST_HEADER);
        }
        rule
    }
}
