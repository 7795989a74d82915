//! Every status and code of the gateway's own, and the two formats in which they are sent.

use serde::{Deserialize, Serialize};

use crate::{
    error::{Error, ErrorKind},
    http::{Headers, RequestId, StatusCode},
    rejection::Rejection,
    time::{Duration, MINUTE, SECOND, to_whole_seconds},
};

/// The format of the gateway's own errors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum ErrorFormat {
    /// `{"error":{…},"meta":{…}}`
    #[default]
    Envelope,
    /// RFC 9457, `application/problem+json`.
    Problem,
}

/// The `meta` member of the gateway's own responses.
#[derive(Serialize)]
pub struct ResponseMeta<'a> {
    request_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    api_version: Option<&'a str>,
}

impl<'a> ResponseMeta<'a> {
    pub fn new(request_id: RequestId, api_version: Option<&'a str>) -> Self {
        Self { request_id: request_id.to_string(), api_version }
    }
}

/// What a client is told of a [`Rejection`] or an [`Error`].
#[derive(Debug, Serialize)]
pub struct ErrorResponse {
    #[serde(skip)]
    pub status: StatusCode,
    pub code: &'static str,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_after: Option<u64>,
    #[serde(skip)]
    challenge: Option<String>,
}

#[derive(Serialize)]
struct Envelope<'a> {
    error: &'a ErrorResponse,
    meta: ResponseMeta<'a>,
}

#[derive(Serialize)]
struct Problem<'a> {
    r#type: &'a str,
    title: &'a str,
    status: u16,
    detail: &'a str,
    code: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_after: Option<u64>,
    request_id: &'a str,
}

impl ErrorResponse {
    fn new(status: StatusCode, code: &'static str, message: &str) -> Self {
        Self { status, code, message: message.to_owned(), retry_after: None, challenge: None }
    }

    fn with_retry_after(self, delay: Duration) -> Self {
        Self { retry_after: Some(to_whole_seconds(delay).max(1)), ..self }
    }

    /// Returns the headers and the body.
    pub fn render(&self, format: ErrorFormat, meta: ResponseMeta) -> (Headers, String) {
        let (content_type, body) = match format {
            ErrorFormat::Envelope => {
                ("application/json", serde_json::to_string(&Envelope { error: self, meta }))
            }
            ErrorFormat::Problem => {
                let problem = Problem {
                    r#type: "about:blank",
                    title: self.status.canonical_reason().unwrap_or_default(),
                    status: self.status.as_u16(),
                    detail: &self.message,
                    code: self.code,
                    retry_after: self.retry_after,
                    request_id: &meta.request_id,
                };
                ("application/problem+json", serde_json::to_string(&problem))
            }
        };
        let mut headers = Headers::default();
        headers.append("Content-Type", content_type);
        if let Some(seconds) = self.retry_after {
            headers.append("Retry-After", seconds);
        }
        if let Some(challenge) = &self.challenge {
            headers.append("WWW-Authenticate", challenge);
        }
        (headers, body.unwrap_or_default())
    }
}

impl From<&Rejection> for ErrorResponse {
    fn from(rejection: &Rejection) -> Self {
        use StatusCode as Status;
        match rejection {
            Rejection::BadRequest(message) => {
                Self::new(Status::BAD_REQUEST, "bad_request", message)
            }
            Rejection::Unauthorized { message, challenge } => Self {
                challenge: Some(challenge.clone()),
                ..Self::new(Status::UNAUTHORIZED, "unauthorized", message)
            },
            Rejection::QuotaExceeded(message) => {
                Self::new(Status::PAYMENT_REQUIRED, "quota_exceeded", message)
            }
            Rejection::Blocked => Self::new(
                Status::FORBIDDEN,
                "blocked",
                "The API's operator has blocked this caller",
            ),
            Rejection::Forbidden(message) => Self::new(Status::FORBIDDEN, "forbidden", message),
            Rejection::NotFound(message) => Self::new(Status::NOT_FOUND, "not_found", message),
            Rejection::MethodNotAllowed => Self::new(
                Status::METHOD_NOT_ALLOWED,
                "method_not_allowed",
                "This path does not support that method",
            ),
            Rejection::UploadTimeout => Self::new(
                Status::REQUEST_TIMEOUT,
                "request_timeout",
                "The request body stalled or arrived too slowly",
            ),
            Rejection::OutcomeUnknown => Self::new(
                Status::CONFLICT,
                "outcome_unknown",
                "The first request with this Idempotency-Key may or may not have taken effect, so \
                 it will not run again. Check whether it did. If it did not, send it with a new \
                 key, or ask the API's operator to release this one",
            ),
            Rejection::Conflict(message) => Self::new(Status::CONFLICT, "conflict", message),
            Rejection::PreconditionFailed => Self::new(
                Status::PRECONDITION_FAILED,
                "precondition_failed",
                "The overrides have changed since the ETag in If-Match was read",
            ),
            Rejection::PayloadTooLarge { max_bytes } => Self::new(
                Status::PAYLOAD_TOO_LARGE,
                "payload_too_large",
                &format!("The request body is over the limit of {max_bytes} bytes"),
            ),
            Rejection::KeyReused => Self::new(
                Status::UNPROCESSABLE_ENTITY,
                "idempotency_key_reuse",
                "This Idempotency-Key was first used for a different request",
            ),
            Rejection::RateLimited { message, retry_after } => {
                Self::new(Status::TOO_MANY_REQUESTS, "rate_limited", message)
                    .with_retry_after(*retry_after)
            }
            Rejection::TooManyConcurrent { message, retry_after } => {
                Self::new(Status::TOO_MANY_REQUESTS, "too_many_concurrent", message)
                    .with_retry_after(*retry_after)
            }
        }
    }
}

impl From<&Error> for ErrorResponse {
    /// The error's own message is for the log, except where the client needs it.
    fn from(error: &Error) -> Self {
        use StatusCode as Status;
        let server_error = |status, message: &str| Self::new(status, "server_error", message);
        match error.kind {
            ErrorKind::Config => server_error(
                Status::INTERNAL_SERVER_ERROR,
                &format!("The gateway is misconfigured: {error}"),
            ),
            ErrorKind::ResponseUnavailable => {
                Self::new(Status::INTERNAL_SERVER_ERROR, "response_unavailable", &error.message)
            }
            ErrorKind::Lookup => {
                server_error(Status::BAD_GATEWAY, "Key lookup failed, retry shortly")
            }
            ErrorKind::OriginUnreachable => {
                server_error(Status::BAD_GATEWAY, "The origin could not be reached")
            }
            ErrorKind::OriginFailed | ErrorKind::Stream => {
                server_error(Status::BAD_GATEWAY, "The connection to the origin failed")
            }
            ErrorKind::OriginTimeout => server_error(Status::GATEWAY_TIMEOUT, &error.message),
            ErrorKind::StreamTimeout => {
                server_error(Status::GATEWAY_TIMEOUT, "The origin's response timed out")
            }
            ErrorKind::StorageFull => Self::new(
                Status::SERVICE_UNAVAILABLE,
                "storage_full",
                "No capacity to record more writes for this caller until older records expire. \
                 Nothing was run",
            )
            .with_retry_after(MINUTE),
            ErrorKind::Rpc
            | ErrorKind::Storage
            | ErrorKind::Format
            | ErrorKind::ClaimLost
            | ErrorKind::InvalidEdit => {
                let message = "The gateway's storage could not be reached, retry shortly";
                server_error(Status::SERVICE_UNAVAILABLE, message).with_retry_after(SECOND)
            }
        }
    }
}
