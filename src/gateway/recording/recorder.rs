//! Stores a response as it arrives, and settles its claim.

use std::{pin::pin, rc::Rc};

use futures_util::future::{LocalBoxFuture, join, maybe_done};

use super::{claim_guard::ClaimGuard, stored_body::RecordLocation};
use crate::{
    body::{
        ChunkBuffer, MAX_INLINE_BYTES, MIN_BUFFER_BYTES, MemoryAccount, MemoryReservation, Pool,
    },
    config::Config,
    durable_objects::{messages::RenewClaim, rpc},
    gateway::{RequestContext, RequestLog},
    http::{Headers, StatusCode},
    idempotency::{
        BodyStorage, ClaimOutcome, ResponseClass, StoredResponse, classify_response,
        has_unstored_code,
    },
    platform::{Bytes, Response, WorkerRuntime},
    time::{Duration, SECOND},
};

/// A part is stored once it has this size. With the chunk that completes it, it has up to 512 KiB.
const PART_BYTES: u64 = 384 << 10;

/// How long the release of a key waits for the release of its slots.
const SLOT_RELEASE_WAIT: Duration = SECOND;

pub struct ResponseRecorder<R: WorkerRuntime> {
    log: RequestLog<R>,
    config: Rc<Config>,
    /// `None` once it is settled.
    claim: Option<ClaimGuard<R>>,
    pub record: RecordLocation,
    class: ResponseClass,
    status: StatusCode,
    headers: Headers,
    /// For a 403: false if a fresh lookup rejects the caller.
    caller_check: Option<LocalBoxFuture<'static, bool>>,
    part: ChunkBuffer<R::Bytes>,
    part_count: u32,
    body_length: u64,
    reservation: MemoryReservation,
}

/// A part that has just become readable from storage.
pub struct StoredPart {
    pub index: u32,
    pub length: u64,
}

impl<R: WorkerRuntime> ResponseRecorder<R> {
    pub fn new(
        context: &RequestContext<R>,
        claim: ClaimGuard<R>,
        response: &Response<R>,
        caller_check: Option<LocalBoxFuture<'static, bool>>,
        memory: &MemoryAccount,
    ) -> Self {
        Self {
            log: context.log.clone(),
            config: context.config.clone(),
            record: claim.record.clone(),
            claim: Some(claim),
            class: classify_response(
                &context.policy().idempotency,
                response.status,
                &response.headers,
            ),
            status: response.status,
            headers: response.headers.clone(),
            caller_check,
            part: ChunkBuffer::default(),
            part_count: 0,
            body_length: 0,
            reservation: memory.create_reservation(Pool::Buffers),
        }
    }

    pub fn is_settled(&self) -> bool {
        self.claim.is_none()
    }

    /// Whether what is appended will be stored.
    pub fn is_storing(&self) -> bool {
        !self.is_settled() && matches!(self.class, ResponseClass::Success | ResponseClass::Storable)
    }

    /// Returns a function that extends the claim. From its first call on, a 2xx does not run again
    /// even if this request is lost.
    pub fn create_renewal(&self) -> impl AsyncFn(Duration) + use<R> {
        let (log, RecordLocation { object, claim }) = (self.log.clone(), self.record.clone());
        let fallback = (self.class == ResponseClass::Success)
            .then(|| self.to_stored_response(BodyStorage::Omitted));
        async move |ttl| {
            let request = RenewClaim { claim: claim.clone(), ttl, fallback: fallback.clone() };
            if let Err(error) = rpc::call_with_retry(log.runtime(), &object, &request, None).await {
                log.add_error(&error.context("the claim could not be renewed"));
            }
        }
    }

    /// Adds to the body, and stores a part if one is full or memory is short.
    pub async fn append(&mut self, chunk: R::Bytes) -> Option<StoredPart> {
        if !self.is_storing() {
            return None;
        }
        self.body_length += chunk.byte_length();
        let min_length = self.body_length.max(self.headers.content_length().unwrap_or(0));
        if min_length > self.config.policy.sizes.response_bytes {
            Box::pin(self.omit_body()).await;
            return None;
        }
        self.part.push(chunk);
        let length = self.part.byte_length();
        // Storing a part copies it once.
        let is_reserved = length <= MIN_BUFFER_BYTES || self.reservation.try_resize(2 * length);
        if is_reserved && length < PART_BYTES { None } else { Box::pin(self.store_part()).await }
    }

    /// Adds the whole of a body that is at most [`MAX_INLINE_BYTES`] long.
    pub fn set_body(&mut self, body: R::Bytes) {
        self.body_length = body.byte_length();
        self.part.push(body);
    }

    /// Stores the rest of a complete body, unless it fits in the record's own row.
    pub async fn store_last_part(&mut self) -> Option<StoredPart> {
        let is_inline = self.part_count == 0 && self.body_length <= MAX_INLINE_BYTES;
        if !self.is_storing() || is_inline || self.part.is_empty() {
            None
        } else {
            self.store_part().await
        }
    }

    async fn store_part(&mut self) -> Option<StoredPart> {
        let (index, length) = (self.part_count, self.part.byte_length());
        let result = self.claim.as_ref()?.put_part(index, self.part.take_bytes()).await;
        self.reservation.try_resize(0);
        if let Err(error) = result {
            self.log.add_error(&error.context("the response body could not be recorded"));
            self.omit_body().await;
            return None;
        }
        self.part_count += 1;
        Some(StoredPart { index, length })
    }

    /// Without its body, a record still keeps the write from running again.
    async fn omit_body(&mut self) {
        self.part = ChunkBuffer::default();
        self.settle(self.complete_with(BodyStorage::Omitted), None).await;
    }

    /// Settles the claim while `release_slots` runs. A record never waits for that.
    pub async fn finish(&mut self, is_complete: bool, release_slots: impl Future<Output = ()>) {
        if self.is_settled() {
            return release_slots.await;
        }
        let is_inline = self.part_count == 0 && is_complete && self.is_storing();
        let inline_body = is_inline.then(|| self.part.take_bytes());
        let outcome = self.decide_outcome(is_complete, inline_body.as_ref()).await;
        if let ClaimOutcome::Completed { response, .. } = &outcome {
            let inline_body = inline_body.filter(|_| response.body == BodyStorage::Inline);
            join(self.settle(outcome, inline_body), release_slots).await;
        } else if let Some(claim) = self.claim.take() {
            Box::pin(settle_after_release(&self.log, claim, outcome, release_slots)).await;
        }
    }

    async fn decide_outcome(
        &mut self,
        is_complete: bool,
        inline_body: Option<&R::Bytes>,
    ) -> ClaimOutcome {
        match self.class {
            ResponseClass::Unstored => return ClaimOutcome::Released,
            ResponseClass::OutcomeUnknown => return ClaimOutcome::Unknown,
            ResponseClass::Storable if !is_complete => return ClaimOutcome::Unknown,
            ResponseClass::Storable | ResponseClass::Success => {}
        }
        if !self.did_handler_run(inline_body).await {
            return ClaimOutcome::Released;
        }
        self.complete_with(
            if !is_complete || self.body_length > self.config.policy.sizes.response_bytes {
                BodyStorage::Omitted
            } else if inline_body.is_some() {
                BodyStorage::Inline
            } else {
                BodyStorage::Parts { length: self.body_length }
            },
        )
    }

    async fn did_handler_run(&mut self, inline_body: Option<&R::Bytes>) -> bool {
        let policy = &self.config.policy.idempotency;
        if self.status.is_client_error()
            && inline_body.is_some_and(|body| has_unstored_code(policy, &body.to_vec()))
        {
            return false;
        }
        match self.caller_check.take() {
            Some(is_accepted) => is_accepted.await,
            None => true,
        }
    }

    fn to_stored_response(&self, body: BodyStorage) -> StoredResponse {
        StoredResponse::new(self.status, &self.headers, body)
    }

    fn complete_with(&self, body: BodyStorage) -> ClaimOutcome {
        ClaimOutcome::Completed {
            response: self.to_stored_response(body),
            record_ttl: self.config.policy.idempotency.record_ttl,
        }
    }

    /// If this fails, the client still gets its response, and the claim holds until it expires.
    async fn settle(&mut self, outcome: ClaimOutcome, inline_body: Option<R::Bytes>) {
        if let Some(claim) = self.claim.take()
            && let Err(error) = claim.settle(outcome, inline_body).await
        {
            self.log.add_error(&error);
        }
    }
}

/// For an outcome that stores no response. The slots go first, so that a duplicate that runs in
/// this write's place finds them free.
pub async fn settle_after_release<R: WorkerRuntime>(
    log: &RequestLog<R>,
    claim: ClaimGuard<R>,
    outcome: ClaimOutcome,
    release_slots: impl Future<Output = ()>,
) {
    let mut release_slots = pin!(maybe_done(release_slots));
    log.runtime().with_timeout(SLOT_RELEASE_WAIT, &mut release_slots).await;
    if let (Err(error), ()) = join(claim.settle(outcome, None), release_slots).await {
        log.add_error(&error);
    }
}
