//! What the origin's response says about a write.

use super::{EXCEPTION_HEADER, NO_STORE_HEADER};
use crate::{
    config::IdempotencyPolicy,
    http::{Headers, JsonDocument, StatusCode},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ResponseClass {
    /// A 2xx. The write took effect, whatever becomes of the body.
    Success,
    /// It is stored, unless its error code, or for a 403 a fresh lookup, shows that no handler ran.
    Storable,
    /// The key stays free.
    Unstored,
    /// The write may have taken effect.
    OutcomeUnknown,
}

pub fn classify_response(
    policy: &IdempotencyPolicy,
    status: StatusCode,
    headers: &Headers,
) -> ResponseClass {
    if headers.get(NO_STORE_HEADER).is_some_and(|value| value != "0") {
        return ResponseClass::Unstored;
    }
    if headers.contains(EXCEPTION_HEADER) {
        return ResponseClass::OutcomeUnknown;
    }
    let is_from_cloudflare = headers.contains("cf-error-type") || headers.contains("cf-mitigated");
    match status.as_u16() {
        200..=299 => ResponseClass::Success,
        // A client follows 307 and 308 with the same key.
        307 | 308 | 401 | 408 | 425 | 429 => ResponseClass::Unstored,
        300..=399 => ResponseClass::Storable,
        status @ 400..=499 => {
            let is_transient = is_from_cloudflare
                || headers.contains("retry-after")
                || policy.unstored_statuses.contains(&status);
            if is_transient { ResponseClass::Unstored } else { ResponseClass::Storable }
        }
        501 | 503 if !is_from_cloudflare => ResponseClass::Unstored,
        _ => ResponseClass::OutcomeUnknown,
    }
}

pub fn has_unstored_code(policy: &IdempotencyPolicy, body: &[u8]) -> bool {
    let Some(path) = &policy.error_code_path else { return false };
    let code = JsonDocument::parse(body).and_then(|document| document.get(path));
    code.is_some_and(|code| policy.unstored_codes.iter().any(|unstored| code == *unstored))
}
