//! Virtual time, and tasks that can be cancelled.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
};

use futures_channel::oneshot;
use futures_executor::{LocalPool, LocalSpawner};
use futures_util::{
    FutureExt,
    future::{AbortHandle, abortable},
    task::LocalSpawnExt,
};

/// A duration, or an instant since the Unix epoch.
pub type Millis = u64;

pub const SECOND: Millis = 1000;
pub const MINUTE: Millis = 60 * SECOND;
pub const DAY: Millis = 24 * 60 * MINUTE;

pub struct Clock {
    now: Cell<Millis>,
    /// By when each is due, then by the order in which they were set.
    timers: RefCell<BTreeMap<(Millis, u64), oneshot::Sender<()>>>,
    next_id: Cell<u64>,
    spawner: LocalSpawner,
}

impl Clock {
    pub fn new(now: Millis, pool: &LocalPool) -> Self {
        Self {
            now: Cell::new(now),
            timers: RefCell::default(),
            next_id: Cell::new(0),
            spawner: pool.spawner(),
        }
    }

    pub fn now(&self) -> Millis {
        self.now.get()
    }

    pub fn generate_id(&self) -> u64 {
        self.next_id.replace(self.next_id.get() + 1)
    }

    pub fn sleep(&self, duration: Millis) -> impl Future<Output = ()> + use<> {
        let (sender, due) = oneshot::channel();
        self.timers.borrow_mut().insert((self.now() + duration, self.generate_id()), sender);
        due.map(drop)
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.spawner.spawn_local(task).unwrap();
    }

    /// Runs until nothing is left that could happen.
    pub fn run_until_idle(&self, pool: &mut LocalPool) {
        loop {
            pool.run_until_stalled();
            let mut timers = self.timers.borrow_mut();
            let next =
                std::iter::from_fn(|| timers.pop_first()).find(|(_, timer)| !timer.is_canceled());
            let Some(((due_at, _), timer)) = next else { return };
            self.now.set(due_at);
            timer.send(()).unwrap();
        }
    }
}

/// The tasks of one request or one object, which all end when it does.
#[derive(Default)]
pub struct TaskGroup {
    tasks: RefCell<Vec<AbortHandle>>,
    running_count: Cell<u32>,
}

impl TaskGroup {
    pub fn spawn(self: &Rc<Self>, clock: &Clock, task: impl Future<Output = ()> + 'static) {
        let (task, handle) = abortable(task);
        self.tasks.borrow_mut().push(handle);
        self.running_count.set(self.running_count.get() + 1);
        let group = self.clone();
        clock.spawn(task.map(move |_| group.running_count.set(group.running_count.get() - 1)));
    }

    pub fn is_busy(&self) -> bool {
        self.running_count.get() > 0
    }

    pub fn cancel_all(&self) {
        self.tasks.take().iter().for_each(AbortHandle::abort);
    }
}
