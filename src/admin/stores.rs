//! The paths under `/_gateway/stores/{store}/`.

use super::{
    context::AdminContext,
    input,
    limits::{Subject, handle_limits},
    record_search, records,
};
use crate::{
    durable_objects::CallerAddress,
    gateway_error::GatewayError,
    identity::{CallerName, Id},
    platform::{Response, WorkerRuntime},
    rejection::Rejection,
};

pub async fn route<R: WorkerRuntime>(
    context: &AdminContext<'_, R>,
    store_id: Id,
    path: &[&str],
) -> Result<Response<R>, GatewayError> {
    let locate = |caller| CallerAddress {
        store_id: store_id.clone(),
        caller,
        placement: context.limits.placement.clone(),
    };
    let install = |id| input::parse_id(id).map(|id| locate(CallerName::for_install(&id)));
    let merchant_key = |id| input::parse_id(id).map(|id| locate(CallerName::for_merchant_key(&id)));
    match *path {
        [resource @ ("usage" | "limits" | "window" | "month")] => {
            handle_limits(context, Subject { store_id, caller: None }, resource).await
        }
        ["installs", id, resource @ ("usage" | "limits" | "window")] => {
            let caller = Some(install(id)?.caller);
            handle_limits(context, Subject { store_id, caller }, resource).await
        }
        ["records"] => record_search::search_records(context, store_id).await,
        ["installs", id, "records"] => records::erase_records(context, install(id)?).await,
        ["installs", id, "keys", key_id, "records", key, ref action @ ..] => {
            records::handle_record(context, install(id)?, key_id, key, action).await
        }
        ["keys", key_id, "records"] => records::erase_records(context, merchant_key(key_id)?).await,
        ["keys", key_id, "records", key, ref action @ ..] => {
            records::handle_record(context, merchant_key(key_id)?, key_id, key, action).await
        }
        _ => Err(Rejection::UNKNOWN_PATH.into()),
    }
}
