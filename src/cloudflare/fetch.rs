//! The Worker's `fetch` handler.

use std::{cell::RefCell, rc::Rc};

use js_sys::{JSON, Promise, Reflect};
use wasm_bindgen::prelude::*;
use worker_sys::Context;

use super::{
    app::AppCall,
    executor::spawn_task,
    js::Bindings,
    message::{export_response, import_request},
    worker_runtime::{CloudflareWorker, RequestScope},
};
use crate::{config::Variables, worker::Worker};

/// How many configurations keep their caches. An app may mount several gateways.
const MAX_WORKERS: usize = 8;

/// A [`Worker`], and what it was built from.
struct ConfiguredWorker {
    bindings: Bindings,
    variables: Variables,
    worker: Rc<Worker>,
}

thread_local! {
    static WORKERS: RefCell<Vec<ConfiguredWorker>> = const { RefCell::new(Vec::new()) };
}

#[wasm_bindgen(js_name = handleFetch)]
pub fn handle_fetch(
    request: web_sys::Request,
    bindings: Bindings,
    context: Context,
    console_page: JsValue,
    app_call: Option<AppCall>,
) -> Promise {
    let worker = get_worker(&bindings, app_call.as_ref());
    let runtime = CloudflareWorker::new(context, bindings, RequestScope { app_call, console_page });
    let task_runtime = runtime.clone();
    let (response, is_running) = spawn_task(async move {
        let response = worker.handle_request(&task_runtime, import_request(request)?).await;
        Ok(export_response(response)?.into())
    });
    // A disconnect must not stop a write before it is recorded, nor a lookup that others wait for.
    if is_running {
        let _ = runtime.0.context.wait_until(&response);
    }
    response
}

/// Cloudflare may keep an isolate when only its variables change, so they are checked each time.
fn get_worker(bindings: &Bindings, app_call: Option<&AppCall>) -> Rc<Worker> {
    WORKERS.with_borrow_mut(|workers| {
        if let Some(current) = workers.iter().find(|current| *current.bindings == **bindings) {
            return current.worker.clone();
        }
        let variables = Variables {
            has_app: app_call.is_some_and(AppCall::has_app),
            has_identify: app_call.is_some_and(AppCall::has_identify),
            ..read_variables(bindings)
        };
        let previous = workers.extract_if(.., |previous| previous.variables == variables).next();
        let worker =
            previous.map_or_else(|| Rc::new(Worker::new(&variables)), |previous| previous.worker);
        workers.truncate(MAX_WORKERS - 1);
        workers.insert(
            0,
            ConfiguredWorker { bindings: bindings.clone(), variables, worker: worker.clone() },
        );
        worker
    })
}

pub fn read_variables(bindings: &JsValue) -> Variables {
    let read = |name: &str| Reflect::get(bindings, &name.into()).unwrap_or_default();
    let policy = read("POLICY");
    Variables {
        origin_url: read("ORIGIN_URL").as_string(),
        origin_secret: read("ORIGIN_SECRET").as_string(),
        admin_token: read("ADMIN_TOKEN").as_string(),
        admin_tokens: read("ADMIN_TOKENS").as_string(),
        jwt_secret: read("JWT_SECRET").as_string(),
        policy: policy.as_string().or_else(|| JSON::stringify(&policy).ok()?.as_string()),
        ..Variables::default()
    }
}
