//! The code that touches JavaScript, under Node's web APIs. What only workerd has is tested there.

use std::{future::pending, rc::Rc};

use js_sys::{Uint8Array, eval, futures::JsFuture};
use wasm_bindgen::prelude::*;
use wasm_bindgen_test::wasm_bindgen_test;

use super::{
    executor,
    fetch::read_variables,
    js::{self, OrError},
    message::{export_response, import_request},
    runtime::{decode_rpc_message, encode_rpc_message},
    stream::JsStream,
    worker_runtime::{CloudflareWorker, RequestScope},
};
use crate::{
    body::{BodyReader, MemoryBudget},
    config::Placement,
    error::{ErrorKind, Result},
    http::StatusCode,
    platform::{Body, Bytes, ObjectAddress, ObjectClass, Response, RpcMessage, Runtime},
    time::{Duration, SECOND},
};

const MILLISECOND: Duration = Duration::from_millis(1);

fn evaluate_js<T: JsCast>(source: &str) -> T {
    eval(&format!("({source})")).unwrap().unchecked_into()
}

fn create_runtime(bindings: &str) -> CloudflareWorker {
    CloudflareWorker::new(
        evaluate_js("{ waitUntil() {} }"),
        evaluate_js(bindings),
        RequestScope { app_call: None, console_page: JsValue::UNDEFINED },
    )
}

/// Registers the callbacks that `instance.js` does in a Worker, and runs `test` as a task.
async fn run_in_task(test: impl Future<Output = ()> + 'static) {
    let on_settled = Closure::<dyn Fn(JsValue, u32, u32, bool, JsValue)>::new(
        |_resolvers, task_id, wait_id, is_fulfilled, value| {
            executor::settle_promise(task_id, wait_id, is_fulfilled, value);
        },
    );
    let on_timer =
        Closure::<dyn Fn(JsValue, u32)>::new(|_resolvers, task_id| executor::fire_timer(task_id));
    executor::set_callbacks(on_settled.into_js_value(), on_timer.into_js_value());
    let (completion, _) = executor::spawn_task(async {
        test.await;
        Ok(JsValue::UNDEFINED)
    });
    JsFuture::from(completion).await.unwrap();
}

/// Reads a stream that yields "one" and " two", and then runs `last_statement`.
async fn read_stream(last_statement: &str) -> Result<Vec<u8>> {
    let readable = evaluate_js(&format!(
        "new ReadableStream({{ type: 'bytes', chunks: ['one', ' two'], pull(source) {{
            if (this.chunks.length) source.enqueue(new TextEncoder().encode(this.chunks.shift()));
            else {{ {last_statement} }}
        }} }})"
    ));
    let body = Body::Stream(JsStream::new(Some(readable), JsValue::UNDEFINED));
    let mut reader = BodyReader::new(body, None, &MemoryBudget::default().open_shared_account());
    let (runtime, mut bytes) = (create_runtime("{}"), Vec::new());
    while let Some(chunk) = reader.read_chunk_within(&runtime, 200 * MILLISECOND).await? {
        bytes.extend(chunk.to_vec());
    }
    Ok(bytes)
}

#[wasm_bindgen_test]
async fn a_body_is_complete_only_if_its_stream_closes() {
    run_in_task(async {
        let closed = read_stream("source.close(); source.byobRequest.respond(0)").await;
        assert_eq!(closed.unwrap(), b"one two");
        let failed = read_stream("source.error(new Error('reset'))").await;
        assert_eq!(failed.unwrap_err().kind, ErrorKind::Stream);
        assert_eq!(read_stream("").await.unwrap_err().kind, ErrorKind::StreamTimeout);
    })
    .await;
}

#[wasm_bindgen_test]
fn headers_are_imported_and_exported_with_cookies_on_separate_lines() {
    let request = evaluate_js(
        "new Request('https://a.example/x?y', { method: 'PURGE', headers: { a: '1: 2', b: '3' } })",
    );
    let request = import_request::<CloudflareWorker>(request).unwrap();
    assert_eq!((request.method.as_str(), &*request.url), ("PURGE", "https://a.example/x?y"));
    let mut headers = request.headers;
    headers.remove(&["B"]);
    headers.append("Set-Cookie", "x=1, y");
    headers.append("Set-Cookie", "z=2");

    let response: Response<CloudflareWorker> =
        Response { status: StatusCode::OK, headers, body: Body::from_slice("") };
    let lines = js::serialize_headers(&export_response(response).unwrap().headers());
    assert_eq!(lines, "a:1: 2\nset-cookie:x=1, y\nset-cookie:z=2\n");
}

#[wasm_bindgen_test]
fn an_rpc_message_keeps_every_byte_and_any_other_value_is_an_error() {
    let text: String = (0..=255).map(char::from).collect();
    for body in [None, Some(vec![]), Some(vec![0, 255])] {
        let sent =
            RpcMessage { text: text.clone(), body: body.as_deref().map(Uint8Array::from_slice) };
        let received = decode_rpc_message(encode_rpc_message(sent)).unwrap();
        assert_eq!((&received.text, received.body.map(|body| body.to_vec())), (&text, body));
    }
    for source in ["7", "null", "[]", "{}", "['text', 7]"] {
        assert!(decode_rpc_message(evaluate_js(source)).is_err(), "{source}");
    }
}

#[wasm_bindgen_test]
async fn a_binding_that_is_missing_or_throws_is_an_error_and_not_an_exception() {
    run_in_task(async {
        let object = ObjectAddress::for_health_check(ObjectClass::Store, &Placement::default());
        for bindings in [
            "{}",
            "{ STORE: { getByName: () => ({ ask() { throw 7 } }) } }",
            "{ STORE: { getByName: () => ({ ask: () => Promise.reject(7) }) } }",
        ] {
            let message = RpcMessage { text: String::new(), body: None };
            let result = create_runtime(bindings).send_rpc(&object, message).await;
            assert_eq!(result.err().map(|error| error.kind), Some(ErrorKind::Rpc), "{bindings}");
        }
    })
    .await;
}

#[wasm_bindgen_test]
fn an_error_never_holds_a_query() {
    let thrown: JsValue = evaluate_js("new TypeError('cannot load https://a.example/x?card=4111')");
    let error = Err::<(), _>(thrown).or_error(ErrorKind::OriginFailed).unwrap_err();
    assert_eq!(error.message, "cannot load https://a.example/x");
}

#[wasm_bindgen_test]
fn a_policy_may_be_a_table_or_its_json() {
    for bindings in ["{ POLICY: { a: [1] } }", r#"{ POLICY: '{"a":[1]}' }"#] {
        assert_eq!(read_variables(&evaluate_js(bindings)).policy.unwrap(), r#"{"a":[1]}"#);
    }
    assert_eq!(read_variables(&evaluate_js("{}")).policy, None);
}

#[wasm_bindgen_test]
async fn a_timeout_ends_only_a_future_that_takes_longer() {
    run_in_task(async {
        let runtime = create_runtime("{}");
        assert_eq!(runtime.with_timeout(SECOND, runtime.sleep(MILLISECOND)).await, Some(()));
        assert_eq!(runtime.with_timeout(MILLISECOND, pending::<()>()).await, None);

        // The task's one timer is still set for the first of these when the second starts.
        let promise = executor::await_promise(evaluate_js("Promise.resolve()"));
        assert!(runtime.with_timeout(10 * MILLISECOND, promise).await.is_some());
        let started_at = runtime.now();
        assert_eq!(runtime.with_timeout(40 * MILLISECOND, pending::<()>()).await, None);
        assert!(runtime.now() - started_at >= 35 * MILLISECOND);
    })
    .await;
}

#[wasm_bindgen_test]
fn a_task_that_the_runtime_abandoned_is_dropped_after_30_seconds() {
    let resource = Rc::new(());
    let task_resource = resource.clone();
    let (_, is_running) = executor::spawn_task(async move {
        let _resource = task_resource;
        pending().await
    });
    assert!(is_running);
    executor::reap_abandoned_tasks(js::get_uptime_millis() + 20_000.0);
    assert_eq!(Rc::strong_count(&resource), 2);
    executor::reap_abandoned_tasks(js::get_uptime_millis() + 40_000.0);
    assert_eq!(Rc::strong_count(&resource), 1);
}
