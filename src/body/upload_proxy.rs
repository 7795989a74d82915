//! An upload that streams to the origin through the gateway.
//!
//! An origin may respond before the upload's end. The runtime would then drop the client's
//! connection without warning, since it strips `Connection: close`, and fail the next request on it.

use std::{cell::Cell, pin::pin, rc::Rc};

use futures_channel::oneshot;

use super::{BodyReader, BodyWriter, DRAIN_TIMEOUT};
use crate::{
    error::Result,
    platform::{Body, WorkerRuntime},
    time::Duration,
};

/// The runtime skips this much of an unread upload by itself.
const MAX_SKIPPED_BYTES: u64 = 64 << 10;

/// How long an origin that has rejected an upload may take over its next chunk.
const REJECTED_WRITE_TIMEOUT: Duration = Duration::from_millis(250);

pub struct UploadProxy {
    is_rejected: Rc<Cell<bool>>,
    /// Cancelled at the upload's end.
    completion: oneshot::Receiver<()>,
}

impl UploadProxy {
    /// A body of unknown length is left to the runtime. If it were truncated in the gateway,
    /// workerd would end it with a last chunk, and the origin would take it for complete.
    pub fn is_needed(declared_length: Option<u64>) -> bool {
        declared_length.is_some_and(|length| length > MAX_SKIPPED_BYTES)
    }

    /// Returns the body to send to the origin.
    pub fn start<R: WorkerRuntime>(
        runtime: &R,
        mut reader: BodyReader<R>,
        write_timeout: Duration,
    ) -> Result<(Body<R>, Self)> {
        let (body, mut writer) =
            BodyWriter::create(runtime, reader.declared_length, write_timeout)?;
        let (sender, completion) = oneshot::channel();
        let proxy = Self { is_rejected: Rc::default(), completion };
        let (task_runtime, is_rejected) = (runtime.clone(), proxy.is_rejected.clone());
        runtime.spawn(async move {
            let is_complete =
                copy_body(&task_runtime, &mut reader, &mut writer, &is_rejected).await;
            reader.drain(&task_runtime).await;
            writer.finish(is_complete);
            drop(sender);
        });
        Ok((body, proxy))
    }

    /// An origin that has accepted the upload keeps its full timeout for each chunk. Returns
    /// whether the upload is still in progress.
    pub fn handle_response(&mut self, is_accepted: bool) -> bool {
        self.is_rejected.set(!is_accepted);
        self.completion.try_recv().is_ok()
    }

    /// Waits for the upload's end, as [`BodyReader::drain`] does.
    pub async fn drain(self, runtime: &impl WorkerRuntime) {
        runtime.with_timeout(DRAIN_TIMEOUT, self.completion).await;
    }
}

/// Returns whether the whole body was copied.
async fn copy_body<R: WorkerRuntime>(
    runtime: &R,
    reader: &mut BodyReader<R>,
    writer: &mut BodyWriter<R>,
    is_rejected: &Cell<bool>,
) -> bool {
    loop {
        // The client may pause for any time. The timeout only keeps a timer pending.
        let chunk = match runtime.with_timeout(crate::time::MINUTE, reader.read_chunk()).await {
            None => continue,
            Some(Ok(Some(chunk))) => chunk,
            Some(end) => return end.is_ok(),
        };
        let mut write = pin!(writer.write(chunk));
        loop {
            match runtime.with_timeout(REJECTED_WRITE_TIMEOUT, &mut write).await {
                Some(Ok(())) => break,
                None if !is_rejected.get() => {}
                _ => return false,
            }
        }
    }
}
