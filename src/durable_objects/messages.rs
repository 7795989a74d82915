//! The calls that serve a request, with the type of each response.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::{
    CallerAddress,
    rpc::{RpcRequest, rpc_methods},
};
use crate::{
    config::Placement,
    http::RequestId,
    idempotency::{ClaimOutcome, ClaimRequest, RecordKey, StoredResponse},
    identity::CallerName,
    rate_limit::{Check, LeaseReport, LimitDecision, WindowUsage},
    storage::MigratedInstall,
    time::{Duration, Timestamp},
};

// The Store object.
rpc_methods! {
    LimitRequest as "Admit" -> LimitResponse;
    ReleaseSlots as "ReleaseSlot" -> ();
    RenewSlots as "RenewSlots" -> ();
    ReportCosts as "ReportCosts" -> ();
    RefundCosts as "RefundCosts" -> ();
    ReportRejections as "ReportRejections" -> ();
    LeaseRequest as "Lease" -> Option<LeaseGrant>;
    ReturnLease as "ReturnLease" -> ();
    Flush as "Flush" -> ();
    ImportInstall as "ImportInstall" -> ();
}

// The Install object, beside `AdmitRequest`.
rpc_methods! {
    SettleClaim as "Settle" -> ();
    RenewClaim as "RenewClaim" -> ();
    PutPart as "PutPart" -> ();
    GetPart as "GetPart" -> PartLength;
}

// Both.
rpc_methods! {
    Ping as "Ping" -> ();
}

#[derive(Serialize, Deserialize)]
pub struct Ping {}

/// Asks whether a request may proceed, and counts it. It is not safe to repeat.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LimitRequest {
    /// `None` for the rules that count by IP address across stores.
    pub caller: Option<CallerName>,
    pub request_id: RequestId,
    /// In stage order.
    pub checks: Vec<Check>,
    /// How long a slot or a claim lasts unless it is renewed.
    pub claim_ttl: Duration,
    pub record_ttl: Duration,
    pub rejection_ttl: Duration,
    /// Set if the request repeats a write that has a record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub record_expires_at: Option<Timestamp>,
    /// A lease of the same caller that is returned first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub returned_lease: Option<LeaseReport>,
    #[serde(default, skip_serializing_if = "Placement::is_default")]
    pub placement: Placement,
}

impl LimitRequest {
    pub fn takes_slot(&self) -> bool {
        self.checks.iter().any(|check| check.meter.takes_slot())
    }
}

/// Starts or extends a lease of permits for requests like `limits`. It is safe to repeat.
#[derive(Serialize, Deserialize)]
pub struct LeaseRequest {
    pub limits: LimitRequest,
    pub report: LeaseReport,
    pub is_renewal: bool,
    /// The most permits that may be outstanding afterwards.
    pub target_size: u64,
}

#[derive(Serialize, Deserialize)]
pub struct LeaseGrant {
    /// The permits granted since the lease began.
    pub granted: u64,
    /// From when the call was sent.
    pub ttl: Duration,
    /// With every permit counted as used.
    pub usages: Vec<WindowUsage>,
}

/// It is safe to repeat.
#[derive(Serialize, Deserialize)]
pub struct ReturnLease(pub LeaseReport);

#[derive(Serialize, Deserialize)]
pub struct LimitResponse {
    pub decision: LimitDecision,
    /// The object has changes that are only in its memory, and relies on this caller for a
    /// [`Flush`]. A timer of its own would be billed for as long as it ran.
    pub needs_flush: bool,
}

/// Stores exact counts.
#[derive(Serialize, Deserialize)]
pub struct Flush {}

#[derive(Serialize, Deserialize)]
pub struct ReleaseSlots {
    pub owner: RequestId,
    pub counter_keys: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct RenewSlots {
    pub owner: RequestId,
    pub counter_keys: Vec<String>,
    pub ttl: Duration,
}

/// Replaces estimated costs with those that the origin reported. It is safe to repeat.
#[derive(Serialize, Deserialize)]
pub struct ReportCosts {
    pub caller: Option<CallerName>,
    pub owner: RequestId,
    pub admitted_at: Timestamp,
    /// The checks of each rule as they were admitted, and its real cost.
    pub rules: Vec<(Vec<Check>, u64)>,
}

/// Takes a request out of the counters of `checks`. It is not safe to repeat.
#[derive(Serialize, Deserialize)]
pub struct RefundCosts {
    pub admitted_at: Timestamp,
    pub checks: Vec<Check>,
}

/// Adds rejections that were made from a cache to the store's activity.
#[derive(Serialize, Deserialize)]
pub struct ReportRejections {
    pub caller: CallerName,
    pub rule: Rc<str>,
    pub count: u64,
}

/// It is safe to repeat.
#[derive(Serialize, Deserialize)]
pub struct ImportInstall {
    pub caller: CallerName,
    pub install: MigratedInstall,
}

/// Asks the store's limits and, for a keyed write, claims the key. It is not safe to repeat.
#[derive(Serialize, Deserialize)]
pub struct AdmitRequest {
    pub address: CallerAddress,
    pub limits: LimitRequest,
    pub claim: Option<ClaimRequest>,
    #[serde(default)]
    pub counted: CountedChecks,
}

/// The checks of a write that a leased permit has covered. They are not in its `limits`.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum CountedChecks {
    #[default]
    None,
    Unbillable,
    /// The write does not wait for a duplicate that is running.
    All,
}

impl RpcRequest for AdmitRequest {
    const METHOD: &str = "Admit";
    /// An inline replay's body travels beside it.
    type Response = AdmitResponse;

    fn max_wait(&self) -> Duration {
        let claim = self.claim.as_ref().filter(|_| self.counted != CountedChecks::All);
        claim.map_or(Duration::ZERO, |claim| claim.duplicate_wait)
    }
}

#[derive(Serialize, Deserialize)]
pub struct AdmitResponse {
    pub decision: LimitDecision,
    /// `None` if the request was rejected by a limit, or has no key.
    pub claim_result: Option<ClaimResult>,
}

/// What a keyed write found at its key.
#[derive(Debug, Serialize, Deserialize)]
pub enum ClaimResult {
    /// `wait_time` is how long it waited behind a duplicate first.
    Claimed {
        wait_time: Duration,
    },
    Replay {
        owner: RequestId,
        response: StoredResponse,
    },
    /// The first request got `status`, under other permissions.
    Withheld {
        status: u16,
    },
    KeyReused,
    StillRunning,
    OutcomeUnknown,
    StorageFull,
}

/// One request's hold on a key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub key: RecordKey,
    pub owner: RequestId,
}

/// Ends a claim. An inline body travels beside it. It is safe to repeat.
#[derive(Serialize, Deserialize)]
pub struct SettleClaim {
    pub claim: Claim,
    pub outcome: ClaimOutcome,
}

#[derive(Serialize, Deserialize)]
pub struct RenewClaim {
    pub claim: Claim,
    pub ttl: Duration,
    /// What to replay if the request is lost from now on.
    pub fallback: Option<StoredResponse>,
}

/// Stores the part that travels beside it, ahead of [`SettleClaim`].
#[derive(Serialize, Deserialize)]
pub struct PutPart {
    pub claim: Claim,
    pub index: u32,
}

/// The bytes travel beside the response.
#[derive(Serialize, Deserialize)]
pub struct GetPart {
    pub claim: Claim,
    pub index: u32,
    pub offset: u64,
    pub max_bytes: u64,
}

/// The length of the whole part.
pub type PartLength = u64;
