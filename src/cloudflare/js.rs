//! The JavaScript that Rust calls: `glue.js`, and the few APIs that `web-sys` and `worker-sys`
//! lack or declare without `catch`.

use js_sys::{Array, Promise, Uint8Array};
use wasm_bindgen::prelude::*;
use web_sys::{Headers, Response, TransformStream};
use worker_sys::{DurableObjectNamespace, DurableObjectStorage, SqlStorage};

use crate::error::{Error, ErrorKind};

pub type JsResult<T> = Result<T, JsValue>;

// wasm-bindgen repeats this module's key for each import that needs no shim, and wrangler warns of
// a repeated key. `catch` forces a shim.
#[wasm_bindgen(module = "/src/cloudflare/glue.js")]
extern "C" {
    #[wasm_bindgen(js_name = watchPromise)]
    pub fn watch_promise(
        promise: &Promise,
        callback: &JsValue,
        resolvers: &Resolvers,
        task_id: u32,
        wait_id: u32,
    );
    #[wasm_bindgen(js_name = ignoreRejection)]
    pub fn ignore_rejection(promise: Promise);
    #[wasm_bindgen(js_name = serializeHeaders)]
    pub fn serialize_headers(headers: &Headers) -> String;
    #[wasm_bindgen(catch, js_name = editHeaders)]
    pub fn edit_headers(headers: &Headers, edits: &str) -> JsResult<()>;
    #[wasm_bindgen(catch, js_name = copyHeaders)]
    pub fn copy_headers(headers: &JsValue, edits: &str) -> JsResult<Headers>;
    #[wasm_bindgen(catch, js_name = sendRequest)]
    pub fn send_request(
        service: &JsValue,
        url: &str,
        method: &str,
        headers: &Headers,
        body: &JsValue,
    ) -> JsResult<Promise>;
    #[wasm_bindgen(catch, js_name = resendRequest)]
    pub fn resend_request(
        service: &JsValue,
        url: &str,
        request: &JsValue,
        headers: &Headers,
    ) -> JsResult<Promise>;
    #[wasm_bindgen(catch, js_name = createResponse)]
    pub fn create_response(
        status: u16,
        headers: &JsValue,
        body: &JsValue,
        upgraded: &JsValue,
        is_encoded: bool,
    ) -> JsResult<Response>;
    #[wasm_bindgen(catch, js_name = copyResponse)]
    pub fn copy_response(response: &JsValue) -> JsResult<Response>;
    #[wasm_bindgen(js_name = fetchPublic)]
    pub fn fetch_public(url: &str, user_agent: &str) -> Promise;
    #[wasm_bindgen(js_name = verifySignature)]
    pub fn verify_signature(
        algorithm: &str,
        jwk: &str,
        signature: &Uint8Array,
        message: &Uint8Array,
    ) -> Promise;
    #[wasm_bindgen(catch, js_name = hashChunks)]
    pub fn hash_chunks(chunks: &Array) -> JsResult<Promise>;
    #[wasm_bindgen(catch, js_name = renameCache)]
    pub fn rename_cache() -> JsResult<()>;
    #[wasm_bindgen(js_name = getCached)]
    pub fn get_cached(url: &str) -> Promise;
    #[wasm_bindgen(js_name = putCached)]
    pub fn put_cached(url: &str, text: &str, ttl_seconds: f64) -> Promise;
    #[wasm_bindgen(js_name = deleteCached)]
    pub fn delete_cached(url: &str) -> Promise;
    #[wasm_bindgen(catch, js_name = writeDataPoint)]
    pub fn write_data_point(
        dataset: &JsValue,
        index: &str,
        blobs: &str,
        doubles: &[f64],
    ) -> JsResult<()>;
    #[wasm_bindgen(catch, js_name = executeSql)]
    pub fn execute_sql(sql: &SqlStorage, statement: &str, parameters: &Array) -> JsResult<Array>;
}

#[wasm_bindgen]
extern "C" {
    /// The Worker's `env`.
    #[derive(Clone)]
    pub type Bindings;
    #[wasm_bindgen(method, getter, js_name = INSTALL)]
    pub fn install_namespace(this: &Bindings) -> DurableObjectNamespace;
    #[wasm_bindgen(method, getter, js_name = STORE)]
    pub fn store_namespace(this: &Bindings) -> DurableObjectNamespace;
    #[wasm_bindgen(method, getter, js_name = ORIGIN)]
    pub fn origin_service(this: &Bindings) -> JsValue;
    #[wasm_bindgen(method, getter, js_name = EVENTS)]
    pub fn event_dataset(this: &Bindings) -> JsValue;

    #[wasm_bindgen(extends = DurableObjectNamespace)]
    pub type RestrictableNamespace;
    #[wasm_bindgen(method, catch)]
    pub fn jurisdiction(
        this: &RestrictableNamespace,
        name: &str,
    ) -> JsResult<DurableObjectNamespace>;

    /// A stub of one of the classes in `entry.js`. Deployed Workers call the method by this name.
    pub type ObjectStub;
    #[wasm_bindgen(method, catch, js_name = ask)]
    pub fn send_message(
        this: &ObjectStub,
        message: &JsValue,
        object_name: &str,
    ) -> JsResult<Promise>;

    #[wasm_bindgen(extends = DurableObjectStorage)]
    pub type SqliteStorage;
    #[wasm_bindgen(method, catch, getter)]
    pub fn kv(this: &SqliteStorage) -> JsResult<SyncKv>;
    #[wasm_bindgen(method, catch, getter, js_name = sql)]
    pub fn try_sql(this: &SqliteStorage) -> JsResult<SqlStorage>;

    pub type SyncKv;
    #[wasm_bindgen(method, catch)]
    pub fn get(this: &SyncKv, key: &JsValue) -> JsResult<JsValue>;
    #[wasm_bindgen(method, catch)]
    pub fn put(this: &SyncKv, key: &JsValue, value: &Uint8Array) -> JsResult<()>;

    #[wasm_bindgen(extends = TransformStream)]
    pub type IdentityTransformStream;
    #[wasm_bindgen(constructor, catch)]
    pub fn new() -> JsResult<IdentityTransformStream>;

    /// A promise, with the functions that settle it.
    pub type Resolvers;
    #[wasm_bindgen(js_namespace = Promise, js_name = withResolvers)]
    pub fn create_resolvers() -> Resolvers;
    #[wasm_bindgen(method, getter)]
    pub fn promise(this: &Resolvers) -> Promise;
    #[wasm_bindgen(method)]
    pub fn resolve(this: &Resolvers, value: &JsValue);
    #[wasm_bindgen(method)]
    pub fn reject(this: &Resolvers, error: &JsValue);

    #[wasm_bindgen(catch, js_name = setTimeout)]
    pub fn set_timeout(
        callback: &JsValue,
        millis: f64,
        resolvers: &Resolvers,
        task_id: u32,
    ) -> JsResult<JsValue>;
    #[wasm_bindgen(catch, js_name = clearTimeout)]
    pub fn clear_timeout(handle: &JsValue) -> JsResult<()>;
    #[wasm_bindgen(js_namespace = performance, js_name = now)]
    pub fn get_uptime_millis() -> f64;
}

/// Converts what JavaScript threw into an [`Error`].
pub trait OrError<T> {
    fn or_error(self, kind: ErrorKind) -> Result<T, Error>;
}

impl<T> OrError<T> for JsResult<T> {
    fn or_error(self, kind: ErrorKind) -> Result<T, Error> {
        self.map_err(|thrown| {
            let message =
                thrown.dyn_ref::<js_sys::Error>().and_then(|error| error.message().as_string());
            let message =
                message.unwrap_or_else(|| "the runtime threw a value that is not an Error".into());
            // Some messages end with the URL that was fetched, and no query may reach a log.
            kind.with_message(message.split('?').next().unwrap_or_default())
        })
    }
}
