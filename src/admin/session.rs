//! What a client of the admin API needs to know first: its token's access, and the policy's rules.

use serde::Serialize;

use super::{
    context::{AdminContext, to_json_response},
    overrides::get_field_name,
    tokens::Access,
};
use crate::{
    platform::{Response, WorkerRuntime},
    rate_limit::{Rule, RuleSource, Stage},
};

#[derive(Serialize)]
struct Session<'a> {
    name: &'a str,
    access: Access,
    /// By the gateway's clock.
    now: String,
    window: String,
    ceiling: Option<u64>,
    rules: Vec<RuleView<'a>>,
}

#[derive(Serialize)]
struct RuleView<'a> {
    name: &'a str,
    /// `None` if it limits only concurrent requests.
    window: Option<String>,
    per: Vec<String>,
    /// The field of `…/limits` that overrides it for a store, and for an install.
    store_field: Option<String>,
    install_field: Option<String>,
}

pub fn describe_session<R: WorkerRuntime>(context: &AdminContext<R>) -> Response<R> {
    let rules = &context.limits.rules;
    let ceiling = rules.iter().find(|rule| rule.source == RuleSource::Ceiling);
    to_json_response(&Session {
        name: &context.token.name,
        access: context.token.access,
        now: context.runtime.now().to_rfc3339(),
        window: context.limits.default_window.to_string(),
        ceiling: ceiling.and_then(|rule| rule.requests.as_ref()?.fallback),
        rules: rules.iter().map(describe_rule).collect(),
    })
}

fn describe_rule(rule: &Rule) -> RuleView<'_> {
    let is_install_budget = rule.stage == Stage::Caller;
    RuleView {
        name: &rule.name,
        window: rule.requests.as_ref().map(|_| rule.window.to_string()),
        per: rule.per.iter().map(ToString::to_string).collect(),
        store_field: get_field_name(rule).filter(|_| !is_install_budget),
        install_field: get_field_name(rule)
            .filter(|_| is_install_budget || rule.source == RuleSource::Named),
    }
}
