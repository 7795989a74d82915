//! One shard of the directory, which lists stores, overrides, usage and the audit log.
//!
//! It is an object of the Store class, so it needs no binding of its own. Store objects publish to
//! it in the background, and only the operator reads it.

use super::{
    admin_messages::{
        ListAudit, ListMeteredRules, ListOverrides, ListStores, ListUsage, Publication,
    },
    rpc::{IncomingCall, RpcRequest},
};
use crate::{
    error::Result,
    platform::{ObjectRuntime, RpcMessage},
    storage::DirectoryTables,
    time::DAY,
};

pub fn handle_call<R: ObjectRuntime>(
    runtime: &R,
    call: &IncomingCall,
) -> Result<RpcMessage<R::Bytes>> {
    let (tables, now) = (DirectoryTables::open(runtime)?, runtime.now());
    match call.method {
        Publication::METHOD => call.handle(|publication| apply_publication(runtime, publication)),
        ListStores::METHOD => {
            call.handle(|ListStores { search, page }| tables.list_stores(&search, &page, now))
        }
        ListUsage::METHOD => {
            call.handle(|ListUsage { month, page }| tables.list_usage(&month, &page))
        }
        ListMeteredRules::METHOD => {
            call.handle(|ListMeteredRules { month, page }| tables.list_metered_rules(&month, &page))
        }
        ListOverrides::METHOD => {
            call.handle(|ListOverrides { page }| tables.list_overrides(&page, now))
        }
        ListAudit::METHOD => call.handle(|ListAudit { store_id, page }| {
            tables.list_audit(store_id.as_ref(), &page, now)
        }),
        _ => Err(call.to_unknown_method_error()),
    }
}

fn apply_publication(runtime: &impl ObjectRuntime, publication: Publication) -> Result<()> {
    let Publication { store_id, published_at, months, overrides, audit_entries } = publication;
    let tables = DirectoryTables(runtime);
    if !tables.exist()? {
        runtime.set_alarm(runtime.now() + DAY)?;
        tables.create()?;
    }
    tables.put_months(&store_id, &months, published_at)?;
    overrides.iter().try_for_each(|entry| tables.put_overrides(entry, published_at))?;
    audit_entries.iter().try_for_each(|entry| tables.add_audit_entry(&store_id, entry))
}

/// Deletes expired rows once a day.
pub fn handle_alarm(runtime: &impl ObjectRuntime) -> Result<()> {
    let (tables, now) = (DirectoryTables::open(runtime)?, runtime.now());
    if tables.exist()? && tables.sweep(now)? {
        runtime.set_alarm(now)
    } else if tables.delete_if_empty()? {
        Ok(())
    } else {
        runtime.set_alarm(now + DAY)
    }
}
