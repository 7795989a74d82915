//! The Store class. An object's name selects its role: tenant, shared counter or directory shard.
//!
//! A tenant's object owns all of one store's counters and overrides, its installs' included, so a
//! request commits once however many limits it meets.

mod admin;
mod admission;
mod counter_object;
mod leases;
mod publisher;
mod tenant_object;
mod transaction;

use std::{cell::OnceCell, rc::Rc};

use self::{counter_object::CounterObject, tenant_object::TenantObject};
use super::{
    address::StoreName,
    alarm::reschedule_on_error,
    directory,
    rpc::{IncomingCall, encode_error},
};
use crate::{
    error::{ErrorKind, Result},
    platform::{ObjectRuntime, RpcMessage},
    storage::DirectoryTables,
};

pub struct StoreObject<R> {
    runtime: R,
    /// Empty while the name is unknown: the object was woken by its ID, as Data Studio does, or by
    /// an alarm that it then set.
    role: OnceCell<Role<R>>,
}

enum Role<R> {
    Tenant(Rc<TenantObject<R>>),
    SharedCounter(Box<CounterObject<R>>),
    Directory,
}

impl<R: ObjectRuntime> StoreObject<R> {
    pub fn new(runtime: R) -> Self {
        let object = Self { runtime, role: OnceCell::new() };
        object.initialize_role(|| object.runtime.object_name());
        object
    }

    /// An instance that was woken without its name also serves later calls by name, which bring it.
    pub fn initialize_role(&self, get_name: impl FnOnce() -> Option<String>) {
        if self.role.get().is_none()
            && let Some(name) = get_name()
        {
            let runtime = self.runtime.clone();
            self.role.get_or_init(|| match StoreName::parse(&name) {
                StoreName::Tenant(id) => Role::Tenant(TenantObject::new(runtime, id).into()),
                StoreName::Directory => Role::Directory,
                StoreName::SharedCounter => {
                    Role::SharedCounter(CounterObject::new(runtime, None).into())
                }
            });
        }
    }

    pub async fn handle_call(&self, message: RpcMessage<R::Bytes>) -> RpcMessage<R::Bytes> {
        self.dispatch(&message.text).await.unwrap_or_else(encode_error)
    }

    pub async fn handle_alarm(&self) -> Result<()> {
        reschedule_on_error(&self.runtime, self.dispatch_alarm().await)
    }

    async fn dispatch(&self, text: &str) -> Result<RpcMessage<R::Bytes>> {
        let call = &IncomingCall::parse(text)?;
        match self.role.get() {
            Some(Role::Tenant(tenant)) => tenant.handle_call(call).await,
            Some(Role::SharedCounter(counters)) => counters.handle_call(call).await,
            Some(Role::Directory) => directory::handle_call(&self.runtime, call),
            None => Err(ErrorKind::Storage.with_message("the object was woken without its name")),
        }
    }

    async fn dispatch_alarm(&self) -> Result<()> {
        let runtime = &self.runtime;
        match self.role.get() {
            Some(Role::Tenant(tenant)) => tenant.handle_alarm().await,
            Some(Role::SharedCounter(counters)) => counters.handle_alarm(),
            Some(Role::Directory) => directory::handle_alarm(runtime),
            None if DirectoryTables(runtime).exist()? => directory::handle_alarm(runtime),
            None => CounterObject::new(runtime.clone(), None).handle_alarm(),
        }
    }
}
