//! What the Worker and the objects share: time, tasks, bytes and calls.

use js_sys::{Array, JSON, Object, Promise, Reflect, Uint8Array};
use wasm_bindgen::prelude::*;
use web_sys::console;
use worker_sys::Context;

use super::{
    clock, executor,
    js::{self, JsResult, OrError},
};
use crate::{
    error::{Error, ErrorKind, Result},
    platform::{Bytes, ObjectAddress, ObjectClass, RpcMessage, Runtime},
    time::{Duration, Timestamp},
};

/// The runtime as one request or one object sees it. `Scope` holds what only that one has.
pub struct Cloudflare<Scope>(pub std::rc::Rc<Environment<Scope>>);

pub struct Environment<Scope> {
    /// A request's `ExecutionContext`, or an object's `DurableObjectState`.
    pub context: Context,
    pub bindings: js::Bindings,
    pub scope: Scope,
}

impl<Scope> Clone for Cloudflare<Scope> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Scope> Cloudflare<Scope> {
    pub fn new(context: Context, bindings: js::Bindings, scope: Scope) -> Self {
        Self(Environment { context, bindings, scope }.into())
    }

    /// Each call gets a new stub, because one that has seen an exception fails ever after.
    fn call_object(&self, object: &ObjectAddress, message: &JsValue) -> JsResult<Promise> {
        let mut namespace = match object.class {
            ObjectClass::Install => self.0.bindings.install_namespace(),
            ObjectClass::Store => self.0.bindings.store_namespace(),
        };
        if let Some(jurisdiction) = &object.placement.jurisdiction {
            namespace = namespace
                .unchecked_ref::<js::RestrictableNamespace>()
                .jurisdiction(jurisdiction)?;
        }
        let stub = match &object.placement.location_hint {
            None => namespace.get_by_name(&object.name)?,
            Some(hint) => {
                let options = Object::new();
                Reflect::set(&options, &"locationHint".into(), &JsValue::from_str(hint))?;
                namespace.get_by_name_with_options(&object.name, &options)?
            }
        };
        stub.unchecked_ref::<js::ObjectStub>().send_message(message, &object.name)
    }
}

impl<Scope: 'static> Runtime for Cloudflare<Scope> {
    type Bytes = Uint8Array;

    fn now(&self) -> Timestamp {
        clock::get_now()
    }

    fn sleep(&self, duration: Duration) -> impl Future<Output = ()> {
        executor::sleep(duration)
    }

    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        let (completion, _) = executor::spawn_task(async {
            task.await;
            Ok(JsValue::UNDEFINED)
        });
        let _ = self.0.context.wait_until(&completion);
    }

    fn send_rpc(
        &self,
        object: &ObjectAddress,
        message: RpcMessage<Uint8Array>,
    ) -> impl Future<Output = Result<RpcMessage<Uint8Array>>> + use<Scope> {
        let pending = self.call_object(object, &encode_rpc_message(message));
        let response = async { decode_rpc_message(executor::await_promise(pending?).await?) };
        async { response.await.or_error(ErrorKind::Rpc) }
    }

    fn log_error(&self, error: &Error) {
        log_json(&serde_json::json!({ "error": error.message }), true);
    }
}

/// Workers Logs indexes the fields of an object.
pub fn log_json(value: &impl serde::Serialize, is_error: bool) {
    let Ok(Ok(object)) = serde_json::to_string(value).map(|json| JSON::parse(&json)) else {
        return;
    };
    if is_error { console::error_1(&object) } else { console::log_1(&object) }
}

/// A string is quicker to send than an array, so the text travels alone if it can.
pub fn encode_rpc_message(RpcMessage { text, body }: RpcMessage<Uint8Array>) -> JsValue {
    match body {
        Some(body) => Array::of2(&text.into(), &body).into(),
        None => text.into(),
    }
}

pub fn decode_rpc_message(message: JsValue) -> JsResult<RpcMessage<Uint8Array>> {
    if let Some(text) = message.as_string() {
        return Ok(RpcMessage { text, body: None });
    }
    let pair: Array = message.dyn_into()?;
    let text = pair.get(0).as_string().ok_or_else(|| JsError::new("an RPC message has no text"))?;
    Ok(RpcMessage { text, body: Some(pair.get(1).dyn_into()?) })
}

impl Bytes for Uint8Array {
    fn from_slice(bytes: &[u8]) -> Self {
        Self::new_from_slice(bytes)
    }

    fn concat(chunks: &[Self]) -> Self {
        if let [chunk] = chunks {
            return chunk.clone();
        }
        let whole = Self::new_with_length(chunks.iter().map(Self::length).sum());
        let mut offset = 0;
        for chunk in chunks {
            whole.set(chunk, offset);
            offset += chunk.length();
        }
        whole
    }

    fn byte_length(&self) -> u64 {
        self.length().into()
    }

    fn to_vec(&self) -> Vec<u8> {
        Uint8Array::to_vec(self)
    }
}
