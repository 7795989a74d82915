//! An origin that can be slow, fail, reset, truncate and revoke tokens. It deduplicates nothing.

use std::rc::Rc;

use bawaba::{
    error::{ErrorKind, Result},
    http::{Headers, StatusCode},
    platform::{Body, ByteSink, Bytes, Request, Response},
};
use serde_json::json;

use crate::{
    clock::{Millis, SECOND},
    environment::TestEnvironment,
    history::{FailedLookup, Run},
    invocation::{Invocation, read_body},
    pipe::{Blob, PipeWriter, create_pipe},
    policy::{CALLERS, COST_HEADER, MAX_STORED_BYTES, ORIGIN_TIMEOUT, PLANS, get_plan_index},
};

pub const RUN_HEADER: &str = "Run-Index";
pub const LOOKUP_HEADER: &str = "Lookup";
pub const MAX_LOOKUP_TIME: Millis = 200;

pub async fn handle_request(
    invocation: &Invocation,
    request: Request<Invocation>,
) -> Result<Response<Invocation>> {
    let environment = &invocation.environment;
    let authorization = request.headers.get("authorization").unwrap();
    let token = authorization.strip_prefix("Bearer ").unwrap().parse().unwrap();
    let revoked_at = environment.history.borrow().revoked_at.get(&token).copied();
    let is_revoked = revoked_at.is_some_and(|at| at <= environment.clock.now());
    if request.url.ends_with("/whoami") {
        handle_lookup(environment, invocation.request_index.unwrap(), token, is_revoked).await
    } else {
        run_handler(environment, invocation.request_index.unwrap(), request, is_revoked).await
    }
}

async fn handle_lookup(
    environment: &TestEnvironment,
    request_index: usize,
    token: usize,
    is_revoked: bool,
) -> Result<Response<Invocation>> {
    // What this lookup gives decides whether that 403 is stored, so it fails more often.
    let forbidden_run_index = {
        let history = environment.history.borrow();
        let is_forbidden = |run: &Run| run.has_responded && run.status == Some(403);
        history.requests[request_index]
            .run_index
            .filter(|index| is_forbidden(&history.runs[*index]))
    };
    let fault_rate =
        forbidden_run_index.map_or(environment.fault_rates.get().origin / 4.0, |_| 0.6);
    let status = if environment.sample_bool(fault_rate) {
        environment.sample_choice(&[None, Some(403), Some(429), Some(500)])
    } else {
        Some(if is_revoked { 401 } else { 200 })
    };
    if let Some(index) = forbidden_run_index {
        environment.history.borrow_mut().runs[index].next_lookup_status = status.or(Some(502));
    }
    environment.clock.sleep(environment.sample_range(1..MAX_LOOKUP_TIME)).await;
    if status != Some(200) {
        let lookup =
            FailedLookup { token, at: environment.clock.now(), status: status.unwrap_or(502) };
        environment.history.borrow_mut().failed_lookups.push(lookup);
    }
    let status = convert_status(status)?;
    let caller = CALLERS[token];
    let identity = json!({
        "key": token,
        "store": caller.store,
        "install": caller.install,
        "user": caller.user,
        "billing_day": environment.history.borrow().policy.get_billing_day(caller.store),
        "plan": PLANS[get_plan_index(caller.store)],
    });
    let (reader, mut writer) = create_pipe(None);
    environment.clock.spawn(async move {
        drop(writer.write(Blob::from_slice(identity.to_string().as_bytes())).await);
        writer.close();
    });
    let mut headers = Headers::default();
    headers.append(LOOKUP_HEADER, 1);
    Ok(Response { status, headers, body: Body::Stream(reader) })
}

/// `None` is a reset.
fn convert_status(status: Option<u16>) -> Result<StatusCode> {
    let status = status.ok_or(ErrorKind::OriginFailed.with_message("the connection was reset"))?;
    Ok(StatusCode::from_u16(status).unwrap())
}

async fn run_handler(
    environment: &Rc<TestEnvironment>,
    request_index: usize,
    request: Request<Invocation>,
    is_revoked: bool,
) -> Result<Response<Invocation>> {
    let sample_fault = || environment.sample_bool(environment.fault_rates.get().origin);
    let delay = environment.sample_range(if sample_fault() { 0..130 * SECOND } else { 0..400 });
    let status = if is_revoked {
        Some(401)
    } else if sample_fault() {
        environment.sample_choice(&[None, Some(500), Some(503), Some(429), Some(400), Some(403)])
    } else {
        Some(201)
    };
    let is_large = environment.sample_bool(0.01);
    let large_lengths = [20_000, 200_000, MAX_STORED_BYTES, MAX_STORED_BYTES + 1];
    let length = if is_large { environment.sample_choice(&large_lengths) } else { 24 };
    let max_cost = environment.sample_choice(&[12, 12, 12, 200]);
    let reported_cost = environment.sample_bool(0.9).then(|| environment.sample_range(0..max_cost));

    let (run_index, started_at) =
        (environment.history.borrow().runs.len(), environment.clock.now());
    let body = Blob::generate(run_index as u64, length);
    let store = request.headers.get("x-gateway-store").map(|id| id.parse::<u64>().unwrap());
    let expected_upload = {
        let mut history = environment.history.borrow_mut();
        history.runs.push(Run {
            started_at,
            is_identified: store.is_some(),
            active_until: started_at + delay.min(ORIGIN_TIMEOUT),
            status,
            reported_cost,
            next_lookup_status: None,
            has_responded: false,
            is_body_faulty: false,
            body: body.clone(),
        });
        let request = &mut history.requests[request_index];
        let earlier_run = request.run_index.replace(run_index);
        assert_eq!(earlier_run, None, "request {request_index} was forwarded twice");
        let is_own_store = store.is_none_or(|store| store == request.spec.caller.store);
        assert!(is_own_store, "request {request_index} has X-Gateway-Store {store:?}");
        request.spec.body.clone()
    };
    let upload = read_body(environment, request.body, 0).await;
    assert_eq!(upload, Some(expected_upload), "the upload of request {request_index} changed");

    environment.clock.sleep(delay).await;
    let status = convert_status(status)?;
    environment.history.borrow_mut().runs[run_index].has_responded = true;
    let mut headers = Headers::default();
    headers.append(RUN_HEADER, run_index);
    if let Some(cost) = reported_cost {
        headers.append(COST_HEADER, cost);
    }
    let declared_length = environment.sample_bool(0.5).then_some(length as u64);
    if let Some(length) = declared_length {
        headers.append("Content-Length", length);
    }
    let (reader, writer) = create_pipe(declared_length);
    environment.clock.spawn(write_body(environment.clone(), run_index, body, writer));
    Ok(Response { status, headers, body: Body::Stream(reader) })
}

/// A slow body can outlast a claim's lifetime, or pause for longer than the origin timeout.
async fn write_body(
    environment: Rc<TestEnvironment>,
    run_index: usize,
    body: Blob,
    mut writer: PipeWriter,
) {
    let sample_fault = || environment.sample_bool(environment.fault_rates.get().origin);
    let (chunk_count, max_pause) = if sample_fault() {
        environment.sample_choice(&[(8, 70 * SECOND), (2, 130 * SECOND)])
    } else {
        environment.sample_choice(&[(1, 1), (2, 10), (3, 200)])
    };
    let truncated_at = sample_fault().then(|| environment.sample_range(0..chunk_count));
    for (index, chunk) in (0..).zip(body.0.chunks(body.0.len().div_ceil(chunk_count as usize))) {
        let pause = environment.sample_range(0..max_pause);
        if truncated_at == Some(index) || pause >= ORIGIN_TIMEOUT {
            environment.history.borrow_mut().runs[run_index].is_body_faulty = true;
        }
        environment.clock.sleep(pause).await;
        if truncated_at == Some(index) || writer.write(Blob::from_slice(chunk)).await.is_err() {
            return;
        }
        environment.history.borrow_mut().runs[run_index].active_until = environment.clock.now();
    }
    writer.close();
}
