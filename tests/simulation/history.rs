//! All that clients, the origin and the operator saw in one scenario, and the faults injected.

use std::{collections::BTreeMap, ops::RangeInclusive};

use serde_json::Value;

use crate::{
    clock::Millis,
    model,
    pipe::Blob,
    policy::{CLAIM_TTL, Caller, Policy, Route},
};

pub type EventCounts = BTreeMap<String, u64>;

#[derive(Debug, Default)]
pub struct History {
    pub policy: Policy,
    pub requests: Vec<SentRequest>,
    /// In the order in which they started.
    pub runs: Vec<Run>,
    pub failed_lookups: Vec<FailedLookup>,
    /// By token.
    pub revoked_at: BTreeMap<usize, Millis>,
    /// Those of one store are in the order in which they were sent.
    pub overrides: Vec<Override>,
    pub faults: Vec<(Millis, Fault)>,
    /// Read after every request has ended.
    pub usage_reports: Vec<UsageReport>,
    /// The usage export of each of `PERIOD_NAMES`, read after `usage_reports`.
    pub exports: Vec<Value>,
    pub event_counts: EventCounts,
}

/// A failure of the platform. Those of the origin are in [`Run`] and [`FailedLookup`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    CallDelayed,
    CallLost,
    ResponseLost,
    /// A call for permits arrives again, perhaps after their lease was returned.
    LeaseRepeated,
    /// A return arrives late but within its timeout, so nothing is lost for good.
    ReturnDelayed,
    ObjectCrashed,
    StorageError,
    IsolateLost,
    /// It was still running 30 s after its client disconnected.
    InvocationCancelled,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RequestSpec {
    pub caller: Caller,
    pub ip_address: &'static str,
    pub key: Option<u64>,
    pub method: &'static str,
    pub route: Route,
    pub uses_alias: bool,
    /// `None` for a random isolate.
    pub isolate_index: Option<usize>,
    pub body: Blob,
}

#[derive(Debug)]
pub struct SentRequest {
    pub index: usize,
    pub spec: RequestSpec,
    pub sent_at: Millis,
    pub run_index: Option<usize>,
    pub response: Option<ReceivedResponse>,
    /// When the client had the response's end, lost its connection, or disconnected.
    pub ended_at: Millis,
    pub has_disconnected: bool,
    /// From the event that the gateway reported.
    pub logged_error: Option<String>,
}

#[derive(Debug)]
pub struct ReceivedResponse {
    pub headers_at: Millis,
    pub status: u16,
    pub kind: ResponseKind,
    pub retry_after: Option<Millis>,
    /// The limit that `X-RateLimit-Shadow` names.
    pub shadow_name: Option<String>,
    /// `None` if it was truncated.
    pub body: Option<Blob>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ResponseKind {
    Forwarded {
        run_index: usize,
    },
    Replayed {
        run_index: usize,
    },
    ReplayedWithoutBody,
    /// Rejected by the limit at this index of [`Policy::limits`].
    Limited {
        limit_index: usize,
    },
    KeyBusy,
    KeyReused,
    OutcomeUnknown,
    LookupRejected,
    /// The origin or a lookup failed or timed out.
    OriginFailed,
    /// A call to an object failed, and may have run.
    Unavailable,
}

/// One request that reached the origin.
#[derive(Debug)]
pub struct Run {
    pub started_at: Millis,
    /// Whether it had `X-Gateway-Store`.
    pub is_identified: bool,
    /// The latest instant at which the origin was working and the gateway had to wait for it.
    pub active_until: Millis,
    /// `None` for a reset.
    pub status: Option<u16>,
    pub reported_cost: Option<u64>,
    /// For a 403, the status of the lookup that its request made next. A reset is 502.
    pub next_lookup_status: Option<u16>,
    /// Whether the gateway took the response's headers.
    pub has_responded: bool,
    /// Whether the origin truncates the body, or pauses in it for the origin timeout.
    pub is_body_faulty: bool,
    pub body: Blob,
}

#[derive(Debug)]
pub struct FailedLookup {
    pub token: usize,
    pub at: Millis,
    pub status: u16,
}

/// One call that replaces a store's overrides.
#[derive(Debug)]
pub struct Override {
    pub store: u64,
    pub per_minute: Option<u64>,
    pub per_month: Option<u64>,
    pub sent_at: Millis,
    /// `None` if the call failed. It may still have been applied.
    pub returned_at: Option<Millis>,
}

#[derive(Debug)]
pub struct UsageReport {
    pub store: u64,
    pub read_during: RangeInclusive<Millis>,
    pub usage: Value,
}

impl SentRequest {
    pub fn get_response_kind(&self) -> Option<ResponseKind> {
        self.response.as_ref().map(|response| response.kind)
    }

    /// Whether its response is the failure of a lookup.
    pub fn has_lookup_failure(&self) -> bool {
        use ResponseKind::{LookupRejected, OriginFailed};
        self.run_index.is_none()
            && matches!(self.get_response_kind(), Some(LookupRejected | OriginFailed))
    }

    pub fn is_replay(&self) -> bool {
        use ResponseKind::{Replayed, ReplayedWithoutBody};
        matches!(self.get_response_kind(), Some(Replayed { .. } | ReplayedWithoutBody))
    }
}

impl History {
    pub fn list_responses(&self) -> impl Iterator<Item = (&SentRequest, &ReceivedResponse)> {
        self.requests.iter().filter_map(|request| Some((request, request.response.as_ref()?)))
    }

    pub fn get_run(&self, request: &SentRequest) -> Option<&Run> {
        request.run_index.map(|index| &self.runs[index])
    }

    /// Whether `request` was forwarded without an identity.
    pub fn is_unidentified(&self, request: &SentRequest) -> bool {
        self.get_run(request).is_some_and(|run| !run.is_identified)
    }

    pub fn count_faults(&self, period: RangeInclusive<Millis>) -> u64 {
        self.faults.iter().filter(|(at, _)| period.contains(at)).count() as u64
    }

    pub fn count_events(&self) -> EventCounts {
        let responses = self.list_responses().map(|(_, response)| match response.kind {
            ResponseKind::Limited { limit_index } => {
                self.policy.limits[limit_index].describe_rejection()
            }
            ResponseKind::Replayed { .. } => match &response.body {
                Some(body) if body.0.len() > 500_000 => "large replay".into(),
                _ => "replay".into(),
            },
            ResponseKind::ReplayedWithoutBody => "replay without its body".into(),
            ResponseKind::LookupRejected => format!("lookup status {}", response.status),
            ResponseKind::Forwarded { .. } | ResponseKind::OriginFailed => {
                format!("status {}", response.status)
            }
            kind => format!("{kind:?}"),
        });
        let faults = self.faults.iter().map(|(_, fault)| format!("fault: {fault:?}"));
        let long_runs =
            self.runs.iter().filter(|run| run.active_until > run.started_at + CLAIM_TTL);
        responses
            .chain(faults)
            .chain(long_runs.map(|_| "stream longer than a claim".into()))
            .chain(model::list_events(self).into_iter().map(String::from))
            .map(|event| (event, 1))
            .fold(self.event_counts.clone(), add_count)
    }

    pub fn print(&self) {
        println!("{:?}\n{:?}\n{:?}", self.policy, self.faults, self.failed_lookups);
        println!("{:?}", self.overrides);
        for request in &self.requests {
            println!("{request:?} {:?}", self.get_run(request));
        }
    }
}

pub fn add_count(mut counts: EventCounts, (event, count): (String, u64)) -> EventCounts {
    *counts.entry(event).or_default() += count;
    counts
}
