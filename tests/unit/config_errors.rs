//! Each invalid setting gives an error with its field path and a fix.

use bawaba::config::Origin;
use serde_json::json;

use super::parse_edited_config;

#[test]
fn each_policy_error_names_its_field_path_and_a_fix() {
    let courier = "/limits/groups/courier/routes";
    for (pointer, value, field_path, expected_text) in [
        ("/limts", json!({}), "limts", "expected one of"),
        ("/limits/install/request", json!(5), "limits.install.request", "expected `requests`"),
        ("/limits/install/requests", json!(0), "limits.install.requests", "from 1 to"),
        ("/limits/install/requests", json!(1.5), "limits.install.requests", "whole number"),
        ("/limits/install/requests", json!("120"), "limits.install.requests", "without quotes"),
        ("/limits/install", json!(120), "limits.install", "a table with `requests`"),
        ("/limits/install", json!(null), "identity.install_id", "add [vars.POLICY.limits.install]"),
        ("/limits/window", json!("week"), "limits.window", "`minute`, `hour`, `day`"),
        ("/limits/plans", json!({}), "limits.plans", "needs a plan"),
        (
            "/limits/store/install_plan",
            json!("gold"),
            "limits.store.install_plan",
            "not under limits.plans",
        ),
        ("/limits/shadow", json!(["instal"]), "limits.shadow", "one of install, ceiling"),
        ("/limits/shadow", json!("true"), "limits.shadow", "true, false or a list"),
        (
            "/limits/groups/courier/at_once",
            json!(5000),
            "limits.groups.courier.at_once",
            "from 1 to 1000",
        ),
        (courier, json!([]), "limits.groups.courier.routes", "add a route"),
        (courier, json!(["/v1/a"]), "limits.groups.courier.routes", "a method and a path"),
        (courier, json!(["PSOT /v1/a"]), "limits.groups.courier.routes", "is not a method"),
        (courier, json!(["POST /v1/:id"]), "limits.groups.courier.routes", "write {name}"),
        (courier, json!(["POST /v1/a/*"]), "limits.groups.courier.routes", "end with /**"),
        (courier, json!(["POST /v1/a?b=1"]), "limits.groups.courier.routes", "without a query"),
        (courier, json!(["POST /orders"]), "limits.groups.courier.routes", "starts with /v1/"),
        (
            courier,
            json!(["WRITE /v1/products/**"]),
            "limits.groups.product-images.routes",
            "overlaps",
        ),
        (
            "/idempotency/unrecorded",
            json!(["POST /keys"]),
            "idempotency.unrecorded",
            "can never match",
        ),
        ("/idempotency/required", json!(["GET"]), "idempotency.required", "cannot hold GET"),
        ("/idempotency/optional", json!(["post"]), "idempotency.optional", "keep it in one"),
        ("/idempotency/keep_seconds", json!(5), "idempotency.keep_seconds", "cannot be less"),
        (
            "/identity/look_up",
            json!("https://a.example/me"),
            "identity.look_up",
            "a path at the origin",
        ),
        ("/identity/key_id", json!("/data/id"), "identity.key_id", "joined by dots"),
        ("/identity/header", json!("X-API-Key:"), "identity.header", "name alone"),
        ("/addresses", json!([{ "prefix": "v1" }]), "addresses[0].prefix", "starts with a slash"),
        ("/addresses", json!([{ "prefix": "/a" }, { "prefix": "/a/" }]), "addresses[1]", "repeats"),
        (
            "/addresses",
            json!([{ "prefix": "/a", "host": "https://a" }]),
            "addresses[0].host",
            "name alone",
        ),
        ("/cors/origins", json!(["app.example.com"]), "cors.origins", "a scheme and a host"),
        ("/logs/sample", json!(10), "logs.sample", "from 0"),
        ("/sizes/request_bytes", json!(1 << 30), "sizes.request_bytes", "to 33554432"),
    ] {
        let error = parse_edited_config(&[(pointer, value)])
            .err()
            .unwrap_or_else(|| panic!("{field_path}: {expected_text}"));
        assert_eq!(error.field_path, format!("POLICY.{field_path}"), "{error}");
        assert!(error.problem.contains(expected_text), "{error}");
    }
}

#[test]
fn equivalent_origin_urls_are_normalized_to_one() {
    let expected = Origin::parse(Some("https://origin.example/shop")).unwrap();
    for url in ["https://origin.example/shop/", " HTTPS://Origin.Example:443/shop//\r\n"] {
        assert_eq!(Origin::parse(Some(url)).unwrap(), expected);
    }
}

#[test]
fn an_invalid_origin_url_is_rejected_without_being_quoted() {
    for url in [
        "secret.example",
        "ftp://secret",
        "https://a:secret@b",
        "https://a?secret",
        "https://a:secret",
        "https:///secret",
        "https://a/se cret",
    ] {
        let error = Origin::parse(Some(url)).unwrap_err();
        assert!(error.field_path == "ORIGIN_URL" && !error.problem.contains("secret"), "{url}");
    }
}

#[test]
fn check_rejects_what_a_deployed_worker_still_accepts() {
    let create_rule = |per| json!({ "requests": 1, "per": per });
    let two_cases =
        json!({ "Search": create_rule(json!("key")), "search": create_rule(json!("key")) });
    for (pointer, value, field_path, expected_text) in [
        ("/limits/jurisdiction", json!("uk"), "jurisdiction", "one of eu, us, fedramp"),
        ("/limits/rules/a", create_rule(json!([])), "rules.a.per", "is empty"),
        ("/limits/rules", two_cases, "rules.search", "from \"Search\" only in letter case"),
        ("/limits/rules/Courier", create_rule(json!("key")), "rules.Courier", "letter case"),
        ("/limits/rules/Month", create_rule(json!("key")), "rules.Month", "letter case"),
    ] {
        let error = parse_edited_config(&[(pointer, value)]).unwrap().policy.lint_error.unwrap();
        assert_eq!(error.field_path, format!("POLICY.limits.{field_path}"));
        assert!(error.problem.contains(expected_text), "{error}");
    }
    let valid = parse_edited_config(&[("/limits/jurisdiction", json!("fedramp-high"))]).unwrap();
    assert_eq!(valid.policy.lint_error, None);
}
