//! The validated `idempotency` table.

use super::{ConfigError, OmittedBody, Timing, error::ensure, file, values::MethodName};
use crate::{
    http::{FieldPath, Method, is_write},
    routing::RouteSet,
    time::{DAY, Duration},
};

pub struct IdempotencyPolicy {
    pub required_methods: Vec<Method>,
    pub optional_methods: Vec<Method>,
    pub key_optional: RouteSet,
    pub max_key_length: u64,
    pub key_punctuation: Option<String>,
    pub accepts_quoted_keys: bool,
    pub record_ttl: Duration,
    pub unrecorded: RouteSet,
    pub unstored_codes: Vec<String>,
    pub error_code_path: Option<FieldPath>,
    pub unstored_statuses: Vec<u16>,
    pub at_most_once: RouteSet,
    pub compares_query: bool,
    pub ignores_multipart_boundary: bool,
    pub omitted_body: OmittedBody,
}

impl IdempotencyPolicy {
    pub(super) fn from_file(file: file::Idempotency, timing: &Timing) -> Result<Self, ConfigError> {
        let required_methods = parse_methods(file.required, "idempotency.required")?;
        let optional_methods = match file.optional {
            Some(methods) => parse_methods(methods, "idempotency.optional")?,
            None if required_methods.is_empty() => {
                vec![Method::POST, Method::PUT, Method::PATCH, Method::DELETE]
            }
            None => Vec::new(),
        };
        ensure(
            !optional_methods.iter().any(|method| required_methods.contains(method)),
            "idempotency.optional",
            "repeats a method of `required`; keep it in one of them",
        )?;
        let punctuation = file.key_punctuation.as_deref().unwrap_or_default();
        ensure(
            punctuation.bytes().all(|byte| byte.is_ascii_punctuation()),
            "idempotency.key_punctuation",
            "must be ASCII punctuation alone, like \"-_\"",
        )?;
        ensure(
            file.unstored_codes.is_empty() || file.error_code.is_some(),
            "idempotency.unstored_codes",
            "needs `error_code`, the field path of the code in the origin's errors",
        )?;
        let record_ttl = file.keep_seconds.map_or(DAY, |seconds| seconds.0);
        ensure(
            record_ttl >= timing.duplicate_wait,
            "idempotency.keep_seconds",
            "cannot be less than timing.duplicate_wait_seconds",
        )?;
        let unstored_statuses = match file.unstored_statuses {
            Some(statuses) => statuses.iter().map(|status| status.0 as u16).collect(),
            None => vec![409, 423],
        };
        Ok(Self {
            required_methods,
            optional_methods,
            key_optional: file.key_optional.0,
            max_key_length: file.key_length.map_or(255, |length| length.0),
            key_punctuation: file.key_punctuation,
            accepts_quoted_keys: file.quoted_keys,
            record_ttl,
            unrecorded: file.unrecorded.0,
            unstored_codes: file.unstored_codes,
            error_code_path: file.error_code,
            unstored_statuses,
            at_most_once: file.at_most_once.map_or(RouteSet::All, |routes| routes.0),
            compares_query: file.compare_query.unwrap_or(true),
            ignores_multipart_boundary: file.ignore_multipart_boundary.unwrap_or(true),
            omitted_body: file.omitted_body,
        })
    }
}

fn parse_methods(names: Vec<MethodName>, field_path: &str) -> Result<Vec<Method>, ConfigError> {
    let methods: Vec<_> = names.into_iter().map(|name| name.0).collect();
    ensure(methods.iter().all(is_write), field_path, "cannot hold GET, HEAD or OPTIONS")?;
    Ok(methods)
}
