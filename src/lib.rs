//! Bawaba makes a multi-tenant API safe to retry and fair to share.
//!
//! To follow a request, start at [`gateway`]. A module imports only those below it in this list, and
//! no files import each other. `tests/unit/layers.rs` checks both.
//!
//! | Module | Job |
//! |---|---|
//! | `cloudflare` | Implements [`platform`] on Workers. Nothing else names JavaScript. |
//! | [`worker`] | Hands a request to the gateway or to the operator's API. |
//! | [`admin`] | The operator's API. It also serves the page that is built from `src/console/`. |
//! | [`gateway`] | A request's phases, in order. |
//! | [`auth`] | Identifies callers. |
//! | [`gateway_error`] | Why a request was not forwarded or replayed. |
//! | [`body`] | Reads and writes bodies within an isolate's memory budget. |
//! | [`durable_objects`] | The Install and Store objects, and the calls to them. |
//! | [`storage`] | What the objects store: versioned state, and SQL. |
//! | [`platform`] | What the modules above need of a runtime. Those below do no I/O. |
//! | [`event`] | What the operator is told of each request. |
//! | [`forwarding`] | Header changes between the client and the origin. |
//! | [`idempotency`] | Keys, records, and which responses are stored. |
//! | [`config`] | Parses variables into a valid policy, and compiles its limits to rules. |
//! | [`rate_limit`] | Rules, checks, counters and decisions. |
//! | [`routing`] | Route patterns and path normalization. |
//! | [`identity`] | Who a caller is. |
//! | [`error_response`] | The gateway's own statuses, codes and formats. |
//! | [`rejection`] | Decisions against a request. |
//! | [`http`] | Headers, URLs and JSON fields. |
//! | [`error`] | Failures. |
//! | [`time`] | Instants, durations and the calendar. |
//! | [`collections`] | Building ordered maps. |

pub mod admin;
pub mod auth;
pub mod body;
#[cfg(target_arch = "wasm32")]
mod cloudflare;
pub mod collections;
pub mod config;
pub mod durable_objects;
pub mod error;
pub mod error_response;
pub mod event;
pub mod forwarding;
pub mod gateway;
pub mod gateway_error;
pub mod http;
pub mod idempotency;
pub mod identity;
pub mod platform;
pub mod rate_limit;
pub mod rejection;
pub mod routing;
pub mod storage;
pub mod time;
pub mod worker;
