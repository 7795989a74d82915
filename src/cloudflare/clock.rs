//! The time, read once for each poll of a task. On Cloudflare it does not advance during one anyway.

use std::cell::Cell;

use super::js;
use crate::time::Timestamp;

thread_local! {
    static NOW: Cell<Option<Timestamp>> = const { Cell::new(None) };
    static UPTIME_MILLIS: Cell<Option<f64>> = const { Cell::new(None) };
}

pub fn get_now() -> Timestamp {
    let now = NOW.get().unwrap_or_else(|| Timestamp::from_millis(js_sys::Date::now() as u64));
    NOW.set(Some(now));
    now
}

pub fn get_uptime_millis() -> f64 {
    let uptime = UPTIME_MILLIS.get().unwrap_or_else(js::get_uptime_millis);
    UPTIME_MILLIS.set(Some(uptime));
    uptime
}

/// For when control returns to the runtime.
pub fn clear_cached_time() {
    NOW.take();
    UPTIME_MILLIS.take();
}
