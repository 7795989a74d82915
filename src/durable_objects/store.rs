//! The Store object owns all of one store's counters and overrides, its installs' included, so a
//! request commits once however many limits it meets.

mod admin;
mod admission;
mod leases;
mod publisher;
mod transaction;

use std::{cell::RefCell, rc::Rc};

use self::transaction::{LoadedState, Transaction};
use super::{
    address::StoreRole,
    admin_messages::{InspectStore, ListCallers, PrepareAudit, StoreEdit, StoreSnapshot},
    directory,
    messages::{
        Flush, ImportInstall, LeaseRequest, LimitRequest, LimitResponse, Ping, RefundCosts,
        ReleaseSlots, RenewSlots, ReportCosts, ReportRejections, ReturnLease,
    },
    reschedule_on_error,
    rpc::{IncomingCall, RpcRequest, encode_error, encode_response},
    wait_list::WaitList,
};
use crate::{
    error::{ErrorKind, Result},
    platform::{ObjectAddress, ObjectRuntime, RpcMessage},
    storage::{DirectoryTables, VersionedState},
};

pub struct StoreObject<R>(Rc<Store<R>>);

struct Store<R> {
    runtime: R,
    role: RefCell<StoreRole>,
    /// Loaded on first use, and again after an error.
    state: RefCell<Option<LoadedState>>,
    /// While any call waits here, no lease is started or extended.
    lease_waiters: WaitList<()>,
}

impl<R: ObjectRuntime> StoreObject<R> {
    pub fn new(runtime: R) -> Self {
        let role = StoreRole::from_object_name(runtime.object_name().as_deref());
        Self(Rc::new(Store {
            runtime,
            role: role.into(),
            state: RefCell::default(),
            lease_waiters: WaitList::default(),
        }))
    }

    pub async fn handle_call(&self, message: RpcMessage<R::Bytes>) -> RpcMessage<R::Bytes> {
        let store = &self.0;
        let response = store.dispatch(&message.text).await.unwrap_or_else(encode_error);
        if store.state.borrow_mut().as_mut().is_some_and(LoadedState::take_publication_due) {
            let store = store.clone();
            self.0.runtime.spawn(async move { store.publish().await });
        }
        response
    }

    /// An instance that was woken without its name also serves later calls by name, which bring it.
    pub fn set_missing_name(&self, get_name: impl FnOnce() -> Option<String>) {
        let mut role = self.0.role.borrow_mut();
        if matches!(*role, StoreRole::Unnamed) {
            *role = StoreRole::from_object_name(get_name().as_deref());
        }
    }

    pub async fn handle_alarm(&self) -> Result<()> {
        reschedule_on_error(&self.0.runtime, self.0.handle_alarm().await)
    }
}

impl<R: ObjectRuntime> Store<R> {
    async fn dispatch(&self, text: &str) -> Result<RpcMessage<R::Bytes>> {
        let call = &IncomingCall::parse(text)?;
        if matches!(*self.role.borrow(), StoreRole::Directory) {
            return directory::handle_call(&self.runtime, call);
        }
        match call.method {
            LimitRequest::METHOD => {
                Ok(encode_response::<LimitRequest, _>(self.admit(call.decode()?).await?, None))
            }
            LeaseRequest::METHOD => self.handle(call, |store, request| {
                leases::grant_lease(store, request, self.lease_waiters.waiter_count() > 0)
            }),
            ReturnLease::METHOD => {
                self.lease_waiters.notify_all();
                self.handle(call, leases::return_lease)
            }
            ReleaseSlots::METHOD => self.handle(call, admission::release_slots),
            RenewSlots::METHOD => self.handle(call, admission::renew_slots),
            ReportCosts::METHOD => self.handle(call, admission::report_costs),
            RefundCosts::METHOD => self.handle(call, admission::refund_costs),
            ReportRejections::METHOD => self.handle(call, admission::report_rejections),
            ImportInstall::METHOD => self.handle(call, admin::import_install),
            InspectStore::METHOD => {
                Ok(encode_response::<InspectStore, _>(self.inspect(call.decode()?).await?, None))
            }
            PrepareAudit::METHOD => {
                Ok(encode_response::<PrepareAudit, _>(self.ensure_audit_capacity().await?, None))
            }
            ListCallers::METHOD => self.handle(call, admin::list_callers),
            Flush::METHOD => self.handle(call, |store, Flush {}| store.flush()),
            Ping::METHOD => self.handle(call, |_, Ping {}| Ok(())),
            _ if matches!(*self.role.borrow(), StoreRole::Unnamed) => {
                directory::handle_call(&self.runtime, call)
            }
            _ => Err(call.to_unknown_method_error()),
        }
    }

    async fn handle_alarm(&self) -> Result<()> {
        let is_directory = match *self.role.borrow() {
            StoreRole::Directory => true,
            StoreRole::Unnamed => DirectoryTables(&self.runtime).exist()?,
            StoreRole::Tenant(_) | StoreRole::Other => false,
        };
        if is_directory {
            directory::handle_alarm(&self.runtime)
        } else {
            self.publish_and_clean_up().await
        }
    }

    /// A limit that is full only because of leases is decided once they have been returned.
    async fn admit(&self, request: LimitRequest) -> Result<LimitResponse> {
        if request.returned_lease.is_some() {
            self.lease_waiters.notify_all();
        }
        loop {
            if let Some(response) =
                self.run_transaction(|store| admission::admit(store, &request))?
            {
                return Ok(response);
            }
            self.wait_for_lease_return().await?;
        }
    }

    /// An edit waits until no permit that was granted before it can still be used. A read waits for
    /// nothing, since it may be a caller's.
    async fn inspect(&self, request: InspectStore) -> Result<Option<StoreSnapshot>> {
        // An entry for a change that has already been made must be logged even above the capacity.
        if request.edit.as_ref().is_some_and(|(edit, _)| !matches!(edit, StoreEdit::Audit(_))) {
            self.ensure_audit_capacity().await?;
            while self.wait_for_lease_return().await? {
                self.ensure_audit_capacity().await?;
            }
        }
        let has_edit = request.edit.is_some();
        let snapshot = self.run_transaction(|store| admin::inspect_store(store, request))?;
        // The operator's next call should find this edit in the directory.
        if has_edit && snapshot.is_ok() {
            Box::pin(self.publish()).await;
        }
        snapshot.map(Some).or_else(admin::EditRejection::into_response)
    }

    /// Fails if the outbox has no capacity for an audit entry, and cannot be published.
    async fn ensure_audit_capacity(&self) -> Result<()> {
        while self.run_transaction(|store| Ok(store.state.outbox.is_full()))? {
            let result = Box::pin(self.try_publish()).await;
            result.map_err(|error| error.context("earlier edits are not in the audit log"))?;
        }
        Ok(())
    }

    async fn publish_and_clean_up(&self) -> Result<()> {
        let (spent_alarm, has_changes) = self.run_transaction(|store| {
            let spent_alarm = store.state.alarm.0.take();
            let outbox = &store.state.outbox;
            Ok((spent_alarm, outbox.changed_at.is_some() || outbox.has_entries()))
        })?;
        if has_changes {
            if !matches!(*self.role.borrow(), StoreRole::Tenant(_)) {
                // The next alarm would have no name either. All is kept until a call brings one.
                return self.run_transaction(|store| store.state.save(store.runtime));
            }
            self.publish().await;
        }
        self.run_transaction(|store| {
            // After an error in the publication, the state was loaded again with the spent alarm.
            store.state.alarm.0.take_if(|at| *at <= store.now || Some(*at) == spent_alarm);
            store.clean_up()
        })
    }

    /// If it fails, an alarm tries again.
    async fn publish(&self) {
        if let Err(error) = self.try_publish().await {
            self.runtime
                .log_error(&error.context("the store could not be published to the directory"));
        }
    }

    async fn try_publish(&self) -> Result<()> {
        let role = self.role.borrow().clone();
        let StoreRole::Tenant(store_id) = &role else {
            return Err(ErrorKind::Storage.with_message("the object was woken without its name"));
        };
        if self.run_transaction(publisher::discard_invalid_token)? {
            return Ok(());
        }
        let (publication, object) = self.run_transaction(|store| {
            let object = ObjectAddress::for_directory(store_id, &store.state.outbox.placement);
            Ok((publisher::start_publication(store, store_id)?, object))
        })?;
        let result = publisher::send_publication(&self.runtime, &object, &publication).await;
        self.run_transaction(|store| {
            publisher::finish_publication(store, &publication, result.is_ok())
        })?;
        result
    }

    /// Waits until one lease is returned, or all are overdue. Returns whether any was open.
    async fn wait_for_lease_return(&self) -> Result<bool> {
        let Some(timeout) =
            self.run_transaction(|store| Ok(leases::get_time_to_last_return(store)))?
        else {
            return Ok(false);
        };
        if !self.lease_waiters.wait(&self.runtime, (), timeout).await {
            self.run_transaction(|store| {
                leases::end_overdue_leases(store);
                Ok(())
            })?;
        }
        Ok(true)
    }

    fn handle<M: RpcRequest>(
        &self,
        call: &IncomingCall,
        handler: impl FnOnce(&mut Transaction<R>, M) -> Result<M::Response>,
    ) -> Result<RpcMessage<R::Bytes>> {
        call.handle(|request| self.run_transaction(|store| handler(store, request)))
    }

    /// After an error, the state in memory may be ahead of the stored one, so it is dropped.
    #[inline(never)]
    fn run_transaction<T>(
        &self,
        operation: impl FnOnce(&mut Transaction<R>) -> Result<T>,
    ) -> Result<T> {
        let mut loaded = self.state.take().map_or_else(|| LoadedState::load(&self.runtime), Ok)?;
        let output =
            operation(&mut Transaction::new(&self.runtime, &mut loaded, &self.role.borrow()))?;
        self.state.replace(Some(loaded));
        Ok(output)
    }
}
