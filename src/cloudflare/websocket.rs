//! The binding of `websocket.js`.

use futures_util::{FutureExt, future::LocalBoxFuture};
use js_sys::Promise;
use wasm_bindgen::prelude::*;

use super::{executor::await_promise, js::JsResult, stream::JsStream};
use crate::platform::WebSocketRelay;

#[wasm_bindgen(module = "/src/cloudflare/websocket.js")]
extern "C" {
    type SocketRelay;
    #[wasm_bindgen(constructor, catch)]
    fn new(response: &JsValue) -> JsResult<SocketRelay>;
    #[wasm_bindgen(method, getter)]
    fn response(this: &SocketRelay) -> JsValue;
    #[wasm_bindgen(method, getter, js_name = isClosing)]
    fn is_closing(this: &SocketRelay) -> bool;
    #[wasm_bindgen(method, getter, js_name = queuedBytes)]
    fn queued_bytes(this: &SocketRelay) -> f64;
    #[wasm_bindgen(method, js_name = waitForChange)]
    fn wait_for_change(this: &SocketRelay, max_queued_bytes: f64) -> Promise;
    #[wasm_bindgen(method, js_name = startClosing)]
    fn start_closing(this: &SocketRelay, code: u16, reason: &str);
    #[wasm_bindgen(method, catch, js_name = closeOrigin)]
    fn close_origin(this: &SocketRelay) -> JsResult<()>;
    #[wasm_bindgen(method, catch, js_name = closeClient)]
    fn close_client(this: &SocketRelay) -> JsResult<()>;
}

pub fn relay_websocket(origin_socket: JsStream) -> JsResult<(JsStream, Box<dyn WebSocketRelay>)> {
    let relay = SocketRelay::new(&origin_socket.message)?;
    Ok((JsStream::new(None, relay.response()), Box::new(relay)))
}

impl WebSocketRelay for SocketRelay {
    fn is_closing(&self) -> bool {
        Self::is_closing(self)
    }

    fn get_queued_bytes(&self) -> u64 {
        self.queued_bytes() as u64
    }

    fn wait_for_change(&self, max_queued_bytes: u64) -> LocalBoxFuture<'static, ()> {
        await_promise(Self::wait_for_change(self, max_queued_bytes as f64)).map(drop).boxed_local()
    }

    fn start_closing(&self, code: u16, reason: &str) {
        Self::start_closing(self, code, reason);
    }

    /// This and `close_client` throw only for a socket that has failed already.
    fn close_origin(&self) {
        let _ = Self::close_origin(self);
    }

    fn close_client(&self) {
        let _ = Self::close_client(self);
    }
}
