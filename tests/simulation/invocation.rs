//! The runtime as one request to the Worker sees it.

use std::{future::ready, rc::Rc};

use bawaba::{
    error::{Error, Result},
    event::Event,
    http::RequestId,
    platform::{
        Body, ByteStream, Bytes, ObjectAddress, Request, Response, RpcMessage, Runtime,
        WorkerRuntime,
    },
    time::{Duration, Timestamp, to_millis},
};
use futures_util::TryFutureExt;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::{
    clock::{Millis, TaskGroup},
    environment::TestEnvironment,
    lease_observer::LeaseObserver,
    origin,
    pipe::{Blob, PipeReader, PipeWriter, create_pipe},
};

#[derive(Clone)]
pub struct Invocation {
    pub environment: Rc<TestEnvironment>,
    pub tasks: Rc<TaskGroup>,
    /// Its index in the history. The operator's requests have none.
    pub request_index: Option<usize>,
    pub clock_skew: i64,
    pub lease_observer: Rc<LeaseObserver>,
}

impl Runtime for Invocation {
    type Bytes = Blob;

    fn now(&self) -> Timestamp {
        Timestamp::from_millis(self.environment.clock.now().saturating_add_signed(self.clock_skew))
    }

    fn sleep(&self, duration: Duration) -> impl Future<Output = ()> {
        self.environment.clock.sleep(to_millis(duration))
    }

    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.tasks.spawn(&self.environment.clock, task);
    }

    fn send_rpc(
        &self,
        object: &ObjectAddress,
        message: RpcMessage<Blob>,
    ) -> impl Future<Output = Result<RpcMessage<Blob>>> + use<> {
        let (environment, observer) = (self.environment.clone(), self.lease_observer.clone());
        let lease_request = observer.observe_call(&environment, &message.text);
        let sent_at = environment.clock.now();
        self.environment.send_rpc(object, message, ready(true)).inspect_ok(move |response| {
            if let Some(request) = lease_request {
                observer.observe_response(&environment, &request, sent_at, &response.text);
            }
        })
    }

    fn log_error(&self, _: &Error) {
        self.environment.count_event("background error");
    }
}

impl WorkerRuntime for Invocation {
    type Stream = PipeReader;
    type Sink = PipeWriter;

    fn generate_request_id(&self) -> RequestId {
        RequestId(self.environment.clock.generate_id())
    }

    fn fetch_origin(&self, request: Request<Self>) -> impl Future<Output = Result<Response<Self>>> {
        origin::handle_request(self, request)
    }

    async fn fetch_public(&self, url: &str) -> Result<Response<Self>> {
        panic!("the policy has no identity.jwt, but {url} was fetched")
    }

    async fn verify_signature(&self, _: &Value, _: &Value, _: &[u8], _: &[u8]) -> Result<bool> {
        panic!("the policy has no identity.jwt, but a signature was verified")
    }

    async fn sha256(&self, chunks: &[Blob]) -> Result<[u8; 32]> {
        Ok(Sha256::digest(Blob::concat(chunks).0).into())
    }

    fn create_pipe(&self, length: Option<u64>) -> Result<(PipeReader, PipeWriter)> {
        Ok(create_pipe(length))
    }

    async fn cache_get(&self, url: &str) -> Option<String> {
        self.environment.clock.sleep(self.environment.sample_range(0..5)).await;
        self.environment.shared_cache.as_ref()?.borrow().get(url).cloned()
    }

    async fn cache_put(&self, url: &str, text: &str, _: Duration) {
        if let Some(cache) = &self.environment.shared_cache {
            cache.borrow_mut().insert(url.into(), text.into());
        }
    }

    async fn cache_delete(&self, url: &str) {
        if let Some(cache) = &self.environment.shared_cache {
            cache.borrow_mut().remove(url);
        }
    }

    fn load_console_page(&self) -> String {
        String::new()
    }

    fn report_event(&self, event: &Event, _: bool) {
        if let Some(index) = self.request_index {
            self.environment.history.borrow_mut().requests[index].logged_error =
                event.error.map(str::to_owned);
        }
    }
}

/// Pauses for up to `max_pause` before each read. Returns `None` if `body` is truncated.
pub async fn read_body(
    environment: &TestEnvironment,
    body: Body<Invocation>,
    max_pause: Millis,
) -> Option<Blob> {
    let mut reader = match body {
        Body::Empty => return Some(Blob::default()),
        Body::Bytes(bytes) => return Some(bytes),
        Body::Stream(reader) => reader,
    };
    let (mut chunks, mut length) = (Vec::new(), 0);
    // A receiver that knows the length does not wait for the stream to close.
    while reader.declared_length != Some(length) {
        if max_pause > 0 {
            environment.clock.sleep(environment.sample_range(0..max_pause)).await;
        }
        let Some(chunk) = reader.read(64 << 10).await.ok()? else {
            return reader.declared_length.is_none().then(|| Blob::concat(&chunks));
        };
        length += chunk.byte_length();
        chunks.push(chunk);
    }
    Some(Blob::concat(&chunks))
}
