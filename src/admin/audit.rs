//! The audit log, latest first.

use serde::Serialize;
use serde_json::{Value, json};

use super::{
    context::{AdminContext, to_json_response},
    directory::read_page,
    input,
    overrides::OverridesFormat,
    records::RecordKeyView,
    views::CallerView,
};
use crate::{
    collections::CollectByInsertion,
    config::LimitPolicy,
    durable_objects::admin_messages::ListAudit,
    gateway_error::GatewayError,
    identity::Id,
    platform::{Response, WorkerRuntime},
    storage::{AuditEntry, AuditedChange},
};

#[derive(Serialize)]
struct AuditLog {
    entries: Vec<AuditRow>,
    cursor: Option<String>,
}

#[derive(Serialize)]
struct AuditRow {
    at: String,
    /// The admin token's name.
    actor: String,
    action: &'static str,
    store: String,
    #[serde(flatten)]
    caller: CallerView,
    record: Option<RecordKeyView>,
    old: Value,
    new: Value,
    reason: Option<String>,
    request_id: String,
}

pub async fn list_audit<R: WorkerRuntime>(
    context: &AdminContext<'_, R>,
) -> Result<Response<R>, GatewayError> {
    context.query.ensure_only(&["store", "limit", "cursor"])?;
    let store_id = context.query.get("store").map(input::parse_id).transpose()?;
    let (entries, cursor) = read_page(context, |page| ListAudit { store_id, page }).await?;
    let entries = entries
        .into_iter()
        .map(|(store_id, entry)| describe_entry(context.limits, &store_id, entry));
    Ok(to_json_response(&AuditLog { entries: entries.collect(), cursor }))
}

fn describe_entry(
    policy: &LimitPolicy,
    store_id: &Id,
    AuditEntry { at, author, caller, change }: AuditEntry,
) -> AuditRow {
    let format = OverridesFormat { policy, is_install: caller.is_some() };
    let (action, record, old, new) = match change {
        AuditedChange::Overrides { old, new } => {
            let [old, new] =
                [old, new].map(|overrides| format.describe_limits(&overrides, at).into());
            ("change_limits", None, old, new)
        }
        AuditedChange::WindowReset { old } => {
            let new = old.iter().map(|(rule, _)| (rule.clone(), 0.into()));
            let new = Value::Object(new.collect_by_insertion());
            let old = old.into_iter().map(|(rule, used)| (rule, used.into()));
            ("reset_window", None, Value::Object(old.collect_by_insertion()), new)
        }
        AuditedChange::MonthCorrected { old, new } => {
            ("correct_month", None, json!({ "used": old }), json!({ "used": new }))
        }
        AuditedChange::RecordReleased { key, old_state } => {
            ("release_record", Some(key), json!({ "state": old_state }), Value::Null)
        }
        AuditedChange::RecordDeleted { key, old_state } => {
            ("delete_record", Some(key), json!({ "state": old_state }), Value::Null)
        }
        AuditedChange::RecordsErased => ("erase_records", None, Value::Null, Value::Null),
    };
    AuditRow {
        at: at.to_rfc3339(),
        actor: author.token_name,
        action,
        store: Id::decode(store_id.as_str()),
        caller: caller.as_ref().map(CallerView::from).unwrap_or_default(),
        record: record.as_ref().map(RecordKeyView::from),
        old,
        new,
        reason: author.reason,
        request_id: author.request_id.to_string(),
    }
}
