//! The names of objects. They locate stored data, so they must never change.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    config::Placement,
    identity::{CallerName, Id, Identity},
    platform::{ObjectAddress, ObjectClass},
};

/// The number of objects over which the rules with `per = "ip"` are spread.
const IP_SHARD_COUNT: u8 = 64;

const DIRECTORY_SHARD_COUNT: u8 = 8;

/// What an object of the Store class is for, as its name says.
pub(super) enum StoreName {
    Tenant(Id),
    Directory,
    /// It counts by IP address, or is the health check's.
    SharedCounter,
}

impl StoreName {
    pub fn parse(name: &str) -> Self {
        match name.split_once('/') {
            Some(("store", id)) => {
                Id::encode(&Id::decode(id)).map_or(Self::SharedCounter, Self::Tenant)
            }
            Some(("directory", _)) => Self::Directory,
            _ => Self::SharedCounter,
        }
    }
}

fn select_shard(key: &str, shard_count: u8) -> u8 {
    Sha256::digest(key).first().unwrap_or(&0) % shard_count
}

/// Locates the two objects of one install or merchant key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallerAddress {
    pub store_id: Id,
    pub caller: CallerName,
    pub placement: Placement,
}

impl CallerAddress {
    pub fn new(identity: &Identity, placement: &Placement) -> Self {
        let (store_id, caller) = (identity.store_id.clone(), identity.caller_name());
        Self { store_id, caller, placement: placement.clone() }
    }

    /// The inverse of [`Self::to_install_object`].
    pub(super) fn from_object_name(name: &str) -> Option<Self> {
        let (kind, rest) = name.split_once('/')?;
        let (store_id, id) = rest.split_once('/')?;
        Some(Self {
            store_id: Id::encode(&Id::decode(store_id))?,
            caller: CallerName([kind, "/", id].concat().into()),
            placement: Placement::default(),
        })
    }

    /// Identifies the caller in an isolate's caches.
    pub fn to_key(&self) -> (Id, CallerName) {
        (self.store_id.clone(), self.caller.clone())
    }

    /// A merchant key has an Install object too, for its records.
    pub fn to_install_object(&self) -> ObjectAddress {
        let (kind, id) = self.caller.split();
        let name = [kind, "/", self.store_id.as_str(), "/", id].concat();
        ObjectAddress::new(ObjectClass::Install, &name, &self.placement)
    }

    pub fn to_store_object(&self) -> ObjectAddress {
        ObjectAddress::for_store(&self.store_id, &self.placement)
    }
}

impl ObjectAddress {
    fn new(class: ObjectClass, name: &str, placement: &Placement) -> Self {
        Self { class, name: name.into(), placement: placement.clone() }
    }

    pub fn for_store(store_id: &Id, placement: &Placement) -> Self {
        Self::new(ObjectClass::Store, &["store/", store_id.as_str()].concat(), placement)
    }

    /// The Store object that counts the requests of `network` across all stores.
    pub fn for_network(network: Option<IpAddr>, placement: &Placement) -> Self {
        let shard = select_shard(
            &network.map(|address| address.to_string()).unwrap_or_default(),
            IP_SHARD_COUNT,
        );
        Self::new(ObjectClass::Store, &format!("ip/{shard}"), placement)
    }

    /// The shard of the directory that lists `store_id`.
    pub fn for_directory(store_id: &Id, placement: &Placement) -> Self {
        Self::for_directory_shard(select_shard(store_id.as_str(), DIRECTORY_SHARD_COUNT), placement)
    }

    pub fn for_all_directory_shards(placement: &Placement) -> Vec<Self> {
        (0..DIRECTORY_SHARD_COUNT)
            .map(|shard| Self::for_directory_shard(shard, placement))
            .collect()
    }

    fn for_directory_shard(shard: u8, placement: &Placement) -> Self {
        Self::new(ObjectClass::Store, &format!("directory/{shard}"), placement)
    }

    /// An object that no tenant uses.
    pub fn for_health_check(class: ObjectClass, placement: &Placement) -> Self {
        Self::new(class, "health", placement)
    }
}
