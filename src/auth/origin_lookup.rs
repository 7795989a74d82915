//! Asks the origin whom a token belongs to.

use std::rc::Rc;

use super::Token;
use crate::{
    body::{BodyReader, MemoryAccount},
    config::Config,
    error::{ErrorKind, Result},
    forwarding::{
        ClientInfo, add_gateway_headers, remove_encoding_headers, remove_hop_by_hop_headers,
    },
    gateway_error::{BufferedResponse, GatewayError},
    http::{Headers, JsonDocument, Method, USER_AGENT},
    identity::{Identity, IdentityFields},
    platform::{Body, Request, Response, WorkerRuntime},
    time::Duration,
};

const MAX_RESPONSE_BYTES: u64 = 512 << 10;

pub async fn look_up_identity<R: WorkerRuntime>(
    runtime: &R,
    config: &Config,
    memory: &MemoryAccount,
    path: &str,
    fields: &IdentityFields,
    token: &Token,
    client: &ClientInfo,
) -> Result<Identity, GatewayError> {
    let mut request = build_lookup_request(config, path, client);
    token.add_to_headers(&config.policy.identity, &mut request.headers);
    let timeout = config.policy.timing.lookup_timeout;
    let response = buffer_response(runtime, memory, timeout, runtime.fetch_origin(request)).await;
    let response = response.map_err(|error| error.context("the lookup failed"))?;
    let to_error = |message: String| ErrorKind::Lookup.with_message(message).into();
    match response.status.as_u16() {
        200..=299 => match JsonDocument::parse(&response.body) {
            Some(document) => {
                Ok(Identity::from_document(&document, fields, token.to_default_key_id())?)
            }
            None => Err(to_error("the lookup's response is not JSON".into())),
        },
        401 | 403 | 429 => Err(GatewayError::SourceResponse(Rc::new(response))),
        status => Err(to_error(format!("the lookup got status {status}"))),
    }
}

/// The gateway's own GET of `path` at the origin, without a credential.
pub fn build_lookup_request<R: WorkerRuntime>(
    config: &Config,
    path: &str,
    client: &ClientInfo,
) -> Request<R> {
    let mut headers = Headers::default();
    headers.append("Accept", "application/json");
    headers.append("User-Agent", USER_AGENT);
    add_gateway_headers(&mut headers, config, client, None);
    let url = match &config.origin {
        Some(origin) => [&origin.base, &origin.path, path].concat(),
        None => [&client.scheme, "://", &client.host, path].concat(),
    };
    Request { method: Method::GET, url, headers, body: Body::Empty }
}

/// Reads a whole response within `timeout`. Each failure is of kind [`ErrorKind::Lookup`].
pub async fn buffer_response<R: WorkerRuntime>(
    runtime: &R,
    memory: &MemoryAccount,
    timeout: Duration,
    fetch: impl Future<Output = Result<Response<R>>>,
) -> Result<BufferedResponse> {
    let read = async {
        let Response { status, mut headers, body } = fetch.await?;
        remove_hop_by_hop_headers(&mut headers, |_| false);
        remove_encoding_headers(&mut headers);
        let mut reader = BodyReader::new(body, headers.content_length(), memory);
        let body = reader.read_to_end(MAX_RESPONSE_BYTES).await?.ok_or_else(|| {
            ErrorKind::Lookup
                .with_message(format!("the response is over {MAX_RESPONSE_BYTES} bytes"))
        })?;
        Ok(BufferedResponse { status, headers: headers.to_lines(), body })
    };
    let result: Result<_> = runtime.with_timeout(timeout, read).await.unwrap_or_else(|| {
        Err(ErrorKind::Lookup.with_message(format!("timed out after {} ms", timeout.as_millis())))
    });
    result.map_err(|error| error.with_kind(ErrorKind::Lookup))
}
