//! Runs futures on Workers, where a general executor falls short in two ways.
//!
//! When Cloudflare ends a request, its promises never settle. Its future must be dropped all the
//! same, or it would hold its share of the memory budget for as long as the isolate lives. And
//! `queueMicrotask`, `setTimeout` and each new closure are expensive there, so a task is polled
//! straight from its promise's callback, and has one timer for all its deadlines.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, VecDeque},
    future::poll_fn,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};

use futures_util::future::LocalBoxFuture;
use js_sys::Promise;
use wasm_bindgen::prelude::*;

use super::{
    clock,
    js::{self, JsResult},
    timer::Timer,
};
use crate::time::Duration;

const REAP_INTERVAL_MILLIS: f64 = 1000.0;

struct Task {
    id: u32,
    future: RefCell<Option<LocalBoxFuture<'static, JsResult<JsValue>>>>,
    resolvers: js::Resolvers,
    waker: Waker,
    timer: RefCell<Timer>,
    /// The results of the promises that have settled since the last poll, by wait ID.
    settled: RefCell<Vec<(u32, JsResult<JsValue>)>>,
}

struct TaskWaker {
    task_id: u32,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        READY_TASK_IDS.with_borrow_mut(|ready| {
            if !ready.contains(&self.task_id) {
                ready.push_back(self.task_id);
            }
        });
    }
}

/// The JavaScript functions that call [`settle_promise`] and [`fire_timer`].
#[derive(Default)]
struct Callbacks {
    on_settled: JsValue,
    on_timer: JsValue,
}

thread_local! {
    static TASKS: RefCell<BTreeMap<u32, Rc<Task>>> = const { RefCell::new(BTreeMap::new()) };
    static READY_TASK_IDS: RefCell<VecDeque<u32>> = const { RefCell::new(VecDeque::new()) };
    static CURRENT_TASK: RefCell<Option<Rc<Task>>> = const { RefCell::new(None) };
    static NEXT_ID: Cell<u32> = const { Cell::new(0) };
    static NEXT_REAP_UPTIME: Cell<f64> = const { Cell::new(0.0) };
    static CALLBACKS: RefCell<Callbacks> = RefCell::default();
}

#[wasm_bindgen(js_name = setCallbacks)]
pub fn set_callbacks(on_settled: JsValue, on_timer: JsValue) {
    CALLBACKS.set(Callbacks { on_settled, on_timer });
}

#[wasm_bindgen(js_name = settlePromise)]
pub fn settle_promise(task_id: u32, wait_id: u32, is_fulfilled: bool, value: JsValue) {
    if let Some(task) = find_task(task_id) {
        task.settled
            .borrow_mut()
            .push((wait_id, if is_fulfilled { Ok(value) } else { Err(value) }));
        resume_task(&task);
    }
}

#[wasm_bindgen(js_name = fireTimer)]
pub fn fire_timer(task_id: u32) {
    if let Some(task) = find_task(task_id) {
        task.timer.borrow_mut().handle_expiry();
        resume_task(&task);
    }
}

fn allocate_id() -> u32 {
    NEXT_ID.replace(NEXT_ID.get().wrapping_add(1))
}

fn find_task(id: u32) -> Option<Rc<Task>> {
    TASKS.with_borrow(|tasks| tasks.get(&id).cloned())
}

/// Starts `future`. Returns the promise of its output, and whether it is still running.
pub fn spawn_task(future: impl Future<Output = JsResult<JsValue>> + 'static) -> (Promise, bool) {
    let (id, uptime) = (allocate_id(), clock::get_uptime_millis());
    reap_abandoned_tasks(uptime);
    let task = Rc::new(Task {
        id,
        future: RefCell::new(Some(Box::pin(future))),
        resolvers: js::create_resolvers(),
        waker: Arc::new(TaskWaker { task_id: id }).into(),
        timer: RefCell::new(Timer::new(uptime)),
        settled: RefCell::default(),
    });
    TASKS.with_borrow_mut(|tasks| tasks.insert(id, task.clone()));
    resume_task(&task);
    (task.resolvers.promise(), find_task(id).is_some())
}

/// Polls `task`, and then those that it wakes or spawns. Inside a poll, it only queues it.
fn resume_task(task: &Task) {
    task.waker.wake_by_ref();
    while CURRENT_TASK.with_borrow(Option::is_none)
        && let Some(id) = READY_TASK_IDS.with_borrow_mut(VecDeque::pop_front)
    {
        find_task(id).inspect(poll_task);
    }
}

fn poll_task(task: &Rc<Task>) {
    CURRENT_TASK.set(Some(task.clone()));
    let context = &mut Context::from_waker(&task.waker);
    let poll = task.future.borrow_mut().as_mut().map(|future| future.as_mut().poll(context));
    if let Some(Poll::Ready(output)) = poll {
        TASKS.with_borrow_mut(|tasks| tasks.remove(&task.id));
        task.future.take();
        task.timer.borrow_mut().cancel();
        match output {
            Ok(value) => task.resolvers.resolve(&value),
            Err(error) => task.resolvers.reject(&error),
        }
    }
    CURRENT_TASK.set(None);
    clock::clear_cached_time();
}

fn poll_in_current_task<T>(
    mut poll: impl FnMut(&Task, &Callbacks) -> Poll<T>,
) -> impl Future<Output = T> {
    poll_fn(move |_| {
        let Some(task) = CURRENT_TASK.with_borrow(Clone::clone) else { return Poll::Pending };
        CALLBACKS.with_borrow(|callbacks| poll(&task, callbacks))
    })
}

pub fn await_promise(promise: Promise) -> impl Future<Output = JsResult<JsValue>> {
    let (wait_id, mut unwatched) = (allocate_id(), Some(promise));
    poll_in_current_task(move |task, callbacks| {
        if let Some(promise) = unwatched.take() {
            js::watch_promise(&promise, &callbacks.on_settled, &task.resolvers, task.id, wait_id);
        }
        let settled = task.settled.borrow_mut().extract_if(.., |(id, _)| *id == wait_id).next();
        settled.map_or(Poll::Pending, |(_, result)| Poll::Ready(result))
    })
}

pub fn sleep(duration: Duration) -> impl Future<Output = ()> {
    let mut deadline = None;
    poll_in_current_task(move |task, callbacks| {
        let timer = &mut *task.timer.borrow_mut();
        let deadline = *deadline.get_or_insert_with(|| timer.now() + duration);
        timer.poll_deadline(deadline, |millis| {
            js::set_timeout(&callbacks.on_timer, millis, &task.resolvers, task.id)
        })
    })
}

/// Drops the tasks that the runtime has abandoned. Their timers are left alone: each request
/// numbers its own, so clearing another's would cancel one of this request's.
pub(super) fn reap_abandoned_tasks(uptime: f64) {
    if uptime < NEXT_REAP_UPTIME.get() {
        return;
    }
    NEXT_REAP_UPTIME.set(uptime + REAP_INTERVAL_MILLIS);
    let is_abandoned = |_: &u32, task: &mut Rc<Task>| task.timer.borrow().is_long_overdue(uptime);
    // They are dropped once `TASKS` is no longer borrowed.
    drop(TASKS.with_borrow_mut(|tasks| tasks.extract_if(.., is_abandoned).collect::<Vec<_>>()));
}
