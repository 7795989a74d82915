//! Lets concurrent requests share one operation.

use std::{
    cell::{OnceCell, RefCell},
    hash::Hash,
    num::NonZeroUsize,
    rc::Rc,
};

use lru::LruCache;

use crate::{
    platform::Runtime,
    time::{Duration, Timestamp},
};

const CAPACITY: NonZeroUsize = NonZeroUsize::new(1000).unwrap();
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(25);

pub struct SingleFlight<K, V>(RefCell<LruCache<K, Rc<Operation<V>>>>);

struct Operation<V> {
    /// By then it has ended, unless its request was lost.
    deadline: Timestamp,
    output: OnceCell<V>,
}

impl<K: Hash + Eq, V> Default for SingleFlight<K, V> {
    fn default() -> Self {
        Self(RefCell::new(LruCache::sparse(CAPACITY)))
    }
}

impl<K: Hash + Eq + Clone, V: Clone> SingleFlight<K, V> {
    pub fn is_running(&self, key: &K, now: Timestamp) -> bool {
        self.0.borrow().peek(key).is_some_and(|operation| now < operation.deadline)
    }

    /// Runs `future`, unless another request is running one for `key`. `None` if that one does not
    /// end within its `timeout`.
    pub async fn run(
        &self,
        runtime: &impl Runtime,
        key: K,
        timeout: Duration,
        future: impl Future<Output = V>,
    ) -> Option<V> {
        let now = runtime.now();
        let running = self.0.borrow_mut().get(&key).filter(|other| now < other.deadline).cloned();
        if let Some(operation) = running {
            return operation.poll_output(runtime).await;
        }
        let operation = Rc::new(Operation { deadline: now + timeout, output: OnceCell::new() });
        self.0.borrow_mut().put(key.clone(), operation.clone());
        let output = future.await;
        self.0.borrow_mut().pop(&key);
        Some(operation.output.get_or_init(|| output).clone())
    }
}

impl<V: Clone> Operation<V> {
    /// Polls, because a request that another wakes would resume in the wrong I/O context.
    async fn poll_output(&self, runtime: &impl Runtime) -> Option<V> {
        let mut interval = Duration::from_millis(1);
        while self.output.get().is_none() && runtime.now() < self.deadline {
            runtime.sleep(interval).await;
            interval = (interval * 2).min(MAX_POLL_INTERVAL);
        }
        self.output.get().cloned()
    }
}
