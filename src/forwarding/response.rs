//! The status and headers of a response from the origin.

use super::DECODED_CODINGS;
use crate::{
    error::{Error, ErrorKind},
    http::{Headers, StatusCode},
};

/// The coding that the runtime removes from a body that is read, and applies to one that is sent.
/// The runtime recognises it only in lower case.
pub fn get_automatic_coding(headers: &Headers) -> Option<&'static str> {
    let value = headers.get("content-encoding")?;
    DECODED_CODINGS.into_iter().find(|coding| *coding == value)
}

/// Marks a body whose bytes are in `coding` even when they are read, by writing the coding in upper
/// case. HTTP gives both spellings one meaning, so a record with this mark replays in any release.
pub fn mark_manual_coding(headers: &mut Headers, coding: &str) {
    headers.set("Content-Encoding", coding.to_ascii_uppercase());
}

/// Reverts [`mark_manual_coding`]. If it returns `true`, the runtime must not encode the body.
pub fn unmark_manual_coding(headers: &mut Headers) -> bool {
    let coding = headers.get("content-encoding").and_then(|value| {
        DECODED_CODINGS.into_iter().find(|coding| coding.to_ascii_uppercase() == value)
    });
    coding.inspect(|coding| headers.set("Content-Encoding", coding)).is_some()
}

/// Reading a body decodes it, so the headers that describe its encoded form no longer hold.
pub fn remove_encoding_headers(headers: &mut Headers) {
    if get_automatic_coding(headers).is_some() {
        headers.remove(&["content-encoding", "content-length", "content-digest", "repr-digest"]);
    }
}

/// On Cloudflare, a failure to reach the origin arrives as a response with one of these statuses.
pub fn find_cloudflare_error(status: StatusCode) -> Option<Error> {
    let kind = match status.as_u16() {
        521 | 523 | 525 | 526 | 530 => ErrorKind::OriginUnreachable,
        520 | 522 => ErrorKind::OriginFailed,
        524 => ErrorKind::OriginTimeout,
        _ => return None,
    };
    Some(
        kind.with_message(format!("Cloudflare reported status {} for the origin", status.as_u16())),
    )
}
