//! An invalid setting, and the field that holds it.

use crate::error::{Error, ErrorKind};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{field_path}: {problem}")]
pub struct ConfigError {
    pub field_path: String,
    pub problem: String,
}

impl ConfigError {
    pub(super) fn new(field_path: impl Into<String>, problem: impl Into<String>) -> Self {
        Self { field_path: field_path.into(), problem: problem.into() }
    }

    /// `field_path` is relative to `POLICY`.
    pub(super) fn in_policy(field_path: &str, problem: impl Into<String>) -> Self {
        Self::new(format!("POLICY.{field_path}").trim_end_matches('.'), problem)
    }
}

impl From<&ConfigError> for Error {
    fn from(error: &ConfigError) -> Self {
        ErrorKind::Config.with_message(error.to_string())
    }
}

/// Fails with `problem` at `field_path` in the policy, unless `condition` holds.
pub(super) fn ensure(condition: bool, field_path: &str, problem: &str) -> Result<(), ConfigError> {
    if condition { Ok(()) } else { Err(ConfigError::in_policy(field_path, problem)) }
}
