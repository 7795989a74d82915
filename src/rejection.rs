//! Decisions against a request. Each becomes a 4xx response.

use crate::time::Duration;

#[derive(Clone, Debug, PartialEq)]
pub enum Rejection {
    BadRequest(String),
    /// `challenge` is the value of `WWW-Authenticate`.
    Unauthorized {
        message: String,
        challenge: String,
    },
    QuotaExceeded(String),
    Blocked,
    Forbidden(&'static str),
    NotFound(&'static str),
    MethodNotAllowed,
    UploadTimeout,
    OutcomeUnknown,
    Conflict(&'static str),
    PreconditionFailed,
    PayloadTooLarge {
        max_bytes: u64,
    },
    KeyReused,
    RateLimited {
        message: String,
        retry_after: Duration,
    },
    TooManyConcurrent {
        message: String,
        retry_after: Duration,
    },
}

impl Rejection {
    pub const UNKNOWN_PATH: Self = Self::NotFound("There is no API at this path");
}
