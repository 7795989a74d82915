//! What the gateway and the objects need of a runtime.
//!
//! `cloudflare` implements it on Workers, and `tests/simulation` in virtual time. Bodies stay in
//! the runtime's own types, because WebAssembly's memory never shrinks.

use std::{pin::pin, rc::Rc};

use futures_util::future::{Either, LocalBoxFuture, select};
use serde_json::Value;

use crate::{
    config::Placement,
    error::{Error, ErrorKind, Result},
    event::Event,
    http::{Headers, Method, RequestId, StatusCode},
    identity::Identity,
    time::{Duration, Timestamp},
};

/// What the Worker and the objects both have.
///
/// A task must always have a timer pending while it waits. One that has none for 30 s is taken to
/// have been abandoned by the runtime, and is dropped.
pub trait Runtime: Clone + 'static {
    type Bytes: Bytes;

    fn now(&self) -> Timestamp;
    fn sleep(&self, duration: Duration) -> impl Future<Output = ()>;
    /// Runs `task` to its end, even after the response has been sent.
    fn spawn(&self, task: impl Future<Output = ()> + 'static);
    /// Sends `message` immediately, before the future is polled. A call that fails may have run.
    fn send_rpc(
        &self,
        object: &ObjectAddress,
        message: RpcMessage<Self::Bytes>,
    ) -> impl Future<Output = Result<RpcMessage<Self::Bytes>>> + use<Self>;
    /// Logs a failure that belongs to no request.
    fn log_error(&self, error: &Error);

    /// `None` if `future` takes longer than `timeout`.
    fn with_timeout<T>(
        &self,
        timeout: Duration,
        future: impl Future<Output = T>,
    ) -> impl Future<Output = Option<T>> {
        async move {
            match select(pin!(future), pin!(self.sleep(timeout))).await {
                Either::Left((output, _)) => Some(output),
                Either::Right(_) => None,
            }
        }
    }
}

/// An immutable byte buffer. A clone shares its memory.
pub trait Bytes: Clone + 'static {
    fn from_slice(bytes: &[u8]) -> Self;
    fn concat(chunks: &[Self]) -> Self;
    fn byte_length(&self) -> u64;
    fn to_vec(&self) -> Vec<u8>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ObjectClass {
    Install,
    Store,
}

/// Identifies a Durable Object.
#[derive(Clone, Debug, PartialEq)]
pub struct ObjectAddress {
    pub class: ObjectClass,
    pub name: Rc<str>,
    pub placement: Placement,
}

/// A call to an object, or its response. A body travels beside the text and is never parsed.
pub struct RpcMessage<B> {
    pub text: String,
    pub body: Option<B>,
}

/// The runtime as one request to the Worker sees it.
pub trait WorkerRuntime: Runtime {
    type Stream: ByteStream<Self::Bytes>;
    type Sink: ByteSink<Self::Bytes>;

    fn generate_request_id(&self) -> RequestId;
    /// Calls the origin, bypassing any cache. Redirects are returned, not followed.
    fn fetch_origin(&self, request: Request<Self>) -> impl Future<Output = Result<Response<Self>>>;
    /// Like `fetch_origin`, for the client's own request. An app in this isolate is given `identity`,
    /// and is notified of a disconnect unless `is_recorded`.
    fn forward_request(
        &self,
        request: Request<Self>,
        _identity: Option<&Identity>,
        _is_recorded: bool,
    ) -> impl Future<Output = Result<Response<Self>>> {
        self.fetch_origin(request)
    }
    /// Calls the library's `identify` function with the client's request.
    fn call_identify(&self) -> impl Future<Output = Result<IdentifyResult<Self>>> {
        async { Err(ErrorKind::Lookup.with_message("the runtime has no identify function")) }
    }
    /// Sends a GET to a public URL, never through the origin's service binding. It follows redirects.
    fn fetch_public(&self, url: &str) -> impl Future<Output = Result<Response<Self>>>;
    /// `algorithm` and `jwk` are as WebCrypto takes them. It fails if the key is unusable.
    fn verify_signature(
        &self,
        algorithm: &Value,
        jwk: &Value,
        signature: &[u8],
        message: &[u8],
    ) -> impl Future<Output = Result<bool>>;
    fn sha256(&self, chunks: &[Self::Bytes]) -> impl Future<Output = Result<[u8; 32]>>;
    /// A stream that yields what is written to the sink.
    fn create_pipe(&self, length: Option<u64>) -> Result<(Self::Stream, Self::Sink)>;

    /// Takes over a WebSocket that the origin has accepted. Returns the one to give to the client.
    fn relay_websocket(
        &self,
        _origin_socket: Self::Stream,
    ) -> Result<(Self::Stream, Box<dyn WebSocketRelay>)> {
        Err(ErrorKind::OriginFailed.with_message("the runtime has no WebSockets"))
    }

    /// Reads a cache that the isolates of one location share. It may be absent, so it cannot fail.
    fn cache_get(&self, url: &str) -> impl Future<Output = Option<String>>;
    fn cache_put(&self, url: &str, text: &str, ttl: Duration) -> impl Future<Output = ()>;
    fn cache_delete(&self, url: &str) -> impl Future<Output = ()>;

    /// The console's HTML, in which `%NONCE%` stands for each nonce. It is not part of the wasm.
    fn load_console_page(&self) -> String;

    /// Sends `event` to analytics, and to the log too if `should_log`.
    fn report_event(&self, event: &Event, should_log: bool);
}

pub enum IdentifyResult<R: WorkerRuntime> {
    /// As JSON.
    Identity(String),
    Anonymous,
    Rejected(Response<R>),
}

pub struct Request<R: WorkerRuntime> {
    pub method: Method,
    pub url: String,
    pub headers: Headers,
    pub body: Body<R>,
}

pub struct Response<R: WorkerRuntime> {
    pub status: StatusCode,
    pub headers: Headers,
    pub body: Body<R>,
}

#[derive(Default)]
pub enum Body<R: WorkerRuntime> {
    #[default]
    Empty,
    Bytes(R::Bytes),
    /// Also stands for an accepted WebSocket.
    Stream(R::Stream),
}

impl<R: WorkerRuntime> Body<R> {
    pub fn from_slice(bytes: impl AsRef<[u8]>) -> Self {
        Self::Bytes(Bytes::from_slice(bytes.as_ref()))
    }
}

impl<R: WorkerRuntime> Response<R> {
    pub fn from_text(status: StatusCode, content_type: &str, text: &str) -> Self {
        let mut headers = Headers::default();
        headers.append("Content-Type", content_type);
        Self { status, headers, body: Body::from_slice(text) }
    }
}

/// An incoming body. Once it has been read from, it can no longer be forwarded as a whole.
pub trait ByteStream<B>: 'static {
    /// Waits for up to `max_bytes`. Returns `None` at the body's end, and fails if it is truncated.
    ///
    /// If the future is dropped, the read stays pending and the next call resumes it.
    fn read(&mut self, max_bytes: u64) -> impl Future<Output = Result<Option<B>>>;
    /// Tells the sender to stop.
    fn cancel(self);
}

/// An outgoing body.
pub trait ByteSink<B>: 'static {
    /// Waits until the receiver has taken `chunk`.
    fn write(&mut self, chunk: B) -> impl Future<Output = Result<()>>;
    fn close(self);
    /// Ends the body so that the receiver sees that it is truncated.
    fn abort(self);
}

/// Passes each message from the client to the origin and back, until either side starts to close.
pub trait WebSocketRelay {
    fn is_closing(&self) -> bool;

    /// The size of the messages that their receivers have yet to take.
    fn get_queued_bytes(&self) -> u64;

    /// Waits until it is closing, or more than `max_queued_bytes` are queued.
    fn wait_for_change(&self, max_queued_bytes: u64) -> LocalBoxFuture<'static, ()>;

    /// Acts as if one side had sent this close frame.
    fn start_closing(&self, code: u16, reason: &str);

    /// These two pass the first close frame on.
    fn close_origin(&self);
    fn close_client(&self);
}

/// The runtime as one Durable Object sees it.
///
/// Writes with no wait between them commit together, and no response or call that is made after a
/// write leaves the object until that write is durable.
pub trait ObjectRuntime: Runtime {
    /// The name by which this object is addressed.
    fn object_name(&self) -> Option<String>;
    fn load_state(&self) -> Result<Option<Vec<u8>>>;
    fn save_state(&self, state: &[u8]) -> Result<()>;
    fn set_alarm(&self, at: Timestamp) -> Result<()>;
    /// Deletes the state, the tables and the alarm.
    fn delete_all(&self) -> Result<()>;
    fn get_database_size(&self) -> Result<u64>;
    /// Runs one SQLite statement with `parameters` bound, and returns its rows.
    fn execute_sql(
        &self,
        statement: &str,
        parameters: &[SqlValue<Self::Bytes>],
    ) -> Result<Vec<Vec<SqlValue<Self::Bytes>>>>;
}

#[derive(Clone, Debug)]
pub enum SqlValue<B> {
    Null,
    /// Exact only up to 2^53. A larger integer travels as text.
    Integer(u64),
    Text(String),
    Blob(B),
}
