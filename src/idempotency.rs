//! Idempotency keys, the records that they identify, and which responses are stored in them.

mod fingerprint;
mod key;
mod record;
mod response_policy;

pub use fingerprint::{Fingerprint, MultipartHasher};
pub use key::{RecordId, RecordKey, read_idempotency_key};
pub use record::{
    BodyStorage, ClaimOutcome, ClaimRequest, Record, RecordState, RecordStatus, StoredResponse,
};
pub use response_policy::{ResponseClass, classify_response, has_unstored_code};

pub const KEY_HEADER: &str = "Idempotency-Key";
pub const REPLAY_HEADER: &str = "Idempotency-Replay";
pub const BODY_HEADER: &str = "Idempotency-Body";
/// The origin sets it on a response that must not be stored.
pub const NO_STORE_HEADER: &str = "X-Gateway-No-Store";
/// Marks the response that an app's error handler made from an exception. No client sees it.
pub const EXCEPTION_HEADER: &str = "X-Gateway-Exception";
