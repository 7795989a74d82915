//! The claim that an admitted write holds.

use super::stored_body::RecordLocation;
use crate::{
    durable_objects::{
        messages::{Claim, PutPart, SettleClaim},
        rpc,
    },
    error::Result,
    http::RequestId,
    idempotency::ClaimOutcome,
    platform::{ObjectAddress, WorkerRuntime},
};

/// It has no `Drop`: the claim of a request that is lost must hold until it expires.
#[must_use = "an unsettled claim blocks its key until it expires"]
pub struct ClaimGuard<R> {
    runtime: R,
    pub record: RecordLocation,
}

impl<R: WorkerRuntime> ClaimGuard<R> {
    pub fn new(runtime: &R, object: ObjectAddress, claim: Claim) -> Self {
        Self { runtime: runtime.clone(), record: RecordLocation { object, claim } }
    }

    /// For a key that `owner` has already completed, so that there is no claim to settle.
    pub fn into_record_of(mut self, owner: RequestId) -> RecordLocation {
        self.record.claim.owner = owner;
        self.record
    }

    pub async fn put_part(&self, index: u32, part: R::Bytes) -> Result<()> {
        let request = PutPart { claim: self.record.claim.clone(), index };
        rpc::call_with_retry(&self.runtime, &self.record.object, &request, Some(part))
            .await
            .map(drop)
    }

    /// When this succeeds, `outcome` is durable.
    pub async fn settle(self, outcome: ClaimOutcome, inline_body: Option<R::Bytes>) -> Result<()> {
        let RecordLocation { object, claim } = self.record;
        let result = rpc::call_with_retry(
            &self.runtime,
            &object,
            &SettleClaim { claim, outcome },
            inline_body,
        )
        .await;
        result.map(drop).map_err(|error| error.context("the outcome could not be recorded"))
    }

    /// For a claim that a failed call may have made.
    pub fn release_in_background(self) {
        let runtime = self.runtime.clone();
        self.runtime.clone().spawn(async move {
            if let Err(error) = self.settle(ClaimOutcome::Released, None).await {
                runtime.log_error(&error);
            }
        });
    }
}
