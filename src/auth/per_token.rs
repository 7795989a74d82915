//! Names the store of a token that is its own.

use super::Token;
use crate::{
    config::Config,
    durable_objects::{admin_messages::InspectStore, rpc},
    error::Result,
    identity::Id,
    platform::{ObjectAddress, WorkerRuntime},
};

/// An origin may ignore the scheme, so a token has one store under all of them. Release 0.2.0 had a
/// store for each scheme. One of those stays in use for as long as it holds anything.
pub async fn find_store_id(
    runtime: &impl WorkerRuntime,
    config: &Config,
    token: &Token,
) -> Result<Id> {
    let (id, scheme_id) = (token.to_store_id(&config.policy.identity), token.to_default_key_id());
    if id == scheme_id {
        return Ok(id);
    }
    let placement = config.policy.limits.placement.clone();
    let object = ObjectAddress::for_store(&scheme_id, &placement);
    let request = InspectStore {
        caller: None,
        checks: Vec::new(),
        has_caller_limits: false,
        edit: None,
        placement,
    };
    let snapshot = rpc::call(runtime, &object, &request).await?;
    let is_in_use =
        snapshot.is_some_and(|store| store.is_known || !store.overrides.fields.is_empty());
    Ok(if is_in_use { scheme_id } else { id })
}
