//! The lists of stores and of overrides, merged from the directory's shards.

use futures_util::future::try_join_all;
use serde::Serialize;

use super::{
    context::{AdminContext, to_json_response},
    input,
    overrides::{OverrideDetail, OverridesFormat},
};
use crate::{
    collections::CollectByInsertion,
    durable_objects::{
        admin_messages::{ListOverrides, ListStores},
        rpc::{self, RpcRequest},
    },
    gateway_error::GatewayError,
    identity::{CallerName, Id},
    platform::{ObjectAddress, Response, WorkerRuntime},
    storage::{Page, PageRequest},
};

/// Asks each shard for the query's page, and merges them. Returns the items and the next cursor.
pub async fn read_page<R: WorkerRuntime, M: RpcRequest<Response = Page<T>>, T>(
    context: &AdminContext<'_, R>,
    build_request: impl FnOnce(PageRequest) -> M,
) -> Result<(Vec<T>, Option<String>), GatewayError> {
    let limit = context.query.get_page_size()?;
    // One more shows whether there is a next page.
    let request =
        build_request(PageRequest { after: context.query.get_cursor()?, limit: limit as u64 + 1 });
    let shards = ObjectAddress::for_all_directory_shards(&context.limits.placement);
    let pages =
        try_join_all(shards.iter().map(|shard| rpc::call(context.runtime, shard, &request)))
            .await?;
    let mut rows: std::collections::BTreeMap<_, _> =
        pages.into_iter().flatten().collect_by_insertion();
    let cursor = (rows.len() > limit)
        .then(|| rows.keys().nth(limit - 1))
        .flatten()
        .map(|key| input::encode_cursor(key));
    let items = std::iter::from_fn(|| rows.pop_first()).take(limit).map(|(_, item)| item);
    Ok((items.collect(), cursor))
}

#[derive(Serialize)]
struct StoreList {
    stores: Vec<StoreRow>,
    cursor: Option<String>,
}

#[derive(Serialize)]
struct StoreRow {
    id: String,
    admitted: u64,
    refused: u64,
    last_seen_at: String,
}

pub async fn list_stores<R: WorkerRuntime>(
    context: &AdminContext<'_, R>,
) -> Result<Response<R>, GatewayError> {
    context.query.ensure_only(&["search", "limit", "cursor"])?;
    let search = context.query.get("search").unwrap_or_default().to_owned();
    let (summaries, cursor) = read_page(context, |page| ListStores { search, page }).await?;
    let stores = summaries.into_iter().map(|summary| StoreRow {
        id: Id::decode(&summary.store_id),
        admitted: summary.admitted,
        refused: summary.rejected,
        last_seen_at: summary.last_seen_at.to_rfc3339(),
    });
    Ok(to_json_response(&StoreList { stores: stores.collect(), cursor }))
}

#[derive(Serialize)]
struct OverrideList {
    overrides: Vec<OverrideRow>,
    cursor: Option<String>,
}

#[derive(Serialize)]
struct OverrideRow {
    store: String,
    install: Option<String>,
    #[serde(flatten)]
    detail: OverrideDetail,
}

/// A page has up to `limit` stores and installs, with one row for each of their overrides.
pub async fn list_overrides<R: WorkerRuntime>(
    context: &AdminContext<'_, R>,
) -> Result<Response<R>, GatewayError> {
    context.query.ensure_only(&["limit", "cursor"])?;
    let (entries, cursor) = read_page(context, |page| ListOverrides { page }).await?;
    let mut overrides = Vec::new();
    for entry in entries {
        let install =
            entry.caller.as_ref().and_then(CallerName::encoded_install_id).map(Id::decode);
        let format = OverridesFormat { policy: context.limits, is_install: install.is_some() };
        for detail in format.describe_details(&entry.overrides, context.runtime.now()) {
            overrides.push(OverrideRow {
                store: Id::decode(entry.store_id.as_str()),
                install: install.clone(),
                detail,
            });
        }
    }
    Ok(to_json_response(&OverrideList { overrides, cursor }))
}
