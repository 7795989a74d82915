//! The billing periods of January and February 2027, in which every scenario runs.

use std::ops::Range;

use crate::clock::{DAY, Millis};

/// A window of 30 days, which is aligned to the epoch, starts then too.
pub const FEBRUARY_START: Millis = 1_801_440_000_000;

/// The names that the usage export gives to the periods of [`list_billing_periods`].
pub const PERIOD_NAMES: [&str; 2] = ["2027-01", "2027-02"];

/// The periods that start in January and in February, which has no day after the 28th.
pub fn list_billing_periods(billing_day: u64) -> [Range<Millis>; 2] {
    let january = FEBRUARY_START - 31 * DAY + (billing_day - 1) * DAY;
    let february = FEBRUARY_START + (billing_day.min(28) - 1) * DAY;
    let march = FEBRUARY_START + 28 * DAY + (billing_day - 1) * DAY;
    [january..february, february..march]
}

pub fn get_billing_period(billing_day: u64, at: Millis) -> Range<Millis> {
    let period = list_billing_periods(billing_day).into_iter().find(|period| period.contains(&at));
    period.unwrap_or_else(|| panic!("{at} is in no listed period of billing_day {billing_day}"))
}
