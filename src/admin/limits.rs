//! Reads and edits the counters and overrides of a store or an install.

use super::{
    context::{AdminContext, get_author, to_json_response},
    input::{self, JsonFields},
    views::LimitView,
};
use crate::{
    config::MAX_COUNT,
    durable_objects::{
        CallerAddress,
        admin_messages::{InspectStore, OverridesChange, StoreEdit, SyncInstall},
        rpc,
    },
    error::{ErrorKind, Result},
    gateway_error::GatewayError,
    identity::{CallerName, Id},
    platform::{ObjectAddress, Response, WorkerRuntime},
    rate_limit::{BLOCKED_FIELD, Check},
    rejection::Rejection,
    storage::EditAuthor,
    time::Timestamp,
};

/// A store, or one of its installs or merchant keys.
pub struct Subject {
    pub store_id: Id,
    pub caller: Option<CallerName>,
}

pub async fn handle_limits<R: WorkerRuntime>(
    context: &AdminContext<'_, R>,
    subject: Subject,
    resource: &str,
) -> Result<Response<R>, GatewayError> {
    let view = LimitView::new(context.limits, subject.caller.as_ref());
    let has_installs =
        context.gateway.config.policy.identity.has_field(|fields| fields.install_id.is_some());
    if subject.caller.is_some() && !has_installs {
        return Err(Rejection::NotFound("This policy has no installs").into());
    }
    let edit = parse_edit(context, &view, resource)?;
    let has_edit = edit.is_some();
    sync_install(context, &subject).await?;
    context.gateway.return_leases(context.runtime, &subject.store_id).await;
    let object = ObjectAddress::for_store(&subject.store_id, &context.limits.placement);
    let request = build_inspection(context, &subject, view.get_checks(), edit);
    let snapshot = match rpc::call(context.runtime, &object, &request).await {
        Err(error) if error.kind == ErrorKind::InvalidEdit => {
            Err(Rejection::BadRequest(error.message))
        }
        result => result?.ok_or(Rejection::PreconditionFailed),
    }?;
    if has_edit {
        context.gateway.clear_cached_rejections();
        // The edit stands even if the install's cached rejection has to expire by itself.
        if let Err(error) = sync_install(context, &subject).await {
            context.runtime.log_error(&error);
        }
    }
    if resource != "limits" {
        return Ok(to_json_response(&view.describe_usage(&snapshot)));
    }
    let mut response =
        to_json_response(&view.overrides.describe_limits(&snapshot.overrides, snapshot.now));
    response.headers.append("ETag", snapshot.overrides.get_entity_tag(snapshot.now));
    Ok(response)
}

fn parse_edit<R: WorkerRuntime>(
    context: &AdminContext<R>,
    view: &LimitView,
    resource: &str,
) -> Result<Option<(StoreEdit, EditAuthor)>, Rejection> {
    let (edit, reason) = match (context.method.as_str(), resource) {
        ("GET", "usage" | "limits") => return Ok(None),
        (method @ ("PUT" | "PATCH"), "limits") => {
            let (change, reason) =
                view.overrides.parse_change(&context.body, context.runtime.now())?;
            if method == "PATCH" && change.values.is_empty() {
                return Err(Rejection::BadRequest(
                    "The body names no limit and no block to change".into(),
                ));
            }
            let change = OverridesChange {
                is_replacement: method == "PUT",
                if_match: parse_if_match(context),
                ..change
            };
            (StoreEdit::ChangeOverrides(change), reason)
        }
        ("DELETE", "limits") => {
            let change = OverridesChange {
                values: vec![(BLOCKED_FIELD.into(), None)],
                is_replacement: true,
                expires_at: Timestamp::NEVER,
                if_match: parse_if_match(context),
            };
            (StoreEdit::ChangeOverrides(change), None)
        }
        ("DELETE", "window") => (StoreEdit::ResetCounters(view.get_resettable_checks()), None),
        ("PUT", "month") => {
            let fields = JsonFields::parse(&context.body, &["used", "reason"])?;
            let used = fields
                .get("used")
                .map(|value| input::parse_count("used", value, 0..=MAX_COUNT))
                .transpose()?;
            let used = used
                .flatten()
                .ok_or_else(|| Rejection::BadRequest("The field used is required".into()))?;
            (
                StoreEdit::SetUsed { checks: view.get_month_checks(), used },
                input::parse_reason(fields.get_text("reason")?)?,
            )
        }
        _ => return Err(Rejection::MethodNotAllowed),
    };
    context.query.ensure_only(&["reason"])?;
    Ok(Some((edit, get_author(context, reason)?)))
}

/// A proxy that compresses a response weakens its `ETag`, so a weak tag matches too.
fn parse_if_match<R>(context: &AdminContext<R>) -> Option<Vec<String>> {
    context.headers.get("if-match").filter(|value| *value != "*")?;
    Some(
        context
            .headers
            .get_list("if-match")
            .map(|tag| tag.trim_start_matches("W/").to_owned())
            .collect(),
    )
}

async fn sync_install<R: WorkerRuntime>(
    context: &AdminContext<'_, R>,
    subject: &Subject,
) -> Result<()> {
    let Some(caller) = subject.caller.clone() else { return Ok(()) };
    let address = CallerAddress {
        store_id: subject.store_id.clone(),
        caller,
        placement: context.limits.placement.clone(),
    };
    rpc::call(context.runtime, &address.to_install_object(), &SyncInstall { address }).await
}

pub fn build_inspection<R>(
    context: &AdminContext<R>,
    subject: &Subject,
    checks: Vec<Check>,
    edit: Option<(StoreEdit, EditAuthor)>,
) -> InspectStore {
    let (caller, placement) = (subject.caller.clone(), context.limits.placement.clone());
    InspectStore { caller, checks, has_caller_limits: false, edit, placement }
}
