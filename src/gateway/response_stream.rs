//! A response whose body the gateway reads: to record it, to hold a slot until it ends, or to log
//! its failure.

use std::{future::pending, pin::pin};

use futures_util::future::{Either, OptionFuture, join, maybe_done, select};

use super::{
    RequestContext, RequestLog, Reservation,
    recording::{ResponseRecorder, Segment, Spool, StoredBodyReader},
};
use crate::{
    body::{
        BodyReader, BodyWriter, ChunkBuffer, MAX_INLINE_BYTES, MIN_BUFFER_BYTES, MemoryAccount,
        MemoryReservation, Pool,
    },
    config::Timing,
    error::Result,
    http::{Headers, is_null_body_status},
    platform::{Body, Bytes, Response, WorkerRuntime},
    time::Duration,
};

/// A small body that ends this soon after its headers is sent in one piece, which is cheaper. One
/// that declares its length is usually complete at the origin already, so it gets longer.
pub fn get_prefetch_timeout(headers: &Headers) -> Duration {
    Duration::from_millis(if headers.content_length().is_some() { 100 } else { 25 })
}

/// A stream that ends sooner is spared a renewal's call and commit.
const FIRST_RENEWAL_DELAY: Duration = Duration::from_millis(100);

pub struct ResponseStream<R: WorkerRuntime> {
    source: OriginBody<R>,
    reservation: Reservation<R>,
    memory: MemoryAccount,
}

/// The origin's side of the stream.
struct OriginBody<R: WorkerRuntime> {
    log: RequestLog<R>,
    timing: Timing,
    reader: BodyReader<R>,
    prefetched: ChunkBuffer<R::Bytes>,
    prefetch_reservation: MemoryReservation,
    recorder: Option<ResponseRecorder<R>>,
    /// The origin may work on after the client has gone, so a slot waits for it. An event stream
    /// may never end, so it is cancelled instead.
    outlives_client: bool,
}

impl<R: WorkerRuntime> ResponseStream<R> {
    /// Takes the body out of `response`.
    pub fn new(
        context: &RequestContext<R>,
        response: &mut Response<R>,
        reservation: Reservation<R>,
        recorder: Option<ResponseRecorder<R>>,
        memory: &MemoryAccount,
    ) -> Self {
        let source = OriginBody {
            log: context.log.clone(),
            timing: context.policy().timing,
            reader: BodyReader::new(
                std::mem::take(&mut response.body),
                response.headers.content_length(),
                memory,
            )
            .with_large_first_read(),
            prefetched: ChunkBuffer::default(),
            prefetch_reservation: memory.create_reservation(Pool::Buffers),
            recorder,
            outlives_client: !reservation.is_empty()
                && !response.headers.has_media_type("text/event-stream"),
        };
        Self { source, reservation, memory: memory.clone() }
    }

    /// Puts the body back: in one piece if it ends within `prefetch_timeout`, else as a stream.
    pub async fn deliver(
        mut self,
        mut response: Response<R>,
        prefetch_timeout: Duration,
    ) -> Result<Response<R>> {
        let report_costs = self.reservation.report_costs(&response.headers);
        let runtime = self.source.log.runtime().clone();
        let has_body = !self.source.reader.has_ended();
        let mut result = self.source.prefetch(prefetch_timeout).await;
        if !self.source.reader.has_ended() {
            let length = self.source.reader.declared_length;
            match BodyWriter::create(&runtime, length, self.source.timing.origin_timeout) {
                Ok((body, writer)) => {
                    runtime.spawn(self.stream(writer, report_costs));
                    return Ok(Response { body, ..response });
                }
                Err(error) => result = Err(error),
            }
        }

        let Self { mut source, reservation, .. } = self;
        let body = source.prefetched.take_bytes();
        if let Some(recorder) = &mut source.recorder {
            recorder.set_body(body.clone());
        }
        source.finish(result.is_ok(), reservation, report_costs).await;
        if has_body && !is_null_body_status(response.status) {
            response.body = Body::Bytes(body);
        }
        result.map(|()| response)
    }

    async fn stream(self, writer: BodyWriter<R>, report_costs: impl Future<Output = ()>) {
        let Self { mut source, reservation, memory } = self;
        let (log, length, spool) =
            (source.log.clone(), source.reader.declared_length, &Spool::new());
        let stored_body = (source.recorder.as_ref())
            .map(|recorder| StoredBodyReader::new(recorder.record.clone(), &memory));
        let produce = async {
            let mut report_costs = pin!(maybe_done(report_costs));
            let result = {
                let renew_claim = source.recorder.as_ref().map(ResponseRecorder::create_renewal);
                let ttl = source.timing.claim_ttl();
                let renew = keep_renewing(log.runtime(), ttl, async || {
                    let renew_claim =
                        OptionFuture::from(renew_claim.as_ref().map(|renew| renew(ttl)));
                    join(renew_claim, reservation.renew(ttl)).await;
                });
                match select(pin!(source.copy_to(spool)), pin!(join(&mut report_costs, renew)))
                    .await
                {
                    Either::Left((result, _)) => result,
                    Either::Right(((_, never), _)) => match never {},
                }
            };
            let is_complete = result.map_err(|error| log.add_body_error(error)).is_ok();
            source.finish(is_complete, reservation, report_costs).await;
            spool.finish(is_complete);
        };
        join(produce, send_to_client(&log, spool, writer, length, stored_body)).await;
    }
}

impl<R: WorkerRuntime> OriginBody<R> {
    /// Reads until the body ends, is too long to be inline, or `timeout` has passed.
    async fn prefetch(&mut self, timeout: Duration) -> Result<()> {
        if timeout.is_zero() {
            return Ok(());
        }
        let Self { log, reader, prefetched, prefetch_reservation: reservation, .. } = self;
        let read = async {
            while reader.min_length() <= MAX_INLINE_BYTES
                && (reader.bytes_read <= MIN_BUFFER_BYTES
                    || reservation.try_resize(2 * reader.bytes_read))
                && let Some(chunk) = reader.read_chunk().await?
            {
                prefetched.push(chunk);
            }
            Ok(())
        };
        let (runtime, started_at) = (log.runtime(), log.runtime().now());
        let result = runtime.with_timeout(timeout, read).await;
        log.add_origin_time(runtime.now() - started_at);
        result.unwrap_or(Ok(()))
    }

    /// Reads the rest of the body into the recorder and the spool.
    async fn copy_to(&mut self, spool: &Spool<R::Bytes>) -> Result<()> {
        while let Some(chunk) = self.read_chunk(spool).await? {
            spool.push(chunk.clone());
            if let Some(recorder) = &mut self.recorder {
                if let Some(part) = recorder.append(chunk).await {
                    spool.replace_with_stored(part);
                }
                if recorder.is_storing() {
                    continue;
                }
            }
            spool.wait_until_empty().await;
        }
        if let Some(recorder) = &mut self.recorder
            && let Some(part) = recorder.store_last_part().await
        {
            spool.replace_with_stored(part);
        }
        Ok(())
    }

    /// `None` at the body's end, or once nothing needs the rest.
    async fn read_chunk(&mut self, spool: &Spool<R::Bytes>) -> Result<Option<R::Bytes>> {
        if let Some(chunk) = self.prefetched.pop() {
            return Ok(Some(chunk));
        }
        self.prefetch_reservation.try_resize(0);
        let has_claim = self.recorder.as_ref().is_some_and(|recorder| !recorder.is_settled());
        let is_needed_without_client = has_claim || self.outlives_client;
        let wait_until_unneeded = async {
            if is_needed_without_client {
                pending().await
            } else {
                spool.wait_until_abandoned().await
            }
        };
        let read = async {
            match self.recorder {
                Some(_) => {
                    self.reader
                        .read_chunk_within(self.log.runtime(), self.timing.origin_timeout)
                        .await
                }
                None => self.reader.read_chunk().await,
            }
        };
        match select(pin!(wait_until_unneeded), pin!(read)).await {
            Either::Left(_) => Ok(None),
            Either::Right((result, _)) => result,
        }
    }

    /// Everything that must be done before the client has the response's end.
    async fn finish(
        &mut self,
        is_complete: bool,
        reservation: Reservation<R>,
        report_costs: impl Future<Output = ()>,
    ) {
        self.reader.cancel();
        let release_slots = async {
            report_costs.await;
            reservation.settle().await;
        };
        match &mut self.recorder {
            Some(recorder) => recorder.finish(is_complete, release_slots).await,
            None => release_slots.await,
        }
    }
}

/// Keeps a claim and slots from expiring while their response streams. It starts early, since the
/// origin may have taken most of their lifetime to send its headers.
pub async fn keep_renewing<R: WorkerRuntime>(
    runtime: &R,
    ttl: Duration,
    renew: impl AsyncFn(),
) -> std::convert::Infallible {
    runtime.sleep(FIRST_RENEWAL_DELAY).await;
    loop {
        join(renew(), runtime.sleep(ttl / 3)).await;
    }
}

async fn send_to_client<R: WorkerRuntime>(
    log: &RequestLog<R>,
    spool: &Spool<R::Bytes>,
    mut writer: BodyWriter<R>,
    length: Option<u64>,
    mut stored_body: Option<StoredBodyReader>,
) {
    let mut sent_length = 0;
    let is_complete = loop {
        let chunk = match (spool.take_segment().await, &mut stored_body) {
            (Segment::InMemory(chunk), _) => chunk,
            (Segment::Stored(position), Some(reader)) => {
                match reader.read_chunk(log.runtime(), position).await {
                    Ok((chunk, next_position)) => {
                        spool.advance_stored(next_position);
                        chunk
                    }
                    Err(error) => {
                        log.add_body_error(error);
                        break false;
                    }
                }
            }
            (Segment::Stored(_), None) => break false,
            (Segment::End { is_complete }, _) => break is_complete,
        };
        sent_length += chunk.byte_length();
        // A client that knows the length takes the last byte for the end.
        if length == Some(sent_length) {
            spool.wait_until_finished().await;
        }
        if writer.write(chunk).await.is_err() {
            break false;
        }
    };
    spool.abandon();
    writer.finish(is_complete);
}
