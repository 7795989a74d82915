//! What the `bawaba` command calls, so that it judges a policy with the Worker's own code.

use serde::Serialize;
use wasm_bindgen::prelude::*;

use super::fetch::read_variables;
use crate::config::{self, ConfigError, Explanation, Origin, Policy};

/// With `is_library`, a policy that has no identity source is taken to rely on `identify`.
fn parse_policy(vars: &JsValue, is_library: bool) -> Result<Policy, ConfigError> {
    let json = read_variables(vars).policy;
    match Policy::parse_with(json.as_deref(), is_library) {
        // The policy has a source of its own, which excludes `identify`.
        Err(error) if error.field_path == "POLICY.identity" => Policy::parse(json.as_deref()),
        result => result,
    }
}

/// The first error in the policy, if there is one.
#[wasm_bindgen(js_name = findPolicyError)]
pub fn find_policy_error(vars: &JsValue, is_library: bool) -> Option<String> {
    let error = parse_policy(vars, is_library).map_or_else(Some, |policy| policy.lint_error);
    error.map(|error| error.to_string())
}

#[wasm_bindgen(js_name = findOriginError)]
pub fn find_origin_error(vars: &JsValue) -> Option<String> {
    Origin::parse(read_variables(vars).origin_url.as_deref()).err().map(|error| error.to_string())
}

/// Returns JSON: the `explanation`, and its `text` for display.
#[wasm_bindgen]
pub fn explain(
    vars: &JsValue,
    is_library: bool,
    method: &str,
    target: &str,
    plan: Option<String>,
) -> Result<String, JsError> {
    #[derive(Serialize)]
    struct Output {
        text: String,
        explanation: Explanation,
    }
    let policy = parse_policy(vars, is_library)?;
    let explanation = config::explain(&policy, method, target, plan.as_deref());
    Ok(serde_json::to_string(&Output { text: explanation.to_string(), explanation })?)
}
