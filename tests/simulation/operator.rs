//! The operator's calls: overrides while clients are sending, and the final usage reports.

use std::rc::Rc;

use bawaba::{
    http::{Headers, Method},
    platform::{Body, ByteSink, Bytes, Request},
};
use serde_json::{Value, json};

use crate::{
    calendar::PERIOD_NAMES,
    clock::Millis,
    environment::TestEnvironment,
    history::{Override, UsageReport},
    invocation::{Invocation, read_body},
    pipe::{Blob, create_pipe},
};

/// Replaces the overrides of `store` a few times, up to `max_interval` apart. It stops after a call
/// that failed, which could otherwise be applied after the next one.
pub async fn run_operator(
    environment: &Rc<TestEnvironment>,
    store: u64,
    max_interval: Millis,
    scale: u64,
) {
    let sample_limit =
        || environment.sample_bool(0.6).then(|| environment.sample_range(1..80 * scale));
    for _ in 0..environment.sample_range(1..5) {
        environment.clock.sleep(environment.sample_range(0..max_interval)).await;
        let (per_minute, per_month) = (sample_limit(), sample_limit());
        let fields = [("requests_per_minute", per_minute), ("requests_per_month", per_month)];
        let body: Value =
            fields.into_iter().filter_map(|(name, limit)| Some((name, json!(limit?)))).collect();
        let body = per_minute.or(per_month).map(|_| body);
        let method = if body.is_some() { Method::PUT } else { Method::DELETE };
        let sent_at = environment.clock.now();
        let response =
            call_admin_api(environment, method, &format!("stores/{store}/limits"), body).await;
        let returned_at = response.map(|_| environment.clock.now());
        let entry = Override { store, per_minute, per_month, sent_at, returned_at };
        environment.history.borrow_mut().overrides.push(entry);
        if returned_at.is_none() {
            return;
        }
    }
}

pub async fn clear_overrides(environment: &Rc<TestEnvironment>, store: u64) {
    call_admin_api(environment, Method::DELETE, &format!("stores/{store}/limits"), None)
        .await
        .unwrap();
}

pub async fn read_usage(environment: &Rc<TestEnvironment>, store: u64) -> UsageReport {
    let sent_at = environment.clock.now();
    let usage = call_admin_api(environment, Method::GET, &format!("stores/{store}/usage"), None)
        .await
        .unwrap();
    UsageReport { store, read_during: sent_at..=environment.clock.now(), usage }
}

/// The usage export of each of [`PERIOD_NAMES`].
pub async fn read_exports(environment: &Rc<TestEnvironment>) -> Vec<Value> {
    let mut pages = Vec::new();
    for month in PERIOD_NAMES {
        let path = format!("usage?month={month}");
        pages.push(call_admin_api(environment, Method::GET, &path, None).await.unwrap());
    }
    pages
}

fn create_json_body(environment: &TestEnvironment, value: &Value) -> Body<Invocation> {
    let (reader, mut writer) = create_pipe(None);
    let bytes = Blob::from_slice(value.to_string().as_bytes());
    environment.clock.spawn(async move {
        drop(writer.write(bytes).await);
        writer.close();
    });
    Body::Stream(reader)
}

/// Returns `None` if a fault made the call fail.
async fn call_admin_api(
    environment: &Rc<TestEnvironment>,
    method: Method,
    path: &str,
    body: Option<Value>,
) -> Option<Value> {
    let mut headers = Headers::default();
    headers.append("Authorization", "Bearer admin");
    let url = format!("https://api.example/_gateway/{path}");
    let body = body.map_or(Body::Empty, |body| create_json_body(environment, &body));
    let (request, sent_at) = (Request { method, url, headers, body }, environment.clock.now());
    let response = environment.dispatch_request(request, None, None).1.await.ok()?;
    let body = read_body(environment, response.body, 0).await.unwrap();
    let value: Value = serde_json::from_slice(&body.0).unwrap();
    let fault_count = environment.history.borrow().count_faults(sent_at..=environment.clock.now());
    if response.status == 503 && fault_count > 0 {
        return None;
    }
    assert_eq!(response.status, 200, "{value}");
    Some(value)
}
