//! The part of a response that the origin has sent and the client has not yet taken.
//!
//! What has been recorded leaves memory, and a slow client reads it back from storage. Recording
//! therefore runs at the origin's speed, and holds no more memory for a slow client.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    task::{Poll, Waker},
};

use super::{recorder::StoredPart, stored_body::PartPosition};
use crate::{body::ChunkBuffer, platform::Bytes};

/// Its producer and its consumer run in one task.
pub struct Spool<B> {
    state: RefCell<State<B>>,
    waker: Cell<Option<Waker>>,
}

struct State<B> {
    /// The stored parts that the client has yet to take: from a position, up to an index.
    stored: Option<(PartPosition, u32)>,
    /// What follows those.
    chunks: ChunkBuffer<B>,
    /// Set once the producer has finished: whether the body is complete.
    is_complete: Option<bool>,
    is_abandoned: bool,
}

pub enum Segment<B> {
    InMemory(B),
    Stored(PartPosition),
    End { is_complete: bool },
}

impl<B: Bytes> Spool<B> {
    pub fn new() -> Self {
        let state = State {
            stored: None,
            chunks: ChunkBuffer::default(),
            is_complete: None,
            is_abandoned: false,
        };
        Self { state: RefCell::new(state), waker: Cell::default() }
    }

    pub fn push(&self, chunk: B) {
        self.update(|state| {
            if !state.is_abandoned {
                state.chunks.push(chunk);
            }
        });
    }

    /// `part` ends with the last chunk that was pushed.
    pub fn replace_with_stored(&self, part: StoredPart) {
        self.update(|state| {
            let unsent_length = std::mem::take(&mut state.chunks).byte_length();
            if unsent_length > 0 {
                let first_unsent =
                    PartPosition { index: part.index, offset: part.length - unsent_length };
                let position = state.stored.map_or(first_unsent, |(position, _)| position);
                state.stored = Some((position, part.index + 1));
            }
        });
    }

    pub fn finish(&self, is_complete: bool) {
        self.update(|state| state.is_complete = Some(is_complete));
    }

    /// For when the client is gone.
    pub fn abandon(&self) {
        self.update(|state| {
            (state.is_abandoned, state.stored, state.chunks) = (true, None, ChunkBuffer::default());
        });
    }

    /// After a [`Segment::Stored`], the consumer must call [`Self::advance_stored`].
    pub async fn take_segment(&self) -> Segment<B> {
        let segment = self.wait_for(|state| match state.stored {
            Some((position, _)) => Some(Segment::Stored(position)),
            None => (state.chunks.pop().map(Segment::InMemory))
                .or(state.is_complete.map(|is_complete| Segment::End { is_complete })),
        });
        let segment = segment.await;
        self.update(|_| {});
        segment
    }

    pub fn advance_stored(&self, position: PartPosition) {
        self.update(|state| {
            let end_index = state.stored.map(|(_, end_index)| end_index);
            state.stored = end_index.filter(|end| position.index < *end).map(|end| (position, end));
        });
    }

    pub async fn wait_until_empty(&self) {
        self.wait_for(|state| state.chunks.is_empty().then_some(())).await;
    }

    pub async fn wait_until_finished(&self) {
        self.wait_for(|state| state.is_complete).await;
    }

    pub async fn wait_until_abandoned(&self) {
        self.wait_for(|state| state.is_abandoned.then_some(())).await;
    }

    fn update(&self, change: impl FnOnce(&mut State<B>)) {
        change(&mut self.state.borrow_mut());
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    fn wait_for<T>(&self, select: impl Fn(&mut State<B>) -> Option<T>) -> impl Future<Output = T> {
        poll_fn(move |context| {
            let selected = select(&mut self.state.borrow_mut());
            if selected.is_none() {
                self.waker.set(Some(context.waker().clone()));
            }
            selected.map_or(Poll::Pending, Poll::Ready)
        })
    }
}
