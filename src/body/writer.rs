//! A body that the gateway writes itself, as fast as its receiver takes it.

use crate::{
    error::{ErrorKind, Result},
    platform::{Body, ByteSink, WorkerRuntime},
    time::Duration,
};

pub struct BodyWriter<R: WorkerRuntime> {
    runtime: R,
    sink: R::Sink,
    write_timeout: Duration,
}

impl<R: WorkerRuntime> BodyWriter<R> {
    /// Returns the body to send, and the writer that fills it. The receiver may take up to
    /// `write_timeout` over each chunk.
    pub fn create(
        runtime: &R,
        length: Option<u64>,
        write_timeout: Duration,
    ) -> Result<(Body<R>, Self)> {
        let (stream, sink) = runtime.create_pipe(length)?;
        Ok((Body::Stream(stream), Self { runtime: runtime.clone(), sink, write_timeout }))
    }

    pub async fn write(&mut self, chunk: R::Bytes) -> Result<()> {
        let timeout = self.write_timeout;
        self.runtime.with_timeout(timeout, self.sink.write(chunk)).await.unwrap_or_else(|| {
            let message = format!("body write timed out after {} ms", timeout.as_millis());
            Err(ErrorKind::StreamTimeout.with_message(message))
        })
    }

    /// Unless `is_complete`, the receiver sees a truncated body, provided that a request's body has
    /// a length.
    pub fn finish(self, is_complete: bool) {
        if is_complete { self.sink.close() } else { self.sink.abort() }
    }
}
