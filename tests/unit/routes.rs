//! No spelling of a request escapes a route that restricts, or gains one that relaxes.

use bawaba::{
    config::{KeyRequirement, Route},
    rejection::Rejection,
};
use proptest::{prelude::*, sample::select};
use serde_json::json;

use super::{create_proptest_config, load_shipped_config, match_route, parse_edited_config};

/// `path` with its letters in any case or escaped, its slashes doubled, escaped or preceded by
/// parameters, and a format suffix.
fn generate_spellings(path: &'static str) -> impl Strategy<Value = String> {
    let get_spellings = |character: char| match character {
        '/' => ["/", "//", "%2F", "%2f/", "\\", ";a=1/", ";/"].map(String::from).to_vec(),
        _ => vec![
            character.into(),
            character.to_ascii_uppercase().into(),
            format!("%{:02x}", character as u8),
        ],
    };
    let characters: Vec<_> = path.chars().map(get_spellings).map(select).collect();
    let prefixes = select(&["/v1/", "/api/v1/", "/v1//", "/v1/;a/"]);
    let suffixes = select(&["", ".json", ".JSON", "%2Ejson", ".tar.gz"]);
    let endings = select(&["", "/", "//", "%2F", ";a=1", ";v=1.2/", "%3Ba"]);
    (prefixes, characters, suffixes, endings).prop_map(|(prefix, characters, suffix, ending)| {
        [prefix, &characters.concat(), suffix, ending].concat()
    })
}

fn has_rule(route: &Route, name: &str) -> bool {
    route.rules.iter().any(|rule| *rule.name == *name)
}

#[test]
fn no_spelling_escapes_a_limit_or_gets_a_secret_stored() {
    let policy = load_shipped_config().policy;
    let paths = (generate_spellings("products/9/images"), generate_spellings("keys"));
    proptest!(create_proptest_config(), |((images, keys) in paths)| {
        prop_assert!(has_rule(&match_route(&policy, "POST", &images, &[]).unwrap(), "product-images"));
        prop_assert!(match_route(&policy, "POST", &keys, &[]).unwrap().is_unrecorded);
    });
}

#[test]
fn a_different_path_does_not_match() {
    let policy = load_shipped_config().policy;
    for path in ["/v1/keys2", "/v1/keys/9", "/v1/keys.json/9", "/v1/a;keys", "/v1/a.keys"] {
        assert!(!match_route(&policy, "POST", path, &[]).unwrap().is_unrecorded, "{path}");
    }
}

#[test]
fn a_dot_segment_is_rejected_in_every_spelling() {
    let policy = load_shipped_config().policy;
    for segment in [".", "..", "%2e%2E", "..;", "..;a=1", ".;", "..%3B", "a%2F..", "a\\.."] {
        let path = format!("/v1/{segment}/internal");
        let rejection = match_route(&policy, "GET", &path, &[]).err();
        assert!(matches!(rejection, Some(Rejection::BadRequest(_))), "{path}");
    }
}

#[test]
fn a_method_override_matches_as_both_methods() {
    let policy = load_shipped_config().policy;
    let is_limited = |method, query: &str, headers: &[(&str, &str)]| {
        let target = format!("/v1/products/9/images{query}");
        has_rule(&match_route(&policy, method, &target, headers).unwrap(), "product-images")
    };
    assert!(!is_limited("PUT", "?method=POST", &[("X-Method", "POST")]));
    for name in ["X-HTTP-Method-Override", "x-http-method", "X_Method_Override"] {
        assert!(is_limited("PUT", "", &[(name, "get, post")]), "{name}");
        assert!(is_limited("POST", "", &[(name, "GET")]), "{name}");
    }
    for query in ["?_method=POST", "?a=1&_METHOD=post", "?%5Fmethod=%50OST"] {
        assert!(is_limited("GET", query, &[]), "{query}");
    }
}

#[test]
fn a_route_that_relaxes_ignores_parameters_suffixes_and_method_overrides() {
    let edits = ["/passthrough", "/anonymous/routes", "/idempotency/key_optional"]
        .map(|pointer| (pointer, json!(["POST /v1/login"])));
    let policy = parse_edited_config(&edits).unwrap().policy;
    for (method, target, expected) in [
        ("POST", "/v1/login", true),
        ("POST", "/v1//LOGIN/", true),
        ("POST", "/v1/login.json", false),
        ("POST", "/v1/login;a=1", false),
        ("DELETE", "/v1/login?_method=POST", false),
    ] {
        let route = match_route(&policy, method, target, &[]).unwrap();
        let is_key_optional = route.key_requirement != KeyRequirement::Required;
        let actual = [route.is_passthrough, route.allows_anonymous, is_key_optional];
        assert_eq!(actual, [expected; 3], "{method} {target}");
    }
}
