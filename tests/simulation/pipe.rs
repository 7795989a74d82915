//! Bytes, and pipes with no buffer: a write waits until the reader has taken all of its chunk.

use std::{fmt, rc::Rc};

use bawaba::{
    error::{ErrorKind, Result},
    platform::{ByteSink, ByteStream, Bytes},
};
use futures_channel::{mpsc, oneshot};
use futures_util::StreamExt;

#[derive(Clone, Default, PartialEq)]
pub struct Blob(pub Rc<[u8]>);

impl Blob {
    /// `length` bytes that depend on `label`, and in which a misplaced chunk shows.
    pub fn generate(label: u64, length: usize) -> Self {
        let mut bytes = vec![0; length];
        fastrand::Rng::with_seed(label).fill(&mut bytes);
        Self(bytes.into())
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} bytes", self.0.len())
    }
}

impl Bytes for Blob {
    fn from_slice(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }

    fn concat(chunks: &[Self]) -> Self {
        Self(chunks.iter().map(|chunk| &*chunk.0).collect::<Vec<_>>().concat().into())
    }

    fn byte_length(&self) -> u64 {
        self.0.len() as u64
    }

    fn to_vec(&self) -> Vec<u8> {
        self.0.to_vec()
    }
}

struct PendingWrite {
    chunk: Blob,
    offset: usize,
    completion: oneshot::Sender<()>,
}

/// It sends `None` at the body's end. Dropping it before that truncates the body.
pub struct PipeWriter(mpsc::UnboundedSender<Option<PendingWrite>>);

pub struct PipeReader {
    pub declared_length: Option<u64>,
    writes: mpsc::UnboundedReceiver<Option<PendingWrite>>,
    current_write: Option<PendingWrite>,
}

pub fn create_pipe(declared_length: Option<u64>) -> (PipeReader, PipeWriter) {
    let (sender, writes) = mpsc::unbounded();
    (PipeReader { declared_length, writes, current_write: None }, PipeWriter(sender))
}

impl ByteSink<Blob> for PipeWriter {
    async fn write(&mut self, chunk: Blob) -> Result<()> {
        let (completion, completed) = oneshot::channel();
        drop(self.0.unbounded_send(Some(PendingWrite { chunk, offset: 0, completion })));
        completed.await.map_err(|_| ErrorKind::Stream.with_message("the reader was dropped"))
    }

    fn close(self) {
        drop(self.0.unbounded_send(None));
    }

    fn abort(self) {}
}

impl ByteStream<Blob> for PipeReader {
    async fn read(&mut self, max_bytes: u64) -> Result<Option<Blob>> {
        let mut write = match self.current_write.take() {
            Some(write) => write,
            None => match self.writes.next().await {
                Some(Some(write)) => write,
                Some(None) => return Ok(None),
                None => return Err(ErrorKind::Stream.with_message("the body was truncated")),
            },
        };
        let unread = &write.chunk.0[write.offset..];
        let chunk = Blob::from_slice(&unread[..unread.len().min(max_bytes as usize)]);
        write.offset += chunk.0.len();
        if write.offset < write.chunk.0.len() {
            self.current_write = Some(write);
        } else {
            let _ = write.completion.send(());
        }
        Ok(Some(chunk))
    }

    fn cancel(self) {}
}
