//! The admission call to a Store object, from the Worker or from an Install object.

use super::{
    messages::{Flush, LimitRequest},
    rpc,
};
use crate::{
    error::Result,
    platform::{ObjectAddress, Runtime},
    rate_limit::LimitDecision,
    time::{Duration, SECOND},
};

/// Well before an idle object loses its memory, which is after 10 s.
pub(super) const FLUSH_DELAY: Duration = SECOND;

pub struct StoreClient<'a, R> {
    pub runtime: &'a R,
    pub object: &'a ObjectAddress,
}

impl<R: Runtime> StoreClient<'_, R> {
    pub async fn admit(&self, request: &LimitRequest) -> Result<LimitDecision> {
        let response = rpc::call(self.runtime, self.object, request).await?;
        if response.needs_flush {
            let (runtime, object) = (self.runtime.clone(), self.object.clone());
            self.runtime.spawn(async move {
                runtime.sleep(FLUSH_DELAY).await;
                if let Err(error) = rpc::call_with_retry(&runtime, &object, &Flush {}, None).await {
                    runtime.log_error(&error);
                }
            });
        }
        Ok(response.decision)
    }
}
