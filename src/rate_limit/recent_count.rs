//! A lower bound on the number of events in the last second.

use crate::time::{Duration, Timestamp};

const BUCKET_LENGTH: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RecentCount {
    bucket_start: Timestamp,
    current: u64,
    previous: u64,
}

impl RecentCount {
    pub fn add(&mut self, count: u64, now: Timestamp) {
        *self = self.advance(now);
        self.current += count;
    }

    pub fn get(&self, now: Timestamp) -> u64 {
        let advanced = self.advance(now);
        advanced.current + advanced.previous
    }

    fn advance(self, now: Timestamp) -> Self {
        let bucket_start = now.round_down(BUCKET_LENGTH);
        if bucket_start == self.bucket_start {
            return self;
        }
        let is_adjacent = bucket_start == self.bucket_start + BUCKET_LENGTH;
        Self { bucket_start, current: 0, previous: if is_adjacent { self.current } else { 0 } }
    }
}
