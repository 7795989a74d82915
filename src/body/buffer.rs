//! A queue of chunks.

use std::collections::VecDeque;

use super::MIN_BUFFER_BYTES;
use crate::platform::Bytes;

/// Small chunks are merged, so that a body that arrives byte by byte costs no more than its length.
pub struct ChunkBuffer<B> {
    chunks: VecDeque<B>,
    byte_length: u64,
}

impl<B> Default for ChunkBuffer<B> {
    fn default() -> Self {
        Self { chunks: VecDeque::new(), byte_length: 0 }
    }
}

impl<B: Bytes> ChunkBuffer<B> {
    pub fn byte_length(&self) -> u64 {
        self.byte_length
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub fn push(&mut self, chunk: B) {
        let length = chunk.byte_length();
        self.byte_length += length;
        match self.chunks.back_mut() {
            Some(last) if last.byte_length() + length <= MIN_BUFFER_BYTES => {
                *last = B::concat(&[last.clone(), chunk]);
            }
            _ => self.chunks.push_back(chunk),
        }
    }

    pub fn pop(&mut self) -> Option<B> {
        let chunk = self.chunks.pop_front()?;
        self.byte_length -= chunk.byte_length();
        Some(chunk)
    }

    pub fn as_chunks(&mut self) -> &[B] {
        self.chunks.make_contiguous()
    }

    /// Empties the buffer into one chunk.
    pub fn take_bytes(&mut self) -> B {
        B::concat(std::mem::take(self).as_chunks())
    }
}
