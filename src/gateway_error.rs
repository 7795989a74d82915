//! Why a request was not forwarded or replayed.

use std::rc::Rc;

use crate::{
    error::Error,
    error_response::{ErrorFormat, ErrorResponse, ResponseMeta},
    http::{Headers, StatusCode},
    platform::{Body, Response, WorkerRuntime},
    rejection::Rejection,
};

#[derive(Clone, Debug)]
pub enum GatewayError {
    Rejected(Rejection),
    Failed(Error),
    /// The identity source's own 401, 403 or 429, which the client gets unchanged.
    SourceResponse(Rc<BufferedResponse>),
}

/// Plain data, so that several requests can share it.
#[derive(Debug)]
pub struct BufferedResponse {
    pub status: StatusCode,
    /// As `name:value` lines.
    pub headers: String,
    pub body: Vec<u8>,
}

impl From<Rejection> for GatewayError {
    fn from(rejection: Rejection) -> Self {
        Self::Rejected(rejection)
    }
}

impl From<Error> for GatewayError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl GatewayError {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Rejected(rejection) => ErrorResponse::from(rejection).status,
            Self::Failed(error) => ErrorResponse::from(error).status,
            Self::SourceResponse(response) => response.status,
        }
    }

    /// Whether an identity source has found the credential invalid, as opposed to having failed.
    pub fn is_credential_rejection(&self) -> bool {
        matches!(self.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
    }

    /// Returns the response, and its error code if it is the gateway's own.
    pub fn to_response<R: WorkerRuntime>(
        &self,
        format: ErrorFormat,
        meta: ResponseMeta,
    ) -> (Response<R>, Option<&'static str>) {
        let error = match self {
            Self::Rejected(rejection) => ErrorResponse::from(rejection),
            Self::Failed(error) => ErrorResponse::from(error),
            Self::SourceResponse(response) => {
                let headers = Headers::from_lines(response.headers.clone());
                let body = Body::from_slice(&response.body);
                return (Response { status: response.status, headers, body }, None);
            }
        };
        let (headers, body) = error.render(format, meta);
        (Response { status: error.status, headers, body: Body::from_slice(body) }, Some(error.code))
    }
}
