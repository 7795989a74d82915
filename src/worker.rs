//! What one isolate keeps between requests, and which handler gets each request.

use crate::{
    admin::{self, AdminRequest, AdminTokens},
    body::{BodyReader, MemoryBudget},
    config::{Config, ConfigError, Variables},
    error::Error,
    error_response::{ErrorFormat, ResponseMeta},
    event::{Event, Outcome},
    forwarding::REQUEST_ID_HEADER,
    gateway::{Gateway, read_client_info},
    gateway_error::GatewayError,
    http::{Method, RequestId, Url},
    platform::{Request, Response, WorkerRuntime},
};

pub struct Worker {
    admin_tokens: AdminTokens,
    gateway: Result<Gateway, ConfigError>,
}

impl Worker {
    pub fn new(variables: &Variables) -> Self {
        Self {
            admin_tokens: AdminTokens::parse(variables),
            gateway: Config::parse(variables).map(Gateway::new),
        }
    }

    pub async fn handle_request<R: WorkerRuntime>(
        &self,
        runtime: &R,
        request: Request<R>,
    ) -> Response<R> {
        let id = runtime.generate_request_id();
        let is_admin =
            Url::split(&request.url).is_some_and(|url| admin::strip_prefix(url.path).is_some());
        match &self.gateway {
            Ok(gateway) if !is_admin => gateway.handle_request(runtime, id, request).await,
            _ => Box::pin(self.respond_without_forwarding(runtime, id, request)).await,
        }
    }

    /// For the operator's requests, and for all others while the configuration is invalid.
    async fn respond_without_forwarding<R: WorkerRuntime>(
        &self,
        runtime: &R,
        id: RequestId,
        request: Request<R>,
    ) -> Response<R> {
        let Request { method, url, headers, body } = request;
        let url = Url::split(&url).unwrap_or_default();
        let gateway = self.gateway.as_ref();
        let memory = gateway.map_or_else(
            |_| MemoryBudget::default().open_shared_account(),
            |gateway| gateway.shared_memory.clone(),
        );
        let mut body = BodyReader::new(body, headers.content_length(), &memory);
        let result = match (admin::strip_prefix(url.path), gateway) {
            (None, Err(error)) => Err(Error::from(error).into()),
            (path, _) => {
                let client = read_client_info(id, &url, &headers);
                let path = path.unwrap_or_default();
                let request = AdminRequest {
                    runtime,
                    gateway,
                    method: &method,
                    path,
                    query: url.query,
                    headers: &headers,
                    client,
                };
                admin::handle_request(request, &self.admin_tokens, &mut body).await
            }
        };
        body.drain(runtime).await;

        let mut response =
            result.unwrap_or_else(|error| self.build_error_response(runtime, id, &error));
        response.headers.append(REQUEST_ID_HEADER, id);
        if method == Method::GET && gateway.is_ok_and(|gateway| gateway.config.policy.sets_x_cache)
        {
            response.headers.append("X-Cache", "MISS");
        }
        response.headers.append("Cache-Control", "no-store");
        response.headers.append("X-Content-Type-Options", "nosniff");
        response
    }

    fn build_error_response<R: WorkerRuntime>(
        &self,
        runtime: &R,
        id: RequestId,
        error: &GatewayError,
    ) -> Response<R> {
        let (response, code) = match &self.gateway {
            Ok(Gateway { config, .. }) => {
                error.to_response(config.policy.error_format, config.policy.get_response_meta(id))
            }
            Err(_) => error.to_response(ErrorFormat::default(), ResponseMeta::new(id, None)),
        };
        if let GatewayError::Failed(error) = error {
            let event = Event {
                request_id: &id.to_string(),
                outcome: Outcome::Failed.as_str(),
                status: response.status.as_u16(),
                code: code.unwrap_or_default(),
                error: Some(&error.message),
                ..Event::default()
            };
            runtime.report_event(&event, true);
        }
        response
    }
}
