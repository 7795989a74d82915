//! A scenario's callers and policy, as data for the model and as the Worker's `POLICY`.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::{
    clock::{DAY, Millis, SECOND},
    limits::Limit,
};

pub const ORIGIN_TIMEOUT: Millis = 100 * SECOND;
pub const CLAIM_TTL: Millis = ORIGIN_TIMEOUT + 15 * SECOND;
pub const DUPLICATE_WAIT: Millis = 25 * SECOND;
pub const RECORD_TTL: Millis = DAY;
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

/// Each is a network of its own, and callers of both stores use it.
pub const IP_ADDRESSES: [&str; 3] = ["192.0.2.1", "192.0.2.2", "2001:db8::1"];

pub const STORES: [u64; 2] = [1, 2];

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

    pub fn to_pattern(self) -> String {
        format!("WRITE /v1{}", self.to_path())
    }
}

#[derive(Debug, Default)]
pub struct Policy {
    /// All the budgets of `list_limits`, and any of its rules.
    pub limits: Vec<Limit>,
    pub is_at_most_once: bool,
    /// Whether `limits.shadow` is `true`. Otherwise it lists the limits that have `is_shadow`.
    pub is_all_shadow: bool,
    /// For each of [`STORES`]. `None` leaves `identity.billing_day` unset.
    pub billing_days: Option<[u64; 2]>,
}

impl Policy {
    pub fn get_billing_day(&self, store: u64) -> u64 {
        self.billing_days.map_or(1, |days| days[store as usize - 1])
    }

    pub fn to_json(&self) -> Value {
        let [install, ceiling, store, month, group_slots, group, rules @ ..] = &self.limits[..]
        else {
            panic!("limits lacks a budget");
        };
        let build_plan = |index: usize| json!({ "requests": store.by_plan[index], "per_month": month.by_plan[index] });
        let rules: Value = rules.iter().map(|rule| (rule.name, rule.to_rule_json())).collect();
        let shadow_limits = self.limits.iter().filter(|limit| limit.is_shadow);
        let shadow_names: BTreeSet<_> = shadow_limits.map(|limit| limit.name).collect();
        let mut policy = json!({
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
                "shadow": if self.is_all_shadow { json!(true) } else { json!(shadow_names) },
            },
            "idempotency": { "required": ["POST"], "at_most_once": self.is_at_most_once },
            "sizes": { "answer_bytes": MAX_STORED_BYTES },
        });
        if self.billing_days.is_some() {
            policy["identity"]["billing_day"] = json!("billing_day");
        }
        policy
    }
}
