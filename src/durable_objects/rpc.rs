//! Typed calls to objects.
//!
//! A call is `VERSION METHOD JSON`, and its response is `VERSION JSON`. Old and new code run side
//! by side in a deploy, so add only fields that have a default and that the other side may ignore.
//! Any other change needs a new method. The calls that end a write in flight must never change.

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    error::{Error, ErrorKind, Result},
    platform::{ObjectAddress, RpcMessage, Runtime},
    time::{Duration, SECOND},
};

pub const RPC_VERSION: &str = "2";

/// How long an object has to respond, beside any time for which it was asked to wait.
pub const RPC_TIMEOUT: Duration = Duration::from_secs(10);

/// They outlast an object's restart.
const RETRY_DELAYS: [Duration; 4] =
    [Duration::from_millis(50), Duration::from_millis(250), SECOND, Duration::from_secs(3)];

/// No attempt starts later, so the last ends within the 30 s that Cloudflare allows after the
/// client has disconnected.
const RETRY_PERIOD: Duration = Duration::from_secs(15);

pub trait RpcRequest: Serialize + DeserializeOwned {
    const METHOD: &str;
    type Response: Serialize + DeserializeOwned;

    /// How long the object may deliberately wait before it responds.
    fn max_wait(&self) -> Duration {
        Duration::ZERO
    }
}

/// Implements [`RpcRequest`] for each `Request as "Method" -> Response;`.
macro_rules! rpc_methods {
    ($($request:ident as $method:literal -> $response:ty;)*) => {$(
        impl $crate::durable_objects::rpc::RpcRequest for $request {
            const METHOD: &str = $method;
            type Response = $response;
        }
    )*};
}
pub(super) use rpc_methods;

/// A response, with the body that may travel beside it.
pub type WithBody<T, B> = (T, Option<B>);

pub async fn call<R: Runtime, M: RpcRequest>(
    runtime: &R,
    object: &ObjectAddress,
    request: &M,
) -> Result<M::Response> {
    Ok(call_with_body(runtime, object, request, None).await?.0)
}

pub async fn call_with_body<R: Runtime, M: RpcRequest>(
    runtime: &R,
    object: &ObjectAddress,
    request: &M,
    body: Option<R::Bytes>,
) -> Result<WithBody<M::Response, R::Bytes>> {
    let text = encode_message(&[RPC_VERSION, M::METHOD], request);
    let timeout = RPC_TIMEOUT + request.max_wait();
    let response = exchange_messages(runtime, object, RpcMessage { text, body }, timeout).await;
    let response = response.map_err(|error| error.context(M::METHOD))?;
    let value: Result<M::Response> = decode_json(strip_version(&response.text)?)?;
    Ok((value?, response.body))
}

async fn exchange_messages<R: Runtime>(
    runtime: &R,
    object: &ObjectAddress,
    message: RpcMessage<R::Bytes>,
    timeout: Duration,
) -> Result<RpcMessage<R::Bytes>> {
    runtime.with_timeout(timeout, runtime.send_rpc(object, message)).await.unwrap_or_else(|| {
        let message = format!("the object did not respond within {} ms", timeout.as_millis());
        Err(ErrorKind::Rpc.with_message(message))
    })
}

/// For calls that are safe to repeat. Even an overloaded object is retried, a few times and ever
/// more slowly, because a lost record can mean a second order.
pub async fn call_with_retry<R: Runtime, M: RpcRequest>(
    runtime: &R,
    object: &ObjectAddress,
    request: &M,
    body: Option<R::Bytes>,
) -> Result<WithBody<M::Response, R::Bytes>> {
    let deadline = runtime.now() + RETRY_PERIOD;
    let mut delays = RETRY_DELAYS.into_iter();
    loop {
        let result = call_with_body(runtime, object, request, body.clone()).await;
        let should_retry = result.as_ref().is_err_and(Error::is_retryable);
        match delays.next() {
            Some(delay) if should_retry && runtime.now() + delay < deadline => {
                runtime.sleep(delay).await;
            }
            _ => return result,
        }
    }
}

/// A call as the object receives it.
///
/// V8 compiles a wasm function whole at its first call. `inline(never)` keeps each method's code out
/// of the dispatcher, so that a cold start compiles only the methods that it runs.
pub struct IncomingCall<'a> {
    pub method: &'a str,
    json: &'a str,
}

impl<'a> IncomingCall<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let (method, json) = strip_version(text)?.split_once(' ').unwrap_or_default();
        Ok(Self { method, json })
    }

    #[inline(never)]
    pub fn decode<M: RpcRequest>(&self) -> Result<M> {
        decode_json(self.json)
    }

    #[inline(never)]
    pub(super) fn handle<M: RpcRequest, B>(
        &self,
        handler: impl FnOnce(M) -> Result<M::Response>,
    ) -> Result<RpcMessage<B>> {
        Ok(encode_response::<M, B>(handler(self.decode()?)?, None))
    }

    pub(super) fn to_unknown_method_error(&self) -> Error {
        ErrorKind::Format.with_message(format!("the object has no method {:?}", self.method))
    }
}

pub(super) fn encode_response<M: RpcRequest, B>(
    value: M::Response,
    body: Option<B>,
) -> RpcMessage<B> {
    RpcMessage { text: encode_message(&[RPC_VERSION], &Ok::<_, Error>(value)), body }
}

/// An error is returned as a response. Thrown, it would break the caller's connection.
pub(super) fn encode_error<B>(error: Error) -> RpcMessage<B> {
    RpcMessage { text: encode_message(&[RPC_VERSION], &Err::<(), _>(error)), body: None }
}

fn encode_message(words: &[&str], value: &impl Serialize) -> String {
    let mut bytes = Vec::with_capacity(1024);
    bytes.extend(words.iter().flat_map(|word| word.bytes().chain(*b" ")));
    // No message has a map with keys other than strings, so this cannot fail.
    let _ = serde_json::to_writer(&mut bytes, value);
    String::from_utf8(bytes).unwrap_or_default()
}

fn strip_version(text: &str) -> Result<&str> {
    match text.split_once(' ') {
        Some((RPC_VERSION, rest)) => Ok(rest),
        _ => Err(ErrorKind::Format.with_message(format!(
            "a message between the Worker and an object is not of RPC version {RPC_VERSION}"
        ))),
    }
}

fn decode_json<T: DeserializeOwned>(json: &str) -> Result<T> {
    // The error's own text could quote a stored header.
    serde_json::from_str(json).map_err(|error| {
        ErrorKind::Format
            .with_message(format!("an RPC message is malformed at byte {}", error.column()))
    })
}
