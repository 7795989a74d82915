//! What an operator sends: a path, a query and a JSON body.

use std::ops::RangeInclusive;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

use crate::{
    body::BodyReader,
    config::Policy,
    identity::{Id, MAX_ID_BYTES},
    platform::WorkerRuntime,
    rejection::Rejection,
};

const MAX_BODY_BYTES: u64 = 4096;
const MAX_REASON_LENGTH: usize = 500;
const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 1000;

/// A trailing slash counts, so that `DELETE …/records/$KEY` with no key cannot erase every record.
pub fn decode_segments(path: &str) -> Result<Vec<String>, Rejection> {
    let decode = |segment| percent_decode_str(segment).decode_utf8().map(String::from);
    let segments = path.split('/').skip(1).map(decode).collect::<Result<_, _>>();
    segments.map_err(|_| Rejection::BadRequest("The path is not UTF-8 once decoded".into()))
}

pub fn parse_id(segment: &str) -> Result<Id, Rejection> {
    Id::encode(segment)
        .ok_or_else(|| Rejection::BadRequest(format!("An id has 1 to {MAX_ID_BYTES} bytes")))
}

pub async fn read_body<R: WorkerRuntime>(
    runtime: &R,
    policy: &Policy,
    reader: &mut BodyReader<R>,
) -> Result<Vec<u8>, Rejection> {
    match runtime
        .with_timeout(policy.timing.upload_idle_timeout, reader.read_to_end(MAX_BODY_BYTES))
        .await
    {
        Some(Ok(Some(body))) => Ok(body),
        Some(Ok(None)) => Err(Rejection::PayloadTooLarge { max_bytes: MAX_BODY_BYTES }),
        Some(Err(_)) => Err(Rejection::BadRequest("The request body is truncated".into())),
        None => Err(Rejection::UploadTimeout),
    }
}

/// A JSON object that has only known fields.
pub struct JsonFields(Map<String, Value>);

impl JsonFields {
    pub fn parse(body: &[u8], names: &[&str]) -> Result<Self, Rejection> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let fields: Map<String, Value> = serde_json::from_slice(body).map_err(|error| {
            Rejection::BadRequest(format!("The body must be a JSON object: {error}"))
        })?;
        ensure_known("field", fields.keys(), names)?;
        Ok(Self(fields))
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

    /// Null counts as absent.
    pub fn get_text(&self, name: &str) -> Result<Option<&str>, Rejection> {
        match self.0.get(name) {
            None | Some(Value::Null) => Ok(None),
            Some(Value::String(text)) => Ok(Some(text)),
            Some(_) => Err(Rejection::BadRequest(format!("{name} must be a string"))),
        }
    }
}

fn ensure_known<'a>(
    kind: &str,
    mut given: impl Iterator<Item = &'a String>,
    names: &[&str],
) -> Result<(), Rejection> {
    match given.find(|name| !names.contains(&name.as_str())) {
        Some(name) => {
            Err(Rejection::BadRequest(format!("Unknown {kind} {name}; use {}", names.join(" or "))))
        }
        None => Ok(()),
    }
}

/// `None` for null.
pub fn parse_count(
    name: &str,
    value: &Value,
    range: RangeInclusive<u64>,
) -> Result<Option<u64>, Rejection> {
    let count = value.as_u64().filter(|count| range.contains(count));
    if count.is_none() && !value.is_null() {
        let (min, max) = range.into_inner();
        return Err(Rejection::BadRequest(format!(
            "{name} must be a whole number from {min} to {max}"
        )));
    }
    Ok(count)
}

pub fn parse_reason(text: Option<&str>) -> Result<Option<String>, Rejection> {
    let reason = text.map(str::trim).filter(|reason| !reason.is_empty());
    if reason.is_some_and(|reason| reason.chars().count() > MAX_REASON_LENGTH) {
        return Err(Rejection::BadRequest(format!(
            "reason has at most {MAX_REASON_LENGTH} characters"
        )));
    }
    Ok(reason.map(str::to_owned))
}

/// A URL's decoded parameters. An empty one counts as absent.
pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn parse(query: &str) -> Self {
        Self(
            form_urlencoded::parse(query.trim_start_matches('?').as_bytes()).into_owned().collect(),
        )
    }

    /// A misspelt filter must not silently widen a result.
    pub fn ensure_only(&self, names: &[&str]) -> Result<(), Rejection> {
        ensure_known("parameter", self.0.iter().map(|(name, _)| name), names)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0
            .iter()
            .find(|(given, value)| given == name && !value.is_empty())
            .map(|(_, value)| value.as_str())
    }

    pub fn get_page_size(&self) -> Result<usize, Rejection> {
        let Some(text) = self.get("limit") else { return Ok(DEFAULT_PAGE_SIZE) };
        let size = text.parse().ok().filter(|size| (1..=MAX_PAGE_SIZE).contains(size));
        size.ok_or_else(|| {
            Rejection::BadRequest(format!("limit must be a whole number from 1 to {MAX_PAGE_SIZE}"))
        })
    }

    /// The inverse of [`encode_cursor`]. Empty for the first page.
    pub fn get_cursor(&self) -> Result<String, Rejection> {
        let bytes = URL_SAFE_NO_PAD.decode(self.get("cursor").unwrap_or_default()).ok();
        let position = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
        position.ok_or_else(|| {
            Rejection::BadRequest("cursor must be one that an earlier page gave".into())
        })
    }
}

pub fn encode_cursor(position: &str) -> String {
    URL_SAFE_NO_PAD.encode(position)
}
