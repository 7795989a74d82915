//! A duplicate's effect on the isolate's leases and cached rejections.

use std::pin::pin;

use bawaba::{
    durable_objects::{messages::LeaseRequest, rpc::RpcRequest},
    gateway::Gateway,
    http::Method,
    platform::{Request, Response, Runtime, WorkerRuntime},
    time::{Duration, SECOND},
};
use futures_util::future::{join, join_all, select};
use serde_json::{Value, json};

use super::{
    create_headers,
    fake_runtime::{FakeRuntime, ORIGIN_LATENCY, create_body},
    parse_edited_config,
};

/// An install's budget would count each rejection, and a counted rejection is never cached.
const MERCHANT_KEY_JSON: &str = r#"{"data":{"key_id":"key","store_id":42}}"#;

/// Returns a gateway whose origin responds to one lookup and one write.
fn create_gateway(runtime: &FakeRuntime, edits: &[(&str, Value)]) -> Gateway {
    runtime.queue_origin_response(200, MERCHANT_KEY_JSON);
    runtime.queue_origin_response(201, "{}");
    Gateway::new(parse_edited_config(edits).unwrap())
}

async fn send_write(runtime: &FakeRuntime, gateway: &Gateway, key: &str) -> Response<FakeRuntime> {
    let request = Request {
        method: Method::POST,
        url: "https://api.example/v1/orders".into(),
        headers: create_headers(&[("Authorization", "Bearer a"), ("Idempotency-Key", key)]),
        body: create_body(b"{}".to_vec()),
    };
    gateway.handle_request(runtime, runtime.generate_request_id(), request).await
}

/// Counts the calls for permits after five duplicates have waited `wait_time` for their replay.
fn count_lease_calls_after_wait(wait_time: Duration) -> usize {
    let runtime = FakeRuntime::new();
    let gateway = create_gateway(&runtime, &[]);
    let mut first_write = pin!(send_write(&runtime, &gateway, "a"));
    runtime.block_on(select(first_write.as_mut(), pin!(runtime.sleep(ORIGIN_LATENCY * 3 / 2))));
    assert_eq!(runtime.count_origin_calls(), 2, "the first write has not reached the origin");

    // The first write holds its claim for as long as it is not polled.
    let finish_first_write = async {
        runtime.sleep(wait_time).await;
        first_write.await
    };
    let duplicates = join_all((0..5).map(|_| send_write(&runtime, &gateway, "a")));
    let (replays, _) = runtime.block_on(join(duplicates, finish_first_write));
    assert!(replays.iter().all(|replay| replay.headers.contains("idempotency-replay")));
    runtime.advance_clock(SECOND);
    runtime.get_rpc_calls(LeaseRequest::METHOD).len()
}

#[test]
fn duplicates_start_a_lease_only_if_they_were_sent_in_the_last_2_seconds() {
    assert_eq!(count_lease_calls_after_wait(Duration::from_millis(1900)), 1);
    assert_eq!(count_lease_calls_after_wait(Duration::from_millis(2100)), 0);
}

#[test]
fn a_first_write_after_a_rejected_duplicate_gets_the_wait_of_its_billable_rule() {
    let rules = json!({
        "short": { "window": "10s", "requests": 1 },
        "billable": { "window": "hour", "requests": 5, "cost": { "POST /v1/orders": 5 } },
    });
    let runtime = FakeRuntime::new();
    let gateway = create_gateway(&runtime, &[("/limits/rules", rules)]);
    let get_retry_after = |key| {
        let response = runtime.block_on(send_write(&runtime, &gateway, key));
        response.headers.get("retry-after").map(|seconds| seconds.parse::<u64>().unwrap())
    };
    assert_eq!(get_retry_after("a"), None);
    assert_eq!(get_retry_after("a"), Some(10), "a duplicate does not meet the billable rule");
    assert_eq!(get_retry_after("b"), Some(3600));
}
