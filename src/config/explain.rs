//! Describes what the policy does with a request, from the same code that does it.

use std::fmt;

use serde::Serialize;

use super::{KeyRequirement, Policy, Route};
use crate::{
    error_response::ErrorResponse,
    http::{Headers, Method, Url},
    rate_limit::{PlanLimits, Rule, RuleSource, Stage},
    rejection::Rejection,
};

/// It displays as text, and serializes as JSON.
#[derive(Default, Serialize)]
pub struct Explanation {
    request: String,
    /// `None` if the request is rejected before it is routed.
    origin_path: Option<String>,
    rejection: Option<String>,
    callers: Vec<String>,
    rules: Vec<RuleExplanation>,
    idempotency: Vec<String>,
}

#[derive(Serialize)]
struct RuleExplanation {
    name: String,
    description: String,
    shadow: bool,
}

/// `target` is a path, or a whole URL if the policy's addresses name hosts. With `plan`, each
/// limit is given for that plan alone.
pub fn explain(policy: &Policy, method: &str, target: &str, plan: Option<&str>) -> Explanation {
    let method = method.to_ascii_uppercase();
    let request = format!("{method} {target}");
    let urls: Vec<String> = if target.starts_with('/') || Url::split(target).is_none() {
        let hosts = policy.addresses.iter().map(|address| address.host.as_deref().unwrap_or(""));
        hosts.map(|host| format!("https://{host}/{}", target.trim_start_matches('/'))).collect()
    } else {
        vec![target.to_owned()]
    };
    let routes = urls.iter().map(|url| {
        let method = (method.parse::<Method>())
            .map_err(|_| Rejection::BadRequest(format!("{method:?} is not a method")))?;
        policy.match_route(&method, &Url::split(url).unwrap_or_default(), &Headers::default())
    });
    match routes.reduce(Result::or).unwrap_or(Err(Rejection::UNKNOWN_PATH)) {
        Ok(route) => Explanation {
            request,
            origin_path: Some([&policy.origin_prefix, route.path].concat()),
            rejection: None,
            callers: describe_callers(policy, &route, plan),
            rules: describe_rules(policy, &route, plan),
            idempotency: describe_idempotency(policy, &route),
        },
        Err(rejection) => {
            let ErrorResponse { status, code, message, .. } = ErrorResponse::from(&rejection);
            let rejection = Some(format!("{} {code}: {message}", status.as_u16()));
            Explanation { request, rejection, ..Explanation::default() }
        }
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { request, origin_path, rejection, callers, rules, idempotency } = self;
        let Some(origin_path) = origin_path else {
            return write!(
                formatter,
                "{request} gets {}.",
                rejection.as_deref().unwrap_or_default()
            );
        };
        write!(formatter, "{request} goes to {origin_path} at the origin.")?;
        let rules = rules.iter().map(|RuleExplanation { name, description, shadow }| {
            let note = if *shadow { " (in shadow: counted, not enforced)" } else { "" };
            format!("{name}: {description}{note}")
        });
        let rules = rules.collect();
        for (title, lines) in
            [("Callers", callers), ("Budgets, in order", &rules), ("Idempotency", idempotency)]
        {
            let text = if lines.is_empty() { "None.".to_owned() } else { lines.join("\n  ") };
            write!(formatter, "\n\n{title}\n  {text}")?;
        }
        Ok(())
    }
}

fn is_exempt(policy: &Policy, plan: Option<&str>) -> bool {
    policy.limits.exempt_plans.iter().any(|exempt| Some(exempt.as_str()) == plan)
}

fn describe_callers(policy: &Policy, route: &Route, plan: Option<&str>) -> Vec<String> {
    if route.is_passthrough {
        return vec!["The route is passed through: no token is needed or looked up.".into()];
    }
    let sources: Vec<_> = policy.identity.sources.iter().map(|source| source.describe()).collect();
    let mut lines = vec![match policy.anonymous.as_ref().filter(|_| route.allows_anonymous) {
        Some(anonymous) => format!(
            "A token is optional. Without one: {} per {} per address.",
            anonymous.requests_per_window, policy.limits.default_window
        ),
        None => format!("A token is required, and {}.", sources.join(", or ")),
    }];
    let Some(plan) = plan else { return lines };
    let mut tables =
        (policy.limits.rules.iter()).flat_map(|rule| rule.requests.iter().chain(&rule.concurrency));
    if is_exempt(policy, Some(plan)) {
        lines.push(format!("The plan {plan} is exempt from the limits of its store."));
    } else if !tables.any(|limits| limits.by_plan.contains_key(plan)) {
        lines.push(format!("The plan {plan} is not listed, so it gets the lowest limits."));
    }
    lines
}

fn describe_rules(policy: &Policy, route: &Route, plan: Option<&str>) -> Vec<RuleExplanation> {
    let has_store_limits = !route.is_passthrough && !is_exempt(policy, plan);
    let global_rules = route.rules.iter().filter(|rule| rule.counts_across_stores);
    let store_rules =
        route.rules.iter().filter(|rule| !rule.counts_across_stores && has_store_limits);
    let describe = |rule: &&Rule| RuleExplanation {
        name: rule.name.to_string(),
        description: describe_rule(rule, route, plan),
        shadow: rule.is_shadow,
    };
    global_rules.chain(store_rules).map(describe).collect()
}

fn describe_rule(rule: &Rule, route: &Route, plan: Option<&str>) -> String {
    let window = rule.window;
    if matches!(rule.source, RuleSource::Budget { .. }) && rule.stage != Stage::Caller {
        return describe_store_budget(rule, plan);
    }
    let concurrency = (rule.concurrency.as_ref())
        .map(|limits| format!("{} at once", describe_limits(limits, plan)));
    let requests = (rule.requests.as_ref())
        .map(|limits| format!("{} per {window}", describe_limits(limits, plan)));
    let limits: Vec<_> = concurrency.into_iter().chain(requests).collect();
    let dimensions: Vec<_> = rule.per.iter().map(ToString::to_string).collect();
    let scope = if dimensions.is_empty() { "store".to_owned() } else { dimensions.join(" and ") };

    let mut clauses = vec![format!("{} per {scope}", limits.join(" and "))];
    clauses.extend(rule.burst.map(|burst| format!("in bursts of up to {burst}")));
    let field = rule.requests_field.as_ref();
    clauses.extend(field.map(|path| format!("or the identity's {}", path.as_str())));
    let cost = rule.get_cost(&route.target);
    clauses.extend((cost != 1).then(|| format!("at a cost of {cost}")));
    clauses.extend(rule.cost_header.as_ref().map(|name| format!("at the cost reported in {name}")));
    let pattern = rule.routes.find(&route.target);
    clauses.extend(pattern.map(|pattern| format!("by the rule \"{}\"", pattern.text)));
    clauses.join(", ")
}

fn describe_store_budget(rule: &Rule, plan: Option<&str>) -> String {
    let is_limited = |limits: &&PlanLimits| limits.by_plan.values().any(Option::is_some);
    let limits =
        rule.requests.as_ref().filter(is_limited).map(|limits| describe_limits(limits, plan));
    if rule.window.is_month() {
        return format!("the store's override, else {}", limits.as_deref().unwrap_or("no quota"));
    }
    let limits = limits.as_deref().unwrap_or("unlimited");
    let install_plan = rule.install_plan.as_ref().map(|plan| format!("; installs get {plan}"));
    let install_plan = install_plan.unwrap_or_default();
    format!("per {}, the store's override, else {limits}{install_plan}", rule.window)
}

fn describe_limits(limits: &PlanLimits, plan: Option<&str>) -> String {
    let to_text = |limit: Option<u64>| limit.map_or("unlimited".into(), |limit| limit.to_string());
    if plan.is_some() || limits.by_plan.is_empty() {
        return to_text(limits.get(plan));
    }
    let by_plan =
        limits.by_plan.iter().map(|(plan, limit)| format!("{} on {plan}", to_text(*limit)));
    by_plan.collect::<Vec<_>>().join(", ")
}

fn describe_idempotency(policy: &Policy, route: &Route) -> Vec<String> {
    let requirement = match route.key_requirement {
        _ if route.is_passthrough => return vec!["Idempotency-Key is ignored.".into()],
        KeyRequirement::Ignored => return vec!["Idempotency-Key is ignored.".into()],
        KeyRequirement::Required => "required",
        KeyRequirement::Optional => "optional; without it, the request runs every time",
    };
    let idempotency = &policy.idempotency;
    let key = format!(
        "Idempotency-Key (up to {} characters) is {requirement}.",
        idempotency.max_key_length
    );
    if route.is_unrecorded {
        return vec![key, "The request runs every time, and its response is never stored.".into()];
    }
    let seconds = idempotency.record_ttl.as_secs();
    let ttl = if seconds.is_multiple_of(3600) {
        format!("{} h", seconds / 3600)
    } else {
        format!("{seconds} s")
    };
    let query = if idempotency.compares_query { ", query" } else { "" };
    let outcome = if route.is_at_most_once { "gets 409 outcome_unknown" } else { "runs again" };
    vec![
        key,
        format!(
            "A repeat with the same method, path{query} and body is replayed for {ttl}. Any other gets 422."
        ),
        format!("If the outcome is unknown, a repeat {outcome}."),
    ]
}
