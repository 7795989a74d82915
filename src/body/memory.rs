//! An isolate's budget for bodies. Cloudflare gives it 128 MB, shared by all its requests.

use std::{cell::RefCell, collections::HashMap, rc::Rc};

use crate::config::Sizes;

const MIB: u64 = 1 << 20;

/// What each caller can reserve when the other pools are full.
const GUARANTEED_BYTES: u64 = 256 << 10;
const GUARANTEED_CALLER_COUNT: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pool {
    /// Keyed request bodies. Without capacity, the request is rejected.
    Uploads,
    /// Read and write buffers. Without capacity, a transfer uses smaller ones.
    Buffers,
    /// The fallback of the other two, which no caller can exhaust for others.
    Guaranteed,
}

impl Pool {
    fn caller_capacity(self) -> u64 {
        match self {
            Self::Uploads => Sizes::MAX.request_bytes + MIB,
            Self::Buffers => 4 * MIB,
            Self::Guaranteed => GUARANTEED_BYTES,
        }
    }

    fn total_capacity(self) -> u64 {
        self.caller_capacity() * if self == Self::Guaranteed { GUARANTEED_CALLER_COUNT } else { 2 }
    }
}

/// The bytes reserved in each pool.
#[derive(Default, PartialEq)]
struct PoolUsage {
    uploads: u64,
    buffers: u64,
    guaranteed: u64,
}

impl PoolUsage {
    fn get_mut(&mut self, pool: Pool) -> &mut u64 {
        match pool {
            Pool::Uploads => &mut self.uploads,
            Pool::Buffers => &mut self.buffers,
            Pool::Guaranteed => &mut self.guaranteed,
        }
    }
}

#[derive(Default)]
struct Usage {
    total: PoolUsage,
    by_caller: HashMap<Rc<str>, PoolUsage>,
}

#[derive(Clone, Default)]
pub struct MemoryBudget(Rc<RefCell<Usage>>);

/// One caller's access to the budget.
#[derive(Clone)]
pub struct MemoryAccount {
    budget: MemoryBudget,
    caller: Rc<str>,
}

/// The memory of one buffer. Dropping it releases the memory.
pub struct MemoryReservation {
    account: MemoryAccount,
    preferred_pool: Pool,
    pool: Pool,
    bytes: u64,
}

impl MemoryBudget {
    /// Callers who are not identified share the empty name.
    pub fn open_account(&self, caller: Rc<str>) -> MemoryAccount {
        MemoryAccount { budget: self.clone(), caller }
    }
}

impl MemoryAccount {
    /// A reservation of 0 bytes.
    pub fn create_reservation(&self, pool: Pool) -> MemoryReservation {
        MemoryReservation { account: self.clone(), preferred_pool: pool, pool, bytes: 0 }
    }
}

impl MemoryReservation {
    /// Returns whether there was capacity. If not, the reservation keeps its size.
    pub fn try_resize(&mut self, bytes: u64) -> bool {
        if bytes == self.bytes {
            return true;
        }
        let Usage { total, by_caller } = &mut *self.account.budget.0.borrow_mut();
        let own = by_caller.entry(self.account.caller.clone()).or_default();
        *total.get_mut(self.pool) -= self.bytes;
        *own.get_mut(self.pool) -= self.bytes;
        let available_pool = [self.preferred_pool, Pool::Guaranteed].into_iter().find(|pool| {
            *total.get_mut(*pool) + bytes <= pool.total_capacity()
                && *own.get_mut(*pool) + bytes <= pool.caller_capacity()
        });
        if let Some(pool) = available_pool {
            (self.pool, self.bytes) = (pool, bytes);
        }
        *total.get_mut(self.pool) += self.bytes;
        *own.get_mut(self.pool) += self.bytes;
        if *own == PoolUsage::default() {
            by_caller.remove(&self.account.caller);
        }
        available_pool.is_some()
    }

    /// Reserves two copies of the largest buffer of up to `preferred_bytes` that there is capacity
    /// for, and returns its size. That is at least [`MIN_BUFFER_BYTES`](super::MIN_BUFFER_BYTES).
    pub fn reserve_buffer(&mut self, preferred_bytes: u64) -> u64 {
        let mut bytes = preferred_bytes;
        while bytes > super::MIN_BUFFER_BYTES {
            if self.try_resize(2 * bytes) {
                return bytes;
            }
            bytes = (bytes / 2).max(super::MIN_BUFFER_BYTES);
        }
        self.try_resize(0);
        bytes
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        self.try_resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reserve(
        budget: &MemoryBudget,
        caller: &str,
        pool: Pool,
        bytes: u64,
    ) -> Option<MemoryReservation> {
        let mut reservation = budget.open_account(caller.into()).create_reservation(pool);
        reservation.try_resize(bytes).then_some(reservation)
    }

    #[test]
    fn one_caller_gets_at_most_half_of_a_pool() {
        let budget = MemoryBudget::default();
        let first = reserve(&budget, "a", Pool::Uploads, 32 * MIB).unwrap();
        assert!(reserve(&budget, "a", Pool::Uploads, 2 * MIB).is_none());
        let _second = reserve(&budget, "b", Pool::Uploads, 32 * MIB).unwrap();
        assert!(reserve(&budget, "c", Pool::Uploads, 3 * MIB).is_none());
        drop(first);
        assert!(reserve(&budget, "c", Pool::Uploads, 3 * MIB).is_some());
    }

    #[test]
    fn fifty_callers_that_take_all_they_can_leave_another_its_guaranteed_share() {
        let (budget, mut reservations) = (MemoryBudget::default(), Vec::new());
        for caller in 0..50 {
            for pool in [Pool::Uploads, Pool::Buffers] {
                reservations
                    .extend((0..).map_while(|_| reserve(&budget, &caller.to_string(), pool, 8192)));
            }
        }
        assert!(reserve(&budget, "other", Pool::Uploads, GUARANTEED_BYTES).is_some());
        let mut buffer = reserve(&budget, "other", Pool::Buffers, 0).unwrap();
        assert_eq!(buffer.reserve_buffer(MIB), GUARANTEED_BYTES / 2);
        drop((buffer, reservations));
        assert!(budget.0.borrow().by_caller.is_empty());
    }
}
