//! Clients that send bursts, retry, reuse keys, transfer slowly and disconnect.

use std::{pin::pin, rc::Rc};

use bawaba::{
    http::Headers,
    platform::{Body, ByteSink, Bytes, Request, Response},
};
use futures_channel::oneshot;
use futures_util::future::{Either, join_all, select};
use serde_json::Value;

use crate::{
    clock::{MINUTE, Millis, SECOND},
    environment::TestEnvironment,
    history::{Fault, ReceivedResponse, RequestSpec, ResponseKind, SentRequest},
    invocation::{Invocation, read_body},
    limits::{Limit, Meter},
    origin::{LOOKUP_HEADER, RUN_HEADER},
    pipe::{Blob, create_pipe},
    policy::{CALLERS, IP_ADDRESSES, Route},
};

/// How long an invocation may run after its client has disconnected.
pub const DISCONNECT_GRACE_PERIOD: Millis = 30 * SECOND;

const RESPONSE_TIMEOUT: Millis = 30 * MINUTE;

/// Sends one caller's requests, starting within `start_period`. `scale` lengthens a burst.
pub async fn run_client(environment: &Rc<TestEnvironment>, start_period: Millis, scale: u64) {
    let caller = environment.sample_choice(&CALLERS);
    environment.clock.sleep(environment.sample_range(0..start_period)).await;
    let (max_count, max_interval) = environment.sample_choice(&[
        (45 * scale, 40),
        (25 * scale, 2),
        (20, 2 * SECOND),
        (8, MINUTE),
    ]);
    let ip_address = environment.sample_choice(&IP_ADDRESSES);
    let write_probability = environment.sample_choice(&[0.0, 0.5, 1.0]);
    let key_count = environment.sample_choice(&[2, 6, 40]);
    let main_route = environment.sample_choice(&[
        Route::Orders,
        Route::Images,
        Route::Batch,
        Route::Completions,
    ]);
    let mut delay = 0;
    let requests = (0..environment.sample_range(1..max_count)).map(|_| {
        let mut spec = RequestSpec {
            caller,
            ip_address,
            key: None,
            method: "GET",
            route: Route::Orders,
            uses_alias: environment.sample_bool(0.2),
            isolate_index: None,
            body: Blob::default(),
        };
        if environment.sample_bool(write_probability) {
            spec.route = if environment.sample_bool(0.7) { main_route } else { Route::Orders };
            let key = 100 * spec.route as u64 + environment.sample_range(0..key_count);
            spec.key = environment.sample_bool(0.9).then_some(key);
            spec.method = if spec.key.is_some() { "POST" } else { "PUT" };
            let length = if key == 5 { 150_000 } else { 12 };
            spec.body = Blob::generate(environment.sample_bool(0.03).into(), length);
        }
        delay += environment.sample_range(0..max_interval);
        let timer = environment.clock.sleep(delay);
        async move {
            timer.await;
            send_with_retry(environment, spec).await;
        }
    });
    join_all(requests).await;
}

/// Sends one caller's requests at a steady rate and with the same checks, so that they take leases.
pub async fn run_burst(environment: &Rc<TestEnvironment>, start_period: Millis, scale: u64) {
    environment.clock.sleep(environment.sample_range(0..start_period)).await;
    let caller = environment.sample_choice(&CALLERS);
    let ip_address = environment.sample_choice(&IP_ADDRESSES);
    let isolate_index = environment.sample_bool(0.7).then(|| environment.sample_isolate_index());
    let max_interval = environment.sample_choice(&[15, 50, 120, 300]);
    let route = environment.sample_choice(&[Route::Orders, Route::Orders, Route::Batch]);
    let key_count = environment.sample_choice(&[None, None, Some(4), Some(30), Some(900)]);
    let uses_alias = environment.sample_bool(0.3);
    let mut delay = 0;
    let requests = (0..environment.sample_range(5..40 * scale)).map(|_| {
        let key =
            key_count.map(|count| 1000 * (route as u64 + 1) + environment.sample_range(0..count));
        let spec = RequestSpec {
            caller,
            ip_address,
            key,
            method: match (key, route) {
                (Some(_), _) => "POST",
                (None, Route::Orders) => "GET",
                (None, _) => "PUT",
            },
            route,
            // The other address has other checks, so such a request returns the lease.
            uses_alias: uses_alias != environment.sample_bool(0.02),
            isolate_index,
            body: Blob::default(),
        };
        delay += environment.sample_range(0..max_interval);
        let timer = environment.clock.sleep(delay);
        async move {
            timer.await;
            send_request(environment, spec).await;
        }
    });
    join_all(requests).await;
}

async fn send_with_retry(environment: &Rc<TestEnvironment>, spec: RequestSpec) {
    for _ in 0..3 {
        let status = send_request(environment, spec.clone()).await;
        let is_final = status.is_some_and(|status| status < 500 && status != 429);
        if spec.key.is_none() || (is_final && environment.sample_bool(0.9)) {
            return;
        }
        let delay = environment.sample_choice(&[0, SECOND, 6 * SECOND, 20 * SECOND, 95 * SECOND]);
        environment.clock.sleep(delay).await;
    }
}

/// Returns the status of a response that arrived whole.
async fn send_request(environment: &Rc<TestEnvironment>, spec: RequestSpec) -> Option<u16> {
    let (clock, fault_rates) = (&environment.clock, environment.fault_rates.get());
    let is_slow = environment.sample_bool(fault_rates.slow_client);
    let request = build_request(environment, &spec, is_slow);
    let (index, isolate_index) = (environment.history.borrow().requests.len(), spec.isolate_index);
    environment.history.borrow_mut().requests.push(SentRequest {
        index,
        spec,
        sent_at: clock.now(),
        run_index: None,
        response: None,
        ended_at: 0,
        has_disconnected: false,
        logged_error: None,
    });

    let (tasks, response) = environment.dispatch_request(request, Some(index), isolate_index);
    let timeout = if environment.sample_bool(fault_rates.disconnect) {
        environment.sample_range(0..environment.sample_choice(&[SECOND, SECOND, MINUTE]))
    } else {
        RESPONSE_TIMEOUT
    };
    let has_disconnected = {
        let receive = pin!(receive_response(environment, index, response, is_slow));
        matches!(select(receive, pin!(clock.sleep(timeout))).await, Either::Right(_))
    };
    if has_disconnected {
        assert!(timeout < RESPONSE_TIMEOUT, "request {index} never ended");
        environment.count_event("disconnect");
        let environment = environment.clone();
        clock.spawn(async move {
            environment.clock.sleep(DISCONNECT_GRACE_PERIOD).await;
            if tasks.is_busy() {
                environment.record_fault(Fault::InvocationCancelled);
                tasks.cancel_all();
            }
        });
    }
    let request = &mut environment.history.borrow_mut().requests[index];
    (request.ended_at, request.has_disconnected) = (clock.now(), has_disconnected);
    request.response.as_ref().filter(|response| response.body.is_some()).map(|found| found.status)
}

fn build_request(
    environment: &Rc<TestEnvironment>,
    spec: &RequestSpec,
    is_slow: bool,
) -> Request<Invocation> {
    let mut headers = Headers::default();
    headers.append("Authorization", format!("Bearer {}", spec.caller.token));
    headers.append("CF-Connecting-IP", spec.ip_address);
    if let Some(key) = spec.key {
        headers.append("Idempotency-Key", key);
    }
    let mut body = Body::Empty;
    if !spec.body.0.is_empty() {
        let declared_length = environment.sample_bool(0.7).then_some(spec.body.byte_length());
        if let Some(length) = declared_length {
            headers.append("Content-Length", length);
        }
        let (reader, mut writer) = create_pipe(declared_length);
        body = Body::Stream(reader);
        let (upload, task_environment) = (spec.body.clone(), environment.clone());
        environment.clock.spawn(async move {
            for chunk in upload.0.chunks(upload.0.len() / 2) {
                if is_slow {
                    task_environment.clock.sleep(task_environment.sample_range(0..SECOND)).await;
                }
                drop(writer.write(Blob::from_slice(chunk)).await);
            }
            writer.close();
        });
    }
    let prefix = if spec.uses_alias { "alias" } else { "v1" };
    let url = format!("https://api.example/{prefix}{}", spec.route.to_path());
    Request { method: spec.method.parse().unwrap(), url, headers, body }
}

async fn receive_response(
    environment: &TestEnvironment,
    index: usize,
    response: oneshot::Receiver<Response<Invocation>>,
    is_slow: bool,
) {
    let Ok(response) = response.await else { return };
    let kind = classify_response(&response, &environment.history.borrow().policy.limits);
    let retry_after = response.headers.get("retry-after");
    environment.history.borrow_mut().requests[index].response = Some(ReceivedResponse {
        headers_at: environment.clock.now(),
        status: response.status.as_u16(),
        kind,
        retry_after: retry_after.map(|seconds| seconds.parse::<u64>().unwrap() * SECOND),
        shadow_name: response.headers.get("x-ratelimit-shadow").map(str::to_owned),
        body: None,
    });
    let body = read_body(environment, response.body, if is_slow { 15 * SECOND } else { 0 }).await;
    environment.history.borrow_mut().requests[index].response.as_mut().unwrap().body = body;
}

fn classify_response(response: &Response<Invocation>, limits: &[Limit]) -> ResponseKind {
    let Response { status, headers, body } = response;
    if headers.contains("idempotency-body") {
        return ResponseKind::ReplayedWithoutBody;
    }
    if let Some(run_index) = headers.get(RUN_HEADER).map(|index| index.parse().unwrap()) {
        return if headers.contains("idempotency-replay") {
            ResponseKind::Replayed { run_index }
        } else {
            ResponseKind::Forwarded { run_index }
        };
    }
    if headers.contains(LOOKUP_HEADER) {
        return ResponseKind::LookupRejected;
    }
    let Body::Bytes(body) = body else { panic!("the gateway's {status} has no body") };
    let error = &serde_json::from_slice::<Value>(&body.0).unwrap()["error"];
    let (code, message) = (error["code"].as_str().unwrap(), error["message"].as_str().unwrap());
    let find_limit = |name: &str, has_meter: fn(Meter) -> bool| {
        let index = limits.iter().position(|limit| limit.name == name && has_meter(limit.meter));
        ResponseKind::Limited { limit_index: index.unwrap_or_else(|| panic!("no limit: {error}")) }
    };
    let name = match message {
        "Monthly API quota exceeded for this store" => "month",
        "Too many images requests at once for this store" => "images",
        _ => message.rsplit(' ').next().unwrap(),
    };
    match (status.as_u16(), code) {
        (429, "too_many_concurrent") if message.contains("Idempotency-Key") => {
            ResponseKind::KeyBusy
        }
        (429, "too_many_concurrent") => find_limit(name, |meter| meter == Meter::Slots),
        (429, "rate_limited") => {
            find_limit(name, |meter| !matches!(meter, Meter::Slots | Meter::Month))
        }
        (402, "quota_exceeded") => find_limit(name, |meter| meter == Meter::Month),
        (409, "outcome_unknown") => ResponseKind::OutcomeUnknown,
        (422, "idempotency_key_reuse") => ResponseKind::KeyReused,
        (502 | 504, "server_error") => ResponseKind::OriginFailed,
        (503, "server_error") => ResponseKind::Unavailable,
        _ => panic!("unexpected {status}: {error}"),
    }
}
