//! Failures. A decision against a request is a [`Rejection`](crate::rejection::Rejection) instead.

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with a message for the operator's log that holds no token, body or query.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// The Worker's variables are invalid.
    Config,
    /// The caller's identity could not be established either way.
    Lookup,
    /// The request provably never left the gateway.
    OriginUnreachable,
    /// The connection to the origin failed, possibly after the request was sent.
    OriginFailed,
    OriginTimeout,
    /// A body ended prematurely, or its receiver is gone.
    Stream,
    StreamTimeout,
    /// A record has no body to replay.
    ResponseUnavailable,
    Storage,
    StorageFull,
    /// The claim has expired and been replaced, or has been deleted.
    ClaimLost,
    /// An object refused an operator's edit, and changed nothing.
    InvalidEdit,
    /// A message or stored data has an unknown version, or is malformed.
    Format,
    /// A call to an object failed or timed out. It may have run.
    #[serde(other)]
    Rpc,
}

impl ErrorKind {
    pub fn with_message(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into() }
    }
}

impl Error {
    /// Whether the same call to an object may succeed later. `Format` is included because a deploy
    /// ends with one version on both sides.
    pub fn is_retryable(&self) -> bool {
        matches!(self.kind, ErrorKind::Rpc | ErrorKind::Storage | ErrorKind::Format)
    }

    /// Prefixes the message with the operation that failed.
    pub fn context(self, operation: &str) -> Self {
        self.kind.with_message(format!("{operation}: {}", self.message))
    }

    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }
}
