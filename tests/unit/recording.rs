//! The recorder and the spool, which are private to the [`Gateway`].

use bawaba::{
    gateway::Gateway,
    http::Method,
    platform::{Body, ByteStream, Request, Response, WorkerRuntime},
    time::SECOND,
};

use super::{
    authenticator::IDENTITY_JSON,
    create_headers,
    fake_runtime::{FakeRuntime, create_body},
    load_shipped_config,
};

/// Returns a gateway whose origin responds to one write, and the body of that response.
fn create_gateway(runtime: &FakeRuntime, body_length: usize) -> (Gateway, Vec<u8>) {
    // The period is prime, so a chunk at a wrong offset has other bytes.
    let body: Vec<u8> = (0..251).cycle().take(body_length).collect();
    runtime.queue_origin_response(200, IDENTITY_JSON);
    runtime.queue_origin_response(201, body.clone());
    (Gateway::new(load_shipped_config()), body)
}

fn send_write(runtime: &FakeRuntime, gateway: &Gateway) -> Response<FakeRuntime> {
    let request = Request {
        method: Method::POST,
        url: "https://api.example/api/v1/a%2Fb;c?d=%20".into(),
        headers: create_headers(&[("Authorization", "Bearer a"), ("Idempotency-Key", "k")]),
        body: create_body(b"{}".to_vec()),
    };
    runtime.block_on(gateway.handle_request(runtime, runtime.generate_request_id(), request))
}

fn read_body(runtime: &FakeRuntime, response: Response<FakeRuntime>) -> Vec<u8> {
    assert_eq!(response.status, 201);
    match response.body {
        Body::Empty => Vec::new(),
        Body::Bytes(bytes) => bytes.0,
        Body::Stream(mut stream) => runtime.block_on(async {
            let mut bytes = Vec::new();
            while let Some(chunk) = stream.read(1 << 16).await.unwrap() {
                bytes.extend(chunk.0);
            }
            bytes
        }),
    }
}

#[track_caller]
fn assert_replays(runtime: &FakeRuntime, gateway: &Gateway, expected: &[u8]) {
    let replay = send_write(runtime, gateway);
    assert_eq!(replay.headers.get("idempotency-replay"), Some("1"));
    assert!(read_body(runtime, replay) == expected, "the replay has another body");
}

#[test]
fn a_body_is_stored_in_parts_only_above_128_kib_and_replays_whole() {
    for (length, has_parts) in
        [(0, false), (128 << 10, false), ((128 << 10) + 1, true), (1 << 20, true)]
    {
        let runtime = FakeRuntime::new();
        let (gateway, expected) = create_gateway(&runtime, length);
        assert!(read_body(&runtime, send_write(&runtime, &gateway)) == expected, "{length}");
        assert_eq!(!runtime.get_rpc_calls("PutPart").is_empty(), has_parts, "{length}");
        assert_replays(&runtime, &gateway, &expected);
    }
}

#[test]
fn a_stalled_client_does_not_delay_the_record_and_then_reads_from_storage() {
    let runtime = FakeRuntime::new();
    let (gateway, expected) = create_gateway(&runtime, 2 << 20);
    let unread_response = send_write(&runtime, &gateway);
    runtime.advance_clock(SECOND);
    assert_eq!(runtime.get_rpc_calls("Settle").len(), 1);
    assert!(read_body(&runtime, unread_response) == expected, "the client got another body");
    assert!(!runtime.get_rpc_calls("GetPart").is_empty());
}

#[test]
fn a_response_is_recorded_after_its_client_has_disconnected() {
    let runtime = FakeRuntime::new();
    let (gateway, expected) = create_gateway(&runtime, 2 << 20);
    drop(send_write(&runtime, &gateway));
    assert_replays(&runtime, &gateway, &expected);
}

#[test]
fn the_origin_gets_the_path_and_query_as_they_were_sent() {
    let runtime = FakeRuntime::new();
    send_write(&runtime, &create_gateway(&runtime, 0).0);
    let urls = runtime.environment.origin_urls.borrow();
    assert_eq!(urls[1], "https://origin.example/shop/v1/a%2Fb;c?d=%20");
}
