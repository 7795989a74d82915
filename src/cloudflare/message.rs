//! Converts requests and responses between JavaScript's types and the platform's.

use std::rc::Rc;

use js_sys::{Promise, Uint8Array};
use wasm_bindgen::prelude::*;

use super::{
    js::{self, JsResult, OrError},
    stream::JsStream,
};
use crate::{
    error::{ErrorKind, Result},
    forwarding::unmark_manual_coding,
    http::{HeaderEdits, Headers, Method, StatusCode},
    platform::{Body, Request, Response, WorkerRuntime},
};

/// A runtime whose bodies are JavaScript's.
pub trait JsRuntime: WorkerRuntime<Bytes = Uint8Array, Stream = JsStream> {}

pub fn import_request<R: JsRuntime>(request: web_sys::Request) -> JsResult<Request<R>> {
    Ok(Request {
        method: request.method().parse().map_err(JsError::from)?,
        url: request.url(),
        headers: import_headers(request.headers()),
        body: match request.body() {
            Some(readable) => Body::Stream(JsStream::new(Some(readable), request.into())),
            None => Body::Empty,
        },
    })
}

pub fn import_response<R: JsRuntime>(response: web_sys::Response) -> JsResult<Response<R>> {
    let status = StatusCode::from_u16(response.status()).map_err(JsError::from)?;
    let (headers, readable) = (import_headers(response.headers()), response.body());
    let has_body = readable.is_some() || status == StatusCode::SWITCHING_PROTOCOLS;
    let body =
        if has_body { Body::Stream(JsStream::new(readable, response.into())) } else { Body::Empty };
    Ok(Response { status, headers, body })
}

/// `service` is a service binding, or `undefined` for the network.
pub fn send_request<R: JsRuntime>(
    service: &JsValue,
    Request { method, url, headers, body }: Request<R>,
) -> Result<Promise> {
    let edits = headers.get_edits();
    let headers = js::copy_headers(get_original(&edits), &edits.lines)
        .or_error(ErrorKind::OriginUnreachable)?;
    let pending = match &body {
        Body::Stream(stream) if matches!(method, Method::GET | Method::HEAD) => {
            js::resend_request(service, &url, &stream.message, &headers)
        }
        _ => js::send_request(service, &url, method.as_str(), &headers, export_body(&body)),
    };
    pending.or_error(ErrorKind::OriginFailed)
}

pub fn export_response<R: JsRuntime>(
    Response { status, mut headers, body }: Response<R>,
) -> JsResult<web_sys::Response> {
    let is_encoded = unmark_manual_coding(&mut headers);
    let upgraded = match &body {
        Body::Stream(stream) if status == StatusCode::SWITCHING_PROTOCOLS => &stream.message,
        _ => UNDEFINED,
    };
    let edits = headers.get_edits();
    let response = match &body {
        Body::Stream(stream) if stream.is_from_app => js::copy_response(&stream.message)?,
        _ => js::create_response(
            status.as_u16(),
            get_original(&edits),
            export_body(&body),
            upgraded,
            is_encoded,
        )?,
    };
    js::edit_headers(&response.headers(), &edits.lines)?;
    Ok(response)
}

const UNDEFINED: &JsValue = &JsValue::UNDEFINED;

fn import_headers(headers: web_sys::Headers) -> Headers {
    Headers::from_runtime(js::serialize_headers(&headers), Rc::new(JsValue::from(headers)))
}

fn get_original<'a>(edits: &HeaderEdits<'a>) -> &'a JsValue {
    edits.original.and_then(|original| original.downcast_ref()).unwrap_or(UNDEFINED)
}

pub fn export_body<R: JsRuntime>(body: &Body<R>) -> &JsValue {
    match body {
        Body::Bytes(bytes) => bytes,
        Body::Stream(JsStream { readable: Some(readable), .. }) => readable,
        Body::Stream(_) | Body::Empty => UNDEFINED,
    }
}
