//! Forwards a request to the origin, and decides how its response is passed on.

use std::rc::Rc;

use futures_util::FutureExt;

use super::{
    RequestBody, RequestContext, Reservation,
    admission::refund_month,
    recording::{ClaimGuard, ResponseRecorder, settle_after_release},
    request_body::BufferedUpload,
    response_stream::{ResponseStream, get_prefetch_timeout},
    websocket::hold_slots_until_closed,
};
use crate::{
    auth::{AuthenticatedCaller, Authenticator},
    body::{MemoryAccount, Pool},
    error::{ErrorKind, Result},
    forwarding::{
        add_gateway_headers, find_cloudflare_error, remove_encoding_headers,
        remove_hop_by_hop_headers, remove_untrusted_headers, request_decodable_response,
        request_unencoded_app_response,
    },
    http::{Headers, StatusCode},
    idempotency::ClaimOutcome,
    platform::{Body, Request, Response, WorkerRuntime},
    time::Duration,
};

pub struct OriginClient {
    /// Told of each 401, and asked about each 403 to a recorded write.
    authenticator: Rc<Authenticator>,
}

impl OriginClient {
    pub fn new(authenticator: Rc<Authenticator>) -> Self {
        Self { authenticator }
    }

    /// Forwards a request that is not recorded. Both of its bodies stream.
    pub async fn forward<R: WorkerRuntime>(
        &self,
        context: &RequestContext<'_, R>,
        caller: Option<&AuthenticatedCaller>,
        body: &mut RequestBody<R>,
        reservation: &mut Reservation<R>,
        memory: &MemoryAccount,
    ) -> Result<Response<R>> {
        let upload = body.start_streaming(context, memory)?;
        let mut headers = context.headers.clone();
        if !reservation.is_empty() {
            request_unencoded_app_response(context.config, &mut headers);
        }
        let mut response = self.send(context, caller, headers, upload, false).await?;

        if response.status == StatusCode::SWITCHING_PROTOCOLS {
            return Box::pin(hold_slots_until_closed(context, response, reservation, memory)).await;
        }
        // An early response is read immediately, because the origin's next step may be a reset.
        let is_accepted = response.status.as_u16() < 300;
        let has_length = response.headers.content_length().is_some();
        let is_early = body.handle_response(is_accepted) && (!is_accepted || has_length);
        // The runtime would not report that a body of unknown length was truncated. Reading an
        // encoded one would change its bytes. No body from an app has a length, nor a connection to lose.
        let is_observed = !has_length
            && !response.headers.contains("content-encoding")
            && !context.config.has_app();
        let is_relayed = is_early || is_observed || !reservation.is_empty();
        let pool = if is_early { Pool::Requests } else { Pool::Relays };
        let Some(memory) = &is_relayed.then(|| memory.reserve_overhead(pool)).flatten() else {
            return Ok(response);
        };
        remove_encoding_headers(&mut response.headers);
        let prefetch_timeout = if is_early {
            context.policy().timing.origin_timeout
        } else if reservation.is_empty() {
            Duration::ZERO
        } else {
            get_prefetch_timeout(&response.headers)
        };
        let stream = ResponseStream::new(context, &mut response, reservation.take(), None, memory);
        Box::pin(stream.deliver(response, prefetch_timeout)).await
    }

    /// Forwards a write that holds a claim, and settles the claim before the client has the
    /// response's end.
    pub async fn forward_and_record<R: WorkerRuntime>(
        &self,
        context: &RequestContext<'_, R>,
        caller: &AuthenticatedCaller,
        upload: BufferedUpload<R>,
        claim: ClaimGuard<R>,
        reservation: &mut Reservation<R>,
        memory: &MemoryAccount,
    ) -> Result<Response<R>> {
        let send_upload = async {
            let (body, _upload_memory) = upload
                .into_body(context.runtime, context.policy().timing.origin_timeout)
                .map_err(|error| error.with_kind(ErrorKind::OriginUnreachable))?;
            let mut headers = context.headers.clone();
            request_decodable_response(&mut headers);
            request_unencoded_app_response(context.config, &mut headers);
            self.send(context, Some(caller), headers, body, true).await
        };
        let mut response = match send_upload.await {
            Ok(response) => response,
            Err(error) => {
                let was_sent = error.kind != ErrorKind::OriginUnreachable;
                let outcome = if was_sent { ClaimOutcome::Unknown } else { ClaimOutcome::Released };
                Box::pin(settle_after_release(
                    context.log,
                    claim,
                    outcome,
                    reservation.take().settle(),
                ))
                .await;
                return Err(error);
            }
        };
        remove_encoding_headers(&mut response.headers);

        // A 403 from before the handler and one from it can look alike. The first also fails a lookup.
        let caller_check = (response.status == StatusCode::FORBIDDEN).then(|| {
            let (authenticator, runtime) = (self.authenticator.clone(), context.runtime.clone());
            let (caller, client) = (caller.clone(), context.client.clone());
            async move { !authenticator.is_credential_rejected(&runtime, &caller, &client).await }
                .boxed_local()
        });
        let recorder = ResponseRecorder::new(context, claim, &response, caller_check, memory);
        let stream =
            ResponseStream::new(context, &mut response, reservation.take(), Some(recorder), memory);
        let prefetch_timeout = get_prefetch_timeout(&response.headers);
        Box::pin(stream.deliver(response, prefetch_timeout)).await
    }

    /// Sends the request, and waits for the headers of its response.
    async fn send<R: WorkerRuntime>(
        &self,
        context: &RequestContext<'_, R>,
        caller: Option<&AuthenticatedCaller>,
        mut headers: Headers,
        body: Body<R>,
        is_recorded: bool,
    ) -> Result<Response<R>> {
        let (runtime, config) = (context.runtime, context.config);
        remove_untrusted_headers(&mut headers, &config.policy.identity);
        let identity = caller.map(|caller| &*caller.identity);
        add_gateway_headers(&mut headers, config, &context.client, identity);
        let (called_url, prefix) = (&context.url, &config.policy.origin_prefix);
        let url = match &config.origin {
            Some(origin) => {
                [&origin.base, &origin.path, prefix, context.route.path, called_url.query].concat()
            }
            None => [called_url.base, called_url.path, called_url.query].concat(),
        };

        let (timeout, sent_at) = (config.policy.timing.origin_timeout, runtime.now());
        let request = Request { method: context.method.clone(), url, headers, body };
        let result = runtime
            .with_timeout(timeout, runtime.forward_request(request, identity, is_recorded))
            .await;
        context.log.add_origin_time(runtime.now() - sent_at);
        let mut response = result.ok_or_else(|| {
            let message =
                format!("The origin did not respond within {} seconds", timeout.as_secs());
            ErrorKind::OriginTimeout.with_message(message)
        })??;

        // An app that passes on such a status from its own subrequest has run all the same.
        if let Some(error) = find_cloudflare_error(response.status).filter(|_| !config.has_app()) {
            return Err(error);
        }
        if let Some(caller) = caller.filter(|_| response.status == StatusCode::UNAUTHORIZED) {
            Box::pin(self.handle_unauthorized(context, caller, &response.headers)).await;
        }
        remove_hop_by_hop_headers(&mut response.headers, |_| false);
        Ok(response)
    }

    async fn handle_unauthorized<R: WorkerRuntime>(
        &self,
        context: &RequestContext<'_, R>,
        caller: &AuthenticatedCaller,
        response_headers: &Headers,
    ) {
        self.authenticator
            .handle_unauthorized_response(context.runtime, caller, &context.client)
            .await;
        if self.authenticator.is_validated_by_forwarding(caller) {
            refund_month(context, &caller.identity, response_headers).await;
        }
    }
}
