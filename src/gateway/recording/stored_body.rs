//! Reads a body that is stored in parts, no faster than its receiver takes it.

use crate::{
    body::{MemoryAccount, MemoryReservation, Pool},
    durable_objects::{
        messages::{Claim, GetPart},
        rpc,
    },
    error::{ErrorKind, Result},
    platform::{Bytes, ObjectAddress, WorkerRuntime},
};

const MAX_READ_BYTES: u64 = 512 << 10;

/// A record, as long as it is that of `claim`'s owner.
#[derive(Clone)]
pub struct RecordLocation {
    pub object: ObjectAddress,
    pub claim: Claim,
}

/// An offset in a stored body.
#[derive(Clone, Copy, Default)]
pub struct PartPosition {
    pub index: u32,
    pub offset: u64,
}

pub struct StoredBodyReader {
    record: RecordLocation,
    reservation: MemoryReservation,
}

impl StoredBodyReader {
    pub fn new(record: RecordLocation, memory: &MemoryAccount) -> Self {
        Self { record, reservation: memory.create_reservation(Pool::Buffers) }
    }

    /// Returns the chunk at `position`, and the position after it.
    pub async fn read_chunk<R: WorkerRuntime>(
        &mut self,
        runtime: &R,
        PartPosition { index, offset }: PartPosition,
    ) -> Result<(R::Bytes, PartPosition)> {
        let max_bytes = self.reservation.reserve_buffer(MAX_READ_BYTES);
        let request = GetPart { claim: self.record.claim.clone(), index, offset, max_bytes };
        let (part_length, chunk) =
            rpc::call_with_retry(runtime, &self.record.object, &request, None).await?;
        let chunk =
            chunk.ok_or_else(|| ErrorKind::Format.with_message("GetPart returned no body"))?;
        let offset = offset + chunk.byte_length();
        let next = if offset < part_length {
            PartPosition { index, offset }
        } else {
            PartPosition { index: index + 1, offset: 0 }
        };
        Ok((chunk, next))
    }
}
