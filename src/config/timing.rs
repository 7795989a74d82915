//! The validated `timing` table.

use super::{file, values::Seconds};
use crate::time::Duration;

#[derive(Clone, Copy)]
pub struct Timing {
    pub origin_timeout: Duration,
    pub claim_grace_period: Duration,
    pub duplicate_wait: Duration,
    pub upload_idle_timeout: Duration,
    pub busy_retry_after: Duration,
    pub lookup_timeout: Duration,
    pub identity_ttl: Duration,
    pub max_replay_identity_age: Duration,
    pub rejection_ttl: Duration,
}

impl Timing {
    pub(super) fn from_file(file: &file::Timing) -> Self {
        let with_default = |value: Option<Seconds>, default_seconds| {
            value.map_or(Duration::from_secs(default_seconds), |seconds| seconds.0)
        };
        Self {
            origin_timeout: with_default(file.origin_seconds, 100),
            claim_grace_period: with_default(file.claim_grace_seconds, 15),
            duplicate_wait: with_default(file.duplicate_wait_seconds, 25),
            upload_idle_timeout: with_default(file.upload_stall_seconds, 30),
            busy_retry_after: with_default(file.busy_retry_seconds, 5),
            lookup_timeout: with_default(file.look_up_seconds, 10),
            identity_ttl: with_default(file.identity_seconds, 60),
            max_replay_identity_age: with_default(file.replay_identity_seconds, 5),
            rejection_ttl: with_default(file.refusal_seconds, 5),
        }
    }

    /// How long a claim or a slot lasts unless it is renewed.
    pub fn claim_ttl(&self) -> Duration {
        self.origin_timeout + self.claim_grace_period
    }
}
