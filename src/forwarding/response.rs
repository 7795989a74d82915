//! The status and headers of a response from the origin.

use super::DECODED_CODINGS;
use crate::{
    error::{Error, ErrorKind},
    http::{Headers, StatusCode},
};

/// Reading a body decodes it, so the headers that describe its encoded form no longer hold.
pub fn remove_encoding_headers(headers: &mut Headers) {
    if headers.get("content-encoding").is_some_and(|coding| DECODED_CODINGS.contains(&coding)) {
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
