//! Collects what becomes of a request, and reports its event once nothing is left to do for it.

use std::{
    cell::{Ref, RefCell},
    rc::Rc,
};

use crate::{
    config::Config,
    error::Error,
    event::{Event, Outcome},
    forwarding::read_client_request_id,
    gateway_error::GatewayError,
    http::{Headers, Method, RequestId, StatusCode},
    identity::{Id, Identity},
    platform::WorkerRuntime,
    rate_limit::LimitDecision,
    time::{Duration, Timestamp, to_millis},
};

/// The tasks that stream a body hold clones, so the event includes their errors.
#[derive(Clone)]
pub struct RequestLog<R: WorkerRuntime>(Rc<PendingEvent<R>>);

struct PendingEvent<R: WorkerRuntime> {
    runtime: R,
    request_id: RequestId,
    client_request_id: Option<String>,
    method: Method,
    is_sampled: bool,
    started_at: Timestamp,
    details: RefCell<Details>,
}

#[derive(Default)]
struct Details {
    route_pattern: Option<Rc<str>>,
    identity: Option<Rc<Identity>>,
    decision: LimitDecision,
    outcome: Outcome,
    is_replay: bool,
    /// The budget that rejected the request or, in shadow mode, would have.
    budget: Option<Rc<str>>,
    is_shadowed: bool,
    /// Set once there is a response.
    status: Option<StatusCode>,
    error_code: Option<&'static str>,
    error_message: Option<String>,
    origin_time: Duration,
    gateway_time: Duration,
}

impl<R: WorkerRuntime> RequestLog<R> {
    pub fn start(
        runtime: &R,
        config: &Config,
        request_id: RequestId,
        method: &Method,
        headers: &Headers,
    ) -> Self {
        Self(Rc::new(PendingEvent {
            runtime: runtime.clone(),
            request_id,
            client_request_id: read_client_request_id(headers).map(str::to_owned),
            method: method.clone(),
            is_sampled: request_id.to_fraction() < config.policy.log_sample_rate,
            started_at: runtime.now(),
            details: RefCell::default(),
        }))
    }

    pub fn runtime(&self) -> &R {
        &self.0.runtime
    }

    pub fn request_id(&self) -> RequestId {
        self.0.request_id
    }

    pub fn client_request_id(&self) -> Option<&str> {
        self.0.client_request_id.as_deref()
    }

    /// All decisions so far, as one.
    pub fn decision(&self) -> Ref<'_, LimitDecision> {
        Ref::map(self.0.details.borrow(), |details| &details.decision)
    }

    pub fn set_route_pattern(&self, pattern: Option<Rc<str>>) {
        self.0.details.borrow_mut().route_pattern = pattern;
    }

    pub fn set_identity(&self, identity: &Rc<Identity>) {
        self.0.details.borrow_mut().identity = Some(identity.clone());
    }

    pub fn add_decision(&self, decision: LimitDecision) {
        if let Some(name) = &decision.shadow_denial {
            self.set_exceeded_budget(name, true);
        }
        if let Some(denial) = &decision.denial {
            self.set_exceeded_budget(&denial.name, false);
        }
        self.0.details.borrow_mut().decision.extend(decision);
    }

    pub fn set_exceeded_budget(&self, name: &str, is_shadow: bool) {
        let mut details = self.0.details.borrow_mut();
        (details.budget, details.is_shadowed) = (Some(name.into()), is_shadow);
    }

    /// For an error that shadow mode keeps from the client.
    pub fn set_shadowed_error(&self, error: &GatewayError) {
        self.0.details.borrow_mut().is_shadowed = true;
        if let GatewayError::Failed(error) = error {
            self.add_error(error);
        }
    }

    pub fn set_outcome(&self, outcome: Outcome) {
        let mut details = self.0.details.borrow_mut();
        details.outcome = outcome;
        details.is_replay |= outcome == Outcome::Replayed;
    }

    pub fn add_error(&self, error: &Error) {
        let mut details = self.0.details.borrow_mut();
        match &mut details.error_message {
            Some(message) if message.contains(&error.message) => {}
            Some(message) => message.extend(["; ", &error.message]),
            None => details.error_message = Some(error.message.clone()),
        }
    }

    /// For a failure of the response's body, after its headers were sent.
    pub fn add_body_error(&self, error: Error) {
        self.add_error(&error.context("the response body was truncated"));
        self.set_outcome(Outcome::Failed);
    }

    pub fn add_origin_time(&self, duration: Duration) {
        self.0.details.borrow_mut().origin_time += duration;
    }

    /// For a request that ends with `error` in place of the origin's response.
    pub fn set_gateway_error(&self, error: &GatewayError, code: Option<&'static str>) {
        self.0.details.borrow_mut().error_code = code;
        if let GatewayError::Failed(error) = error {
            self.add_error(error);
            self.set_outcome(Outcome::Failed);
        } else {
            self.set_outcome(Outcome::Rejected);
        }
    }

    /// Returns the time spent in the gateway, and at the origin.
    pub fn set_response(&self, status: StatusCode, now: Timestamp) -> (Duration, Duration) {
        let mut details = self.0.details.borrow_mut();
        details.status = Some(status);
        details.gateway_time = (now - self.0.started_at).saturating_sub(details.origin_time);
        (details.gateway_time, details.origin_time)
    }
}

impl<R: WorkerRuntime> Drop for PendingEvent<R> {
    fn drop(&mut self) {
        let details = self.details.get_mut();
        // A request that was lost before its response has no event.
        let Some(status) = details.status else { return };
        let was_served = !matches!(details.outcome, Outcome::Rejected | Outcome::Failed);
        let outcome =
            if was_served && details.is_shadowed { Outcome::WouldReject } else { details.outcome };
        // A request that failed for another reason was not rejected by a budget in shadow mode.
        let budget = details.budget.as_deref().filter(|_| was_served || !details.is_shadowed);
        let identity = details.identity.as_deref();
        let event = Event {
            request_id: &self.request_id.to_string(),
            store: identity.map_or("", |identity| identity.store_id.as_str()),
            install: identity
                .and_then(|identity| identity.install_id.as_ref())
                .map_or("", Id::as_str),
            method: self.method.as_str(),
            rule: details.route_pattern.as_deref().unwrap_or_default(),
            outcome: outcome.as_str(),
            budget: budget.unwrap_or_default(),
            code: details.error_code.unwrap_or_default(),
            client_request_id: self.client_request_id.as_deref().unwrap_or_default(),
            status: status.as_u16(),
            replay: details.is_replay,
            gateway_ms: to_millis(details.gateway_time),
            origin_ms: to_millis(details.origin_time),
            error: details.error_message.as_deref(),
        };
        self.runtime.report_event(&event, self.is_sampled || event.is_error());
    }
}
