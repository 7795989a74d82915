//! For any input, a parser gives the right value or an error. None may panic.

use std::cell::Cell;

use bawaba::{
    auth::Token,
    config::{Origin, explain},
    durable_objects::CallerAddress,
    error_response::{ErrorFormat, ErrorResponse},
    forwarding::UrlRewriter,
    http::{Headers, JsonDocument, RequestId, Url},
    idempotency::read_idempotency_key,
    identity::{CallerName, Id, Identity, IdentityFields},
    rejection::Rejection,
};
use proptest::{collection::vec, prelude::*, sample::select, test_runner::TestRunner};
use serde_json::{Value, json};

use super::{
    create_address, create_headers, create_identity, create_proptest_config, load_shipped_config,
    match_route, parse_edited_config,
};

/// Text that is dense in the characters that parsers treat specially.
const SPECIAL_TEXT: &str =
    r#"([/\\.%?#:@;,="{}* \t\r\n\x00]|%2[eEfF]|%ff|\*\*|v1|bearer|[a-cİß😀]){0,24}"#;

/// Adds short and plain text to [`SPECIAL_TEXT`], of which parsers accept little.
fn generate_mixed_text() -> impl Strategy<Value = String> {
    prop_oneof![SPECIAL_TEXT, "[a-c./:% ]{0,5}"]
}

/// `check` asserts the property and returns which of its two branches the input took. Each branch
/// must be taken at least 5 times, so that the property cannot hold vacuously.
fn check_both_branches<S: Strategy>(strategy: S, check: impl Fn(S::Value) -> bool) {
    let counts = [Cell::new(0), Cell::new(0)];
    let result = TestRunner::new(create_proptest_config()).run(&strategy, |input| {
        counts[usize::from(check(input))].update(|count| count + 1);
        Ok(())
    });
    result.unwrap();
    assert!(counts.iter().all(|count| count.get() >= 5), "cases by branch: {counts:?}");
}

#[test]
fn a_path_is_rejected_with_400_or_kept_as_it_was_sent() {
    let policy = load_shipped_config().policy;
    let paths = prop_oneof![SPECIAL_TEXT, "[a./;]{0,5}"];
    check_both_branches((paths, "[A-Z]{1,5}"), |(rest, method)| {
        assert!(explain(&policy, &method, &rest, None).to_string().contains(&rest));
        let text = format!("https://api.example/v1/{rest}");
        let url = Url::split(&text).unwrap();
        let result = policy.match_route(&method.parse().unwrap(), &url, &Headers::default());
        match &result {
            Ok(route) => assert_eq!([route.path, url.query].concat(), format!("/{rest}")),
            Err(rejection) => assert_eq!(ErrorResponse::from(rejection).status, 400),
        }
        result.is_ok()
    });
}

#[test]
fn a_key_is_accepted_exactly_if_the_policy_allows_it() {
    let policy = load_shipped_config().policy;
    let route = match_route(&policy, "POST", "/v1/orders", &[]).unwrap();
    check_both_branches("[a-zA-Z0-9_:.-]{0,70}|[ -~é]{0,5}", |key| {
        let is_valid = (1..=64).contains(&key.len())
            && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-:.".contains(&byte));
        let headers = create_headers(&[("Idempotency-Key", &key)]);
        let result = read_idempotency_key(&policy.idempotency, &route, &headers);
        assert_eq!(result.ok(), is_valid.then_some(Some(key)));
        is_valid
    });
}

#[test]
fn a_quoted_key_is_the_text_between_its_quotes() {
    let edits =
        [("/idempotency/quoted_keys", json!(true)), ("/idempotency/key_punctuation", json!(null))];
    let policy = parse_edited_config(&edits).unwrap().policy;
    let route = match_route(&policy, "POST", "/v1/orders", &[]).unwrap();
    let read_key = |text: &str| {
        let headers = create_headers(&[("Idempotency-Key", text)]);
        read_idempotency_key(&policy.idempotency, &route, &headers)
    };
    proptest!(create_proptest_config(), |(key in "[ -~]{1,64}")| {
        let quoted = json!(key).to_string();
        prop_assert_eq!(read_key(&quoted), Ok(Some(key)));
        prop_assert!(read_key(&(quoted + "x")).is_err());
    });
}

#[test]
fn an_accepted_bearer_token_is_one_visible_word_and_is_forwarded_unchanged() {
    let policy = load_shipped_config().policy.identity;
    check_both_branches(generate_mixed_text(), |text| {
        let received = create_headers(&[("Authorization", &format!("bEaReR {text}"))]);
        let Ok(token) = Token::read(&policy, &received) else { return false };
        let mut sent = Headers::default();
        token.add_to_headers(&policy, &mut sent);
        assert_eq!(sent.to_lines(), received.to_lines());
        let secret = sent.get("authorization").unwrap().strip_prefix("bEaReR").unwrap();
        assert!(secret.trim_start().bytes().all(|byte| byte.is_ascii_graphic()));
        true
    });
}

#[test]
fn no_two_callers_share_an_object() {
    let get_object_name = |store_id: &str, to_caller: fn(&Id) -> CallerName, id: &str| {
        let address = CallerAddress {
            store_id: Id::encode(store_id).unwrap(),
            caller: to_caller(&Id::encode(id).unwrap()),
            ..create_address(&create_identity(None))
        };
        address.to_install_object().name
    };
    let ids = ["a", "/", "a/", "/a", "a/a", "%2F", "a%2F", "%252F"];
    let mut names = std::collections::BTreeSet::new();
    for (store_id, id) in ids.iter().flat_map(|store_id| ids.map(|id| (store_id, id))) {
        for to_caller in [CallerName::for_install, CallerName::for_merchant_key] {
            assert!(names.insert(get_object_name(store_id, to_caller, id)), "{store_id} {id}");
        }
    }
}

#[test]
fn any_id_but_the_empty_one_is_read_from_a_lookup_unchanged() {
    let fields = IdentityFields {
        store_id: "data.store_id".to_owned().try_into().unwrap(),
        key_id: None,
        install: None,
        install_id: None,
        user_id: None,
        plan: None,
        billing_day: None,
        negotiated_limits: Vec::new(),
    };
    check_both_branches(generate_mixed_text(), |id| {
        let body = json!({ "data": { "store_id": id } }).to_string();
        let document = JsonDocument::parse(body.as_bytes()).unwrap();
        let identity = Identity::from_document(&document, &fields, Id::encode("key").unwrap());
        let store_id = identity.ok().map(|identity| Id::decode(identity.store_id.as_str()));
        assert_eq!(store_id, Some(id).filter(|id| !id.is_empty()));
        store_id.is_some()
    });
}

#[test]
fn a_rewritten_location_never_names_another_host() {
    let config = load_shipped_config();
    let rewriter = UrlRewriter {
        origin: config.origin.as_ref().unwrap(),
        origin_prefix: &config.policy.origin_prefix,
        address: &config.policy.addresses[1],
        called_url: &Url::split("https://api.example/api/v1/orders").unwrap(),
    };
    let starts = select(&["/shop", "/shop/v1", "https://origin.example/shop", "//origin.example"]);
    check_both_branches((starts, r"[/\\\t?a]{0,5}"), |(start, rest)| {
        let original = [start, &rest].concat();
        let mut headers = create_headers(&[("Location", &original)]);
        rewriter.rewrite_headers(&mut headers);
        let rewritten = headers.get("location").unwrap();
        if rewritten == original {
            return false;
        }
        let as_browser_reads = rewritten.replace('\\', "/").replace('\t', "");
        match Url::split(&as_browser_reads).filter(|url| url.scheme == "https") {
            Some(url) => assert_eq!(url.host, "api.example"),
            None => assert!(!as_browser_reads.starts_with("//"), "{rewritten}"),
        }
        true
    });
}

#[test]
fn any_message_stays_one_json_string_in_an_error_response() {
    let policy = load_shipped_config().policy;
    proptest!(create_proptest_config(), |(message in SPECIAL_TEXT)| {
        let rejection = Rejection::BadRequest(message.clone());
        for (format, pointer) in
            [(ErrorFormat::Envelope, "/error/message"), (ErrorFormat::Problem, "/detail")]
        {
            let meta = policy.get_response_meta(RequestId(1));
            let (_, text) = ErrorResponse::from(&rejection).render(format, meta);
            let body: Value = serde_json::from_str(&text).unwrap();
            prop_assert_eq!(body.pointer(pointer), Some(&json!(message)));
        }
    });
}

#[test]
fn a_route_pattern_is_accepted_or_its_error_names_its_field() {
    check_both_branches(vec(generate_mixed_text(), 1..3), |paths| {
        let routes: Vec<_> = paths.iter().map(|path| format!("PUT /v1/{path}")).collect();
        let result = parse_edited_config(&[("/idempotency/unrecorded", json!(routes))]);
        match &result {
            Ok(config) => {
                assert_eq!(config.policy.idempotency.unrecorded.patterns().len(), routes.len());
            }
            Err(error) => assert_eq!(error.field_path, "POLICY.idempotency.unrecorded"),
        }
        result.is_ok()
    });
}

#[test]
fn an_origin_url_is_accepted_as_visible_ascii_or_rejected() {
    check_both_branches(generate_mixed_text(), |rest| {
        let Ok(origin) = Origin::parse(Some(&format!("https://{rest}"))) else { return false };
        assert!([origin.base, origin.path].concat().bytes().all(|byte| byte.is_ascii_graphic()));
        true
    });
}
