//! What the classes in `entry.js` hand their events to.

use std::rc::Rc;

use js_sys::Promise;
use wasm_bindgen::prelude::*;
use worker_sys::DurableObjectState;

use super::{
    executor::spawn_task,
    js::{Bindings, JsResult},
    object_runtime::CloudflareObject,
    runtime::{decode_rpc_message, encode_rpc_message},
};
use crate::durable_objects::{InstallObject, StoreObject};

enum AnyObject {
    Install(Box<InstallObject<CloudflareObject>>),
    Store(Box<StoreObject<CloudflareObject>>),
}

/// An object that failed to open fails each event, and not its constructor, whose exception would
/// be taken for a trap.
#[wasm_bindgen]
pub struct ObjectHandle(JsResult<Rc<AnyObject>>);

#[wasm_bindgen]
impl ObjectHandle {
    #[wasm_bindgen(js_name = createInstall)]
    pub fn create_install(state: DurableObjectState, bindings: Bindings) -> Self {
        let runtime = CloudflareObject::open(state, bindings);
        Self(runtime.map(|runtime| AnyObject::Install(InstallObject::new(runtime).into()).into()))
    }

    #[wasm_bindgen(js_name = createStore)]
    pub fn create_store(state: DurableObjectState, bindings: Bindings) -> Self {
        let runtime = CloudflareObject::open(state, bindings);
        Self(runtime.map(|runtime| AnyObject::Store(StoreObject::new(runtime).into()).into()))
    }

    #[wasm_bindgen(js_name = handleCall)]
    pub fn handle_call(&self, message: JsValue, object_name: JsValue) -> Promise {
        let object = self.0.clone();
        let (response, _) = spawn_task(async move {
            let message = decode_rpc_message(message)?;
            Ok(encode_rpc_message(match &*object? {
                AnyObject::Install(install) => install.handle_call(message).await,
                AnyObject::Store(store) => {
                    store.initialize_role(|| object_name.as_string());
                    store.handle_call(message).await
                }
            }))
        });
        response
    }

    #[wasm_bindgen(js_name = handleAlarm)]
    pub fn handle_alarm(&self) -> Promise {
        let object = self.0.clone();
        let (completion, _) = spawn_task(async move {
            let result = match &*object? {
                AnyObject::Install(install) => install.handle_alarm().await,
                AnyObject::Store(store) => store.handle_alarm().await,
            };
            Ok(result.map(|()| JsValue::UNDEFINED).map_err(JsError::from)?)
        });
        completion
    }
}
