//! An isolate's budget for bodies. Cloudflare gives it 128 MB, shared by all its requests.
//!
//! Each pool is divided by store, then by caller, so a store gains nothing from having many keys.

use std::{cell::RefCell, collections::HashMap, rc::Rc};

use super::MIN_BUFFER_BYTES;
use crate::config::MAX_REQUEST_BYTES;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
/// What the pools that are not guaranteed may hold together.
const SHARED_BYTES: u64 = 68 * MIB;
/// Fifty stores that take all they can, one more, and the callers who have no store.
const GUARANTEED_STORE_COUNT: u64 = 52;
/// A request that stays in the gateway: its task, its runtime objects and its smallest buffers.
const OVERHEAD_BYTES: u64 = 16 * KIB;
/// The start of an upload, which fits in the overhead until the response needs that.
pub const OVERHEAD_UPLOAD_BYTES: u64 = 2 * MIN_BUFFER_BYTES;
/// A write of 16 KiB.
const SMALL_WRITE_BYTES: u64 = OVERHEAD_BYTES + 16 * KIB - OVERHEAD_UPLOAD_BYTES;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pool {
    /// Keyed writes, requests that hold a slot, and large uploads. Without capacity, the runtime
    /// pipes an unkeyed upload, and the others are rejected.
    Requests,
    /// Read and write buffers. Without capacity, a transfer uses smaller ones.
    Buffers,
    /// Large responses that the gateway parses. Without capacity, the lookup fails.
    Lookups,
    /// Other responses of unknown length. Without capacity, the runtime pipes them.
    Relays,
    /// The fallback of `Requests` and `Lookups`, which no store can exhaust for another.
    GuaranteedRequests,
    /// Likewise for `Buffers`.
    GuaranteedBuffers,
}

impl Pool {
    /// For all stores, for one store, and for one caller.
    fn get_capacities(self) -> [u64; 3] {
        let guarantee = |store, caller| [GUARANTEED_STORE_COUNT * store, store, caller];
        match self {
            Self::Requests => [62 * MIB, 36 * MIB, MAX_REQUEST_BYTES + MIB],
            Self::Buffers => [8 * MIB, 5 * MIB, 4 * MIB],
            Self::Lookups => [8 * MIB; 3],
            Self::Relays => [4 * MIB, 2 * MIB, MIB],
            Self::GuaranteedRequests => guarantee(32 * SMALL_WRITE_BYTES, 30 * SMALL_WRITE_BYTES),
            Self::GuaranteedBuffers => guarantee(64 * KIB, 64 * KIB),
        }
    }

    fn get_fallback(self) -> Option<Self> {
        match self {
            Self::Requests | Self::Lookups => Some(Self::GuaranteedRequests),
            Self::Buffers => Some(Self::GuaranteedBuffers),
            Self::Relays | Self::GuaranteedRequests | Self::GuaranteedBuffers => None,
        }
    }

    fn is_guaranteed(self) -> bool {
        matches!(self, Self::GuaranteedRequests | Self::GuaranteedBuffers)
    }
}

/// The bytes reserved in each pool.
#[derive(Default, PartialEq)]
struct PoolUsage {
    requests: u64,
    buffers: u64,
    lookups: u64,
    relays: u64,
    guaranteed_requests: u64,
    guaranteed_buffers: u64,
}

impl PoolUsage {
    fn get_mut(&mut self, pool: Pool) -> &mut u64 {
        match pool {
            Pool::Requests => &mut self.requests,
            Pool::Buffers => &mut self.buffers,
            Pool::Lookups => &mut self.lookups,
            Pool::Relays => &mut self.relays,
            Pool::GuaranteedRequests => &mut self.guaranteed_requests,
            Pool::GuaranteedBuffers => &mut self.guaranteed_buffers,
        }
    }

    fn get_shared_bytes(&self) -> u64 {
        self.requests + self.buffers + self.lookups + self.relays
    }
}

#[derive(Default)]
struct Usage {
    total: PoolUsage,
    by_store: HashMap<Rc<str>, (PoolUsage, UsageByCaller)>,
}

type UsageByCaller = HashMap<Rc<str>, PoolUsage>;

#[derive(Clone, Default)]
pub struct MemoryBudget(Rc<RefCell<Usage>>);

/// One caller's access to the budget.
#[derive(Clone)]
pub struct MemoryAccount {
    budget: MemoryBudget,
    store: Rc<str>,
    caller: Rc<str>,
    /// It lasts as long as the last of the request's reservations.
    overhead: Option<Rc<MemoryReservation>>,
}

/// The memory of one buffer. Dropping it releases the memory.
pub struct MemoryReservation {
    account: MemoryAccount,
    preferred_pool: Pool,
    pool: Pool,
    bytes: u64,
}

impl MemoryBudget {
    /// Callers who are not identified share the empty `store`.
    pub fn open_account(&self, store: Rc<str>, caller: Rc<str>) -> MemoryAccount {
        MemoryAccount { budget: self.clone(), store, caller, overhead: None }
    }

    /// For the gateway's own requests, and for bodies that it discards.
    pub fn open_shared_account(&self) -> MemoryAccount {
        self.open_account("".into(), "".into())
    }
}

impl MemoryAccount {
    /// A reservation of 0 bytes.
    pub fn create_reservation(&self, pool: Pool) -> MemoryReservation {
        MemoryReservation { account: self.clone(), preferred_pool: pool, pool, bytes: 0 }
    }

    /// The account of one request whose overhead is reserved, in `pool` unless it was already.
    /// `None` if there is no capacity.
    pub fn reserve_overhead(&self, pool: Pool) -> Option<Self> {
        if self.overhead.is_some() {
            return Some(self.clone());
        }
        let mut overhead = self.create_reservation(pool);
        let is_reserved = overhead.try_resize(OVERHEAD_BYTES);
        is_reserved.then(|| Self { overhead: Some(Rc::new(overhead)), ..self.clone() })
    }
}

impl MemoryReservation {
    pub fn account(&self) -> &MemoryAccount {
        &self.account
    }

    /// Returns whether there was capacity. If not, the reservation keeps its size.
    pub fn try_resize(&mut self, bytes: u64) -> bool {
        if bytes == self.bytes {
            return true;
        }
        let MemoryAccount { budget, store, caller, .. } = &self.account;
        let Usage { total, by_store } = &mut *budget.0.borrow_mut();
        let (store_usage, by_caller) = by_store.entry(store.clone()).or_default();
        let mut usages = [total, store_usage, by_caller.entry(caller.clone()).or_default()];
        usages.iter_mut().for_each(|usage| *usage.get_mut(self.pool) -= self.bytes);
        let fits_in_shared = usages[0].get_shared_bytes() + bytes <= SHARED_BYTES;
        let mut pools = [self.preferred_pool].into_iter().chain(self.preferred_pool.get_fallback());
        let available_pool = pools.find(|pool| {
            let mut levels = usages.iter_mut().zip(pool.get_capacities());
            (fits_in_shared || pool.is_guaranteed())
                && levels.all(|(usage, capacity)| *usage.get_mut(*pool) + bytes <= capacity)
        });
        if let Some(pool) = available_pool {
            (self.pool, self.bytes) = (pool, bytes);
        }
        usages.iter_mut().for_each(|usage| *usage.get_mut(self.pool) += self.bytes);
        let [_, is_store_idle, is_caller_idle] = usages.map(|usage| *usage == PoolUsage::default());
        if is_store_idle {
            by_store.remove(store);
        } else if is_caller_idle {
            by_caller.remove(caller);
        }
        available_pool.is_some()
    }

    /// Reserves two copies of the largest buffer of up to `preferred_bytes` that there is capacity
    /// for, and returns its size. That is at least [`MIN_BUFFER_BYTES`].
    pub fn reserve_buffer(&mut self, preferred_bytes: u64) -> u64 {
        let mut bytes = preferred_bytes;
        while bytes > MIN_BUFFER_BYTES {
            if self.try_resize(2 * bytes) {
                return bytes;
            }
            bytes = (bytes / 2).max(MIN_BUFFER_BYTES);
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

    /// `owner` is `STORE/CALLER`.
    fn reserve(
        budget: &MemoryBudget,
        owner: &str,
        pool: Pool,
        bytes: u64,
    ) -> Option<MemoryReservation> {
        let (store, caller) = owner.split_once('/').unwrap();
        let mut reservation =
            budget.open_account(store.into(), caller.into()).create_reservation(pool);
        reservation.try_resize(bytes).then_some(reservation)
    }

    #[test]
    fn a_caller_leaves_capacity_to_its_store_and_a_store_to_the_others() {
        let budget = MemoryBudget::default();
        let first = reserve(&budget, "1/a", Pool::Requests, 32 * MIB).unwrap();
        assert!(reserve(&budget, "1/a", Pool::Requests, 2 * MIB).is_none());
        let _second = reserve(&budget, "1/b", Pool::Requests, 3 * MIB).unwrap();
        assert!(reserve(&budget, "1/c", Pool::Requests, 2 * MIB).is_none());
        let _third = reserve(&budget, "2/a", Pool::Requests, 26 * MIB).unwrap();
        assert!(reserve(&budget, "3/a", Pool::Requests, 2 * MIB).is_none());
        drop(first);
        assert!(reserve(&budget, "3/a", Pool::Requests, 2 * MIB).is_some());
    }

    #[test]
    fn fifty_stores_that_take_all_they_can_leave_another_its_guaranteed_share() {
        let (budget, mut reservations) = (MemoryBudget::default(), Vec::new());
        let owners =
            (0..50).flat_map(|store| (0..3).map(move |caller| format!("{store}/{caller}")));
        for owner in owners.chain(["/".into()]) {
            for pool in [Pool::Relays, Pool::Buffers, Pool::Lookups, Pool::Requests] {
                reservations.extend((0..).map_while(|_| reserve(&budget, &owner, pool, 8 * KIB)));
            }
        }
        assert!(reservations.len() as u64 * 8 * KIB <= 111 * MIB);
        for _ in 0..30 {
            reservations
                .push(reserve(&budget, "other/a", Pool::Requests, SMALL_WRITE_BYTES).unwrap());
        }
        let mut buffer = reserve(&budget, "other/a", Pool::Buffers, 0).unwrap();
        assert_eq!(buffer.reserve_buffer(MIB), 32 * KIB);
        drop((buffer, reservations));
        assert!(budget.0.borrow().by_store.is_empty());
    }

    #[test]
    fn the_overhead_is_released_with_the_last_reservation() {
        let budget = MemoryBudget::default();
        let account = budget.open_shared_account().reserve_overhead(Pool::Requests).unwrap();
        let buffer =
            account.reserve_overhead(Pool::Relays).unwrap().create_reservation(Pool::Buffers);
        drop(account);
        assert_eq!(budget.0.borrow().total.get_shared_bytes(), OVERHEAD_BYTES);
        drop(buffer);
        assert!(budget.0.borrow().by_store.is_empty());
    }
}
