//! Calls the code of the Worker that uses the gateway as a library: its app, and its `identify`.

use js_sys::Promise;
use serde::Serialize;
use wasm_bindgen::prelude::*;

use super::{
    executor::await_promise,
    js::{self, JsResult},
    message::{JsRuntime, export_body, import_response},
};
use crate::{
    forwarding::{get_automatic_coding, mark_manual_coding},
    http::StatusCode,
    idempotency::EXCEPTION_HEADER,
    identity::{Id, Identity},
    platform::{Body, IdentifyResult, Request, Response},
};

#[wasm_bindgen]
extern "C" {
    /// The class of that name in `app-call.js`. Its async methods call the user's code from a
    /// microtask, so never while Rust is on the stack.
    pub type AppCall;
    #[wasm_bindgen(method, getter, js_name = hasApp)]
    pub fn has_app(this: &AppCall) -> bool;
    #[wasm_bindgen(method, getter, js_name = hasIdentify)]
    pub fn has_identify(this: &AppCall) -> bool;
    #[wasm_bindgen(method, getter, js_name = hasHandledException)]
    fn has_handled_exception(this: &AppCall) -> bool;
    #[wasm_bindgen(method, catch, js_name = copyRequest)]
    fn copy_request(
        this: &AppCall,
        body: &JsValue,
        keeps_signal: bool,
    ) -> JsResult<web_sys::Request>;
    #[wasm_bindgen(method, catch, js_name = createLookup)]
    fn create_lookup(this: &AppCall, url: &str) -> JsResult<web_sys::Request>;
    #[wasm_bindgen(method)]
    fn forward(this: &AppCall, request: &web_sys::Request, identity_json: Option<&str>) -> Promise;
    #[wasm_bindgen(method, js_name = lookUp)]
    fn look_up(this: &AppCall, request: &web_sys::Request) -> Promise;
    #[wasm_bindgen(method)]
    fn identify(this: &AppCall) -> Promise;
    #[wasm_bindgen(method, catch, js_name = createBodyReader)]
    fn create_body_reader(
        this: &AppCall,
        response: &JsValue,
        format: Option<&str>,
    ) -> JsResult<JsValue>;
    #[wasm_bindgen(method, catch, js_name = isManuallyEncoded)]
    fn is_manually_encoded(this: &AppCall, response: &JsValue) -> JsResult<bool>;
}

/// `Identity` in `types.d.ts`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct AppIdentity<'a> {
    store_id: String,
    key_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    install_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    plan: Option<&'a str>,
}

fn serialize_identity(identity: &Identity) -> Option<String> {
    let decode = |id: &Id| Id::decode(id.as_str());
    let identity = AppIdentity {
        store_id: decode(&identity.store_id),
        key_id: decode(&identity.key_id),
        install_id: identity.install_id.as_ref().map(decode),
        user_id: identity.user_id.as_ref().map(decode),
        plan: identity.plan.as_deref(),
    };
    serde_json::to_string(&identity).ok()
}

impl AppCall {
    /// The app gets a copy of the client's request, which keeps its URL and `cf`. It keeps the signal
    /// too, unless `is_recorded`: a disconnect must not leave a partial write to be replayed.
    pub async fn forward_request<R: JsRuntime>(
        &self,
        request: Request<R>,
        identity: Option<&Identity>,
        is_recorded: bool,
    ) -> JsResult<Response<R>> {
        let pending = {
            let copy = self.copy_request(export_body(&request.body), !is_recorded)?;
            apply_header_edits(request, &copy)?;
            self.forward(&copy, identity.and_then(serialize_identity).as_deref())
        };
        // A recorded 4xx is parsed for `unstored_codes`.
        let is_parsed = |status: StatusCode| is_recorded && status.is_client_error();
        let mut response = self.import_response(await_promise(pending).await?, is_parsed)?;
        if self.has_handled_exception() {
            response.headers.set(EXCEPTION_HEADER, "1");
        }
        Ok(response)
    }

    pub async fn send_lookup<R: JsRuntime>(&self, request: Request<R>) -> JsResult<Response<R>> {
        let lookup = self.create_lookup(&request.url)?;
        apply_header_edits(request, &lookup)?;
        self.import_response(await_promise(self.look_up(&lookup)).await?, |status| {
            status.is_success()
        })
    }

    pub async fn call_identify<R: JsRuntime>(&self) -> JsResult<IdentifyResult<R>> {
        let result = await_promise(self.identify()).await?;
        Ok(match result.as_string() {
            Some(json) => IdentifyResult::Identity(json),
            None if result.is_null() => IdentifyResult::Anonymous,
            None => IdentifyResult::Rejected(self.import_response(result, |_| false)?),
        })
    }

    /// A body that the app has encoded itself keeps its bytes, unless the gateway has to parse it.
    fn import_response<R: JsRuntime>(
        &self,
        message: JsValue,
        is_parsed: impl Fn(StatusCode) -> bool,
    ) -> JsResult<Response<R>> {
        let mut response = import_response::<R>(message.unchecked_into())?;
        let Body::Stream(stream) = &mut response.body else { return Ok(response) };
        let mut format = None;
        if let Some(coding) = get_automatic_coding(&response.headers)
            && self.is_manually_encoded(&stream.message)?
        {
            if is_parsed(response.status) {
                format = Some(if coding == "br" { "brotli" } else { coding });
            } else {
                mark_manual_coding(&mut response.headers, coding);
            }
        }
        stream.set_app_reader(self.create_body_reader(&stream.message, format)?.unchecked_into());
        Ok(response)
    }
}

fn apply_header_edits<R: JsRuntime>(source: Request<R>, target: &web_sys::Request) -> JsResult<()> {
    js::edit_headers(&target.headers(), &source.headers.get_edits().lines)
}
