//! A WebSocket that holds slots. The runtime does not report when one that it pipes has closed, so
//! its messages pass through the gateway.

use std::{mem, pin::pin};

use futures_util::future::select;

use super::{RequestContext, RequestLog, Reservation, response_stream::keep_renewing};
use crate::{
    body::{MemoryAccount, MemoryReservation, OVERHEAD_UPLOAD_BYTES, Pool},
    error::{ErrorKind, Result},
    platform::{Body, Response, WebSocketRelay, WorkerRuntime},
    time::{Duration, MINUTE, SECOND},
};

/// "Try Again Later".
const OVERLOAD_CLOSE_CODE: u16 = 1013;

/// `response` has accepted a WebSocket.
pub async fn hold_slots_until_closed<R: WorkerRuntime>(
    context: &RequestContext<'_, R>,
    mut response: Response<R>,
    reservation: &mut Reservation<R>,
    memory: &MemoryAccount,
) -> Result<Response<R>> {
    reservation.report_costs(&response.headers).await;
    if reservation.has_limited_slot()
        && let Body::Stream(origin_socket) = mem::take(&mut response.body)
    {
        let (client_socket, relay) = context.runtime.relay_websocket(origin_socket)?;
        let (log, ttl) = (context.log.clone(), context.policy().timing.claim_ttl());
        let queue_memory = memory.create_reservation(Pool::Requests);
        context.runtime.spawn(run_relay(log, relay, reservation.take(), ttl, queue_memory));
        response.body = Body::Stream(client_socket);
    }
    Ok(response)
}

async fn run_relay<R: WorkerRuntime>(
    log: RequestLog<R>,
    relay: Box<dyn WebSocketRelay>,
    reservation: Reservation<R>,
    slot_ttl: Duration,
    mut queue_memory: MemoryReservation,
) {
    let runtime = log.runtime();
    {
        let renew = keep_renewing(runtime, slot_ttl, async || reservation.renew(slot_ttl).await);
        select(pin!(wait_until_closed(&log, &*relay, &mut queue_memory)), pin!(renew)).await;
    }
    // A client that reconnects as soon as it sees the close must find its slot free.
    relay.close_origin();
    reservation.settle().await;
    relay.close_client();
    // The runtime cannot discard the messages that it has queued, so they stay reserved.
    while relay.get_queued_bytes() > 0 {
        runtime.sleep(SECOND).await;
    }
}

/// A WebSocket has no backpressure, so one whose queued messages exceed the budget is closed.
async fn wait_until_closed<R: WorkerRuntime>(
    log: &RequestLog<R>,
    relay: &dyn WebSocketRelay,
    queue_memory: &mut MemoryReservation,
) {
    while !relay.is_closing() {
        let queued_bytes = relay.get_queued_bytes();
        let excess_bytes = queued_bytes.saturating_sub(OVERHEAD_UPLOAD_BYTES);
        if !queue_memory.try_resize(excess_bytes) {
            let message = format!("a WebSocket was closed with {queued_bytes} bytes unread");
            log.add_error(&ErrorKind::Stream.with_message(message));
            return relay.start_closing(OVERLOAD_CLOSE_CODE, "Too many unread messages");
        }
        // Nothing signals that the queue has shrunk.
        let timeout = if excess_bytes > 0 { SECOND } else { MINUTE };
        let change = relay.wait_for_change(OVERHEAD_UPLOAD_BYTES + excess_bytes);
        log.runtime().with_timeout(timeout, change).await;
    }
}
