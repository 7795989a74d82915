//! Counts what one isolate does with leases, to show that scenarios exercise them. The model does
//! not use these counts.

use std::cell::Cell;

use bawaba::{
    durable_objects::{
        messages::{LeaseGrant, LeaseRequest, ReturnLease},
        rpc::{IncomingCall, RpcRequest},
    },
    error::Result,
    rate_limit::LEASE_DURATION,
    time::to_millis,
};

use crate::{clock::Millis, environment::TestEnvironment};

#[derive(Default)]
pub struct LeaseObserver {
    /// When the latest grant expires. Any return resets it.
    expires_at: Cell<Millis>,
}

impl LeaseObserver {
    pub fn has_lease(&self, now: Millis) -> bool {
        now < self.expires_at.get()
    }

    /// Returns the call if it asks for permits.
    pub fn observe_call(&self, environment: &TestEnvironment, text: &str) -> Option<LeaseRequest> {
        let call = IncomingCall::parse(text).unwrap();
        let event = match call.method {
            LeaseRequest::METHOD => return Some(call.decode().unwrap()),
            ReturnLease::METHOD => "lease: returned",
            _ if text.contains("\"returned_lease\"") => "lease: returned with a request",
            _ => return None,
        };
        environment.count_event(event);
        self.expires_at.take();
        None
    }

    pub fn observe_response(
        &self,
        environment: &TestEnvironment,
        request: &LeaseRequest,
        sent_at: Millis,
        text: &str,
    ) {
        let (_, json) = text.split_once(' ').unwrap();
        let response: Result<Option<LeaseGrant>> = serde_json::from_str(json).unwrap();
        let Ok(Some(grant)) = response else { return };
        environment.count_event(if request.is_renewal {
            "lease: renewed"
        } else {
            "lease: granted"
        });
        if grant.ttl < LEASE_DURATION {
            environment.count_event("lease: ends with its window");
        }
        if request.report.unbilled > 0 {
            environment.count_event("lease: used for a replay");
        }
        self.expires_at.set(sent_at + to_millis(grant.ttl));
    }
}
