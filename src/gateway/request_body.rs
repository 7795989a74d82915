//! A request's body: buffered for a keyed write, streamed otherwise, and drained if unread.

use std::mem;

use super::RequestContext;
use crate::{
    auth::AuthenticatedCaller,
    body::{
        BodyReader, BodyWriter, ChunkBuffer, MAX_INLINE_BYTES, MemoryAccount, MemoryReservation,
        OVERHEAD_UPLOAD_BYTES, Pool, UploadProxy,
    },
    error::{ErrorKind, Result},
    gateway_error::GatewayError,
    http::Method,
    idempotency::{ClaimRequest, Fingerprint, MultipartHasher, read_idempotency_key},
    platform::{Body, Bytes, WorkerRuntime},
    rejection::Rejection,
    time::{Duration, Timestamp, to_millis},
};

/// The lowest average rate of an upload that has lasted longer than its idle timeout.
const MIN_UPLOAD_BYTES_PER_SECOND: u64 = 4 << 10;

pub struct RequestBody<R: WorkerRuntime> {
    state: State<R>,
    declared_length: Option<u64>,
}

enum State<R: WorkerRuntime> {
    Unread(Body<R>),
    Reading(BodyReader<R>),
    Proxied(UploadProxy),
}

/// The whole body of a keyed write.
pub struct BufferedUpload<R: WorkerRuntime> {
    buffer: ChunkBuffer<R::Bytes>,
    reservation: MemoryReservation,
}

impl<R: WorkerRuntime> RequestBody<R> {
    pub fn new(body: Body<R>, declared_length: Option<u64>) -> Self {
        Self { state: State::Unread(body), declared_length }
    }

    fn take_unread(&mut self) -> Body<R> {
        match &mut self.state {
            State::Unread(body) => mem::take(body),
            State::Reading(_) | State::Proxied(_) => Body::Empty,
        }
    }

    /// Reads the body of a write that is to be recorded. `None` for any other request.
    /// Such a write's overhead is added to `memory`.
    pub async fn read_keyed_write(
        &mut self,
        context: &RequestContext<'_, R>,
        caller: &AuthenticatedCaller,
        memory: &mut MemoryAccount,
    ) -> Result<Option<(ClaimRequest, BufferedUpload<R>)>, GatewayError> {
        let (policy, route) = (context.policy(), context.route);
        let Some(key) = read_idempotency_key(&policy.idempotency, route, context.headers)? else {
            return Ok(None);
        };
        reserve_overhead(context, memory)?;
        let mut reader = BodyReader::new(self.take_unread(), self.declared_length, memory);
        let result = read_upload(context, &mut reader, memory).await;
        self.state = State::Reading(reader);
        let mut upload = result?;
        let claim = ClaimRequest {
            key: caller.to_record_key(key),
            fingerprint: compute_fingerprint(context, caller, upload.buffer.as_chunks()).await?,
            compares_query: policy.idempotency.compares_query,
            is_at_most_once: route.is_at_most_once,
            duplicate_wait: policy.timing.duplicate_wait,
            max_storage_bytes: policy.sizes.storage_bytes,
        };
        Ok(Some((claim, upload)))
    }

    /// Returns the body to stream to the origin.
    pub fn start_streaming(
        &mut self,
        context: &RequestContext<R>,
        memory: &MemoryAccount,
    ) -> Result<Body<R>> {
        let body = self.take_unread();
        // Only the runtime itself can forward the body of a GET or a HEAD.
        let can_proxy = matches!(body, Body::Stream(_))
            && !matches!(*context.method, Method::GET | Method::HEAD);
        if !can_proxy || context.config.has_app() || !UploadProxy::is_needed(self.declared_length) {
            return Ok(body);
        }
        let Some(memory) = memory.reserve_overhead(Pool::Requests) else { return Ok(body) };
        let reader = BodyReader::new(body, self.declared_length, &memory);
        let (body, proxy) =
            UploadProxy::start(context.runtime, reader, context.policy().timing.origin_timeout)?;
        self.state = State::Proxied(proxy);
        Ok(body)
    }

    /// See [`UploadProxy::handle_response`].
    pub fn handle_response(&mut self, is_accepted: bool) -> bool {
        match &mut self.state {
            State::Proxied(proxy) => proxy.handle_response(is_accepted),
            State::Unread(_) | State::Reading(_) => false,
        }
    }

    /// Keeps the client's connection usable after an early response.
    pub async fn drain(self, runtime: &R, memory: &MemoryAccount) {
        match self.state {
            State::Unread(Body::Empty) => {}
            State::Unread(body) => {
                BodyReader::new(body, self.declared_length, memory).drain(runtime).await
            }
            State::Reading(mut reader) => reader.drain(runtime).await,
            State::Proxied(proxy) => proxy.drain(runtime).await,
        }
    }
}

/// For a request whose response must pass through the gateway.
pub fn reserve_overhead<R: WorkerRuntime>(
    context: &RequestContext<R>,
    memory: &mut MemoryAccount,
) -> Result<(), Rejection> {
    *memory =
        memory.reserve_overhead(Pool::Requests).ok_or_else(|| build_memory_rejection(context))?;
    Ok(())
}

fn build_memory_rejection<R: WorkerRuntime>(context: &RequestContext<R>) -> Rejection {
    Rejection::TooManyConcurrent {
        message: "Too many large or long requests at once, retry shortly".into(),
        retry_after: context.policy().timing.busy_retry_after,
    }
}

async fn read_upload<R: WorkerRuntime>(
    context: &RequestContext<'_, R>,
    reader: &mut BodyReader<R>,
    memory: &MemoryAccount,
) -> Result<BufferedUpload<R>, Rejection> {
    let (runtime, policy) = (context.runtime, context.policy());
    let (max_bytes, started_at) = (policy.sizes.request_bytes, runtime.now());
    let mut buffer = ChunkBuffer::default();
    let mut reservation = memory.create_reservation(Pool::Requests);
    loop {
        if reader.min_length() > max_bytes {
            return Err(Rejection::PayloadTooLarge { max_bytes });
        }
        if !reservation.try_resize(reader.bytes_read.saturating_sub(OVERHEAD_UPLOAD_BYTES)) {
            return Err(build_memory_rejection(context));
        }
        let timeout = get_read_timeout(
            policy.timing.upload_idle_timeout,
            started_at,
            reader.bytes_read,
            runtime.now(),
        );
        match reader.read_chunk_within(runtime, timeout).await {
            Ok(Some(chunk)) => buffer.push(chunk),
            Ok(None) => return Ok(BufferedUpload { buffer, reservation }),
            Err(error) if error.kind == ErrorKind::StreamTimeout => {
                return Err(Rejection::UploadTimeout);
            }
            Err(_) => return Err(Rejection::BadRequest("The request body is truncated".into())),
        }
    }
}

/// The time until the upload has either stalled, or fallen below the lowest average rate.
fn get_read_timeout(
    idle_timeout: Duration,
    started_at: Timestamp,
    bytes_read: u64,
    now: Timestamp,
) -> Duration {
    let earned_millis = bytes_read * 1000 / MIN_UPLOAD_BYTES_PER_SECOND;
    let deadline = started_at + Duration::from_millis(earned_millis.max(to_millis(idle_timeout)));
    idle_timeout.min(deadline - now)
}

async fn compute_fingerprint<R: WorkerRuntime>(
    context: &RequestContext<'_, R>,
    caller: &AuthenticatedCaller,
    chunks: &[R::Bytes],
) -> Result<Fingerprint> {
    let ignores_boundary = context.policy().idempotency.ignores_multipart_boundary;
    let multipart_hasher =
        ignores_boundary.then(|| MultipartHasher::from_headers(context.headers)).flatten();
    let multipart_hash = multipart_hasher.map(|mut hasher| {
        chunks.iter().for_each(|chunk| hasher.update(&chunk.to_vec()));
        hasher.finish()
    });
    Ok(Fingerprint {
        method: context.method.to_string(),
        path: context.route.path.to_owned(),
        body_hash: hex::encode(context.runtime.sha256(chunks).await?),
        multipart_hash,
        query_hash: Fingerprint::hash_query(context.url.query),
        permissions_hash: caller.identity.permissions_hash.as_ref().map(ToString::to_string),
    })
}

impl<R: WorkerRuntime> BufferedUpload<R> {
    /// Returns the body to send, and any reservation to keep until the origin has responded. A
    /// large body is sent in chunks, so that it is never in memory twice.
    pub fn into_body(
        self,
        runtime: &R,
        write_timeout: Duration,
    ) -> Result<(Body<R>, Option<MemoryReservation>)> {
        let Self { mut buffer, mut reservation } = self;
        if buffer.byte_length() <= MAX_INLINE_BYTES {
            return Ok((Body::Bytes(buffer.take_bytes()), Some(reservation)));
        }
        let (body, mut writer) =
            BodyWriter::create(runtime, Some(buffer.byte_length()), write_timeout)?;
        runtime.spawn(async move {
            while let Some(chunk) = buffer.pop() {
                if writer.write(chunk).await.is_err() {
                    return writer.finish(false);
                }
                reservation.try_resize(buffer.byte_length().saturating_sub(OVERHEAD_UPLOAD_BYTES));
            }
            writer.finish(true);
        });
        Ok((body, None))
    }
}
