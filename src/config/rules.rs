//! Compiles `limits.rules`, and finds the errors that show only when fields are read together.

use std::collections::BTreeSet;

use super::{ConfigError, IdentityPolicy, error::ensure, file};
use crate::{
    collections::CollectByInsertion,
    rate_limit::{Dimension, PlanLimits, Rule, RuleSource, Stage, Window},
    routing::{RoutePattern, RouteSet},
};

/// A request's checks travel in one message and are committed in one row.
const MAX_RULES: usize = 200;

pub fn compile_rules(
    limits: &file::Limits,
    default_window: Window,
    identity: &IdentityPolicy,
) -> Result<Vec<Rule>, ConfigError> {
    let problem = format!("has {} rules, of at most {MAX_RULES}", limits.rules.len());
    ensure(limits.rules.len() <= MAX_RULES, "limits.rules", &problem)?;
    let mut rules = Vec::new();
    for (name, file) in &limits.rules {
        let table = format!("limits.rules.{name}");
        let rule = compile_rule(name, file, default_window, &table)?;
        validate_limits(&rule, &table)?;
        validate_costs(&rule, &table)?;
        validate_dimensions(&rule, identity, &table)?;
        rules.push(rule);
    }
    validate_plan_names(limits, &rules)?;
    Ok(rules)
}

fn compile_rule(
    name: &str,
    file: &file::Rule,
    default_window: Window,
    table: &str,
) -> Result<Rule, ConfigError> {
    let window = file.window.map_or(default_window, |window| window.0);
    let mut costs = Vec::new();
    for (route, cost) in &file.cost {
        let pattern = RoutePattern::parse(route)
            .map_err(|problem| ConfigError::in_policy(&format!("{table}.cost"), problem))?;
        costs.push((pattern, cost.0));
    }
    let counts_across_stores = file.per.dimensions == [Dimension::Ip] && !file.per.names_store;
    let default_message = match window {
        Window::Month(_) => format!("Monthly API quota exceeded for {name}"),
        Window::Seconds(_) => format!("Per-{window} API limit exceeded for {name}"),
    };
    let default_concurrency_message = format!("Too many concurrent requests for {name}");
    Ok(Rule {
        routes: file.routes.as_ref().map_or(RouteSet::All, |routes| routes.0.clone()),
        per: file.per.dimensions.clone(),
        counts_across_stores,
        requests: file.requests.as_ref().map(|limits| limits.0.clone()),
        burst: file.burst.map(|burst| burst.0),
        concurrency: file.at_once.as_ref().map(|limits| limits.0.clone()),
        requests_field: file.requests_field.clone(),
        is_metered: !counts_across_stores && (!costs.is_empty() || file.cost_header.is_some()),
        costs,
        cost_header: file.cost_header.as_ref().map(|name| name.0.clone()),
        message: file.message.clone().unwrap_or(default_message),
        concurrency_message: file.message.clone().unwrap_or(default_concurrency_message),
        ..Rule::new(name, RuleSource::Named, Stage::Rule, window)
    })
}

fn validate_limits(rule: &Rule, table: &str) -> Result<(), ConfigError> {
    let has_limit = rule.requests.is_some() || rule.concurrency.is_some();
    ensure(has_limit, table, "needs `requests`, `at_once` or both")?;
    let has_routes = matches!(rule.routes, RouteSet::All) || !rule.routes.patterns().is_empty();
    ensure(has_routes, &format!("{table}.routes"), "is empty; add a route, or omit it for all")?;
    for (field, is_set) in [
        ("burst", rule.burst.is_some()),
        ("requests_field", rule.requests_field.is_some()),
        ("cost", !rule.costs.is_empty()),
        ("cost_header", rule.cost_header.is_some()),
    ] {
        let field_path = format!("{table}.{field}");
        ensure(!is_set || rule.requests.is_some(), &field_path, "needs `requests` beside it")?;
    }
    let problem = "cannot be used with a month, whose length varies; use window = \"30d\"";
    ensure(rule.burst.is_none() || !rule.window.is_month(), &format!("{table}.burst"), problem)
}

fn validate_costs(rule: &Rule, table: &str) -> Result<(), ConfigError> {
    let field_path = format!("{table}.cost");
    let lowest_limit = rule.requests.as_ref().and_then(|limits| limits.fallback);
    let capacity = rule.burst.or(lowest_limit).unwrap_or(u64::MAX);
    for (pattern, cost) in &rule.costs {
        let text = &pattern.text;
        let problem = format!(
            "{text:?} costs {cost}, which is above the limit of {capacity}, so it could never run; \
             lower the cost or raise the limit"
        );
        ensure(*cost <= capacity, &field_path, &problem)?;
        let is_covered = matches!(rule.routes, RouteSet::All)
            || rule.routes.patterns().iter().any(|route| route.overlaps(pattern));
        let problem = format!("{text:?} is not among the rule's routes; add it there or remove it");
        ensure(is_covered, &field_path, &problem)?;
    }
    Ok(())
}

fn validate_dimensions(
    rule: &Rule,
    identity: &IdentityPolicy,
    table: &str,
) -> Result<(), ConfigError> {
    let field_path = format!("{table}.per");
    for dimension in &rule.per {
        match dimension {
            Dimension::User => ensure(
                identity.has_field(|fields| fields.user_id.is_some()),
                &field_path,
                "counts by user, but the identity has no `user_id`; set it",
            )?,
            Dimension::Install => ensure(
                identity.has_field(|fields| fields.install_id.is_some()),
                &field_path,
                "counts by install, but the identity has no `install_id`; set it",
            )?,
            Dimension::Path(name) => {
                let patterns = rule.routes.patterns();
                let problem =
                    format!("counts by {dimension}, so it needs `routes` with {{{name}}}");
                ensure(!patterns.is_empty(), &field_path, &problem)?;
                for pattern in patterns {
                    let problem =
                        format!("counts by {dimension}, but {:?} has no {{{name}}}", pattern.text);
                    ensure(pattern.find_parameter_index(name).is_some(), &field_path, &problem)?;
                }
            }
            Dimension::Key | Dimension::Ip | Dimension::Header(_) => {}
        }
    }
    let reads_identity = rule.requests_field.is_some() || get_plan_tables(rule).next().is_some();
    ensure(
        !rule.counts_across_stores || !reads_identity,
        &field_path,
        "is \"ip\" alone, which applies before the caller is identified, so the limit cannot depend \
         on a plan or `requests_field`; use one number, or per = [\"store\", \"ip\"]",
    )
}

/// The fields of `rule` that are tables by plan.
fn get_plan_tables(rule: &Rule) -> impl Iterator<Item = (&'static str, &PlanLimits)> {
    let fields = [("requests", &rule.requests), ("at_once", &rule.concurrency)];
    fields
        .into_iter()
        .filter_map(|(field, limits)| Some((field, limits.as_ref()?)))
        .filter(|(_, limits)| !limits.by_plan.is_empty())
}

/// A plan that one table lacks gets its lowest limit, which is rarely intended.
fn validate_plan_names(limits: &file::Limits, rules: &[Rule]) -> Result<(), ConfigError> {
    let is_limited = |plan: &&String| !limits.exempt_plans.contains(plan);
    let mut expected = (!limits.plans.is_empty()).then(|| {
        (
            "limits.plans".to_owned(),
            limits.plans.keys().filter(is_limited).collect_by_insertion::<BTreeSet<_>>(),
        )
    });
    for rule in rules {
        for (field, table) in get_plan_tables(rule) {
            let field_path = format!("limits.rules.{}.{field}", rule.name);
            let plans: BTreeSet<_> = table.by_plan.keys().filter(is_limited).collect_by_insertion();
            let (other_path, other_plans) =
                expected.get_or_insert_with(|| (field_path.clone(), plans.clone()));
            let problem = format!(
                "has the plans {plans:?}, but {other_path} has {other_plans:?}; list the same plans \
                 in both"
            );
            ensure(plans == *other_plans, &field_path, &problem)?;
        }
    }
    Ok(())
}
