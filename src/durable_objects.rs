//! The two Durable Objects, and the calls that reach them.
//!
//! An object handles one event at a time, up to that event's next wait. Each check here is
//! followed by its write with no wait between, which is what makes them atomic.

mod address;
pub mod admin_messages;
mod alarm;
mod directory;
mod install;
mod key_locks;
pub mod messages;
mod record_store;
mod rejection_cache;
pub mod rpc;
mod store;
mod store_client;
mod wait_list;

pub use address::CallerAddress;
pub use install::InstallObject;
pub use rejection_cache::RejectionCache;
pub use store::StoreObject;
pub use store_client::StoreClient;
