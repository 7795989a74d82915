//! What the operator is told of each request. It has no field for a token, a body or a query.

use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Outcome {
    #[default]
    Forwarded,
    Replayed,
    Rejected,
    /// Forwarded or replayed only because of shadow mode.
    WouldReject,
    /// A read that was forwarded while an object was unreachable.
    Uncounted,
    Preflight,
    /// A request to `usage_path`.
    UsageReported,
    Failed,
}

impl Outcome {
    /// Operators' queries rely on these values.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Forwarded => "forwarded",
            Self::Replayed => "replayed",
            Self::Rejected => "refused",
            Self::WouldReject => "would_refuse",
            Self::Uncounted => "uncounted",
            Self::Preflight => "preflight",
            Self::UsageReported => "usage",
            Self::Failed => "failed",
        }
    }
}

/// A string that does not apply is empty.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Event<'a> {
    pub request_id: &'a str,
    pub store: &'a str,
    pub install: &'a str,
    pub method: &'a str,
    /// The policy's route that matched.
    pub rule: &'a str,
    pub outcome: &'static str,
    /// The budget or rule that rejected the request, or would have.
    pub budget: &'a str,
    /// The error code of the gateway's own response.
    pub code: &'static str,
    pub client_request_id: &'a str,
    pub status: u16,
    pub replay: bool,
    pub gateway_ms: u64,
    pub origin_ms: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<&'a str>,
}

impl Event<'_> {
    pub fn is_error(&self) -> bool {
        self.status >= 500 || self.error.is_some()
    }

    /// The columns from `blob1` in Analytics Engine. Operators' queries rely on the order.
    pub fn blobs(&self) -> [&str; 9] {
        [
            self.request_id,
            self.store,
            self.install,
            self.method,
            self.rule,
            self.outcome,
            self.budget,
            self.code,
            self.client_request_id,
        ]
    }

    /// The columns from `double1`.
    pub fn doubles(&self) -> [f64; 4] {
        let replay = u8::from(self.replay).into();
        [self.status.into(), self.gateway_ms as f64, self.origin_ms as f64, replay]
    }

    /// What Analytics Engine samples by, so that a busy store does not thin out a quiet one's
    /// events. It allows 96 bytes.
    pub fn index(&self) -> &str {
        self.store.get(..96).unwrap_or(self.store)
    }
}
