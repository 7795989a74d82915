//! A Store object through its calls, across restarts.

use bawaba::{
    config::Placement,
    durable_objects::{
        StoreObject,
        admin_messages::InspectStore,
        messages::ReportCosts,
        rpc::{RPC_VERSION, RpcRequest},
    },
    error::Result,
    http::RequestId,
    platform::RpcMessage,
    rate_limit::{Check, Meter, Stage, Window},
};

use super::{START, build_limit_request, create_identity, fake_runtime::FakeRuntime};

struct TestStore {
    runtime: FakeRuntime,
    object: StoreObject<FakeRuntime>,
}

impl TestStore {
    fn new() -> Self {
        let runtime = FakeRuntime::new();
        Self { object: StoreObject::new(runtime.clone()), runtime }
    }

    /// Keeps only what has been committed.
    fn restart_object(&mut self) {
        self.object = StoreObject::new(self.runtime.clone());
    }

    fn send_call<M: RpcRequest>(&self, request: &M) -> M::Response {
        let text =
            format!("{RPC_VERSION} {} {}", M::METHOD, serde_json::to_string(request).unwrap());
        let response =
            self.runtime.block_on(self.object.handle_call(RpcMessage { text, body: None }));
        let (_, json) = response.text.split_once(' ').unwrap();
        serde_json::from_str::<Result<M::Response>>(json).unwrap().unwrap()
    }

    /// Returns whether the request was admitted.
    fn admit_request(&self, checks: &[Check], id: u64) -> bool {
        let request = build_limit_request(&create_identity(None), checks, RequestId(id));
        self.send_call(&request).decision.denial.is_none()
    }

    fn get_used(&self, check: &Check) -> u64 {
        let request = InspectStore {
            caller: None,
            checks: vec![check.clone()],
            has_caller_limits: true,
            edit: None,
            placement: Placement::default(),
        };
        self.send_call(&request).unwrap().counters[0].used
    }
}

fn create_check(meter: Meter, limit: u64) -> Check {
    Check { limit: Some(limit), ..Check::new("rule".into(), meter, Stage::Rule) }
}

#[test]
fn a_retried_cost_report_applies_once() {
    let window = Check { cost: 3, ..create_check(Meter::Window(Window::MINUTE), 100) };
    let checks = vec![window.clone(), create_check(Meter::PendingCosts, 100)];
    let mut store = TestStore::new();
    assert_eq!([1, 2].map(|id| store.admit_request(&checks, id)), [true; 2]);
    let report = ReportCosts {
        caller: Some(create_identity(None).caller_name()),
        owner: RequestId(1),
        admitted_at: START,
        rules: vec![(checks, 10)],
    };
    for attempt in 1..=3 {
        store.send_call(&report);
        assert_eq!(store.get_used(&window), 10 + 3, "after attempt {attempt}");
        if attempt == 2 {
            store.restart_object();
        }
    }
}

#[test]
fn a_token_bucket_alone_is_committed_before_its_response() {
    let checks = [create_check(Meter::TokenBucket { window: Window::MINUTE, burst: 3 }, 1)];
    let mut store = TestStore::new();
    // An object commits its first call regardless of the checks, so the later ones are the test.
    assert_eq!([1, 2, 3].map(|id| store.admit_request(&checks, id)), [true; 3]);
    store.restart_object();
    assert!(!store.admit_request(&checks, 4));
}
