//! The encoding of stored values: a version byte, then postcard, which names no fields.

use serde::{Serialize, de::DeserializeOwned};

use crate::error::{ErrorKind, Result};

pub(super) fn encode_versioned(version: u8, value: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(512);
    bytes.push(version);
    postcard::to_extend(value, bytes)
        .map_err(|error| ErrorKind::Format.with_message(format!("cannot encode state: {error}")))
}

pub(super) fn decode_versioned<T: DeserializeOwned>(
    expected_version: u8,
    bytes: &[u8],
) -> Result<T> {
    match bytes.split_first().unwrap_or((&0, &[])) {
        (version, postcard) if *version == expected_version => decode_postcard(postcard),
        (version, _) => Err(ErrorKind::Format.with_message(format!(
            "stored state has version {version}, and this release reads up to version {expected_version}"
        ))),
    }
}

pub(super) fn decode_postcard<T: DeserializeOwned>(postcard: &[u8]) -> Result<T> {
    match postcard::take_from_bytes(postcard) {
        Ok((value, [])) => Ok(value),
        _ => Err(ErrorKind::Format.with_message("stored state is malformed")),
    }
}
