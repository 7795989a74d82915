//! One `setTimeout` for all the deadlines of a task.
//!
//! It is set for the earliest deadline so far, and stays set when that wait ends. If it then fires
//! before a later deadline, that one sets it again.

use std::task::Poll;

use wasm_bindgen::prelude::*;

use super::{
    clock,
    js::{self, JsResult},
};
use crate::time::{Timestamp, to_millis};

/// A task that has not run for this long past its timer has been abandoned.
const GRACE_MILLIS: f64 = 30_000.0;

pub struct Timer {
    /// The latest deadline that it has fired for.
    fired_for: Timestamp,
    /// The deadline that it is set for, and its handle.
    pending: Option<(Timestamp, JsValue)>,
    /// When its task should next run at the latest, by the isolate's uptime.
    expected_uptime: f64,
}

impl Timer {
    pub fn new(uptime: f64) -> Self {
        Self { fired_for: Timestamp::EPOCH, pending: None, expected_uptime: uptime }
    }

    pub fn now(&self) -> Timestamp {
        self.fired_for.max(clock::get_now())
    }

    /// Calls `set_timeout` with a delay in milliseconds, unless the timer fires by `deadline` anyway.
    pub fn poll_deadline(
        &mut self,
        deadline: Timestamp,
        set_timeout: impl FnOnce(f64) -> JsResult<JsValue>,
    ) -> Poll<()> {
        if deadline <= self.fired_for {
            return Poll::Ready(());
        }
        if self.pending.as_ref().is_none_or(|(pending_deadline, _)| deadline < *pending_deadline) {
            self.cancel();
            let delay_millis = to_millis(deadline - self.now()) as f64;
            let Ok(handle) = set_timeout(delay_millis) else { return Poll::Ready(()) };
            self.pending = Some((deadline, handle));
            self.expected_uptime = clock::get_uptime_millis() + delay_millis;
        }
        Poll::Pending
    }

    pub fn handle_expiry(&mut self) {
        if let Some((deadline, _)) = self.pending.take() {
            self.fired_for = deadline;
        }
    }

    pub fn cancel(&mut self) {
        if let Some((_, handle)) = self.pending.take() {
            let _ = js::clear_timeout(&handle);
        }
    }

    pub fn is_long_overdue(&self, uptime: f64) -> bool {
        uptime > self.expected_uptime + GRACE_MILLIS
    }
}
