//! The Worker's side of the platform: the origin, hashing, the cache and events.

use js_sys::Uint8Array;
use serde_json::Value;
use sha2::{Digest, Sha256};
use wasm_bindgen::prelude::*;
use web_sys::WritableStreamDefaultWriter;

use super::{
    app::AppCall,
    executor::await_promise,
    js::{self, JsResult, OrError},
    message::{JsRuntime, import_response, send_request},
    runtime::{Cloudflare, log_json},
    stream::{self, JsStream},
    websocket::relay_websocket,
};
use crate::{
    error::{ErrorKind, Result},
    event::Event,
    http::{RequestId, USER_AGENT},
    identity::Identity,
    platform::{Bytes, IdentifyResult, Request, Response, WebSocketRelay, WorkerRuntime},
    time::Duration,
};

/// Up to this size, hashing in wasm is quicker than a wait for the runtime's faster code.
const MAX_WASM_HASH_BYTES: u64 = 8 << 10;

pub struct RequestScope {
    /// `None` unless the gateway is used as a library.
    pub app_call: Option<AppCall>,
    pub console_page: JsValue,
}

pub type CloudflareWorker = Cloudflare<RequestScope>;

/// For `bawaba/testing`. A cache cannot be listed or cleared, so an empty one takes its place.
#[wasm_bindgen(js_name = replaceSharedCache)]
pub fn replace_shared_cache() -> JsResult<()> {
    js::rename_cache()
}

impl CloudflareWorker {
    /// `None` unless the origin is an app in this isolate.
    fn get_app(&self) -> Option<&AppCall> {
        self.0.scope.app_call.as_ref().filter(|call| call.has_app())
    }
}

impl JsRuntime for CloudflareWorker {}

impl WorkerRuntime for CloudflareWorker {
    type Stream = JsStream;
    type Sink = WritableStreamDefaultWriter;

    fn generate_request_id(&self) -> RequestId {
        // It fails only where `crypto` is missing, and every Worker has that.
        RequestId(getrandom::u64().unwrap_or_default())
    }

    async fn fetch_origin(&self, request: Request<Self>) -> Result<Response<Self>> {
        if let Some(app) = self.get_app() {
            return app.send_lookup(request).await.or_error(ErrorKind::OriginFailed);
        }
        let pending = send_request(&self.0.bindings.origin_service(), request)?;
        // A refused connection and a reset throw the same error, so the request may have been sent.
        let response = await_promise(pending).await;
        response
            .and_then(|response| import_response(response.unchecked_into()))
            .or_error(ErrorKind::OriginFailed)
    }

    async fn forward_request(
        &self,
        request: Request<Self>,
        identity: Option<&Identity>,
        is_recorded: bool,
    ) -> Result<Response<Self>> {
        let Some(app) = self.get_app() else { return self.fetch_origin(request).await };
        let response = app.forward_request(request, identity, is_recorded).await;
        response.or_error(ErrorKind::OriginFailed).map_err(|error| error.context("the app threw"))
    }

    async fn call_identify(&self) -> Result<IdentifyResult<Self>> {
        let Some(call) = &self.0.scope.app_call else { return Ok(IdentifyResult::Anonymous) };
        call.call_identify().await.or_error(ErrorKind::Lookup)
    }

    async fn fetch_public(&self, url: &str) -> Result<Response<Self>> {
        let response = await_promise(js::fetch_public(url, USER_AGENT)).await;
        response
            .and_then(|response| import_response(response.unchecked_into()))
            .or_error(ErrorKind::Lookup)
    }

    async fn verify_signature(
        &self,
        algorithm: &Value,
        jwk: &Value,
        signature: &[u8],
        message: &[u8],
    ) -> Result<bool> {
        let [signature, message] = [signature, message].map(Uint8Array::new_from_slice);
        let pending =
            js::verify_signature(&algorithm.to_string(), &jwk.to_string(), &signature, &message);
        Ok(await_promise(pending).await.or_error(ErrorKind::Lookup)?.is_truthy())
    }

    async fn sha256(&self, chunks: &[Uint8Array]) -> Result<[u8; 32]> {
        if chunks.iter().map(Bytes::byte_length).sum::<u64>() <= MAX_WASM_HASH_BYTES {
            return Ok(Sha256::digest(Bytes::to_vec(&<Uint8Array as Bytes>::concat(chunks))).into());
        }
        let pending = js::hash_chunks(&chunks.iter().collect()).or_error(ErrorKind::Stream)?;
        let digest = await_promise(pending).await.or_error(ErrorKind::Stream)?;
        let mut hash = [0; 32];
        digest.unchecked_into::<Uint8Array>().copy_to(&mut hash);
        Ok(hash)
    }

    fn create_pipe(&self, length: Option<u64>) -> Result<(JsStream, Self::Sink)> {
        stream::create_pipe(length).or_error(ErrorKind::Stream)
    }

    fn relay_websocket(
        &self,
        origin_socket: JsStream,
    ) -> Result<(JsStream, Box<dyn WebSocketRelay>)> {
        relay_websocket(origin_socket).or_error(ErrorKind::OriginFailed)
    }

    async fn cache_get(&self, url: &str) -> Option<String> {
        await_promise(js::get_cached(url)).await.ok()?.as_string()
    }

    async fn cache_put(&self, url: &str, text: &str, ttl: Duration) {
        let _ = await_promise(js::put_cached(url, text, ttl.as_secs_f64())).await;
    }

    async fn cache_delete(&self, url: &str) {
        let _ = await_promise(js::delete_cached(url)).await;
    }

    fn load_console_page(&self) -> String {
        self.0.scope.console_page.as_string().unwrap_or_default()
    }

    fn report_event(&self, event: &Event, should_log: bool) {
        let dataset = self.0.bindings.event_dataset();
        if !dataset.is_undefined() {
            let _ = js::write_data_point(
                &dataset,
                event.index(),
                &event.blobs().join("\n"),
                &event.doubles(),
            );
        }
        if should_log {
            log_json(event, event.is_error());
        }
    }
}
