//! The validated `limits` table: one list of rules.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::{
    ConfigError, IdentityPolicy, IdentitySource, budgets, error::ensure, file, rules,
    values::Selection,
};
use crate::{
    http::is_token,
    identity::Identity,
    rate_limit::{Dimension, Rule, Stage, Window},
};

const MAX_RULE_NAME_LENGTH: usize = 64;

/// Cloudflare's location hints.
const LOCATION_HINTS: [&str; 11] =
    ["wnam", "enam", "sam", "weur", "eeur", "apac", "apac-ne", "apac-se", "oc", "afr", "me"];

pub struct LimitPolicy {
    /// In the order in which a request meets them.
    pub rules: Vec<Rule>,
    pub default_window: Window,
    pub exempt_plans: Vec<String>,
    pub fails_open_on_reads: bool,
    /// Whether everything is in shadow mode, authentication included.
    pub is_all_shadow: bool,
    pub placement: Placement,
}

/// Where Cloudflare creates the Durable Objects.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub location_hint: Option<Rc<str>>,
    pub jurisdiction: Option<Rc<str>>,
}

impl Placement {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl LimitPolicy {
    pub(super) fn from_file(
        file: file::Limits,
        identity: &IdentityPolicy,
    ) -> Result<Self, ConfigError> {
        let default_window = file.window.map_or(Window::MINUTE, |window| window.0);
        let problem = "cannot be a month; give a plan `per_month`, or a rule window = \"month\"";
        ensure(!default_window.is_month(), "limits.window", problem)?;
        let problem = "needs a plan, like standard = { requests = 100 }, or a rule in limits.rules";
        ensure(!file.plans.is_empty() || !file.rules.is_empty(), "limits.plans", problem)?;

        let mut rules = budgets::compile_budgets(&file, default_window)?;
        let groups = budgets::compile_groups(&file.groups, default_window)?;
        let general_rules = rules::compile_rules(&file, default_window, identity)?;
        for mut rule in groups.into_iter().chain(general_rules) {
            validate_name(&rule, &rules)?;
            rule.add_implied_head();
            rules.push(rule);
        }
        rules.sort_by_key(|rule| rule.stage);
        apply_shadow_mode(&mut rules, &file.shadow)?;
        validate_install_limit(&rules, identity)?;
        validate_plan_source(&rules, &file, identity)?;

        Ok(Self {
            rules,
            default_window,
            placement: parse_placement(&file)?,
            exempt_plans: file.exempt_plans,
            fails_open_on_reads: file.fail_open_reads,
            is_all_shadow: matches!(file.shadow, Selection::All),
        })
    }

    pub fn find_rule(&self, name: &str) -> Option<&Rule> {
        self.rules.iter().find(|rule| *rule.name == *name)
    }

    pub fn is_exempt(&self, identity: &Identity) -> bool {
        identity.plan.as_ref().is_some_and(|plan| self.exempt_plans.contains(plan))
    }

    /// The table that a group or a general rule was written in.
    pub(super) fn get_field_path(rule: &Rule) -> String {
        let table = if rule.stage == Stage::Rule { "rules" } else { "groups" };
        format!("limits.{table}.{}", rule.name)
    }
}

fn validate_name(rule: &Rule, earlier_rules: &[Rule]) -> Result<(), ConfigError> {
    let (name, field_path) = (&*rule.name, LimitPolicy::get_field_path(rule));
    let is_valid =
        is_token(name) && (rule.stage != Stage::Rule || name.len() <= MAX_RULE_NAME_LENGTH);
    ensure(is_valid, &field_path, "must be named with up to 64 letters, digits, - and _")?;
    let is_built_in = budgets::BUDGET_NAMES.contains(&name);
    ensure(!is_built_in, &field_path, "has the name of a built-in budget; choose another")?;
    let is_taken = earlier_rules.iter().any(|earlier| *earlier.name == *name);
    ensure(!is_taken, &field_path, "has the name of a group; choose another")
}

fn apply_shadow_mode(rules: &mut [Rule], shadow: &Selection) -> Result<(), ConfigError> {
    for name in shadow.listed_names() {
        let exists = budgets::BUDGET_NAMES.contains(&name.as_str())
            || rules.iter().any(|rule| *rule.name == **name);
        let problem = format!(
            "{name:?} is not a budget; use the name of a group or a rule, or one of {}",
            budgets::BUDGET_NAMES.join(", ")
        );
        ensure(exists, "limits.shadow", &problem)?;
    }
    for rule in rules {
        rule.is_shadow = shadow.contains(&rule.name);
    }
    Ok(())
}

fn validate_install_limit(rules: &[Rule], identity: &IdentityPolicy) -> Result<(), ConfigError> {
    let has_installs = identity.has_field(|fields| fields.install_id.is_some());
    let has_budget = rules.iter().any(|rule| rule.stage == Stage::Caller);
    let problem = "has no callers to count; set `identity.install_id` or remove it";
    ensure(has_installs || !has_budget, "limits.install", problem)?;
    let has_limit = rules.iter().any(|rule| rule.per.contains(&Dimension::Install));
    let problem = "needs a limit for installs; add [vars.POLICY.limits.install] or remove it";
    // An `identify` function may never return an install.
    let needs_limit = has_installs && identity.callback_fields().is_none();
    ensure(has_limit || !needs_limit, "identity.install_id", problem)
}

fn validate_plan_source(
    rules: &[Rule],
    file: &file::Limits,
    identity: &IdentityPolicy,
) -> Result<(), ConfigError> {
    let mut tables = rules.iter().flat_map(|rule| rule.requests.iter().chain(&rule.concurrency));
    let has_several_plans =
        !file.exempt_plans.is_empty() || tables.any(|limits| limits.by_plan.len() > 1);
    let problem = "is not set, so every caller would get the lowest of several plans; set it to the \
                   field path of the plan's name, or keep one plan";
    identity.sources.iter().try_for_each(|source| {
        let is_jwt = matches!(source, IdentitySource::Jwt(_));
        let has_plan = source.fields().is_some_and(|fields| fields.plan.is_some());
        let field_path = if is_jwt { "identity.jwt.plan" } else { "identity.plan" };
        ensure(has_plan || !has_several_plans, field_path, problem)
    })
}

fn parse_placement(file: &file::Limits) -> Result<Placement, ConfigError> {
    let (location_hint, jurisdiction) =
        (file.location_hint.as_deref(), file.jurisdiction.as_deref());
    ensure(
        location_hint.is_none_or(|hint| LOCATION_HINTS.contains(&hint)),
        "limits.location_hint",
        &format!("must be one of {}", LOCATION_HINTS.join(", ")),
    )?;
    ensure(
        jurisdiction.is_none_or(|name| is_token(name) && name == name.to_ascii_lowercase()),
        "limits.jurisdiction",
        "must be one of Cloudflare's jurisdictions in lower case, like \"eu\"",
    )?;
    Ok(Placement {
        location_hint: location_hint.map(Rc::from),
        jurisdiction: jurisdiction.map(Rc::from),
    })
}
