//! What both classes do when their alarm fails.

use crate::{error::Result, platform::ObjectRuntime, storage::CLEANUP_INTERVAL};

/// The runtime gives up on an alarm after a few failures. This keeps one coming, so that an object
/// is still cleaned once the cause has been fixed.
pub fn reschedule_on_error(runtime: &impl ObjectRuntime, result: Result<()>) -> Result<()> {
    if result.is_err() {
        runtime.set_alarm(runtime.now() + CLEANUP_INTERVAL)?;
    }
    result
}
