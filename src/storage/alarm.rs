//! An object's one alarm.

use serde::{Deserialize, Serialize};

use crate::{
    error::Result,
    platform::ObjectRuntime,
    time::{Duration, HOUR, Timestamp},
};

/// An alarm is billed like a row and a call, so an object cleans up no more often than this.
pub const CLEANUP_INTERVAL: Duration = HOUR;

/// When the alarm is set for. It is stored with the state, because asking the runtime is a wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AlarmSchedule(pub Option<Timestamp>);

impl AlarmSchedule {
    /// Sets the alarm for `due_at`, unless it will fire by `tolerance` after that anyway.
    pub fn schedule_alarm(
        &mut self,
        runtime: &impl ObjectRuntime,
        due_at: Timestamp,
        tolerance: Duration,
    ) -> Result<()> {
        let now = runtime.now();
        let due_at = due_at.max(now);
        // An alarm that is long overdue has run out of retries.
        let is_covered =
            self.0.is_some_and(|at| at <= due_at + tolerance && now <= at + CLEANUP_INTERVAL);
        if due_at < Timestamp::NEVER && !is_covered {
            runtime.set_alarm(due_at)?;
            self.0 = Some(due_at);
        }
        Ok(())
    }
}
