//! Builds the response to a repeated write.

use serde::Serialize;

use super::stored_body::{PartPosition, RecordLocation, StoredBodyReader};
use crate::{
    body::{BodyWriter, MemoryAccount},
    config::OmittedBody,
    error::{ErrorKind, Result},
    error_response::ResponseMeta,
    event::Outcome,
    gateway::RequestContext,
    gateway_error::GatewayError,
    http::{Headers, StatusCode, is_null_body_status},
    idempotency::{BODY_HEADER, BodyStorage, REPLAY_HEADER, StoredResponse},
    platform::{Body, Bytes, Response, WorkerRuntime},
};

pub struct Replay<R: WorkerRuntime> {
    pub record: RecordLocation,
    pub response: StoredResponse,
    /// Set if the body is inline.
    pub body: Option<R::Bytes>,
}

#[derive(Serialize)]
struct NullData<'a> {
    data: (),
    meta: ResponseMeta<'a>,
}

pub fn build_replay<R: WorkerRuntime>(
    context: &RequestContext<R>,
    Replay { record, response: stored, body }: Replay<R>,
    memory: &MemoryAccount,
) -> Result<Response<R>> {
    let status = StatusCode::from_u16(stored.status)
        .map_err(|_| ErrorKind::Format.with_message("a record has an invalid status"))?;
    let mut response =
        Response { status, headers: Headers::from_lines(stored.headers), body: Body::Empty };
    match stored.body {
        _ if is_null_body_status(status) => {}
        BodyStorage::Inline => response.body = body.map_or(Body::Empty, Body::Bytes),
        BodyStorage::Parts { length } => {
            response.body = stream_parts(context, record, length, memory)?
        }
        BodyStorage::Omitted => response = replace_omitted_body(context, response),
    }
    Ok(mark_as_replay(context, response))
}

/// For a repeat that must neither run nor see the first response, which had `status`.
pub fn build_withheld<R: WorkerRuntime>(context: &RequestContext<R>, status: u16) -> Response<R> {
    let cause = "was made for a token with other roles or permissions";
    mark_as_replay(context, build_unavailable(context, status, cause))
}

fn mark_as_replay<R: WorkerRuntime>(
    context: &RequestContext<R>,
    mut response: Response<R>,
) -> Response<R> {
    response.headers.set(REPLAY_HEADER, 1);
    context.log.set_outcome(Outcome::Replayed);
    response
}

fn replace_omitted_body<R: WorkerRuntime>(
    context: &RequestContext<R>,
    mut response: Response<R>,
) -> Response<R> {
    let policy = context.policy();
    if policy.idempotency.omitted_body == OmittedBody::Error {
        return build_unavailable(context, response.status.as_u16(), "was too large or truncated");
    }
    let null_data =
        NullData { data: (), meta: policy.get_response_meta(context.client.request_id) };
    response.body = Body::from_slice(serde_json::to_vec(&null_data).unwrap_or_default());
    response.headers.set("Content-Type", "application/json");
    response.headers.set(BODY_HEADER, "omitted");
    response
}

fn build_unavailable<R: WorkerRuntime>(
    context: &RequestContext<R>,
    status: u16,
    cause: &str,
) -> Response<R> {
    let policy = context.policy();
    let error = GatewayError::from(ErrorKind::ResponseUnavailable.with_message(format!(
        "The first request with this Idempotency-Key ran and got status {status}, but its response \
         {cause} and cannot be replayed. Do not retry with a new key, which would run it again"
    )));
    let (mut response, code) =
        error.to_response(policy.error_format, policy.get_response_meta(context.client.request_id));
    context.log.set_gateway_error(&error, code);
    // Stripe's and OpenAI's SDKs retry a 500 unless they are told not to.
    response.headers.append("X-Should-Retry", false);
    response.headers.append("Stripe-Should-Retry", false);
    response.headers.append(BODY_HEADER, "omitted");
    response
}

/// Fetches each chunk as the client takes the one before, so the body's size costs no memory.
fn stream_parts<R: WorkerRuntime>(
    context: &RequestContext<R>,
    record: RecordLocation,
    length: u64,
    memory: &MemoryAccount,
) -> Result<Body<R>> {
    let (body, mut writer) =
        BodyWriter::create(context.runtime, Some(length), context.policy().timing.origin_timeout)?;
    let (log, mut reader) = (context.log.clone(), StoredBodyReader::new(record, memory));
    context.runtime.spawn(async move {
        let (mut position, mut sent_length) = (PartPosition::default(), 0);
        while sent_length < length {
            let result = reader.read_chunk(log.runtime(), position).await;
            let Ok((chunk, next_position)) = result.map_err(|error| log.add_body_error(error))
            else {
                break;
            };
            let chunk_length = chunk.byte_length();
            if writer.write(chunk).await.is_err() {
                break;
            }
            (position, sent_length) = (next_position, sent_length + chunk_length);
        }
        writer.finish(sent_length == length);
    });
    Ok(body)
}
