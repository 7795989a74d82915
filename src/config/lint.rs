//! The errors that `bawaba check` reports, but that do not stop a deployed Worker.

use super::{ConfigError, budgets::BUDGET_NAMES, error::ensure, file};

/// A deployed Worker passes on any name, since Cloudflare may add more.
const JURISDICTIONS: [&str; 4] = ["eu", "us", "fedramp", "fedramp-high"];

pub fn lint_limits(limits: &file::Limits) -> Result<(), ConfigError> {
    ensure(
        limits.jurisdiction.as_deref().is_none_or(|name| JURISDICTIONS.contains(&name)),
        "limits.jurisdiction",
        &format!("must be one of {}", JURISDICTIONS.join(", ")),
    )?;
    for (name, rule) in &limits.rules {
        let problem = "is empty; name what the rule counts by, or omit it to count by store";
        ensure(!rule.per.is_empty_list, &format!("limits.rules.{name}.per"), problem)?;
    }
    lint_names(limits)
}

/// A spreadsheet takes the export's columns for two such rules for one.
fn lint_names(limits: &file::Limits) -> Result<(), ConfigError> {
    let groups = limits.groups.keys().map(|name| ("groups", name));
    let mut earlier_names = BUDGET_NAMES.to_vec();
    for (table, name) in groups.chain(limits.rules.keys().map(|name| ("rules", name))) {
        if let Some(other) = earlier_names.iter().find(|other| other.eq_ignore_ascii_case(name)) {
            let problem =
                format!("differs from {other:?} only in letter case; choose another name");
            return Err(ConfigError::in_policy(&format!("limits.{table}.{name}"), problem));
        }
        earlier_names.push(name);
    }
    Ok(())
}
