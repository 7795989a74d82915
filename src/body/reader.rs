//! Reads a body in chunks, into a buffer that grows only as fast as the sender fills it.

use super::{
    ChunkBuffer, DRAIN_TIMEOUT, MAX_INLINE_BYTES, MIN_BUFFER_BYTES, MemoryAccount,
    MemoryReservation, Pool,
};
use crate::{
    error::{ErrorKind, Result},
    platform::{Body, ByteStream, Bytes, WorkerRuntime},
    time::Duration,
};

const INITIAL_READ_BYTES: u64 = 16 << 10;
const MAX_READ_BYTES: u64 = MAX_INLINE_BYTES;

pub struct BodyReader<R: WorkerRuntime> {
    /// `None` once the body has ended or failed.
    stream: Option<R::Stream>,
    /// From `Content-Length`. It sizes the reads, but only the stream says where the body ends.
    pub declared_length: Option<u64>,
    pub bytes_read: u64,
    next_read_bytes: u64,
    reservation: MemoryReservation,
}

impl<R: WorkerRuntime> BodyReader<R> {
    /// The runtime provides every body that has bytes as a stream.
    pub fn new(body: Body<R>, declared_length: Option<u64>, memory: &MemoryAccount) -> Self {
        Self {
            stream: if let Body::Stream(stream) = body { Some(stream) } else { None },
            declared_length,
            bytes_read: 0,
            next_read_bytes: if declared_length.is_some() {
                INITIAL_READ_BYTES
            } else {
                MIN_BUFFER_BYTES
            },
            reservation: memory.create_reservation(Pool::Buffers),
        }
    }

    /// For a sender that is trusted to deliver the length that it declared.
    pub fn with_large_first_read(mut self) -> Self {
        if self.declared_length.is_some() {
            self.next_read_bytes = MAX_READ_BYTES;
        }
        self
    }

    pub fn has_ended(&self) -> bool {
        self.stream.is_none()
    }

    /// The body's length, as far as it is known.
    pub fn min_length(&self) -> u64 {
        self.bytes_read.max(self.declared_length.unwrap_or(0))
    }

    /// Whatever arrives next, or `None` at the end. Dropping the future loses no data.
    pub async fn read_chunk(&mut self) -> Result<Option<R::Bytes>> {
        let Some(stream) = &mut self.stream else { return Ok(None) };
        let remaining = self.declared_length.and_then(|length| length.checked_sub(self.bytes_read));
        let preferred_bytes = self.next_read_bytes.min(remaining.unwrap_or(u64::MAX)).max(1);
        let result = stream.read(self.reservation.reserve_buffer(preferred_bytes)).await;
        if let Ok(Some(chunk)) = &result {
            let length = chunk.byte_length();
            self.bytes_read += length;
            self.next_read_bytes = (4 * length).clamp(MIN_BUFFER_BYTES, MAX_READ_BYTES);
        } else {
            self.stream = None;
            self.reservation.try_resize(0);
        }
        result
    }

    pub async fn read_chunk_within(
        &mut self,
        runtime: &R,
        timeout: Duration,
    ) -> Result<Option<R::Bytes>> {
        runtime.with_timeout(timeout, self.read_chunk()).await.unwrap_or_else(|| {
            let message = format!("body read timed out after {} ms", timeout.as_millis());
            Err(ErrorKind::StreamTimeout.with_message(message))
        })
    }

    /// For a body that the gateway itself must parse. `None` if it is longer than `max_bytes`.
    pub async fn read_to_end(&mut self, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        let mut buffer = ChunkBuffer::default();
        let mut reservation = self.reservation.account().create_reservation(Pool::Lookups);
        while let Some(chunk) = self.read_chunk().await? {
            if self.bytes_read > max_bytes {
                return Ok(None);
            }
            // A body of the usual size needs no reservation, so large ones cannot fail it.
            if !reservation.try_resize(self.bytes_read.saturating_sub(INITIAL_READ_BYTES)) {
                self.cancel();
                let message =
                    format!("the isolate has no memory for {} bytes of a body", self.bytes_read);
                return Err(ErrorKind::Stream.with_message(message));
            }
            buffer.push(chunk);
        }
        Ok(Some(buffer.take_bytes().to_vec()))
    }

    /// Reads and drops the rest of a request's body, for up to [`DRAIN_TIMEOUT`].
    pub async fn drain(&mut self, runtime: &R) {
        if !self.has_ended() {
            let read_all = async { while let Ok(Some(_)) = self.read_chunk().await {} };
            Box::pin(runtime.with_timeout(DRAIN_TIMEOUT, read_all)).await;
        }
    }

    pub fn cancel(&mut self) {
        if let Some(stream) = self.stream.take() {
            stream.cancel();
        }
    }
}
