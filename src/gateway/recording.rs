//! Records a write's response under its claim, and replays it.

mod claim_guard;
mod recorder;
mod replay;
mod spool;
mod stored_body;

pub use claim_guard::ClaimGuard;
pub use recorder::{ResponseRecorder, settle_after_release};
pub use replay::{Replay, build_replay, build_withheld};
pub use spool::{Segment, Spool};
pub use stored_body::StoredBodyReader;
