//! A runtime without faults: a virtual clock, a scripted origin, and real objects on SQLite.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, VecDeque},
    future::poll_fn,
    pin::pin,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
};

use bawaba::{
    durable_objects::{InstallObject, StoreObject},
    error::{Error, ErrorKind, Result},
    event::Event,
    http::{Headers, RequestId, StatusCode},
    platform::{
        Body, ByteSink, ByteStream, Bytes, ObjectAddress, ObjectClass, ObjectRuntime, Request,
        Response, RpcMessage, Runtime, SqlValue, WorkerRuntime,
    },
    time::{Duration, Timestamp},
};
use futures_channel::{mpsc, oneshot};
use futures_executor::{LocalPool, LocalSpawner};
use futures_util::{StreamExt, task::LocalSpawnExt};
use rusqlite::{Connection, params_from_iter, types::Value};
use sha2::{Digest, Sha256};

use super::START;

pub const ORIGIN_LATENCY: Duration = Duration::from_millis(10);

/// A clone has the same storage. Each object gets its own.
#[derive(Clone)]
pub struct FakeRuntime {
    pub environment: Rc<Environment>,
    object_name: Rc<str>,
    storage: Rc<Storage>,
}

/// What the Worker and all objects share.
pub struct Environment {
    pub clock: Cell<Timestamp>,
    /// The status and body of each coming response of the origin.
    pub origin_responses: RefCell<VecDeque<(u16, Vec<u8>)>>,
    pub origin_urls: RefCell<Vec<String>>,
    rpc_texts: RefCell<Vec<String>>,
    cache: RefCell<BTreeMap<String, String>>,
    installs: RefCell<BTreeMap<Rc<str>, Rc<InstallObject<FakeRuntime>>>>,
    stores: RefCell<BTreeMap<Rc<str>, Rc<StoreObject<FakeRuntime>>>>,
    timers: RefCell<Vec<(Timestamp, Waker)>>,
    request_count: Cell<u64>,
    pool: RefCell<LocalPool>,
    spawner: LocalSpawner,
}

struct Storage {
    state: RefCell<Option<Vec<u8>>>,
    database: RefCell<Connection>,
}

impl Storage {
    fn open() -> Rc<Self> {
        let database = Connection::open_in_memory().unwrap().into();
        Rc::new(Self { state: RefCell::default(), database })
    }
}

#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl FakeRuntime {
    pub fn new() -> Self {
        let pool = LocalPool::new();
        let environment = Environment {
            clock: START.into(),
            origin_responses: RefCell::default(),
            origin_urls: RefCell::default(),
            rpc_texts: RefCell::default(),
            cache: RefCell::default(),
            installs: RefCell::default(),
            stores: RefCell::default(),
            timers: RefCell::default(),
            request_count: Cell::default(),
            spawner: pool.spawner(),
            pool: pool.into(),
        };
        Self {
            environment: environment.into(),
            object_name: "store/1".into(),
            storage: Storage::open(),
        }
    }

    /// Runs `future` and the spawned tasks. The clock jumps to the next timer whenever all wait.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        let (mut future, flag) = (pin!(future), Arc::new(WakeFlag::default()));
        let waker = Waker::from(flag.clone());
        for _ in 0..100_000 {
            let poll = future.as_mut().poll(&mut Context::from_waker(&waker));
            self.environment.pool.borrow_mut().run_until_stalled();
            if let Poll::Ready(output) = poll {
                return output;
            }
            if !flag.0.swap(false, Ordering::Relaxed) {
                self.fire_next_timers();
            }
        }
        panic!("the future was still pending after 100000 polls");
    }

    fn fire_next_timers(&self) {
        let mut timers = self.environment.timers.borrow_mut();
        let earliest = timers.iter().map(|(deadline, _)| *deadline).min();
        let now = earliest.expect("deadlock: no timer is pending").max(self.now());
        self.environment.clock.set(now);
        timers.extract_if(.., |(deadline, _)| *deadline <= now).for_each(|(_, waker)| waker.wake());
    }

    pub fn advance_clock(&self, duration: Duration) {
        self.block_on(self.sleep(duration));
    }

    pub fn queue_origin_response(&self, status: u16, body: impl Into<Vec<u8>>) {
        self.environment.origin_responses.borrow_mut().push_back((status, body.into()));
    }

    pub fn count_origin_calls(&self) -> usize {
        self.environment.origin_urls.borrow().len()
    }

    /// The JSON of each call of `method` so far.
    pub fn get_rpc_calls(&self, method: &str) -> Vec<serde_json::Value> {
        let texts = self.environment.rpc_texts.borrow();
        let calls = texts.iter().filter_map(|text| text.split_once(' ')?.1.split_once(' '));
        (calls.filter(|(name, _)| *name == method))
            .map(|(_, json)| serde_json::from_str(json).unwrap())
            .collect()
    }

    async fn deliver_rpc(
        &self,
        object: ObjectAddress,
        message: RpcMessage<Buffer>,
    ) -> RpcMessage<Buffer> {
        let Environment { installs, stores, .. } = &*self.environment;
        let object_name = object.name.clone();
        let create_runtime = || Self { object_name, storage: Storage::open(), ..self.clone() };
        if object.class == ObjectClass::Install {
            let create = || InstallObject::new(create_runtime()).into();
            let install = installs.borrow_mut().entry(object.name).or_insert_with(create).clone();
            install.handle_call(message).await
        } else {
            let create = || StoreObject::new(create_runtime()).into();
            let store = stores.borrow_mut().entry(object.name).or_insert_with(create).clone();
            store.handle_call(message).await
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Buffer(pub Vec<u8>);

impl Bytes for Buffer {
    fn from_slice(bytes: &[u8]) -> Self {
        Self(bytes.to_vec())
    }

    fn concat(chunks: &[Self]) -> Self {
        Self(chunks.iter().flat_map(Self::to_vec).collect())
    }

    fn byte_length(&self) -> u64 {
        self.0.len() as u64
    }

    fn to_vec(&self) -> Vec<u8> {
        self.0.clone()
    }
}

impl Runtime for FakeRuntime {
    type Bytes = Buffer;

    fn now(&self) -> Timestamp {
        self.environment.clock.get()
    }

    fn sleep(&self, duration: Duration) -> impl Future<Output = ()> {
        let deadline = self.now() + duration;
        poll_fn(move |context| {
            if deadline <= self.now() {
                return Poll::Ready(());
            }
            self.environment.timers.borrow_mut().push((deadline, context.waker().clone()));
            Poll::Pending
        })
    }

    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.environment.spawner.spawn_local(task).unwrap();
    }

    fn send_rpc(
        &self,
        object: &ObjectAddress,
        message: RpcMessage<Buffer>,
    ) -> impl Future<Output = Result<RpcMessage<Buffer>>> + use<> {
        self.environment.rpc_texts.borrow_mut().push(message.text.clone());
        let (runtime, object) = (self.clone(), object.clone());
        let (sender, receiver) = oneshot::channel();
        self.spawn(async move {
            // The caller may have stopped waiting.
            let _ = sender.send(runtime.deliver_rpc(object, message).await);
        });
        async { Ok(receiver.await.unwrap()) }
    }

    fn log_error(&self, error: &Error) {
        panic!("unexpected error in the log: {error}");
    }
}

/// Yields `unread`, and then what its sink writes.
pub struct FakeStream {
    unread: Vec<u8>,
    receiver: mpsc::Receiver<Result<Buffer>>,
}

pub struct FakeSink(mpsc::Sender<Result<Buffer>>);

pub fn create_body(bytes: Vec<u8>) -> Body<FakeRuntime> {
    Body::Stream(FakeStream { unread: bytes, receiver: mpsc::channel(0).1 })
}

impl ByteStream<Buffer> for FakeStream {
    async fn read(&mut self, max_bytes: u64) -> Result<Option<Buffer>> {
        while self.unread.is_empty() {
            let Some(chunk) = self.receiver.next().await else { return Ok(None) };
            self.unread = chunk?.0;
        }
        let length = self.unread.len().min(max_bytes as usize);
        Ok(Some(Buffer(self.unread.drain(..length).collect())))
    }

    fn cancel(self) {}
}

impl ByteSink<Buffer> for FakeSink {
    async fn write(&mut self, chunk: Buffer) -> Result<()> {
        let to_error = |_| ErrorKind::Stream.with_message("the receiver is gone");
        self.0.start_send(Ok(chunk)).map_err(to_error)?;
        poll_fn(|context| self.0.poll_ready(context)).await.map_err(to_error)
    }

    fn close(self) {}

    fn abort(self) {
        // A new sender always has capacity for one message.
        let _ = self.0.clone().try_send(Err(ErrorKind::Stream.with_message("truncated")));
    }
}

impl WorkerRuntime for FakeRuntime {
    type Stream = FakeStream;
    type Sink = FakeSink;

    fn generate_request_id(&self) -> RequestId {
        self.environment.request_count.update(|count| count + 1);
        RequestId(self.environment.request_count.get())
    }

    async fn fetch_public(&self, url: &str) -> Result<Response<Self>> {
        panic!("unexpected fetch of {url}; JWTs are tested in workerd")
    }

    async fn verify_signature(
        &self,
        _: &serde_json::Value,
        _: &serde_json::Value,
        _: &[u8],
        _: &[u8],
    ) -> Result<bool> {
        panic!("unexpected signature; JWTs are tested in workerd")
    }

    async fn fetch_origin(&self, request: Request<Self>) -> Result<Response<Self>> {
        let response = self.environment.origin_responses.borrow_mut().pop_front();
        let (status, body) = response.unwrap_or_else(|| panic!("unexpected call: {}", request.url));
        self.environment.origin_urls.borrow_mut().push(request.url);
        self.sleep(ORIGIN_LATENCY).await;
        let status = StatusCode::from_u16(status).unwrap();
        Ok(Response { status, headers: Headers::default(), body: create_body(body) })
    }

    async fn sha256(&self, chunks: &[Buffer]) -> Result<[u8; 32]> {
        Ok(Sha256::digest(Buffer::concat(chunks).0).into())
    }

    fn create_pipe(&self, _length: Option<u64>) -> Result<(FakeStream, FakeSink)> {
        let (sender, receiver) = mpsc::channel(0);
        Ok((FakeStream { unread: Vec::new(), receiver }, FakeSink(sender)))
    }

    async fn cache_get(&self, url: &str) -> Option<String> {
        self.environment.cache.borrow().get(url).cloned()
    }

    /// Nothing expires, so freshness depends on the gateway's own check alone.
    async fn cache_put(&self, url: &str, text: &str, _ttl: Duration) {
        self.environment.cache.borrow_mut().insert(url.into(), text.into());
    }

    async fn cache_delete(&self, url: &str) {
        self.environment.cache.borrow_mut().remove(url);
    }

    fn load_console_page(&self) -> String {
        String::new()
    }

    fn report_event(&self, event: &Event, _should_log: bool) {
        assert_eq!(event.error, None);
    }
}

impl ObjectRuntime for FakeRuntime {
    fn object_name(&self) -> Option<String> {
        Some(self.object_name.to_string())
    }

    fn load_state(&self) -> Result<Option<Vec<u8>>> {
        Ok(self.storage.state.borrow().clone())
    }

    fn save_state(&self, state: &[u8]) -> Result<()> {
        self.storage.state.replace(Some(state.to_vec()));
        Ok(())
    }

    fn set_alarm(&self, _at: Timestamp) -> Result<()> {
        Ok(())
    }

    fn delete_all(&self) -> Result<()> {
        self.storage.state.take();
        self.storage.database.replace(Connection::open_in_memory().unwrap());
        Ok(())
    }

    fn get_database_size(&self) -> Result<u64> {
        Ok(0)
    }

    fn execute_sql(
        &self,
        statement: &str,
        parameters: &[SqlValue<Buffer>],
    ) -> Result<Vec<Vec<SqlValue<Buffer>>>> {
        let database = self.storage.database.borrow();
        let rows = database.prepare(statement).and_then(|mut statement| {
            let column_count = statement.column_count();
            let parameters = params_from_iter(parameters.iter().map(encode_sql_value));
            let rows = statement.query_map(parameters, |row| {
                (0..column_count).map(|index| row.get(index).map(decode_sql_value)).collect()
            });
            rows?.collect()
        });
        rows.map_err(|error| ErrorKind::Storage.with_message(error.to_string()))
    }
}

/// A number crosses JavaScript as a double, in both directions.
fn encode_sql_value(value: &SqlValue<Buffer>) -> Value {
    match value {
        SqlValue::Null => Value::Null,
        SqlValue::Integer(number) => Value::Real(*number as f64),
        SqlValue::Text(text) => Value::Text(text.clone()),
        SqlValue::Blob(bytes) => Value::Blob(bytes.to_vec()),
    }
}

fn decode_sql_value(value: Value) -> SqlValue<Buffer> {
    match value {
        Value::Null => SqlValue::Null,
        Value::Integer(number) => SqlValue::Integer(number as f64 as u64),
        Value::Real(number) => SqlValue::Integer(number as u64),
        Value::Text(text) => SqlValue::Text(text),
        Value::Blob(bytes) => SqlValue::Blob(Buffer(bytes)),
    }
}
