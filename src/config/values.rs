//! The policy's value types. Each rejects an invalid value as it is deserialized.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::{
    http::{Method, is_token, is_visible_ascii},
    rate_limit::{Dimension, PlanLimits, Window},
    routing::{RoutePattern, RouteSet, parse_method},
    time::Duration,
};

pub const MAX_COUNT: u64 = 1_000_000_000_000;

/// A rule's slots are stored in one row, which this bounds.
pub const MAX_SLOTS: u64 = 1000;

// What an isolate's 128 MB and an object's 10 GB allow.
pub const MAX_REQUEST_BYTES: u64 = 32 << 20;
pub const MAX_RESPONSE_BYTES: u64 = 16 << 20;
pub const MAX_STORAGE_BYTES: u64 = 9_000_000_000;

fn parse_integer(value: &Value, min: u64, max: u64) -> Result<u64, String> {
    value.as_u64().filter(|number| (min..=max).contains(number)).ok_or_else(|| {
        format!("is {value}, but must be a whole number from {min} to {max}, without quotes")
    })
}

/// A whole number from `MIN` to `MAX`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub struct Count<const MAX: u64 = MAX_COUNT, const MIN: u64 = 1>(pub u64);

impl<const MAX: u64, const MIN: u64> TryFrom<Value> for Count<MAX, MIN> {
    type Error = String;
    fn try_from(value: Value) -> Result<Self, String> {
        parse_integer(&value, MIN, MAX).map(Self)
    }
}

/// A duration of 1 to `MAX` whole seconds.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub struct Seconds<const MAX: u64 = 3600>(pub Duration);

impl<const MAX: u64> TryFrom<Value> for Seconds<MAX> {
    type Error = String;
    fn try_from(value: Value) -> Result<Self, String> {
        parse_integer(&value, 1, MAX).map(|seconds| Self(Duration::from_secs(seconds)))
    }
}

/// A limit of up to `MAX` or `"unlimited"`, or a table of those by plan.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub struct LimitByPlan<const MAX: u64 = MAX_COUNT>(pub PlanLimits);

impl<const MAX: u64> TryFrom<Value> for LimitByPlan<MAX> {
    type Error = String;
    fn try_from(value: Value) -> Result<Self, String> {
        let parse_limit = |value: &Value| match value.as_str() {
            Some("unlimited") => Ok(None),
            _ => parse_integer(value, 1, MAX)
                .map(Some)
                .map_err(|problem| format!("{problem}, or \"unlimited\"")),
        };
        let Value::Object(table) = &value else {
            return Ok(Self(PlanLimits {
                by_plan: BTreeMap::new(),
                fallback: parse_limit(&value)?,
            }));
        };
        if table.is_empty() {
            return Err("is empty; write a number, or a table like { free = 10, pro = 100 }".into());
        }
        let mut by_plan = BTreeMap::new();
        for (plan, value) in table {
            let limit = parse_limit(value).map_err(|problem| format!("{plan:?} {problem}"))?;
            by_plan.insert(plan.clone(), limit);
        }
        let fallback = by_plan.values().flatten().min().copied();
        Ok(Self(PlanLimits { by_plan, fallback }))
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct WindowName(pub Window);

impl TryFrom<String> for WindowName {
    type Error = String;
    fn try_from(text: String) -> Result<Self, String> {
        Window::parse(&text).map(Self)
    }
}

/// A path with no trailing slash, so the root is empty.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "String")]
pub struct PathPrefix(pub String);

impl TryFrom<String> for PathPrefix {
    type Error = String;
    fn try_from(text: String) -> Result<Self, String> {
        let is_plain = text.starts_with('/')
            && is_visible_ascii(&text)
            && !text.contains(['?', '#', '*', '{', '\\']);
        if !is_plain && !text.is_empty() {
            return Err(format!(
                "{text:?} must be a plain path that starts with a slash, like \"/api\""
            ));
        }
        Ok(Self(text.trim_end_matches('/').to_owned()))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct HeaderName(pub String);

impl TryFrom<String> for HeaderName {
    type Error = String;
    fn try_from(text: String) -> Result<Self, String> {
        if !is_token(&text) {
            return Err(format!("{text:?} must be a header's name alone, like \"X-API-Key\""));
        }
        Ok(Self(text))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct MethodName(pub Method);

impl TryFrom<String> for MethodName {
    type Error = String;
    fn try_from(text: String) -> Result<Self, String> {
        parse_method(&text).map(Self)
    }
}

/// `true` for all, `false` for none, or a list.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub enum Selection {
    All,
    Listed(Vec<String>),
}

impl Selection {
    pub fn contains(&self, name: &str) -> bool {
        matches!(self, Self::All) || self.listed_names().iter().any(|listed| listed == name)
    }

    pub fn listed_names(&self) -> &[String] {
        match self {
            Self::All => &[],
            Self::Listed(names) => names,
        }
    }
}

impl Default for Selection {
    fn default() -> Self {
        Self::Listed(Vec::new())
    }
}

impl TryFrom<Value> for Selection {
    type Error = String;
    fn try_from(value: Value) -> Result<Self, String> {
        match value {
            Value::Bool(true) => Ok(Self::All),
            Value::Bool(false) => Ok(Self::default()),
            _ => Vec::deserialize(&value).map(Self::Listed).map_err(|_| {
                format!("is {value}, but must be true, false or a list of strings in brackets")
            }),
        }
    }
}

/// `true` for all routes, `false` for none, or a list.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Selection")]
pub struct Routes(pub RouteSet);

impl TryFrom<Selection> for Routes {
    type Error = String;
    fn try_from(selection: Selection) -> Result<Self, String> {
        let Selection::Listed(texts) = selection else { return Ok(Self(RouteSet::All)) };
        let patterns = texts.iter().map(|text| RoutePattern::parse(text));
        Ok(Self(RouteSet::Listed(patterns.collect::<Result<_, _>>()?)))
    }
}

/// What a rule counts by: one name, or a list of them.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Value")]
pub struct Dimensions {
    pub dimensions: Vec<Dimension>,
    /// Whether `"store"` is among them.
    pub names_store: bool,
    pub is_empty_list: bool,
}

impl TryFrom<Value> for Dimensions {
    type Error = String;
    fn try_from(value: Value) -> Result<Self, String> {
        let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        let mut parsed = Self { is_empty_list: items.is_empty(), ..Self::default() };
        for item in items {
            let text = item.as_str().unwrap_or_default();
            let dimension = match text.split_once('.').unwrap_or((text, "")) {
                ("store", "") => {
                    parsed.names_store = true;
                    continue;
                }
                ("install", "") => Dimension::Install,
                ("key", "") => Dimension::Key,
                ("user", "") => Dimension::User,
                ("ip", "") => Dimension::Ip,
                ("path", name) if !name.is_empty() => Dimension::Path(name.to_owned()),
                ("header", name) if is_token(name) => Dimension::Header(name.to_ascii_lowercase()),
                _ => {
                    return Err(format!(
                        "is {item}, but must be store, install, key, user, ip, path.NAME or \
                         header.NAME"
                    ));
                }
            };
            parsed.dimensions.push(dimension);
        }
        // The order is part of a counter's key, and reordering a list must not reset it.
        parsed.dimensions.sort_by_key(Dimension::to_string);
        parsed.dimensions.dedup();
        Ok(parsed)
    }
}

/// A variable's value without the whitespace that a paste or a pipe adds. Empty counts as unset.
pub fn trim_variable(variable: Option<&str>) -> Option<&str> {
    variable.map(str::trim).filter(|value| !value.is_empty())
}
