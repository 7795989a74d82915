//! A scenario's callers and limits, as data for the model and as the Worker's `POLICY`.

use serde_json::{Value, json};

use crate::{
    clock::{MINUTE, Millis, SECOND},
    history::RequestSpec,
};

/// 1 February 2027, the one start of a month that a scenario can cross.
pub const MONTH_START: Millis = 1_801_440_000_000;
pub const ORIGIN_TIMEOUT: Millis = 100 * SECOND;
pub const CLAIM_TTL: Millis = ORIGIN_TIMEOUT + 15 * SECOND;
pub const DUPLICATE_WAIT: Millis = 25 * SECOND;
pub const REJECTION_TTL: Millis = 5 * SECOND;
pub const MAX_STORED_BYTES: usize = 1_000_000;
pub const COST_HEADER: &str = "X-Cost";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Caller {
    /// Also its index in [`CALLERS`].
    pub token: usize,
    pub store: u64,
    pub install: Option<u64>,
    pub user: u64,
}

pub const CALLERS: [Caller; 7] = [
    Caller { token: 0, store: 1, install: Some(1), user: 1 },
    Caller { token: 1, store: 1, install: Some(1), user: 2 },
    Caller { token: 2, store: 1, install: Some(2), user: 1 },
    Caller { token: 3, store: 1, install: Some(3), user: 3 },
    Caller { token: 4, store: 1, install: None, user: 2 },
    Caller { token: 5, store: 2, install: Some(1), user: 1 },
    Caller { token: 6, store: 2, install: None, user: 2 },
];

pub const PLANS: [&str; 2] = ["small", "large"];

/// The index in [`PLANS`] of a store's plan.
pub fn get_plan_index(store: u64) -> usize {
    usize::from(store == 2)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Orders,
    Images,
    Batch,
    Completions,
}

impl Route {
    pub fn to_path(self) -> String {
        format!("/{self:?}").to_lowercase()
    }

    fn to_pattern(self) -> String {
        format!("WRITE /v1{}", self.to_path())
    }
}

/// In the order in which a request meets them.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Stage {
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

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub name: &'static str,
    pub stage: Stage,
    pub meter: Meter,
    pub by_plan: [u64; 2],
    pub route: Option<Route>,
    pub is_per_user: bool,
    pub route_cost: Option<(Route, u64)>,
    pub has_cost_header: bool,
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
    let (minute, route_cost) = (Meter::Window(MINUTE), Some((Route::Batch, 5)));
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
    ]
}

impl Limit {
    pub fn applies_to(&self, spec: &RequestSpec) -> bool {
        match self.name {
            "install" => spec.caller.install.is_some(),
            "ceiling" => !spec.uses_alias,
            _ => self.route.is_none_or(|route| route == spec.route),
        }
    }

    /// Callers with equal IDs share a counter.
    pub fn get_counter_id(&self, caller: Caller) -> (u64, Option<u64>) {
        let user = self.is_per_user.then_some(caller.user);
        (caller.store, if self.stage == Stage::Install { caller.install } else { user })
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
            || matches!(self.meter, Meter::Month | Meter::Slots)
    }

    pub fn describe_rejection(&self) -> String {
        format!("rejected: {}{}", self.name, if self.meter == Meter::Slots { " slots" } else { "" })
    }

    fn to_rule_json(self) -> Value {
        let field = if self.meter == Meter::Slots { "at_once" } else { "requests" };
        let mut rule = json!({ field: { PLANS[0]: self.by_plan[0], PLANS[1]: self.by_plan[1] } });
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

/// `limits` has all the budgets of [`list_limits`], and any of its rules.
pub fn build_policy(limits: &[Limit], is_at_most_once: bool) -> Value {
    let [install, ceiling, store, month, group_slots, group, rules @ ..] = limits else {
        panic!("limits lacks a budget");
    };
    let build_plan = |index: usize| json!({ "requests": store.by_plan[index], "per_month": month.by_plan[index] });
    let rules: Value = rules.iter().map(|rule| (rule.name, rule.to_rule_json())).collect();
    json!({
        "origin_prefix": "/v1",
        "addresses": [{ "prefix": "/v1" }, { "prefix": "/alias", "ceiling": false }],
        "identity": {
            "look_up": "/whoami",
            "key_id": "key",
            "store_id": "store",
            "install_id": "install",
            "user_id": "user",
            "plan": "plan",
        },
        "limits": {
            "install": { "requests": install.by_plan[0], "message": "Limit exceeded for install" },
            "ceiling": { "requests": ceiling.by_plan[0], "message": "Limit exceeded for ceiling" },
            "store": { "install_plan": PLANS[1], "message": "Limit exceeded for store" },
            "plans": { PLANS[0]: build_plan(0), PLANS[1]: build_plan(1) },
            "groups": {
                group.name: {
                    "routes": [Route::Images.to_pattern()],
                    "requests": group.by_plan[0],
                    "at_once": group_slots.by_plan[0],
                },
            },
            "rules": rules,
        },
        "idempotency": { "required": ["POST"], "at_most_once": is_at_most_once },
        "sizes": { "answer_bytes": MAX_STORED_BYTES },
    })
}
