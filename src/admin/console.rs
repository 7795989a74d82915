//! Serves `src/console/`. The page is the same for everyone: its script calls the API for all data.

use crate::{
    http::StatusCode,
    platform::{Response, WorkerRuntime},
};

/// The page shares its host with the API, whose responses must never run in it. So the policy
/// allows this response's own style and script by a nonce, and not the host's.
pub fn render_page<R: WorkerRuntime>(runtime: &R) -> Response<R> {
    let nonce = format!("{}{}", runtime.generate_request_id(), runtime.generate_request_id());
    let mut response = Response::from_text(
        StatusCode::OK,
        "text/html; charset=utf-8",
        &runtime.load_console_page().replace("%NONCE%", &nonce),
    );
    response.headers.append(
        "Content-Security-Policy",
        format_args!(
            "default-src 'none'; style-src 'nonce-{nonce}'; script-src 'nonce-{nonce}'; connect-src 'self'; \
             img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
             require-trusted-types-for 'script'"
        ),
    );
    response.headers.append("Cross-Origin-Opener-Policy", "same-origin");
    response
}
