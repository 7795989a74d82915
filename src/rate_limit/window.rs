//! Fixed windows.

use std::{fmt, ops::Range};

use serde::{Deserialize, Serialize};

use crate::time::{Duration, Timestamp};

const UNITS: [(&str, char, u32); 4] =
    [("day", 'd', 86_400), ("hour", 'h', 3600), ("minute", 'm', 60), ("second", 's', 1)];

const MAX_WINDOW_SECONDS: u32 = 366 * 86_400;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Window {
    /// Aligned to the Unix epoch.
    Seconds(u32),
    /// Starts at midnight UTC on this day of each month.
    Month(u8),
}

impl Window {
    pub const MINUTE: Self = Self::Seconds(60);

    pub fn parse(text: &str) -> Result<Self, String> {
        let name = text.trim().to_ascii_lowercase();
        if name == "month" {
            return Ok(Self::Month(1));
        }
        let seconds = UNITS.iter().find_map(|(unit, suffix, seconds)| {
            let count = if name == *unit { 1 } else { name.strip_suffix(*suffix)?.parse().ok()? };
            seconds.checked_mul(count)
        });
        match seconds {
            Some(seconds @ 1..=MAX_WINDOW_SECONDS) => Ok(Self::Seconds(seconds)),
            _ => Err(format!(
                "{text:?} must be `second`, `minute`, `hour`, `day`, `month`, or a multiple of up \
                 to 366 days such as `10s`, `15m` or `6h`"
            )),
        }
    }

    /// The window that contains `now`.
    pub fn get_bounds(self, now: Timestamp) -> Range<Timestamp> {
        match self {
            Self::Seconds(_) => {
                let start = now.round_down(self.nominal_length());
                start..start + self.nominal_length()
            }
            Self::Month(start_day) => now.get_month_bounds(start_day),
        }
    }

    /// A month counts as 30 days.
    pub fn nominal_length(self) -> Duration {
        match self {
            Self::Seconds(seconds) => Duration::from_secs(seconds.into()),
            Self::Month(_) => Duration::from_hours(30 * 24),
        }
    }

    pub fn is_month(self) -> bool {
        matches!(self, Self::Month(_))
    }

    pub fn with_billing_day(self, billing_day: u8) -> Self {
        if self.is_month() { Self::Month(billing_day) } else { self }
    }
}

impl fmt::Display for Window {
    /// The inverse of [`Window::parse`].
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self::Seconds(seconds) = *self else { return formatter.write_str("month") };
        match UNITS.iter().find(|(.., unit_seconds)| seconds % unit_seconds == 0) {
            Some((unit, _, unit_seconds)) if seconds == *unit_seconds => formatter.write_str(unit),
            Some((_, suffix, unit_seconds)) => {
                write!(formatter, "{}{suffix}", seconds / unit_seconds)
            }
            None => Ok(()),
        }
    }
}
