//! Bodies that the gateway must read or write itself, within an isolate's memory budget.

mod buffer;
mod memory;
mod reader;
mod upload_proxy;
mod writer;

pub use buffer::ChunkBuffer;
pub use memory::{MemoryAccount, MemoryBudget, MemoryReservation, OVERHEAD_UPLOAD_BYTES, Pool};
pub use reader::BodyReader;
pub use upload_proxy::UploadProxy;
pub use writer::BodyWriter;

use crate::time::{Duration, SECOND};

/// A body of up to this size is handled in one piece, and stored in its record's own row.
pub const MAX_INLINE_BYTES: u64 = 128 << 10;

/// The buffer that a transfer uses when the memory budget has no capacity for a larger one.
pub const MIN_BUFFER_BYTES: u64 = 4 << 10;

/// How long an early response waits for the rest of an upload. A client that is disconnected in
/// mid-upload sees a reset in place of its response, and so does its next request.
pub const DRAIN_TIMEOUT: Duration = SECOND;
