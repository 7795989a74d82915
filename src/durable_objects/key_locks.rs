//! Record IDs that are locked while the Store admission call is in flight.

use std::{cell::RefCell, collections::HashMap};

use crate::{http::RequestId, idempotency::RecordId};

#[derive(Default)]
pub struct KeyLocks(RefCell<HashMap<RecordId, RequestId>>);

impl KeyLocks {
    pub fn is_locked(&self, id: RecordId) -> bool {
        self.0.borrow().contains_key(&id)
    }

    pub fn lock(&self, id: RecordId, owner: RequestId) {
        self.0.borrow_mut().insert(id, owner);
    }

    /// Returns whether `owner` still held the lock.
    pub fn unlock(&self, id: RecordId, owner: RequestId) -> bool {
        let mut locks = self.0.borrow_mut();
        let is_held = locks.get(&id) == Some(&owner);
        if is_held {
            locks.remove(&id);
        }
        is_held
    }
}
