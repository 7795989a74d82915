//! Asks the library's `identify` function who the caller is.

use std::rc::Rc;

use super::{Token, origin_lookup::buffer_response};
use crate::{
    body::MemoryAccount,
    config::Policy,
    error::ErrorKind,
    gateway_error::GatewayError,
    http::JsonDocument,
    identity::{Id, Identity, IdentityFields},
    platform::{IdentifyResult, WorkerRuntime},
};

pub async fn call_identify(
    runtime: &impl WorkerRuntime,
    policy: &Policy,
    fields: &IdentityFields,
    memory: &MemoryAccount,
) -> Result<Identity, GatewayError> {
    let timeout = policy.timing.lookup_timeout;
    let result =
        runtime.with_timeout(timeout, runtime.call_identify()).await.unwrap_or_else(|| {
            Err(ErrorKind::Lookup
                .with_message(format!("timed out after {} ms", timeout.as_millis())))
        });
    match result.map_err(|error| error.context("identify failed"))? {
        IdentifyResult::Identity(json) => {
            let document = JsonDocument::parse(json.as_bytes())
                .ok_or_else(|| ErrorKind::Lookup.with_message("identify's result is not JSON"))?;
            // `fields` requires `keyId`, so the default never applies.
            Ok(Identity::from_document(&document, fields, Id::from_hash("unused", &[0; 32]))?)
        }
        IdentifyResult::Anonymous => {
            Err(Token::to_rejection(&policy.identity, "A valid credential is required").into())
        }
        IdentifyResult::Rejected(response) => {
            let response =
                buffer_response(runtime, memory, timeout, async { Ok(response) }).await?;
            Err(GatewayError::SourceResponse(Rc::new(response)))
        }
    }
}
