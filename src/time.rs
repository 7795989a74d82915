//! Instants, durations and the calendar.

use std::ops::{Add, Range, Sub};
pub use std::time::Duration;

use chrono::{DateTime, Datelike, Months, NaiveDate, NaiveTime, SecondsFormat, Utc};
use serde::{Deserialize, Serialize};

pub const MILLISECOND: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_mins(1);
pub const HOUR: Duration = Duration::from_hours(1);
pub const DAY: Duration = Duration::from_hours(24);

/// An instant, in milliseconds since the Unix epoch. Its arithmetic saturates.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Timestamp(u64);

impl Timestamp {
    pub const EPOCH: Self = Self(0);
    /// Later than any real instant, and still exact as a JavaScript number.
    pub const NEVER: Self = Self(1 << 52);

    pub const fn from_millis(millis: u64) -> Self {
        Self(millis)
    }

    pub const fn as_millis(self) -> u64 {
        self.0
    }

    /// The latest multiple of `length` since the epoch that is not after this instant.
    pub fn round_down(self, length: Duration) -> Self {
        Self(self.0 - self.0 % to_millis(length).max(1))
    }

    pub fn parse_rfc3339(text: &str) -> Option<Self> {
        DateTime::parse_from_rfc3339(text).ok()?.timestamp_millis().try_into().ok().map(Self)
    }

    pub fn to_rfc3339(self) -> String {
        self.to_date_time().to_rfc3339_opts(SecondsFormat::Secs, true)
    }

    /// The UTC calendar month, such as `2027-03`.
    pub fn to_year_month(self) -> String {
        let date = self.to_date_time();
        format!("{:04}-{:02}", date.year(), date.month())
    }

    /// The month that contains this instant, if each month starts on `start_day`. A `start_day`
    /// past the end of a short month means that month's last day.
    pub fn get_month_bounds(self, start_day: u8) -> Range<Self> {
        let today = self.to_date_time().date_naive();
        let get_start = |date: Option<NaiveDate>| {
            let date = date.unwrap_or(today);
            let day = start_day.clamp(1, date.num_days_in_month());
            let midnight = date.with_day(day.into()).unwrap_or(date).and_time(NaiveTime::MIN);
            Self(midnight.and_utc().timestamp_millis().max(0) as u64)
        };
        let start = get_start(Some(today));
        if start <= self {
            start..get_start(today.checked_add_months(Months::new(1)))
        } else {
            get_start(today.checked_sub_months(Months::new(1)))..start
        }
    }

    fn to_date_time(self) -> DateTime<Utc> {
        DateTime::from_timestamp_millis(self.0 as i64).unwrap_or_default()
    }
}

pub fn to_millis(duration: Duration) -> u64 {
    let whole_seconds = duration.as_secs().saturating_mul(1000);
    whole_seconds.saturating_add(duration.subsec_millis().into())
}

/// Rounds up, so that a client that waits this long is never early.
pub fn to_whole_seconds(duration: Duration) -> u64 {
    to_millis(duration).div_ceil(1000)
}

impl Add<Duration> for Timestamp {
    type Output = Self;
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(to_millis(duration))).min(Self::NEVER)
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;
    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(to_millis(duration)))
    }
}

impl Sub for Timestamp {
    type Output = Duration;
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_timestamp(text: &str) -> Timestamp {
        Timestamp::parse_rfc3339(text).unwrap()
    }

    #[test]
    fn a_month_starts_at_midnight_on_its_clamped_start_day() {
        for (now, start_day, start, end) in [
            ("2028-02-01T00:00:00Z", 1, "2028-02-01", "2028-03-01"),
            ("2028-02-29T23:59:59.999Z", 1, "2028-02-01", "2028-03-01"),
            ("2027-12-31T12:00:00Z", 1, "2027-12-01", "2028-01-01"),
            ("2028-01-14T23:59:59Z", 15, "2027-12-15", "2028-01-15"),
            ("2027-02-27T12:00:00Z", 31, "2027-01-31", "2027-02-28"),
            ("2027-03-30T12:00:00Z", 31, "2027-02-28", "2027-03-31"),
        ] {
            let parse_date = |date| parse_timestamp(&format!("{date}T00:00:00Z"));
            let bounds = parse_timestamp(now).get_month_bounds(start_day);
            assert_eq!(bounds, parse_date(start)..parse_date(end), "{now}");
        }
    }

    #[test]
    fn the_first_instant_of_a_minute_belongs_to_that_minute() {
        assert_eq!(Timestamp(59_999).round_down(MINUTE), Timestamp(0));
        assert_eq!(Timestamp(60_000).round_down(MINUTE), Timestamp(60_000));
    }
}
