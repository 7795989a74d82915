//! Finds a store's records without their install or credential, by asking each caller's object.

use futures_util::future::try_join_all;
use serde::Serialize;

use super::{
    context::{AdminContext, to_json_response},
    input,
    records::{RECORD_STATES, RecordKeyView, RecordView},
};
use crate::{
    durable_objects::{
        CallerAddress,
        admin_messages::{FindRecords, ListCallers},
        rpc,
    },
    error::Result,
    gateway_error::GatewayError,
    http::Method,
    idempotency::RecordId,
    identity::{CallerName, Id},
    platform::{ObjectAddress, Response, WorkerRuntime},
    rejection::Rejection,
    storage::PageRequest,
};

/// The objects that are asked concurrently, and how many such batches one request makes.
const BATCH_SIZE: u64 = 25;
const MAX_BATCH_COUNT: usize = 8;

/// A page ends once it has this many records.
const PAGE_SIZE: usize = 100;

#[derive(Default, Serialize)]
struct SearchPage {
    records: Vec<FoundRecord>,
    /// Set if the search has not ended, even if this page is empty.
    cursor: Option<String>,
}

#[derive(Serialize)]
struct FoundRecord {
    install: Option<String>,
    #[serde(flatten)]
    key: RecordKeyView,
    #[serde(flatten)]
    record: RecordView,
}

/// How far a search has come: within `caller` if `next_id` is set, otherwise past it.
#[derive(Default)]
struct Position {
    caller: String,
    next_id: Option<RecordId>,
}

impl Position {
    fn parse(cursor: &str) -> Self {
        let (caller, next_id) = cursor.split_once(' ').unwrap_or((cursor, ""));
        Self { caller: caller.to_owned(), next_id: next_id.parse().ok().map(RecordId) }
    }

    fn to_cursor(&self) -> String {
        let next_id = self.next_id.map(|id| id.0.to_string()).unwrap_or_default();
        input::encode_cursor(&format!("{} {next_id}", self.caller))
    }
}

pub async fn search_records<R: WorkerRuntime>(
    context: &AdminContext<'_, R>,
    store_id: Id,
) -> Result<Response<R>, GatewayError> {
    if context.method != Method::GET {
        return Err(Rejection::MethodNotAllowed.into());
    }
    context.query.ensure_only(&["key", "state", "install", "cursor"])?;
    let search = parse_search(context)?;
    let only_install = context.query.get("install").map(input::parse_id).transpose()?;
    let only_caller = only_install.as_ref().map(CallerName::for_install);
    let mut position = Position::parse(&context.query.get_cursor()?);
    let mut page = SearchPage::default();
    for _ in 0..MAX_BATCH_COUNT {
        let callers = match (&only_caller, position.next_id) {
            (_, Some(_)) => vec![CallerName(position.caller.as_str().into())],
            (Some(caller), None) => {
                Vec::from_iter((*caller.0 != *position.caller).then(|| caller.clone()))
            }
            (None, None) => list_callers(context, &store_id, &position.caller).await?,
        };
        if callers.is_empty() {
            return Ok(to_json_response(&page));
        }
        let request =
            &FindRecords { first_id: position.next_id.unwrap_or_default(), ..search.clone() };
        let results = try_join_all(callers.iter().map(async |caller| {
            let placement = context.limits.placement.clone();
            let address =
                CallerAddress { store_id: store_id.clone(), caller: caller.clone(), placement };
            rpc::call(context.runtime, &address.to_install_object(), request).await
        }));
        for (caller, found) in callers.iter().zip(results.await?) {
            page.records.extend(found.records.into_iter().map(|record| FoundRecord {
                install: caller.encoded_install_id().map(Id::decode),
                key: RecordKeyView::from(&record.key),
                record: record.into(),
            }));
            position = Position { caller: caller.0.to_string(), next_id: found.next_id };
            if position.next_id.is_some() || page.records.len() >= PAGE_SIZE {
                break;
            }
        }
        if page.records.len() >= PAGE_SIZE {
            break;
        }
    }
    Ok(to_json_response(&SearchPage { cursor: Some(position.to_cursor()), ..page }))
}

fn parse_search<R>(context: &AdminContext<R>) -> Result<FindRecords, Rejection> {
    let parse_state = |state| {
        let known = RECORD_STATES.iter().find(|(name, _)| *name == state);
        known.map(|(_, phase)| *phase).ok_or_else(|| {
            Rejection::BadRequest("state must be running, answered or outcome_unknown".into())
        })
    };
    let (key, phase) =
        (context.query.get("key"), context.query.get("state").map(parse_state).transpose()?);
    if key.is_none() && phase.is_none() {
        return Err(Rejection::BadRequest("The query needs key or state".into()));
    }
    Ok(FindRecords { key: key.map(str::to_owned), phase, first_id: RecordId::default() })
}

async fn list_callers<R: WorkerRuntime>(
    context: &AdminContext<'_, R>,
    store_id: &Id,
    after: &str,
) -> Result<Vec<CallerName>> {
    let request = ListCallers { page: PageRequest { after: after.to_owned(), limit: BATCH_SIZE } };
    rpc::call(
        context.runtime,
        &ObjectAddress::for_store(store_id, &context.limits.placement),
        &request,
    )
    .await
}
