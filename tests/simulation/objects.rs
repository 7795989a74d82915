//! Durable Objects: late commits, an output gate, alarms, eviction, crashes and storage errors.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use bawaba::{
    durable_objects::{InstallObject, StoreObject, rpc::IncomingCall},
    error::{Error, ErrorKind, Result},
    platform::{ObjectAddress, ObjectClass, ObjectRuntime, RpcMessage, Runtime, SqlValue},
    time::{Duration, Timestamp, to_millis},
};
use futures_channel::oneshot;
use futures_util::FutureExt;

use crate::{
    clock::{MINUTE, Millis, SECOND, TaskGroup},
    environment::TestEnvironment,
    history::Fault,
    pipe::Blob,
    storage::Storage,
};

const IDLE_TIMEOUT: Millis = 10 * SECOND;

/// An object, whether or not it is in memory.
pub struct DurableObject {
    pub storage: Storage,
    address: ObjectAddress,
    running: RefCell<Option<(Instance, Rc<Handler>)>>,
}

enum Handler {
    Install(Box<InstallObject<Instance>>),
    Store(Box<StoreObject<Instance>>),
}

/// An object's runtime, from its start to its eviction or crash.
#[derive(Clone)]
struct Instance(Rc<InstanceState>);

struct InstanceState {
    environment: Rc<TestEnvironment>,
    object: Rc<DurableObject>,
    tasks: Rc<TaskGroup>,
    /// What waits for the open transaction, if there is one.
    output_gate: RefCell<Option<Vec<oneshot::Sender<()>>>>,
    used_at: Cell<Millis>,
}

impl DurableObject {
    pub fn new(address: &ObjectAddress) -> Self {
        Self { storage: Storage::new(), address: address.clone(), running: RefCell::default() }
    }

    pub fn runs_alarms(&self, environment: &TestEnvironment) -> bool {
        environment.runs_directory_alarms || !self.address.name.starts_with("directory/")
    }

    /// Loses uncommitted writes and calls in flight. Returns whether the object was in memory.
    pub fn stop_instance(&self) -> bool {
        let Some((Instance(state), _)) = self.running.take() else { return false };
        state.tasks.cancel_all();
        if state.output_gate.take().is_some() {
            self.storage.roll_back_transaction();
        }
        true
    }

    fn get_instance(self: &Rc<Self>, environment: &Rc<TestEnvironment>) -> (Instance, Rc<Handler>) {
        let now = environment.clock.now();
        let is_idle = self.running.borrow().as_ref().is_some_and(|(Instance(state), _)| {
            !state.tasks.is_busy() && now >= state.used_at.get() + IDLE_TIMEOUT
        });
        if is_idle {
            self.stop_instance();
            environment.count_event("eviction");
        }
        let start_instance = || {
            let instance = Instance(Rc::new(InstanceState {
                environment: environment.clone(),
                object: self.clone(),
                tasks: Rc::default(),
                output_gate: RefCell::default(),
                used_at: Cell::default(),
            }));
            let handler = match self.address.class {
                ObjectClass::Install => {
                    Handler::Install(InstallObject::new(instance.clone()).into())
                }
                ObjectClass::Store => Handler::Store(StoreObject::new(instance.clone()).into()),
            };
            (instance, Rc::new(handler))
        };
        let (instance, handler) =
            self.running.borrow_mut().get_or_insert_with(start_instance).clone();
        instance.0.used_at.set(now);
        (instance, handler)
    }
}

/// Returns `None` if the object crashed before its response could leave.
pub async fn deliver_call(
    environment: &Rc<TestEnvironment>,
    object: &Rc<DurableObject>,
    message: RpcMessage<Blob>,
) -> Option<RpcMessage<Blob>> {
    let (instance, handler) = object.get_instance(environment);
    let environment = environment.clone();
    let response = instance.run_event(async move {
        match &*handler {
            Handler::Install(install) => install.handle_call(message).await,
            Handler::Store(store) => {
                let method = IncomingCall::parse(&message.text).unwrap().method.to_owned();
                let arrived_at = environment.clock.now();
                let response = store.handle_call(message).await;
                // A Store object waits for nothing else.
                if environment.clock.now() > arrived_at {
                    environment.count_event(&format!("lease: awaited by {method}"));
                }
                response
            }
        }
    });
    response.await
}

/// An alarm may be a minute late and may fire twice. It is retried after a failure or a crash.
async fn trigger_alarm(environment: Rc<TestEnvironment>, object: Rc<DurableObject>, at: Millis) {
    let clock = &environment.clock;
    clock.sleep(at.saturating_sub(clock.now()) + environment.sample_range(0..MINUTE)).await;
    if object.storage.durable.borrow().alarm_at != Some(at) || !object.runs_alarms(&environment) {
        return;
    }
    let mut remaining_count = environment.sample_range(1..3);
    while remaining_count > 0 {
        let (instance, handler) = object.get_instance(&environment);
        instance.open_transaction().pending.borrow_mut().alarm_at.take_if(|alarm| *alarm == at);
        let result = instance.run_event(async move {
            match &*handler {
                Handler::Install(install) => install.handle_alarm().await,
                Handler::Store(store) => store.handle_alarm().await,
            }
        });
        match result.await {
            Some(Ok(())) => remaining_count -= 1,
            Some(Err(error)) => assert!(error.is_retryable(), "an alarm failed: {error}"),
            None => {}
        }
    }
}

impl Instance {
    /// Yields the output of `event` once its writes are durable, or `None` after a crash.
    async fn run_event<T: 'static>(&self, event: impl Future<Output = T> + 'static) -> Option<T> {
        let (instance, (sender, output)) = (self.clone(), oneshot::channel());
        self.spawn(async move {
            let output = event.await;
            if instance.wait_for_commit().await {
                drop(sender.send(output));
            }
        });
        output.await.ok()
    }

    /// Yields whether all that has been written so far became durable.
    fn wait_for_commit(&self) -> impl Future<Output = bool> + use<> {
        let (sender, committed) = oneshot::channel();
        match &mut *self.0.output_gate.borrow_mut() {
            Some(waiters) => waiters.push(sender),
            None => sender.send(()).unwrap(),
        }
        committed.map(|result| result.is_ok())
    }

    fn open_transaction(&self) -> &Storage {
        if self.0.output_gate.borrow().is_none() {
            self.0.output_gate.replace(Some(Vec::new()));
            self.0.object.storage.begin_transaction();
            self.spawn(self.clone().commit_after_delay());
        }
        &self.0.object.storage
    }

    async fn commit_after_delay(self) {
        let InstanceState { environment, object, output_gate, .. } = &*self.0;
        environment.clock.sleep(environment.sample_range(1..30)).await;
        let old_alarm_at = object.storage.durable.borrow().alarm_at;
        object.storage.commit_transaction();
        let alarm_at = object.storage.durable.borrow().alarm_at;
        if let Some(at) = alarm_at.filter(|_| alarm_at != old_alarm_at) {
            environment.clock.spawn(trigger_alarm(environment.clone(), object.clone(), at));
        }
        for waiter in output_gate.take().into_iter().flatten() {
            let _ = waiter.send(());
        }
    }

    /// An operation that fails has no effect, and the writes before it still commit.
    fn access_storage(&self, is_write: bool) -> Result<&Storage> {
        let environment = &self.0.environment;
        if environment.sample_fault(Fault::StorageError, environment.fault_rates.get().storage) {
            return Err(ErrorKind::Storage.with_message("an injected storage error"));
        }
        Ok(if is_write { self.open_transaction() } else { &self.0.object.storage })
    }
}

impl Runtime for Instance {
    type Bytes = Blob;

    fn now(&self) -> Timestamp {
        Timestamp::from_millis(self.0.environment.clock.now())
    }

    fn sleep(&self, duration: Duration) -> impl Future<Output = ()> {
        self.0.environment.clock.sleep(to_millis(duration))
    }

    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.0.tasks.spawn(&self.0.environment.clock, task);
    }

    fn send_rpc(
        &self,
        object: &ObjectAddress,
        message: RpcMessage<Blob>,
    ) -> impl Future<Output = Result<RpcMessage<Blob>>> + use<> {
        self.0.environment.send_rpc(object, message, self.wait_for_commit())
    }

    fn log_error(&self, _: &Error) {
        self.0.environment.count_event("background error");
    }
}

impl ObjectRuntime for Instance {
    fn object_name(&self) -> Option<String> {
        Some(self.0.object.address.name.to_string())
    }

    fn load_state(&self) -> Result<Option<Vec<u8>>> {
        Ok(self.access_storage(false)?.pending.borrow().state.clone())
    }

    fn save_state(&self, state: &[u8]) -> Result<()> {
        self.access_storage(true)?.pending.borrow_mut().state = Some(state.to_vec());
        Ok(())
    }

    fn set_alarm(&self, at: Timestamp) -> Result<()> {
        self.access_storage(true)?.pending.borrow_mut().alarm_at = Some(at.as_millis());
        Ok(())
    }

    fn delete_all(&self) -> Result<()> {
        self.access_storage(true).map(Storage::delete_all)
    }

    fn get_database_size(&self) -> Result<u64> {
        self.access_storage(false).map(Storage::get_database_size)
    }

    fn execute_sql(
        &self,
        statement: &str,
        parameters: &[SqlValue<Blob>],
    ) -> Result<Vec<Vec<SqlValue<Blob>>>> {
        let is_write = !self.0.object.storage.is_read_only(statement);
        Ok(self.access_storage(is_write)?.execute_sql(statement, parameters))
    }
}
