//! Decides whether a request may go on, in three steps.
//!
//! 1. A [`plan`] lists the checks that the request meets in one scope. It needs no I/O.
//! 2. The [`AdmissionClient`] reserves them: from a cached rejection, a lease or an object.
//! 3. The [`Reservation`] holds the slots that this took, until it is settled once.

mod client;
mod held_lease;
mod lease_pool;
mod limit_client;
mod long_waits;
mod plan;
mod refund;
mod rejection;
mod reservation;

pub use client::{Admission, AdmissionClient};
pub use refund::refund_month;
pub use reservation::Reservation;
