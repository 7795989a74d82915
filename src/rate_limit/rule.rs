//! A limit as the policy states it, and the checks that it yields for one request.

use std::{collections::BTreeMap, fmt, rc::Rc};

use sha2::{Digest, Sha256};

use super::{Check, Meter, Stage, Window};
use crate::{
    http::{FieldPath, Headers},
    identity::{Id, Identity},
    routing::{RoutePattern, RouteSet, RouteTarget},
};

#[derive(Clone, Debug)]
pub struct Rule {
    pub name: Rc<str>,
    pub source: RuleSource,
    pub stage: Stage,
    pub routes: RouteSet,
    /// Empty if the whole store shares one counter.
    pub per: Vec<Dimension>,
    /// Whether it counts by IP address across all stores, before the caller is identified.
    pub counts_across_stores: bool,
    pub window: Window,
    pub requests: Option<PlanLimits>,
    /// Makes `requests` the refill rate of a token bucket of this capacity.
    pub burst: Option<u64>,
    pub concurrency: Option<PlanLimits>,
    pub requests_field: Option<FieldPath>,
    /// The plan that an install gets in place of its own.
    pub install_plan: Option<String>,
    pub costs: Vec<(RoutePattern, u64)>,
    pub cost_header: Option<String>,
    /// The text of a rejection by `requests`.
    pub message: String,
    /// The text of a rejection by `concurrency`.
    pub concurrency_message: String,
    pub is_shadow: bool,
    /// Whether the `RateLimit` headers list it.
    pub is_advertised: bool,
    /// Whether its monthly total is kept for the usage history.
    pub is_metered: bool,
}

/// The part of the policy that a rule comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum RuleSource {
    /// A budget of each install or store, with the admin API's field that overrides it.
    Budget { override_field: String },
    /// A budget that applies only at some addresses, and that no override lifts.
    Ceiling,
    /// A group, or an entry of `limits.rules`. It is overridden by name.
    Named,
}

/// A limit for each plan. `None` means unlimited.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PlanLimits {
    pub by_plan: BTreeMap<String, Option<u64>>,
    /// For a plan that is missing or unlisted.
    pub fallback: Option<u64>,
}

/// What a rule counts by.
#[derive(Clone, Debug, PartialEq)]
pub enum Dimension {
    Install,
    Key,
    User,
    Ip,
    Path(String),
    Header(String),
}

/// What the rules read of one request.
#[derive(Clone, Copy)]
pub struct RuleInput<'a> {
    pub identity: Option<&'a Identity>,
    pub target: &'a RouteTarget,
    pub headers: &'a Headers,
    /// The client's IPv4 address or IPv6 network.
    pub network: Option<std::net::IpAddr>,
}

impl PlanLimits {
    pub fn uniform(limit: u64) -> Self {
        Self { by_plan: BTreeMap::new(), fallback: Some(limit) }
    }

    pub fn get(&self, plan: Option<&str>) -> Option<u64> {
        plan.and_then(|plan| self.by_plan.get(plan)).copied().unwrap_or(self.fallback)
    }
}

impl fmt::Display for Dimension {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Install => formatter.write_str("install"),
            Self::Key => formatter.write_str("key"),
            Self::User => formatter.write_str("user"),
            Self::Ip => formatter.write_str("ip"),
            Self::Path(name) => write!(formatter, "path.{name}"),
            Self::Header(name) => write!(formatter, "header.{name}"),
        }
    }
}

impl Rule {
    /// A rule for all routes that limits nothing yet.
    pub fn new(name: &str, source: RuleSource, stage: Stage, window: Window) -> Self {
        Self {
            name: name.into(),
            source,
            stage,
            routes: RouteSet::All,
            per: Vec::new(),
            counts_across_stores: false,
            window,
            requests: None,
            burst: None,
            concurrency: None,
            requests_field: None,
            install_plan: None,
            costs: Vec::new(),
            cost_header: None,
            message: format!("Per-{window} API limit exceeded for {name}"),
            concurrency_message: format!("Too many {name} requests at once for this store"),
            is_shadow: false,
            is_advertised: true,
            is_metered: false,
        }
    }

    /// Makes HEAD meet the routes and the costs of GET.
    pub fn add_implied_head(&mut self) {
        if let RouteSet::Listed(patterns) = &mut self.routes {
            patterns.iter_mut().for_each(RoutePattern::add_implied_head);
        }
        self.costs.iter_mut().for_each(|(pattern, _)| pattern.add_implied_head());
    }

    /// Whether it counts only forwarded requests, so that a retried write is billed once.
    pub fn is_billable(&self) -> bool {
        let has_cost = !self.costs.is_empty() || self.cost_header.is_some();
        self.stage == Stage::Forward || self.window.is_month() || has_cost
    }

    /// Whether a request can choose its counter.
    pub fn is_caller_partitioned(&self) -> bool {
        self.per
            .iter()
            .any(|dimension| matches!(dimension, Dimension::Path(_) | Dimension::Header(_)))
    }

    /// The highest cost among the routes that match.
    pub fn get_cost(&self, target: &RouteTarget) -> u64 {
        let matching = self.costs.iter().filter(|(pattern, _)| pattern.matches(target));
        let lenient_cost = matching.map(|(_, cost)| *cost).max();
        // A cost below the default relaxes the rule, so it needs a literal match.
        let is_literal = self.costs.iter().any(|(pattern, _)| pattern.matches_literally(target));
        lenient_cost.unwrap_or(1).max(u64::from(!is_literal))
    }

    /// The check of `requests`, for the whole store and at a cost of 1.
    pub fn get_request_check(&self, identity: Option<&Identity>) -> Option<Check> {
        let plan_limit = self.requests.as_ref()?.get(self.get_plan(identity));
        let negotiated_limit = identity
            .zip(self.requests_field.as_ref())
            .and_then(|(identity, path)| identity.negotiated_limits.get(path.as_str()));
        let window = self.window.with_billing_day(identity.map_or(1, |caller| caller.billing_day));
        let meter = match self.burst {
            Some(burst) => Meter::TokenBucket { window, burst },
            None => Meter::Window(window),
        };
        Some(Check {
            limit: negotiated_limit.copied().unwrap_or(plan_limit),
            is_estimate: self.cost_header.is_some(),
            is_billable: self.is_billable(),
            is_shadow: self.is_shadow,
            ignores_overrides: self.source == RuleSource::Ceiling,
            ..Check::new(self.name.clone(), meter, self.stage)
        })
    }

    /// The check of `concurrency`, for the whole store.
    pub fn get_slot_check(&self, identity: Option<&Identity>) -> Option<Check> {
        Some(Check {
            limit: self.concurrency.as_ref()?.get(self.get_plan(identity)),
            is_billable: true,
            is_shadow: self.is_shadow,
            ignores_overrides: self.requests.is_some(),
            ..Check::new(self.name.clone(), Meter::Slots, self.stage)
        })
    }

    /// The check that adds to the usage history.
    pub fn get_usage_check(&self, billing_day: u8) -> Option<Check> {
        let meter = Meter::Usage(Window::Month(billing_day));
        self.is_metered.then(|| Check {
            is_billable: true,
            ignores_overrides: true,
            ..Check::new(self.name.clone(), meter, self.stage)
        })
    }

    /// Appends the checks of a request that matches `routes`.
    pub fn add_checks(&self, input: RuleInput, checks: &mut Vec<Check>) {
        let is_install = input.identity.is_some_and(|identity| identity.install_id.is_some());
        if self.stage == Stage::Caller && !is_install {
            return;
        }
        let partition = self.get_partition(input);
        let cost = self.get_cost(input.target);
        let is_caller_partitioned = self.is_caller_partitioned();
        if let Some(check) = self.get_slot_check(input.identity) {
            checks.push(Check { partition: partition.clone(), ..check });
        }
        if let Some(check) = self.get_request_check(input.identity) {
            checks.push(Check { partition, cost, is_caller_partitioned, ..check });
        }
        if let Some(identity) = input.identity
            && let Some(check) = self.get_usage_check(identity.billing_day)
        {
            checks.push(Check { cost, ..check });
        }
        if self.cost_header.is_some() {
            checks.push(Check {
                limit: Some(u64::MAX),
                is_billable: true,
                ignores_overrides: true,
                ..Check::new(self.name.clone(), Meter::PendingCosts, self.stage)
            });
        }
    }

    /// The partition of one install, in a rule that counts by install alone.
    pub fn get_install_partition(encoded_install_id: &str) -> String {
        ["install=", encoded_install_id].concat()
    }

    fn get_plan<'a>(&'a self, identity: Option<&'a Identity>) -> Option<&'a str> {
        let identity = identity?;
        let install_plan = identity.install_id.as_ref().and(self.install_plan.as_deref());
        install_plan.or(identity.plan.as_deref())
    }

    /// Other values than an install's ID are hashed, which bounds their size and keeps addresses
    /// and header values out of storage. Callers who lack a value share the empty one.
    fn get_partition(&self, input: RuleInput) -> String {
        let get_id = |select: fn(&Identity) -> Option<&Id>| {
            input.identity.and_then(select).map_or("", Id::as_str)
        };
        let install_id = get_id(|identity| identity.install_id.as_ref());
        match self.per.as_slice() {
            [] => return String::new(),
            [Dimension::Install] => return Self::get_install_partition(install_id),
            _ => {}
        }
        let mut hasher = Sha256::new();
        for dimension in &self.per {
            let network;
            let value = match dimension {
                Dimension::Install => install_id,
                Dimension::Key => get_id(|identity| Some(&identity.key_id)),
                Dimension::User => get_id(|identity| identity.user_id.as_ref()),
                Dimension::Ip => {
                    network = input.network.map(|address| address.to_string());
                    network.as_deref().unwrap_or_default()
                }
                Dimension::Path(name) => {
                    let pattern = self.routes.find(input.target);
                    pattern.and_then(|route| route.get_parameter(input.target, name)).unwrap_or("")
                }
                Dimension::Header(name) => input.headers.get(name).unwrap_or_default(),
            };
            hasher.update(format!("{dimension}:{}:", value.len()));
            hasher.update(value);
        }
        Id::from_hash("hash", &hasher.finalize().into()).to_string()
    }
}
