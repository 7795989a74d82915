//! What is known of a request once it has been routed. It never changes.

use std::rc::Rc;

use super::RequestLog;
use crate::{
    config::{Config, Policy, Route},
    forwarding::{ClientInfo, is_preflight},
    http::{Headers, Method, RequestId, Url},
    idempotency::read_idempotency_key,
    platform::WorkerRuntime,
};

pub struct RequestContext<'a, R: WorkerRuntime> {
    pub runtime: &'a R,
    pub config: &'a Rc<Config>,
    pub method: &'a Method,
    pub url: Url<'a>,
    pub headers: &'a Headers,
    pub route: &'a Route<'a>,
    pub client: ClientInfo,
    pub log: &'a RequestLog<R>,
}

impl<'a, R: WorkerRuntime> RequestContext<'a, R> {
    pub fn new(
        runtime: &'a R,
        config: &'a Rc<Config>,
        method: &'a Method,
        url: Url<'a>,
        headers: &'a Headers,
        route: &'a Route<'a>,
        log: &'a RequestLog<R>,
    ) -> Self {
        log.set_route_pattern(route.pattern.clone());
        let client = read_client_info(log.request_id(), &url, headers);
        Self { runtime, config, method, url, headers, route, client, log }
    }

    pub fn policy(&self) -> &'a Policy {
        &self.config.policy
    }

    /// The key under which the request is recorded, if it is a write that has a valid one.
    pub fn get_recorded_key(&self) -> Option<String> {
        read_idempotency_key(&self.policy().idempotency, self.route, self.headers).ok()?
    }

    /// A browser's preflight has no credential, so a request that has one cannot pose as one.
    pub fn is_passthrough(&self) -> bool {
        let policy = self.policy();
        let is_origin_preflight = policy.cors_origins.is_empty()
            && is_preflight(self.method, self.headers)
            && !self.headers.contains(&policy.identity.header)
            && !self.route.target.has_method_override();
        self.route.is_passthrough || is_origin_preflight
    }
}

pub fn read_client_info(request_id: RequestId, url: &Url, headers: &Headers) -> ClientInfo {
    ClientInfo {
        request_id,
        ip_address: headers.get("cf-connecting-ip").map(str::to_owned),
        host: url.host.to_owned(),
        scheme: url.scheme.to_owned(),
    }
}
