//! The `RateLimit` headers of a response.

use std::fmt::Write;

use super::{LimitDecision, WindowUsage};
use crate::{
    http::Headers,
    time::{Duration, Timestamp, to_whole_seconds},
};

pub const LIMIT_HEADERS: [&str; 6] = [
    "RateLimit-Policy",
    "RateLimit",
    "X-RateLimit-Limit",
    "X-RateLimit-Remaining",
    "X-RateLimit-Reset",
    "X-RateLimit-Shadow",
];

impl WindowUsage {
    /// The Worker's clock is not the object's, so this is kept within one window.
    pub fn get_seconds_to_reset(&self, now: Timestamp) -> u64 {
        to_whole_seconds(self.resets_at - now).min(self.window_seconds).max(1)
    }
}

/// Replaces the origin's limit headers, if the request reached a limit that `is_advertised`.
pub fn add_limit_headers(
    headers: &mut Headers,
    decision: &LimitDecision,
    is_advertised: impl Fn(&str) -> bool,
    now: Timestamp,
) {
    let [policy_header, state_header, limit_header, remaining_header, reset_header, shadow_header] =
        LIMIT_HEADERS;
    let usages = decision.usages.iter().filter(|usage| is_advertised(&usage.name));
    if let Some(tightest) = usages.clone().min_by_key(|usage| usage.remaining) {
        let (mut policies, mut states) = (String::with_capacity(96), String::with_capacity(128));
        for usage in usages {
            let WindowUsage { name, limit, remaining, window_seconds, .. } = usage;
            let comma = if policies.is_empty() { "" } else { ", " };
            let reset = usage.get_seconds_to_reset(now);
            let _ = write!(policies, "{comma}\"{name}\";q={limit};w={window_seconds}");
            // Draft 12 names the parameters `a` and `w`; deployed clients parse `r` and `t`.
            let _ =
                write!(states, "{comma}\"{name}\";a={remaining};w={reset};r={remaining};t={reset}");
        }
        let resets_at = Duration::from_millis(tightest.resets_at.as_millis());
        headers.remove(&LIMIT_HEADERS);
        headers.append(policy_header, policies);
        headers.append(state_header, states);
        headers.append(limit_header, tightest.limit);
        headers.append(remaining_header, tightest.remaining);
        headers.append(reset_header, to_whole_seconds(resets_at));
    }
    if let Some(name) = &decision.shadow_denial {
        headers.set(shadow_header, name);
    }
}
