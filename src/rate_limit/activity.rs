//! A store's recent traffic, for the operator.
//!
//! These types are stored. Changing one needs a new version in `storage::versions`.

use std::{collections::VecDeque, rc::Rc};

use serde::{Deserialize, Serialize};

use crate::{
    identity::CallerName,
    time::{DAY, Duration, HOUR, MINUTE, Timestamp},
};

const MAX_RECENT_CALLERS: usize = 20;
const MAX_REJECTION_COUNTS: usize = 100;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    /// The last hour, oldest first. A minute without requests is omitted.
    pub minutes: VecDeque<TrafficBucket>,
    /// The last day, likewise.
    pub hours: VecDeque<TrafficBucket>,
    /// The callers of the last hour, each with the time of its last request, latest first.
    pub recent_callers: VecDeque<(CallerName, Timestamp)>,
    /// Latest first. It is apart from `recent_callers`, so admitted callers cannot displace these.
    pub rejections: VecDeque<RejectionCount>,
    pub last_seen_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TrafficBucket {
    pub starts_at: Timestamp,
    pub admitted: u64,
    pub rejected: u64,
}

/// How often one rule rejected one caller. It expires a day after the last time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RejectionCount {
    pub caller: CallerName,
    pub rule: Rc<str>,
    pub count: u64,
    pub first_at: Timestamp,
    pub last_at: Timestamp,
}

impl Activity {
    pub fn add_admitted(&mut self, caller: &CallerName, count: u64, now: Timestamp) {
        self.add_traffic(caller, count, 0, now);
    }

    pub fn add_rejected(
        &mut self,
        caller: &CallerName,
        rule: &Rc<str>,
        count: u64,
        now: Timestamp,
    ) {
        self.add_traffic(caller, 0, count, now);
        let index =
            self.rejections.iter().position(|entry| entry.caller == *caller && entry.rule == *rule);
        let earlier = index.and_then(|index| self.rejections.remove(index));
        self.rejections.push_front(RejectionCount {
            caller: caller.clone(),
            rule: rule.clone(),
            count: count + earlier.as_ref().map_or(0, |earlier| earlier.count),
            first_at: earlier.map_or(now, |earlier| earlier.first_at),
            last_at: now,
        });
        self.rejections.truncate(MAX_REJECTION_COUNTS);
    }

    fn add_traffic(&mut self, caller: &CallerName, admitted: u64, rejected: u64, now: Timestamp) {
        self.add_to_history(TrafficBucket { starts_at: now, admitted, rejected });
        self.recent_callers.retain(|(name, _)| name != caller);
        self.recent_callers.push_front((caller.clone(), now));
        self.recent_callers.truncate(MAX_RECENT_CALLERS);
    }

    pub fn add_to_history(&mut self, traffic: TrafficBucket) {
        let now = traffic.starts_at;
        if self.minutes.back().is_none_or(|minute| now >= minute.starts_at + MINUTE) {
            self.prune(now);
        }
        add_to_buckets(&mut self.minutes, MINUTE, traffic);
        add_to_buckets(&mut self.hours, HOUR, traffic);
        self.last_seen_at = Some(now);
    }

    pub fn prune(&mut self, now: Timestamp) {
        self.minutes.retain(|minute| now < minute.starts_at + HOUR);
        self.hours.retain(|hour| now < hour.starts_at + DAY);
        self.recent_callers.retain(|(_, seen_at)| now < *seen_at + HOUR);
        self.rejections.retain(|entry| now < entry.last_at + DAY);
    }

    /// When nothing but `last_seen_at` is left.
    pub fn expires_at(&self) -> Timestamp {
        self.last_seen_at.map_or(Timestamp::EPOCH, |seen_at| seen_at + DAY)
    }
}

fn add_to_buckets(buckets: &mut VecDeque<TrafficBucket>, length: Duration, traffic: TrafficBucket) {
    let starts_at = traffic.starts_at.round_down(length);
    match buckets.back_mut() {
        Some(latest) if latest.starts_at >= starts_at => {
            latest.admitted += traffic.admitted;
            latest.rejected += traffic.rejected;
        }
        _ => buckets.push_back(TrafficBucket { starts_at, ..traffic }),
    }
}
