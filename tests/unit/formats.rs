//! What released versions stored and sent, byte for byte.
//!
//! A failure here means that deployed data would be misread. Add a version; do not edit the bytes.
//! `tests/upgrade/formats.test.js` opens the same state in the real runtime.

use bawaba::{
    durable_objects::{messages::LimitResponse, rpc::RPC_VERSION},
    error::{Error, ErrorKind},
    http::RequestId,
    idempotency::RecordKey,
    platform::{ObjectAddress, RpcMessage, Runtime},
    rate_limit::{Counter, OverrideValue, Slot, SlotSet, Window},
    storage::{InstallState, STATE_VERSION, StoreState, VersionedState},
    time::{DAY, MINUTE, SECOND},
};
use serde_json::{Value, json};

use super::{
    START, build_checks, build_limit_request, create_address, create_identity,
    fake_runtime::FakeRuntime,
};

/// Install 7 of store 42 at [`START`], after two requests, with overrides and one slot held.
const INSTALL_STATE_V1: &str = "01e0d495b9a5401501c801000180b8abe2a54000000180ddedbaa540";
const STORE_STATE_V1: &str = "\
    01e0d495b9a5400202010e70726f647563742d696d6167657301010e70726f647563742d696d616765736f6aa53a05\
    91d019b88299b9a54080908d8daf400201b0090001d0860301e0d495b9a5400200010137808092b9a54001d80400\
    0001e0b1f1baa540";

fn decode_state<S: VersionedState>(text: &str) -> S {
    S::from_bytes(&hex::decode(text).unwrap()).unwrap()
}

fn create_record_key() -> RecordKey {
    RecordKey { scope: "id".into(), key: "k".into() }
}

fn send_text(runtime: &FakeRuntime, object: &ObjectAddress, text: String) -> String {
    runtime.block_on(runtime.send_rpc(object, RpcMessage { text, body: None })).unwrap().text
}

#[test]
fn a_key_keeps_its_row_id() {
    assert_eq!(create_record_key().to_id().0, 7175604609998649984);
}

#[test]
fn a_version_1_install_keeps_its_count_override_and_sweep() {
    let state: InstallState = decode_state(INSTALL_STATE_V1);
    let migrated = state.migrated.as_ref().unwrap();
    assert_eq!((&*migrated.rule, migrated.used), ("install", 21));
    assert_eq!(migrated.window_ends_at, START + MINUTE);
    let expected_override = OverrideValue { limit: 200, window: Some(Window::MINUTE) };
    assert_eq!(migrated.limit_override, Some(expected_override));
    assert_eq!(state.sweep.unwrap().due_at, START + DAY);
    assert!(state.alarm.0.is_some());
    assert_eq!(InstallState::from_bytes(&state.to_bytes().unwrap()).unwrap(), state);
}

#[test]
fn a_version_1_store_keeps_its_counts_slots_overrides_and_activity() {
    let (runtime, state) = (FakeRuntime::new(), decode_state::<StoreState>(STORE_STATE_V1));
    let get_counter = |key: &str| state.counters.get(&runtime, key).unwrap().unwrap();
    for (key, expected) in [
        ("window:ceiling:", 2),
        ("window:store:", 2),
        ("window:month:", 2),
        ("window:product-images:", 1),
        ("usage:month:2040-01", 2),
    ] {
        assert_eq!(get_counter(key).used(), expected, "{key}");
    }
    let slot = Slot { owner: RequestId(0x6f6a_a53a_0591_d019), expires_at: START + 115 * SECOND };
    assert_eq!(get_counter("slots:product-images:"), Counter::Slots(SlotSet(vec![slot])));
    let get_override = |rule| state.overrides.get_value(rule, START).unwrap().limit;
    assert_eq!(["store", "month"].map(get_override), [1200, 50_000]);
    assert_eq!(state.activity.minutes[0].admitted, 2);
    assert!(state.callers.get(&runtime, "install/7").unwrap().is_some());
    assert_eq!(StoreState::from_bytes(&state.to_bytes().unwrap()).unwrap(), state);
}

#[test]
fn state_that_is_truncated_extended_or_of_an_unknown_version_is_not_read() {
    let version_1 = hex::decode(STORE_STATE_V1).unwrap();
    let current = decode_state::<StoreState>(STORE_STATE_V1).to_bytes().unwrap();
    for valid in [version_1, current] {
        let truncated = (0..valid.len()).map(|length| valid[..length].to_vec());
        let unknown = [0, STATE_VERSION + 1].map(|version| [&[version], &valid[1..]].concat());
        for bytes in truncated.chain(unknown).chain([[&valid[..], &[0]].concat()]) {
            assert_eq!(StoreState::from_bytes(&bytes).unwrap_err().kind, ErrorKind::Format);
        }
    }
}

#[test]
fn a_call_and_its_response_may_have_unknown_fields() {
    let (runtime, identity) = (FakeRuntime::new(), create_identity(None));
    let checks = build_checks(&identity, "/v1/orders");
    let mut request = json!(build_limit_request(&identity, &checks, RequestId(1)));
    request["added_later"] = json!({ "a": [1] });
    request["checks"][0]["added_later"] = json!(true);
    let store = create_address(&identity).to_store_object();
    let text = send_text(&runtime, &store, format!("{RPC_VERSION} Admit {request}"));

    let mut response: Value = serde_json::from_str(text.split_once(' ').unwrap().1).unwrap();
    response["Ok"]["added_later"] = json!(1);
    response["Ok"]["decision"]["added_later"] = json!(1);
    let response: Result<LimitResponse, Error> = serde_json::from_value(response).unwrap();
    let usages = response.unwrap().decision.usages;
    assert_eq!(usages.iter().map(|usage| usage.remaining).collect::<Vec<_>>(), [599, 299]);
}

#[test]
fn a_call_of_an_unknown_version_or_method_gets_a_retryable_error() {
    let (runtime, address) = (FakeRuntime::new(), create_address(&create_identity(None)));
    for object in [address.to_install_object(), address.to_store_object()] {
        for call in [
            "99 Ping {}".into(),
            "\u{1}\u{0}".into(),
            format!("{RPC_VERSION} Unknown {{}}"),
            String::new(),
        ] {
            let text = send_text(&runtime, &object, call);
            let response: Result<(), Error> =
                serde_json::from_str(text.split_once(' ').unwrap().1).unwrap();
            assert!(response.unwrap_err().is_retryable(), "{text}");
        }
    }
}
