//! When the [`Authenticator`] calls the origin, and when it uses one of its caches.

use std::rc::Rc;

use bawaba::{
    auth::{AuthenticatedCaller, Authenticator},
    body::MemoryBudget,
    forwarding::ClientInfo,
    gateway::read_client_info,
    http::{RequestId, Url},
    platform::Runtime,
    time::{Duration, SECOND},
};
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{
    create_headers,
    fake_runtime::{FakeRuntime, ORIGIN_LATENCY},
    parse_edited_config,
};

const MILLISECOND: Duration = Duration::from_millis(1);
pub const IDENTITY_JSON: &str = r#"{"data":{"key_id":"key","store_id":42}}"#;

/// One isolate. Those with the same runtime share a location's cache. An error is its status.
struct Isolate {
    runtime: FakeRuntime,
    authenticator: Rc<Authenticator>,
    client: ClientInfo,
}

impl Isolate {
    fn new(runtime: &FakeRuntime, edits: &[(&str, Value)]) -> Self {
        let config = parse_edited_config(edits).unwrap().into();
        let memory = MemoryBudget::default().open_shared_account();
        let headers = create_headers(&[("CF-Connecting-IP", "192.0.2.1")]);
        Self {
            runtime: runtime.clone(),
            authenticator: Authenticator::new(config, memory).into(),
            client: read_client_info(RequestId(1), &Url::default(), &headers),
        }
    }

    async fn authenticate(&self, fields: &[(&str, &str)]) -> Result<AuthenticatedCaller, u16> {
        let headers = create_headers(fields);
        let result = self.authenticator.authenticate(&self.runtime, &headers, &self.client).await;
        result.map_err(|error| error.status().as_u16())
    }

    fn send_token(&self, token: &str) -> Result<AuthenticatedCaller, u16> {
        self.runtime.block_on(self.authenticate(&[("Authorization", &format!("Bearer {token}"))]))
    }

    fn confirm_for_replay(&self, caller: &AuthenticatedCaller) -> Result<(), u16> {
        let result = self.authenticator.confirm_for_replay(&self.runtime, caller, &self.client);
        self.runtime.block_on(result).map_err(|error| error.status().as_u16())
    }
}

/// Returns an isolate whose lookups get `statuses`, in order.
fn create_isolate(statuses: &[u16]) -> (FakeRuntime, Isolate) {
    let runtime = FakeRuntime::new();
    statuses.iter().for_each(|status| runtime.queue_origin_response(*status, IDENTITY_JSON));
    let isolate = Isolate::new(&runtime, &[]);
    (runtime, isolate)
}

#[test]
fn an_identity_is_cached_for_60_seconds_from_the_start_of_its_lookup() {
    // The second response is for the background refresh, which is still running at the expiry.
    let (runtime, isolate) = create_isolate(&[200, 401, 401]);
    assert_eq!(isolate.send_token("a").unwrap().identity.store_id.as_str(), "42");
    runtime.advance_clock(60 * SECOND - ORIGIN_LATENCY - MILLISECOND);
    assert_eq!(isolate.send_token("a").err(), None);
    runtime.advance_clock(MILLISECOND);
    assert_eq!(isolate.send_token("a").err(), Some(401));
}

#[test]
fn a_rejection_is_cached_for_5_seconds_and_a_failure_for_1() {
    for (status, expected, seconds) in [(401, 401, 5), (403, 403, 5), (429, 429, 5), (500, 502, 1)]
    {
        let (runtime, isolate) = create_isolate(&[status, 200]);
        assert_eq!(isolate.send_token("a").err(), Some(expected));
        runtime.advance_clock(seconds * SECOND - MILLISECOND);
        assert_eq!(isolate.send_token("a").err(), Some(expected));
        runtime.advance_clock(MILLISECOND);
        assert_eq!(isolate.send_token("a").err(), None, "{status}");
    }
}

#[test]
fn concurrent_requests_share_a_lookup_only_if_their_token_and_vary_headers_are_equal() {
    let (runtime, isolate) = create_isolate(&[200; 3]);
    let requests = [("Bearer a", "1"), ("Bearer a", "2"), ("Bearer b", "1")]
        .map(|(token, store)| [("Authorization", token), ("X-DZ-Store", store)]);
    let pending = requests.iter().cycle().take(12).map(|fields| isolate.authenticate(fields));
    assert!(runtime.block_on(join_all(pending)).iter().all(Result::is_ok));
    assert_eq!(runtime.count_origin_calls(), 3);
}

#[test]
fn another_isolate_forwards_on_the_shared_identity_but_confirms_it_before_a_replay() {
    let (runtime, first) = create_isolate(&[200, 401]);
    first.send_token("a").unwrap();
    let second = Isolate::new(&runtime, &[]);
    let caller = second.send_token("a").unwrap();
    assert_eq!(runtime.count_origin_calls(), 1);
    assert_eq!(second.confirm_for_replay(&caller), Err(401));
}

#[test]
fn a_changed_identity_policy_ignores_the_shared_cache() {
    let (runtime, first) = create_isolate(&[200, 401]);
    first.send_token("a").unwrap();
    let redeployed = Isolate::new(&runtime, &[("/identity/plan", json!("data.plan"))]);
    assert_eq!(redeployed.send_token("a").err(), Some(401));
}

#[test]
fn a_replay_needs_an_identity_confirmed_in_the_last_5_seconds() {
    let (runtime, isolate) = create_isolate(&[200, 401]);
    let caller = isolate.send_token("a").unwrap();
    runtime.advance_clock(5 * SECOND - ORIGIN_LATENCY - MILLISECOND);
    assert_eq!(isolate.confirm_for_replay(&caller), Ok(()));
    runtime.advance_clock(MILLISECOND);
    assert_eq!(isolate.confirm_for_replay(&caller), Err(401));
}

#[test]
fn a_clock_that_steps_back_does_not_make_an_identity_recent() {
    let (runtime, isolate) = create_isolate(&[200, 401]);
    isolate.send_token("a").unwrap();
    runtime.advance_clock(30 * SECOND);
    let caller = isolate.send_token("a").unwrap();
    runtime.environment.clock.set(runtime.now() - 29 * SECOND);
    assert_eq!(isolate.confirm_for_replay(&caller), Err(401));
}

#[test]
fn a_401_to_a_forwarded_request_evicts_the_identity_from_both_caches() {
    let (runtime, isolate) = create_isolate(&[200, 401, 401]);
    let caller = isolate.send_token("a").unwrap();
    runtime.block_on(isolate.authenticator.handle_unauthorized_response(
        &runtime,
        &caller,
        &isolate.client,
    ));
    assert_eq!(Isolate::new(&runtime, &[]).send_token("a").err(), Some(401));
    assert_eq!(isolate.send_token("a").err(), Some(401));
}

#[test]
fn an_ip_address_with_many_rejected_tokens_is_limited_only_for_unconfirmed_ones() {
    let (runtime, _) = create_isolate(&[200, 401, 403, 401, 200]);
    let guard = json!({ "bad_tokens_per_minute": 2, "look_ups_per_second": 1 });
    let isolate = Isolate::new(&runtime, &[("/guard", guard)]);
    let caller = isolate.send_token("valid").unwrap();
    runtime.advance_clock(10 * SECOND);
    let statuses = ["a", "b", "c", "d"].map(|token| isolate.send_token(token).err().unwrap());
    assert_eq!(statuses, [401, 403, 401, 429]);
    assert_eq!(isolate.confirm_for_replay(&caller), Ok(()));
    assert_eq!(runtime.count_origin_calls(), 5);
}
