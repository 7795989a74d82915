//! A bucket that refills continuously.
//!
//! It is stored. Changing it needs a new version in `storage::versions`.

use serde::{Deserialize, Serialize};

use super::Window;
use crate::time::{Duration, Timestamp, to_millis};

/// Absorbs the rounding of a token bucket's refills.
const TOKEN_EPSILON: f64 = 1e-6;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TokenBucket {
    /// The tokens taken and not yet refilled. Raising the capacity thus applies immediately.
    deficit: f64,
    updated_at: Timestamp,
    pub(super) full_at: Timestamp,
    #[serde(skip)]
    millis_per_token: f64,
}

impl TokenBucket {
    pub(super) fn used(&self) -> u64 {
        (self.deficit - TOKEN_EPSILON).ceil().max(0.0) as u64
    }

    pub(super) fn refill(&mut self, window: Window, tokens_per_window: u64, now: Timestamp) {
        let window_millis = to_millis(window.nominal_length()) as f64;
        self.millis_per_token = window_millis / tokens_per_window.max(1) as f64;
        let elapsed_millis = to_millis(now - self.updated_at) as f64;
        self.updated_at = self.updated_at.max(now);
        self.add_deficit(-elapsed_millis / self.millis_per_token);
    }

    pub(super) fn add_deficit(&mut self, tokens: f64) {
        self.deficit = (self.deficit + tokens).max(0.0);
        self.full_at = self.get_refill_time(0.0);
    }

    pub(super) fn get_refill_time(&self, max_deficit: f64) -> Timestamp {
        let missing_tokens = (self.deficit - max_deficit - TOKEN_EPSILON).max(0.0);
        let millis = (missing_tokens * self.millis_per_token).ceil();
        self.updated_at + Duration::from_millis(millis as u64)
    }
}
