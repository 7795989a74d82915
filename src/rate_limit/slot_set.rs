//! The requests that are in flight under one concurrency limit, or that await one rule's cost.
//!
//! It is stored. Changing it needs a new version in `storage::versions`.

use serde::{Deserialize, Serialize};

use crate::{http::RequestId, time::Timestamp};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SlotSet(pub Vec<Slot>);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slot {
    pub owner: RequestId,
    pub expires_at: Timestamp,
}

impl SlotSet {
    /// Returns whether `owner` had a slot.
    pub fn release(&mut self, owner: RequestId) -> bool {
        let index = self.0.iter().position(|slot| slot.owner == owner);
        index.map(|index| self.0.swap_remove(index)).is_some()
    }

    /// Returns whether `owner` had a slot.
    pub fn renew(&mut self, owner: RequestId, expires_at: Timestamp) -> bool {
        let slot = self.0.iter_mut().find(|slot| slot.owner == owner);
        slot.map(|slot| slot.expires_at = expires_at).is_some()
    }

    pub(super) fn remove_expired(&mut self, now: Timestamp) {
        self.0.retain(|slot| now < slot.expires_at);
    }

    pub(super) fn expires_at(&self) -> Timestamp {
        self.0.iter().map(|slot| slot.expires_at).max().unwrap_or_default()
    }
}
