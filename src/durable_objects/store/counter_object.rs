//! The counters of one object, and the calls on a request's path.
//!
//! By itself, this is the object that counts IP addresses across stores. A tenant's is built on it.

use std::cell::RefCell;

use super::{
    admission, leases,
    transaction::{LoadedState, Transaction},
};
use crate::{
    durable_objects::{
        messages::{
            Flush, LeaseRequest, LimitRequest, LimitResponse, Ping, RefundCosts, ReleaseSlots,
            RenewSlots, ReportCosts, ReportRejections, ReturnLease,
        },
        rpc::{IncomingCall, RpcRequest, encode_response},
        wait_list::WaitList,
    },
    error::Result,
    identity::Id,
    platform::{ObjectRuntime, RpcMessage},
    storage::VersionedState,
};

pub struct CounterObject<R> {
    pub runtime: R,
    /// `None` if the directory does not list this object.
    store_id: Option<Id>,
    /// Loaded on first use, and again after an error.
    state: RefCell<Option<LoadedState>>,
    /// While any call waits here, no lease is started or extended.
    lease_waiters: WaitList<()>,
}

impl<R: ObjectRuntime> CounterObject<R> {
    pub fn new(runtime: R, store_id: Option<Id>) -> Self {
        Self { runtime, store_id, state: RefCell::default(), lease_waiters: WaitList::default() }
    }

    pub async fn handle_call(&self, call: &IncomingCall<'_>) -> Result<RpcMessage<R::Bytes>> {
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
            Flush::METHOD => self.handle(call, |store, Flush {}| store.flush()),
            Ping::METHOD => self.handle(call, |_, Ping {}| Ok(())),
            _ => Err(call.to_unknown_method_error()),
        }
    }

    pub fn handle_alarm(&self) -> Result<()> {
        self.run_transaction(|store| {
            store.state.alarm.0 = None;
            // Only a tenant that was woken without its name has changes here. Another alarm would
            // have no name either, so all is kept until a call brings one.
            if store.state.outbox.has_changes() {
                store.state.save(store.runtime)
            } else {
                store.clean_up()
            }
        })
    }

    pub fn take_publication_due(&self) -> bool {
        self.state.borrow_mut().as_mut().is_some_and(LoadedState::take_publication_due)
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

    /// Waits until one lease is returned, or all are overdue. Returns whether any was open.
    pub async fn wait_for_lease_return(&self) -> Result<bool> {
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

    pub fn handle<M: RpcRequest>(
        &self,
        call: &IncomingCall,
        handler: impl FnOnce(&mut Transaction<R>, M) -> Result<M::Response>,
    ) -> Result<RpcMessage<R::Bytes>> {
        call.handle(|request| self.run_transaction(|store| handler(store, request)))
    }

    /// After an error, the state in memory may be ahead of the stored one, so it is dropped.
    #[inline(never)]
    pub fn run_transaction<T>(
        &self,
        operation: impl FnOnce(&mut Transaction<R>) -> Result<T>,
    ) -> Result<T> {
        let mut loaded = self.state.take().map_or_else(|| LoadedState::load(&self.runtime), Ok)?;
        let output =
            operation(&mut Transaction::new(&self.runtime, &mut loaded, self.store_id.as_ref()))?;
        self.state.replace(Some(loaded));
        Ok(output)
    }
}
