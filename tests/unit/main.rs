//! Native tests of single modules, through the crate's public API.
#![cfg(test)]

mod authenticator;
mod config_errors;
mod duplicates;
mod fake_runtime;
mod formats;
mod imports;
mod layers;
mod limits;
mod parsers;
mod recording;
mod rejection_cache;
mod routes;
mod storage;
mod store_object;

use bawaba::{
    config::{Config, ConfigError, Policy, Route, Variables},
    durable_objects::{CallerAddress, messages::LimitRequest},
    http::{Headers, RequestId, Url},
    identity::{Id, Identity},
    rate_limit::{Check, RuleInput},
    rejection::Rejection,
    time::Timestamp,
};
use proptest::test_runner::{Config as ProptestConfig, RngSeed};
use serde_json::{Value, json};

/// Midnight UTC on 2 January 2040.
const START: Timestamp = Timestamp::from_millis(2_209_075_200_000);

/// The shipped configuration, with each JSON pointer in its policy set to a value.
fn parse_edited_config(edits: &[(&str, Value)]) -> Result<Config, ConfigError> {
    let mut file: Value = toml::from_str(include_str!("../../wrangler.toml")).unwrap();
    let mut policy = file["vars"]["POLICY"].take();
    for (pointer, value) in edits {
        let field = pointer.split('/').skip(1).fold(&mut policy, |table, name| &mut table[name]);
        *field = value.clone();
    }
    Config::parse(&Variables {
        origin_url: Some("https://origin.example/shop".into()),
        policy: Some(policy.to_string()),
        ..Variables::default()
    })
}

fn load_shipped_config() -> Config {
    parse_edited_config(&[]).unwrap()
}

fn create_proptest_config() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(300)
    }
}

fn create_headers(fields: &[(&str, &str)]) -> Headers {
    let mut headers = Headers::default();
    fields.iter().for_each(|(name, value)| headers.append(name, value));
    headers
}

/// `target` is a path, with or without a query.
fn match_route<'a>(
    policy: &'a Policy,
    method: &str,
    target: &'a str,
    headers: &[(&str, &str)],
) -> Result<Route<'a>, Rejection> {
    let (path, query) = target.split_at(target.find('?').unwrap_or(target.len()));
    let url = Url { path, query, ..Url::split("https://api.example").unwrap() };
    policy.match_route(&method.parse().unwrap(), &url, &create_headers(headers))
}

/// A caller of store 42 on the plan `pro`: an install, or a merchant key without `install_id`.
fn create_identity(install_id: Option<&str>) -> Identity {
    Identity {
        install_id: install_id.and_then(Id::encode),
        plan: Some("pro".into()),
        ..Identity::new(Id::encode("42").unwrap(), Id::encode("key").unwrap())
    }
}

fn create_address(identity: &Identity) -> CallerAddress {
    CallerAddress {
        store_id: identity.store_id.clone(),
        caller: identity.caller_name(),
        placement: Default::default(),
    }
}

/// The checks of a POST to `path` under the shipped policy.
fn build_checks(identity: &Identity, path: &str) -> Vec<Check> {
    let (policy, headers) = (load_shipped_config().policy, Headers::default());
    let route = match_route(&policy, "POST", path, &[]).unwrap();
    let input = RuleInput {
        identity: Some(identity),
        target: &route.target,
        headers: &headers,
        network: None,
    };
    let mut checks = Vec::new();
    route.rules.iter().for_each(|rule| rule.add_checks(input, &mut checks));
    checks
}

/// It is decoded from JSON, so a new field without a default fails here as it would in a deploy.
fn build_limit_request(identity: &Identity, checks: &[Check], id: RequestId) -> LimitRequest {
    let to_duration = |seconds: u64| json!({ "secs": seconds, "nanos": 0 });
    serde_json::from_value(json!({
        "caller": identity.caller_name(),
        "request_id": id,
        "checks": checks,
        "claim_ttl": to_duration(115),
        "record_ttl": to_duration(86_400),
        "rejection_ttl": to_duration(5),
    }))
    .unwrap()
}
