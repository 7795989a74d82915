//! The operator's page. It is the same for everyone: its script asks the API for all that it shows.

use crate::{
    http::StatusCode,
    platform::{Response, WorkerRuntime},
};

const PAGE: &str = include_str!("console/page.html");
const STYLE: &str = concat!(include_str!("console/style.css"), include_str!("console/data.css"));

/// They share one scope once joined, so their top-level names must be unique, and an import cannot
/// rename. Only `main.js` calls another module while it loads, so it is last.
const MODULES: &[&str] = &[
    include_str!("console/api.js"),
    include_str!("console/audit.js"),
    include_str!("console/dialog.js"),
    include_str!("console/dom.js"),
    include_str!("console/format.js"),
    include_str!("console/gauges.js"),
    include_str!("console/loader.js"),
    include_str!("console/overrides.js"),
    include_str!("console/overview.js"),
    include_str!("console/records.js"),
    include_str!("console/routes.js"),
    include_str!("console/store.js"),
    include_str!("console/token.js"),
    include_str!("console/usage.js"),
    include_str!("console/main.js"),
];

/// Joins the modules into one script, without their `import` statements.
fn join_modules() -> String {
    let (mut script, mut is_import) = (String::new(), false);
    for line in MODULES.iter().flat_map(|module| module.lines()) {
        if is_import || line.starts_with("import ") {
            is_import = !line.ends_with(';');
        } else {
            script.extend([line, "\n"]);
        }
    }
    script
}

/// The page shares its host with the API, whose responses must never run in it. So the policy
/// allows this response's own style and script by a nonce, and not the host's.
pub fn render_page<R: WorkerRuntime>(runtime: &R) -> Response<R> {
    let nonce = format!("{}{}", runtime.generate_request_id(), runtime.generate_request_id());
    let script = join_modules();
    let inline = format!(
        r#"<style nonce="{nonce}">{STYLE}</style><script type="module" nonce="{nonce}">{script}</script></head>"#
    );
    let mut response = Response::from_text(
        StatusCode::OK,
        "text/html; charset=utf-8",
        &PAGE.replace("</head>", &inline),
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
