//! Lets one call to an object wait for another. A Worker's requests must never use it.

use std::cell::RefCell;

use futures_channel::oneshot;

use crate::{platform::Runtime, time::Duration};

/// The waiters in order of arrival, each with what it waits for.
pub struct WaitList<Topic>(RefCell<Vec<(Topic, oneshot::Sender<()>)>>);

impl<Topic> Default for WaitList<Topic> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<Topic: PartialEq> WaitList<Topic> {
    pub fn waiter_count(&self) -> usize {
        self.0.borrow().len()
    }

    /// Returns whether it was notified before `timeout`.
    pub async fn wait(&self, runtime: &impl Runtime, topic: Topic, timeout: Duration) -> bool {
        let (sender, receiver) = oneshot::channel();
        self.0.borrow_mut().push((topic, sender));
        let is_notified = runtime.with_timeout(timeout, receiver).await.is_some();
        if !is_notified {
            self.0.borrow_mut().retain(|(_, sender)| !sender.is_canceled());
        }
        is_notified
    }

    /// Dropping a sender wakes its receiver.
    pub fn notify(&self, topic: &Topic) {
        self.0.borrow_mut().retain(|(awaited, _)| awaited != topic);
    }

    pub fn notify_all(&self) {
        self.0.borrow_mut().clear();
    }
}
