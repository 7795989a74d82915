//! A record, and each of its transitions.

use serde::{Deserialize, Serialize};

use super::{Fingerprint, RecordKey};
use crate::{
    http::{Headers, RequestId, StatusCode},
    time::{Duration, Timestamp},
};

/// A write that asks to claim its key, with the policy's settings for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClaimRequest {
    pub key: RecordKey,
    pub fingerprint: Fingerprint,
    pub compares_query: bool,
    pub is_at_most_once: bool,
    pub duplicate_wait: Duration,
    pub max_storage_bytes: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub key: RecordKey,
    pub fingerprint: Fingerprint,
    /// The request that made the claim. No other may settle it.
    pub owner: RequestId,
    pub expires_at: Timestamp,
    pub state: RecordState,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RecordState {
    Claimed {
        /// [`Timestamp::EPOCH`] once the owner has reported an unknown outcome.
        held_until: Timestamp,
        is_at_most_once: bool,
        /// What to replay if the owner is lost, once a 2xx response has begun.
        fallback: Option<StoredResponse>,
    },
    Completed(StoredResponse),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredResponse {
    pub status: u16,
    /// As `name:value` lines.
    pub headers: String,
    pub body: BodyStorage,
}

/// Where a response's body is stored.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum BodyStorage {
    /// In the record's own row.
    Inline,
    /// In rows of their own, numbered from 0.
    Parts { length: u64 },
    /// Nowhere, because it was too large or truncated.
    Omitted,
}

/// How a claim ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ClaimOutcome {
    Completed {
        response: StoredResponse,
        record_ttl: Duration,
    },
    /// Nothing took effect, or nothing may be stored, so the key may run again.
    Released,
    /// The write may have taken effect. The key may run again unless it is at most once.
    Unknown,
}

/// What a key's record allows now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RecordStatus<'a> {
    Free,
    Running {
        until: Timestamp,
    },
    /// The write may have taken effect, and must not run again.
    OutcomeUnknown,
    Completed(&'a StoredResponse),
}

impl StoredResponse {
    /// Keeps the headers that a replay gets.
    pub fn new(status: StatusCode, headers: &Headers, body: BodyStorage) -> Self {
        let mut headers = headers.clone();
        headers.remove(&["set-cookie", "content-length", "x-client-request-id"]);
        if body == BodyStorage::Omitted {
            headers.remove_if(|name| {
                let name = name.to_ascii_lowercase();
                let describes_body =
                    name.starts_with("content-") && name != "content-security-policy";
                describes_body || name.ends_with("digest") || name == "etag"
            });
        }
        Self { status: status.as_u16(), headers: headers.to_lines(), body }
    }
}

impl Record {
    pub fn new_claim(
        request: &ClaimRequest,
        owner: RequestId,
        held_until: Timestamp,
        expires_at: Timestamp,
    ) -> Self {
        let is_at_most_once = request.is_at_most_once;
        Self {
            key: request.key.clone(),
            fingerprint: request.fingerprint.clone(),
            owner,
            expires_at: expires_at.max(held_until),
            state: RecordState::Claimed { held_until, is_at_most_once, fallback: None },
        }
    }

    pub fn get_status(&self, now: Timestamp) -> RecordStatus<'_> {
        if now >= self.expires_at {
            return RecordStatus::Free;
        }
        match &self.state {
            RecordState::Claimed { held_until, .. } if now < *held_until => {
                RecordStatus::Running { until: *held_until }
            }
            RecordState::Completed(response)
            | RecordState::Claimed { fallback: Some(response), .. } => {
                RecordStatus::Completed(response)
            }
            RecordState::Claimed { is_at_most_once: true, .. } => RecordStatus::OutcomeUnknown,
            RecordState::Claimed { .. } => RecordStatus::Free,
        }
    }

    /// Extends an unsettled claim. Returns whether it was one.
    pub fn renew(&mut self, until: Timestamp, response: Option<StoredResponse>) -> bool {
        let RecordState::Claimed { held_until, fallback, .. } = &mut self.state else {
            return false;
        };
        if *held_until == Timestamp::EPOCH {
            return false;
        }
        *held_until = until;
        *fallback = response;
        self.expires_at = self.expires_at.max(until);
        true
    }

    /// Ends a claim whose write may have run. Returns whether the record must be kept.
    pub fn mark_outcome_unknown(&mut self) -> bool {
        let RecordState::Claimed { held_until, is_at_most_once, fallback } = &mut self.state else {
            return true;
        };
        (*held_until, *fallback) = (Timestamp::EPOCH, None);
        *is_at_most_once
    }
}
