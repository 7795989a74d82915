//! Compiles the shorthands (`install`, `ceiling`, `plans`, the month and `groups`) to rules.
//! No other module names a budget.

use std::collections::BTreeMap;

use super::{ConfigError, error::ensure, file};
use crate::{
    collections::CollectByInsertion,
    rate_limit::{Dimension, PlanLimits, Rule, RuleSource, Stage, Window},
    routing::{RoutePattern, RouteSet},
};

const INSTALL: &str = "install";
const CEILING: &str = "ceiling";
const STORE: &str = "store";
const MONTH: &str = "month";

/// The name of the approximate limit of anonymous callers, in `limits.shadow` and in events.
pub const ANONYMOUS_BUDGET: &str = "anonymous";

/// No group or rule may have one of these names.
pub const BUDGET_NAMES: [&str; 5] = [INSTALL, CEILING, STORE, MONTH, ANONYMOUS_BUDGET];

/// The store and the month exist without `plans` too, so that an override can limit them.
pub fn compile_budgets(file: &file::Limits, window: Window) -> Result<Vec<Rule>, ConfigError> {
    let overridable =
        |window: Window| RuleSource::Budget { override_field: format!("requests_per_{window}") };
    let get_message = |message: &Option<String>, subject: &str| {
        message.clone().unwrap_or_else(|| format!("Per-{window} API limit exceeded for {subject}"))
    };
    let mut rules = Vec::new();
    if let Some(install) = &file.install {
        rules.push(Rule {
            per: vec![Dimension::Install],
            requests: Some(PlanLimits::uniform(install.requests.0)),
            message: get_message(&install.message, "this install"),
            ..Rule::new(INSTALL, overridable(window), Stage::Caller, window)
        });
    }
    if let Some(ceiling) = &file.ceiling {
        rules.push(Rule {
            requests: Some(PlanLimits::uniform(ceiling.requests.0)),
            message: get_message(&ceiling.message, "this address"),
            ..Rule::new(CEILING, RuleSource::Ceiling, Stage::Store, window)
        });
    }
    if let Some(plan) = &file.store.install_plan {
        let problem =
            format!("{plan:?} is not under limits.plans; add it there or correct the name");
        ensure(file.plans.contains_key(plan), "limits.store.install_plan", &problem)?;
    }
    rules.push(Rule {
        requests: Some(get_plan_limits(&file.plans, |plan| Some(plan.requests.0))),
        install_plan: file.store.install_plan.clone(),
        message: get_message(&file.store.message, "this account"),
        ..Rule::new(STORE, overridable(window), Stage::Store, window)
    });
    let month = Window::Month(1);
    rules.push(Rule {
        requests: Some(get_plan_limits(&file.plans, get_quota)),
        message: "Monthly API quota exceeded for this store".into(),
        is_advertised: false,
        is_metered: true,
        ..Rule::new(MONTH, overridable(month), Stage::Forward, month)
    });
    Ok(rules)
}

fn get_quota(plan: &file::Plan) -> Option<u64> {
    plan.per_month.map(|quota| quota.0)
}

fn get_plan_limits(
    plans: &BTreeMap<String, file::Plan>,
    get_limit: fn(&file::Plan) -> Option<u64>,
) -> PlanLimits {
    let lowest_plan =
        plans.values().min_by_key(|plan| (plan.requests.0, get_quota(plan).unwrap_or(u64::MAX)));
    PlanLimits {
        by_plan: plans
            .iter()
            .map(|(name, plan)| (name.clone(), get_limit(plan)))
            .collect_by_insertion(),
        fallback: lowest_plan.and_then(get_limit),
    }
}

pub fn compile_groups(
    groups: &BTreeMap<String, file::Group>,
    window: Window,
) -> Result<Vec<Rule>, ConfigError> {
    let mut earlier_patterns: Vec<&RoutePattern> = Vec::new();
    let mut rules = Vec::new();
    for (name, group) in groups {
        let (routes, field_path) = (&group.routes.0, format!("limits.groups.{name}.routes"));
        let problem = "must be a list of routes; add a route or remove the group";
        ensure(!routes.patterns().is_empty(), &field_path, problem)?;
        for pattern in routes.patterns() {
            if let Some(other) = earlier_patterns.iter().find(|other| other.overlaps(pattern)) {
                let (text, other) = (&pattern.text, &other.text);
                let problem = format!("{text:?} overlaps {other:?}; narrow or remove one of them");
                return Err(ConfigError::in_policy(&field_path, problem));
            }
            earlier_patterns.push(pattern);
        }
        rules.push(Rule {
            routes: RouteSet::clone(routes),
            requests: Some(PlanLimits::uniform(group.requests.0)),
            concurrency: Some(PlanLimits::uniform(group.at_once.0)),
            ..Rule::new(name, RuleSource::Named, Stage::Forward, window)
        });
    }
    Ok(rules)
}
