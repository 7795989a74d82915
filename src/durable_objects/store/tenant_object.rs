//! One store's object: its counters, the operator's calls, and its publications to the directory.

use std::rc::Rc;

use super::{admin, counter_object::CounterObject, publisher};
use crate::{
    durable_objects::{
        admin_messages::{InspectStore, ListCallers, PrepareAudit, StoreEdit, StoreSnapshot},
        messages::ImportInstall,
        rpc::{IncomingCall, RpcRequest, encode_response},
    },
    error::Result,
    identity::Id,
    platform::{ObjectAddress, ObjectRuntime, RpcMessage},
};

pub struct TenantObject<R> {
    store_id: Id,
    counters: CounterObject<R>,
}

impl<R: ObjectRuntime> TenantObject<R> {
    pub fn new(runtime: R, store_id: Id) -> Self {
        Self { counters: CounterObject::new(runtime, Some(store_id.clone())), store_id }
    }

    pub async fn handle_call(
        self: &Rc<Self>,
        call: &IncomingCall<'_>,
    ) -> Result<RpcMessage<R::Bytes>> {
        let response = self.dispatch(call).await;
        if self.counters.take_publication_due() {
            let tenant = self.clone();
            self.counters.runtime.spawn(async move { tenant.publish().await });
        }
        response
    }

    async fn dispatch(&self, call: &IncomingCall<'_>) -> Result<RpcMessage<R::Bytes>> {
        match call.method {
            ImportInstall::METHOD => self.counters.handle(call, admin::import_install),
            InspectStore::METHOD => {
                Ok(encode_response::<InspectStore, _>(self.inspect(call.decode()?).await?, None))
            }
            PrepareAudit::METHOD => {
                Ok(encode_response::<PrepareAudit, _>(self.ensure_audit_capacity().await?, None))
            }
            ListCallers::METHOD => self.counters.handle(call, admin::list_callers),
            _ => self.counters.handle_call(call).await,
        }
    }

    /// An edit waits until no permit that was granted before it can still be used. A read waits for
    /// nothing, since it may be a caller's.
    async fn inspect(&self, request: InspectStore) -> Result<Option<StoreSnapshot>> {
        // An entry for a change that has already been made must be logged even above the capacity.
        if request.edit.as_ref().is_some_and(|(edit, _)| !matches!(edit, StoreEdit::Audit(_))) {
            self.ensure_audit_capacity().await?;
            while self.counters.wait_for_lease_return().await? {
                self.ensure_audit_capacity().await?;
            }
        }
        let has_edit = request.edit.is_some();
        let snapshot =
            self.counters.run_transaction(|store| admin::inspect_store(store, request))?;
        // The operator's next call should find this edit in the directory.
        if has_edit && snapshot.is_ok() {
            Box::pin(self.publish()).await;
        }
        snapshot.map(Some).or_else(admin::EditRejection::into_response)
    }

    /// Fails if the outbox has no capacity for an audit entry, and cannot be published.
    async fn ensure_audit_capacity(&self) -> Result<()> {
        while self.counters.run_transaction(|store| Ok(store.state.outbox.is_full()))? {
            let result = Box::pin(self.try_publish()).await;
            result.map_err(|error| error.context("earlier edits are not in the audit log"))?;
        }
        Ok(())
    }

    pub async fn handle_alarm(&self) -> Result<()> {
        let (spent_alarm, has_changes) = self.counters.run_transaction(|store| {
            Ok((store.state.alarm.0.take(), store.state.outbox.has_changes()))
        })?;
        if has_changes {
            self.publish().await;
        }
        self.counters.run_transaction(|store| {
            // After an error in the publication, the state was loaded again with the spent alarm.
            store.state.alarm.0.take_if(|at| *at <= store.now || Some(*at) == spent_alarm);
            store.clean_up()
        })
    }

    /// If it fails, an alarm tries again.
    async fn publish(&self) {
        if let Err(error) = self.try_publish().await {
            self.counters
                .runtime
                .log_error(&error.context("the store could not be published to the directory"));
        }
    }

    async fn try_publish(&self) -> Result<()> {
        let store_id = &self.store_id;
        if self.counters.run_transaction(publisher::discard_invalid_token)? {
            return Ok(());
        }
        let (publication, object) = self.counters.run_transaction(|store| {
            let object = ObjectAddress::for_directory(store_id, &store.state.outbox.placement);
            Ok((publisher::start_publication(store, store_id)?, object))
        })?;
        let result =
            publisher::send_publication(&self.counters.runtime, &object, &publication).await;
        self.counters.run_transaction(|store| {
            publisher::finish_publication(store, &publication, result.is_ok())
        })?;
        result
    }
}
