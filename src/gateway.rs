//! A request's life: route, identify, admit, forward, record, respond.
//!
//! [`Gateway::handle_request`] and the `serve` below it are the whole sequence.

mod admission;
mod context;
mod origin_client;
mod own_usage;
mod recording;
mod request_body;
mod request_log;
mod response;
mod response_stream;
mod websocket;

use std::rc::Rc;

pub use context::read_client_info;

use self::{
    admission::{Admission, AdmissionClient, Reservation},
    context::RequestContext,
    origin_client::OriginClient,
    own_usage::UsageReporter,
    request_body::{RequestBody, reserve_overhead},
    request_log::RequestLog,
};
use crate::{
    auth::{AuthenticatedCaller, Authenticator, parse_network},
    body::{MemoryAccount, MemoryBudget},
    config::{ANONYMOUS_BUDGET, Config},
    gateway_error::GatewayError,
    http::{RequestId, StatusCode, Url},
    idempotency::read_idempotency_key,
    identity::Id,
    platform::{Request, Response, WorkerRuntime},
};

/// What an isolate's requests share. It is all bounded, and all plain data: one request must never
/// wake another, which would resume in the wrong I/O context.
pub struct Gateway {
    pub config: Rc<Config>,
    /// For lookups, and for the bodies of rejected requests.
    pub shared_memory: MemoryAccount,
    memory: MemoryBudget,
    authenticator: Rc<Authenticator>,
    admission: AdmissionClient,
    origin: OriginClient,
    usage: UsageReporter,
}

impl Gateway {
    pub fn new(config: Config) -> Self {
        let (config, memory) = (Rc::new(config), MemoryBudget::default());
        let shared_memory = memory.open_shared_account();
        let authenticator = Rc::new(Authenticator::new(config.clone(), shared_memory.clone()));
        let origin = OriginClient::new(authenticator.clone());
        Self {
            config,
            shared_memory,
            memory,
            authenticator,
            admission: AdmissionClient::default(),
            origin,
            usage: UsageReporter::default(),
        }
    }

    pub async fn handle_request<R: WorkerRuntime>(
        &self,
        runtime: &R,
        id: RequestId,
        request: Request<R>,
    ) -> Response<R> {
        let Request { method, url, headers, body } = request;
        let url = Url::split(&url).unwrap_or_default();
        let log = RequestLog::start(runtime, &self.config, id, &method, &headers);
        let mut body = RequestBody::new(body, headers.content_length());
        let route = self.config.policy.match_route(&method, &url, &headers);
        let result = match &route {
            Ok(route) => {
                let context =
                    RequestContext::new(runtime, &self.config, &method, url, &headers, route, &log);
                let mut reservation = Reservation::new(&context);
                let result = self.serve(&context, &mut body, &mut reservation).await;
                reservation.settle().await;
                result
            }
            Err(rejection) => Err(rejection.clone().into()),
        };
        body.drain(runtime, &self.shared_memory).await;
        response::finish_response(
            result,
            &self.config,
            &method,
            &url,
            &headers,
            route.as_ref().ok(),
            &log,
        )
    }

    async fn serve<R: WorkerRuntime>(
        &self,
        context: &RequestContext<'_, R>,
        body: &mut RequestBody<R>,
        reservation: &mut Reservation<R>,
    ) -> Result<Response<R>, GatewayError> {
        if let Some(response) = response::respond_to_preflight(context) {
            return Ok(response);
        }
        if context.route.is_usage_request {
            return Box::pin(self.report_usage(context)).await;
        }
        self.admission.reserve_network(context, &self.authenticator, reservation).await?;
        let Some(caller) = self.identify(context).await? else {
            return self.forward_unidentified(context, body, reservation).await;
        };
        let plan = self.admission.create_plan_or_reject(context, &caller.identity)?;
        let mut memory = self
            .memory
            .open_account(plan.address.store_id.to_shared_str(), plan.address.caller.0.clone());
        let read_body = async {
            if plan.limits.takes_slot() || !reservation.is_empty() {
                reserve_overhead(context, &mut memory)?;
            }
            body.read_keyed_write(context, &caller, &mut memory).await
        };

        // A keyed write is read whole before it is admitted, so a slow upload holds no claim or slot.
        let (claim, upload) = match read_body.await {
            Ok(write) => write.unzip(),
            Err(error) => return Err(self.admission.count_invalid(context, plan, error).await),
        };
        match (self.admission.reserve(context, plan, claim, reservation).await?, upload) {
            (Admission::Replay(replay), _) => {
                self.authenticator
                    .confirm_for_replay(context.runtime, &caller, &context.client)
                    .await?;
                Ok(recording::build_replay(context, replay, &memory)?)
            }
            (Admission::Withheld { status }, _) => Ok(recording::build_withheld(context, status)),
            (Admission::Claimed(claim), Some(upload)) => {
                let response = self.origin.forward_and_record(
                    context,
                    &caller,
                    upload,
                    claim,
                    reservation,
                    &memory,
                );
                Ok(response.await?)
            }
            _ => {
                Ok(self.origin.forward(context, Some(&caller), body, reservation, &memory).await?)
            }
        }
    }

    async fn forward_unidentified<R: WorkerRuntime>(
        &self,
        context: &RequestContext<'_, R>,
        body: &mut RequestBody<R>,
        reservation: &mut Reservation<R>,
    ) -> Result<Response<R>, GatewayError> {
        if let Some(rejection) = reservation.waived_rejection.take() {
            return Err(rejection.into());
        }
        let network = parse_network(&context.client).map(|address| address.to_string());
        let mut memory = self.memory.open_account("".into(), network.unwrap_or_default().into());
        if !reservation.is_empty() {
            reserve_overhead(context, &mut memory)?;
        }
        Ok(self.origin.forward(context, None, body, reservation, &memory).await?)
    }

    /// `None` if the request may be forwarded without an identity.
    async fn identify<R: WorkerRuntime>(
        &self,
        context: &RequestContext<'_, R>,
    ) -> Result<Option<AuthenticatedCaller>, GatewayError> {
        if context.is_passthrough() {
            return Ok(None);
        }
        let (policy, route) = (&self.config.policy, context.route);
        let error = match self
            .authenticator
            .authenticate(context.runtime, context.headers, &context.client)
            .await
        {
            Ok(caller) => {
                context.log.set_identity(&caller.identity);
                return Ok(Some(caller));
            }
            Err(error) => error,
        };
        // No policy overrides a response from `identify`, which may be the app's only authentication.
        if matches!(error, GatewayError::SourceResponse(_))
            && policy.identity.callback_fields().is_some()
        {
            return Err(error);
        }
        let is_anonymous = route.allows_anonymous && error.status() == StatusCode::UNAUTHORIZED;
        let Some(anonymous) = policy.anonymous.as_ref().filter(|_| is_anonymous) else {
            // Forwarded without its identity, a write that has a record would run again.
            let may_have_record =
                !error.is_credential_rejection() && context.get_recorded_key().is_some();
            if !policy.limits.is_all_shadow || may_have_record {
                return Err(error);
            }
            context.log.set_shadowed_error(&error);
            return Ok(None);
        };
        let limit = anonymous.requests_per_window;
        if let Err(rejection) =
            self.authenticator.admit_anonymous(context.runtime, &context.client, limit)
        {
            context.log.set_exceeded_budget(ANONYMOUS_BUDGET, anonymous.is_shadow);
            if !anonymous.is_shadow {
                return Err(rejection.into());
            }
        }
        if route.is_unrecorded {
            read_idempotency_key(&policy.idempotency, route, context.headers)?;
        }
        Ok(None)
    }

    async fn report_usage<R: WorkerRuntime>(
        &self,
        context: &RequestContext<'_, R>,
    ) -> Result<Response<R>, GatewayError> {
        let caller = self
            .authenticator
            .authenticate(context.runtime, context.headers, &context.client)
            .await?;
        context.log.set_identity(&caller.identity);
        self.usage.admit(&caller.identity, context.runtime.now())?;
        // The origin does not see this request, so nothing else would notice a revoked token.
        self.authenticator.confirm_for_replay(context.runtime, &caller, &context.client).await?;
        self.return_leases(context.runtime, &caller.identity.store_id).await;
        own_usage::report_usage(context, &caller.identity).await
    }

    /// Makes this isolate ask the objects again, after an operator's change.
    pub fn clear_cached_rejections(&self) {
        self.admission.limits.clear_cached_rejections();
    }

    /// Spares an operator's call the wait for this isolate's leases, and makes its counts exact.
    pub async fn return_leases(&self, runtime: &impl WorkerRuntime, store_id: &Id) {
        self.admission.limits.leases.return_leases(runtime, store_id).await;
    }
}
