//! The operator's calls on records. None returns a response's headers or body.

use serde::Serialize;

use super::{
    context::{AdminContext, get_author, to_json_response},
    input,
    limits::{Subject, build_inspection},
};
use crate::{
    durable_objects::{
        CallerAddress,
        admin_messages::{
            EraseRecords, InspectRecord, PrepareAudit, RecordEdit, RecordPhase, RecordSummary,
            StoreEdit,
        },
        rpc,
    },
    gateway_error::GatewayError,
    http::Method,
    idempotency::RecordKey,
    identity::Id,
    platform::{Response, WorkerRuntime},
    rejection::Rejection,
    storage::{AuditedChange, EditAuthor},
};

pub const RECORD_STATES: [(&str, RecordPhase); 3] = [
    ("running", RecordPhase::Running),
    ("answered", RecordPhase::Completed),
    ("outcome_unknown", RecordPhase::OutcomeUnknown),
];

#[derive(Serialize)]
pub struct RecordView {
    state: &'static str,
    method: String,
    path: String,
    status: Option<u16>,
    request_id: String,
    expires_at: String,
}

/// What addresses a record within its install or merchant key.
#[derive(Serialize)]
pub struct RecordKeyView {
    key_id: String,
    key: String,
    /// The hash of the request's `vary_headers`, if it had any.
    scope: Option<String>,
}

impl From<RecordSummary> for RecordView {
    fn from(record: RecordSummary) -> Self {
        Self {
            state: RECORD_STATES
                .iter()
                .find(|(_, phase)| *phase == record.phase)
                .map_or("", |(name, _)| name),
            method: record.method,
            path: record.path,
            status: record.status,
            request_id: record.owner.to_string(),
            expires_at: record.expires_at.to_rfc3339(),
        }
    }
}

impl From<&RecordKey> for RecordKeyView {
    fn from(RecordKey { scope, key }: &RecordKey) -> Self {
        let mut parts = scope.split('/');
        Self {
            key_id: Id::decode(parts.next().unwrap_or_default()),
            key: key.clone(),
            scope: parts.next().map(str::to_owned),
        }
    }
}

pub async fn erase_records<R: WorkerRuntime>(
    context: &AdminContext<'_, R>,
    address: CallerAddress,
) -> Result<Response<R>, GatewayError> {
    if context.method != Method::DELETE {
        return Err(Rejection::MethodNotAllowed.into());
    }
    context.query.ensure_only(&["reason"])?;
    let author = get_author(context, None)?;
    rpc::call(context.runtime, &address.to_store_object(), &PrepareAudit {}).await?;
    rpc::call(context.runtime, &address.to_install_object(), &EraseRecords {}).await?;
    add_audit_entry(context, address, AuditedChange::RecordsErased, author).await;
    Ok(to_json_response(&serde_json::json!({ "erased": true })))
}

pub async fn handle_record<R: WorkerRuntime>(
    context: &AdminContext<'_, R>,
    address: CallerAddress,
    key_id: &str,
    key: &str,
    action: &[&str],
) -> Result<Response<R>, GatewayError> {
    let edit = match (context.method.as_str(), action) {
        ("GET", []) => None,
        ("DELETE", []) => Some(RecordEdit::Delete),
        ("POST", ["release"]) => Some(RecordEdit::Release),
        (_, [] | ["release"]) => return Err(Rejection::MethodNotAllowed.into()),
        _ => return Err(Rejection::UNKNOWN_PATH.into()),
    };
    context.query.ensure_only(&["scope", "reason"])?;
    let (key_id, author) = (input::parse_id(key_id)?, get_author(context, None)?);
    let scope = context
        .query
        .get("scope")
        .map_or_else(|| key_id.to_string(), |hash| format!("{key_id}/{hash}"));
    let key = RecordKey { scope, key: key.to_owned() };
    if edit.is_some() {
        rpc::call(context.runtime, &address.to_store_object(), &PrepareAudit {}).await?;
    }
    let request = InspectRecord { key: key.clone(), edit };
    let record = rpc::call(context.runtime, &address.to_install_object(), &request).await?;
    let record = record
        .ok_or(Rejection::NotFound("This key has no record, so a request with it will run"))?;
    if edit == Some(RecordEdit::Release) && record.phase != RecordPhase::OutcomeUnknown {
        return Err(Rejection::Conflict(
            "This key is still running or has a stored response. To let it run again even so, delete its record",
        )
        .into());
    }
    let view = RecordView::from(record);
    if let Some(edit) = edit {
        let old_state = view.state.to_owned();
        let change = match edit {
            RecordEdit::Release => AuditedChange::RecordReleased { key, old_state },
            RecordEdit::Delete => AuditedChange::RecordDeleted { key, old_state },
        };
        add_audit_entry(context, address, change, author).await;
    }
    Ok(to_json_response(&view))
}

/// The change has been made, so the operator is told of it even if it cannot be logged.
async fn add_audit_entry<R: WorkerRuntime>(
    context: &AdminContext<'_, R>,
    address: CallerAddress,
    change: AuditedChange,
    author: EditAuthor,
) {
    let operation = format!(
        "a change of records by the admin token {} could not be audited",
        author.token_name
    );
    let object = address.to_store_object();
    let subject = Subject { store_id: address.store_id, caller: Some(address.caller) };
    let edit = Some((StoreEdit::Audit(change), author));
    let request = build_inspection(context, &subject, Vec::new(), edit);
    // The directory keeps one entry for each request ID, so a repeated call adds none.
    if let Err(error) = rpc::call_with_retry(context.runtime, &object, &request, None).await {
        context.runtime.log_error(&error.context(&operation));
    }
}
