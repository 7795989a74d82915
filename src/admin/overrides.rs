//! Overrides as the admin API reads and writes them.

use serde::Serialize;
use serde_json::{Map, Value};

use super::input::{self, JsonFields};
use crate::{
    collections::CollectByInsertion,
    config::{LimitPolicy, MAX_COUNT, MAX_SLOTS},
    durable_objects::admin_messages::OverridesChange,
    rate_limit::{BLOCKED_FIELD, OverrideLayer, OverrideValue, Overrides, Rule, RuleSource, Stage},
    rejection::Rejection,
    time::Timestamp,
};

/// The overrides of stores, or those of installs.
#[derive(Clone, Copy)]
pub struct OverridesFormat<'a> {
    pub policy: &'a LimitPolicy,
    pub is_install: bool,
}

/// One override in force.
#[derive(Serialize)]
pub struct OverrideDetail {
    /// A budget's field, `rules.NAME` or `blocked`.
    field: String,
    value: Value,
    expires_at: Option<String>,
    reason: Option<String>,
    /// The value that returns at `expires_at`.
    reverts_to: Value,
}

/// The field of `…/limits` that overrides `rule`, as a path. `None` if none does.
pub fn get_field_name(rule: &Rule) -> Option<String> {
    match &rule.source {
        RuleSource::Budget { override_field } => Some(override_field.clone()),
        RuleSource::Named if !rule.counts_across_stores => Some(format!("rules.{}", rule.name)),
        RuleSource::Named | RuleSource::Ceiling => None,
    }
}

fn format_expiry(layer: &OverrideLayer) -> Option<String> {
    (layer.expires_at < Timestamp::NEVER).then(|| layer.expires_at.to_rfc3339())
}

impl<'a> OverridesFormat<'a> {
    /// The budgets that have a field of their own, each with that field.
    fn budget_fields(self) -> impl Iterator<Item = (&'a str, &'a Rule)> {
        let rules = self
            .policy
            .rules
            .iter()
            .filter(move |rule| (rule.stage == Stage::Caller) == self.is_install);
        rules.filter_map(|rule| match &rule.source {
            RuleSource::Budget { override_field } => Some((override_field.as_str(), rule)),
            RuleSource::Ceiling | RuleSource::Named => None,
        })
    }

    fn to_json_value(self, name: &str, value: Option<OverrideValue>) -> Value {
        let window = self.policy.find_rule(name).map(|rule| rule.window);
        match value {
            _ if name == BLOCKED_FIELD => value.is_some().into(),
            value => value.map(|value| value.scale_to(window)).into(),
        }
    }

    pub fn describe_details(self, overrides: &Overrides, now: Timestamp) -> Vec<OverrideDetail> {
        let describe = |name: &String| {
            let layer = overrides.get_layer(name, now)?;
            let budget_field = self.budget_fields().find(|(_, rule)| *rule.name == **name);
            let field = match budget_field {
                Some((field, _)) => field.to_owned(),
                None if name == BLOCKED_FIELD => "blocked".to_owned(),
                None => format!("rules.{name}"),
            };
            Some(OverrideDetail {
                field,
                value: self.to_json_value(name, layer.value),
                expires_at: format_expiry(layer),
                reason: layer.reason.clone(),
                reverts_to: self.to_json_value(name, overrides.get_value(name, layer.expires_at)),
            })
        };
        overrides.fields.keys().filter_map(describe).collect()
    }

    /// The body of `…/limits`, which `PUT` takes too. `expires_at` and `reason` are there if every
    /// override has the same.
    pub fn describe_limits(self, overrides: &Overrides, now: Timestamp) -> Map<String, Value> {
        let mut limits: Map<_, _> = self
            .budget_fields()
            .map(|(field, _)| (field.to_owned(), Value::Null))
            .collect_by_insertion();
        let mut rules = Map::new();
        let details = self.describe_details(&overrides.get_current(now), now);
        for OverrideDetail { field, value, .. } in &details {
            match field.strip_prefix("rules.") {
                Some(name) => rules.insert(name.to_owned(), value.clone()),
                None => limits.insert(field.clone(), value.clone()),
            };
        }
        if !rules.is_empty() {
            limits.insert("rules".into(), rules.into());
        }
        let mut add_if_shared = |name: &str, select: fn(&OverrideDetail) -> &Option<String>| {
            let first = details.first().and_then(|detail| select(detail).as_ref());
            if let Some(shared) =
                first.filter(|_| details.iter().all(|detail| select(detail).as_ref() == first))
            {
                limits.insert(name.into(), shared.as_str().into());
            }
        };
        add_if_shared("expires_at", |detail| &detail.expires_at);
        add_if_shared("reason", |detail| &detail.reason);
        limits
    }

    /// Reads the body of a `PUT` or a `PATCH`. Returns the change, and its reason.
    pub fn parse_change(
        self,
        body: &[u8],
        now: Timestamp,
    ) -> Result<(OverridesChange, Option<String>), Rejection> {
        let budget_names = self.budget_fields().map(|(field, _)| field);
        let names: Vec<_> =
            budget_names.chain(["rules", "blocked", "expires_at", "reason"]).collect();
        let fields = JsonFields::parse(body, &names)?;
        let mut values = Vec::new();
        for (field, rule) in self.budget_fields() {
            if let Some(value) = fields.get(field) {
                values.push((rule.name.to_string(), parse_limit(field, rule, value)?));
            }
        }
        match fields.get("rules") {
            Some(Value::Object(rules)) => {
                for (name, value) in rules {
                    values.push((name.clone(), self.parse_rule_limit(name, value)?));
                }
            }
            Some(_) => {
                return Err(Rejection::BadRequest(
                    "rules must be an object of limits by rule name".into(),
                ));
            }
            None => {}
        }
        if let Some(value) = fields.get("blocked") {
            let is_blocked = value.as_bool().or(value.is_null().then_some(false));
            let is_blocked = is_blocked
                .ok_or_else(|| Rejection::BadRequest("blocked must be true or false".into()))?;
            values.push((
                BLOCKED_FIELD.into(),
                is_blocked.then_some(OverrideValue { limit: 0, window: None }),
            ));
        }
        let expires_at =
            fields.get_text("expires_at")?.map(|text| parse_expiry(text, now)).transpose()?;
        let change = OverridesChange {
            values,
            is_replacement: false,
            expires_at: expires_at.unwrap_or(Timestamp::NEVER),
            if_match: None,
        };
        Ok((change, input::parse_reason(fields.get_text("reason")?)?))
    }

    fn parse_rule_limit(
        self,
        name: &str,
        value: &Value,
    ) -> Result<Option<OverrideValue>, Rejection> {
        let field = format!("rules.{name}");
        match self.policy.find_rule(name) {
            Some(rule) if get_field_name(rule).as_ref() == Some(&field) => {
                parse_limit(&field, rule, value)
            }
            // The override of a rule that has left the policy can still be cleared.
            None if value.is_null() && name != BLOCKED_FIELD => Ok(None),
            _ => Err(Rejection::BadRequest(format!(
                "{field} is not a group or a rule of a store in the policy"
            ))),
        }
    }
}

/// It replaces the rule's `requests`, or its `at_once` if it has only that.
fn parse_limit(
    field: &str,
    rule: &Rule,
    value: &Value,
) -> Result<Option<OverrideValue>, Rejection> {
    let window = rule.requests.as_ref().map(|_| rule.window);
    let max = if window.is_some() { MAX_COUNT } else { MAX_SLOTS };
    Ok(input::parse_count(field, value, 1..=max)?.map(|limit| OverrideValue { limit, window }))
}

fn parse_expiry(text: &str, now: Timestamp) -> Result<Timestamp, Rejection> {
    let expires_at = Timestamp::parse_rfc3339(text).filter(|expires_at| now < *expires_at);
    expires_at.ok_or_else(|| {
        Rejection::BadRequest(format!(
            "expires_at must be a time in RFC 3339 format after {}",
            now.to_rfc3339()
        ))
    })
}
