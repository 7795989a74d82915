//! The `Idempotency-Key` header, and the record that it identifies.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::KEY_HEADER;
use crate::{
    config::{IdempotencyPolicy, KeyRequirement, Route},
    http::Headers,
    rejection::Rejection,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RecordKey {
    /// The credential's ID. If the request had `vary_headers`, a `/` and their hash follow.
    pub scope: String,
    pub key: String,
}

/// 63 bits of a record key's hash. As the row ID, it spares the table an index, which would double
/// the rows that a write is billed for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RecordId(pub u64);

impl RecordKey {
    pub fn to_id(&self) -> RecordId {
        let hash = Sha256::digest([&self.scope, "\n", &self.key].concat());
        RecordId(u64::from_be_bytes(hash.first_chunk().copied().unwrap_or_default()) >> 1)
    }
}

/// The key under which this request is recorded, or `None` if it runs every time.
pub fn read_idempotency_key(
    policy: &IdempotencyPolicy,
    route: &Route,
    headers: &Headers,
) -> Result<Option<String>, Rejection> {
    let to_rejection =
        |cause: &str| Rejection::BadRequest(format!("The {KEY_HEADER} header {cause}"));
    let text = match (route.key_requirement, headers.get(KEY_HEADER)) {
        (KeyRequirement::Ignored, _) | (KeyRequirement::Optional, None) => return Ok(None),
        (KeyRequirement::Required, None) => {
            return Err(to_rejection("is required for this request"));
        }
        (_, Some(text)) => text,
    };
    let key = parse_key(policy, text).map_err(|cause| to_rejection(&cause))?;
    Ok((!route.is_unrecorded).then_some(key))
}

fn parse_key(policy: &IdempotencyPolicy, text: &str) -> Result<String, String> {
    let is_quoted = policy.accepts_quoted_keys && text.starts_with('"');
    let key =
        if is_quoted { unquote(text).ok_or("is not a valid quoted string")? } else { text.into() };
    let is_allowed = |character: char| match &policy.key_punctuation {
        Some(punctuation) => character.is_ascii_alphanumeric() || punctuation.contains(character),
        None => character.is_ascii_graphic() || (is_quoted && character == ' '),
    };
    if let Some(invalid) = key.chars().find(|character| !is_allowed(*character)) {
        let punctuation = policy.key_punctuation.as_deref().unwrap_or("ASCII punctuation");
        return Err(format!(
            "has the invalid character '{invalid}'; send one key made of letters, digits and \
             {punctuation}"
        ));
    }
    if key.is_empty() {
        return Err("is empty".into());
    }
    if key.len() as u64 > policy.max_key_length {
        let (length, max_length) = (key.len(), policy.max_key_length);
        return Err(format!("is too long: {length} characters, of at most {max_length}"));
    }
    Ok(key)
}

/// Parses an RFC 9651 string.
fn unquote(text: &str) -> Option<String> {
    let (mut characters, mut key) = (text.strip_prefix('"')?.chars(), String::new());
    loop {
        match characters.next()? {
            '"' => return characters.next().is_none().then_some(key),
            '\\' => key.push(characters.next().filter(|escaped| matches!(escaped, '"' | '\\'))?),
            plain => key.push(plain),
        }
    }
}
