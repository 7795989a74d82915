//! One scenario's platform: its randomness, its isolates, its objects and the network between them.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    ops::Range,
    rc::Rc,
};

use bawaba::{
    config::Variables,
    durable_objects::{
        messages::{LeaseRequest, ReturnLease},
        rpc::{IncomingCall, RpcRequest},
    },
    error::{ErrorKind, Result},
    platform::{ObjectAddress, ObjectClass, Request, Response, RpcMessage},
    worker::Worker,
};
use futures_channel::oneshot;
use futures_util::FutureExt;

use crate::{
    clock::{Clock, Millis, SECOND, TaskGroup},
    history::{Fault, History},
    invocation::Invocation,
    lease_observer::LeaseObserver,
    objects::{self, DurableObject},
    pipe::Blob,
};

pub const MAX_NETWORK_DELAY: Millis = 14 * SECOND;

/// The most by which an isolate's clock differs from the objects'.
pub const MAX_CLOCK_SKEW: Millis = 2 * SECOND;

/// Twice this is still within a call's timeout.
pub const MAX_RETURN_DELAY: Millis = 4 * SECOND;

/// Of a message without a fault.
const MAX_LATENCY: Millis = 40;

const ISOLATE_COUNT: usize = 3;

type ObjectId = (ObjectClass, Rc<str>);

/// The probability of each fault. In many scenarios it is 0, so that the model's bounds are tight.
#[derive(Clone, Copy, Default)]
pub struct FaultRates {
    pub origin: f64,
    pub disconnect: f64,
    pub slow_client: f64,
    pub network: f64,
    /// Like `network`, but only for the calls that take and return leases.
    pub lease_network: f64,
    pub late_return: f64,
    pub repeated_return: f64,
    pub storage: f64,
}

pub struct TestEnvironment {
    pub clock: Clock,
    pub fault_rates: Cell<FaultRates>,
    pub history: RefCell<History>,
    pub shared_cache: Option<RefCell<BTreeMap<String, String>>>,
    pub objects: RefCell<BTreeMap<ObjectId, Rc<DurableObject>>>,
    /// The directory's daily alarms go on for 13 months, which is too slow for every scenario.
    pub runs_directory_alarms: bool,
    random: RefCell<fastrand::Rng>,
    variables: Variables,
    isolates: RefCell<[Option<Isolate>; ISOLATE_COUNT]>,
}

struct Isolate {
    worker: Rc<Worker>,
    clock_skew: i64,
    lease_observer: Rc<LeaseObserver>,
    invocations: Vec<Rc<TaskGroup>>,
}

impl TestEnvironment {
    pub fn new(clock: Clock, mut random: fastrand::Rng, variables: Variables) -> Self {
        Self {
            clock,
            fault_rates: Cell::default(),
            history: RefCell::default(),
            shared_cache: random.bool().then(RefCell::default),
            objects: RefCell::default(),
            runs_directory_alarms: random.u8(..50) == 0,
            random: RefCell::new(random),
            variables,
            isolates: RefCell::default(),
        }
    }

    pub fn sample_range(&self, range: Range<u64>) -> u64 {
        self.random.borrow_mut().u64(range)
    }

    pub fn sample_bool(&self, probability: f64) -> bool {
        self.random.borrow_mut().f64() < probability
    }

    pub fn sample_choice<T: Clone>(&self, choices: &[T]) -> T {
        self.random.borrow_mut().choice(choices).unwrap().clone()
    }

    pub fn count_event(&self, event: &str) {
        *self.history.borrow_mut().event_counts.entry(event.into()).or_default() += 1;
    }

    pub fn record_fault(&self, fault: Fault) {
        self.history.borrow_mut().faults.push((self.clock.now(), fault));
    }

    /// Returns whether `fault` occurs, and records it if so.
    pub fn sample_fault(&self, fault: Fault, probability: f64) -> bool {
        let occurs = self.sample_bool(probability);
        if occurs {
            self.record_fault(fault);
        }
        occurs
    }

    pub fn sample_isolate_index(&self) -> usize {
        self.sample_range(0..ISOLATE_COUNT as u64) as usize
    }

    pub fn crash_isolate(&self) {
        let index = self.sample_isolate_index();
        if let Some(isolate) = self.isolates.borrow_mut()[index].take() {
            isolate.invocations.iter().for_each(|tasks| tasks.cancel_all());
            self.record_fault(Fault::IsolateLost);
            if isolate.lease_observer.has_lease(self.clock.now()) {
                self.count_event("lease: lost with its isolate");
            }
        }
    }

    /// Hands `request` to an isolate, by default a random one. Returns its tasks, and the receiver
    /// of its response.
    pub fn dispatch_request(
        self: &Rc<Self>,
        request: Request<Invocation>,
        request_index: Option<usize>,
        isolate_index: Option<usize>,
    ) -> (Rc<TaskGroup>, oneshot::Receiver<Response<Invocation>>) {
        let mut isolates = self.isolates.borrow_mut();
        let index = isolate_index.unwrap_or_else(|| self.sample_isolate_index());
        let isolate = isolates[index].get_or_insert_with(|| Isolate {
            worker: Rc::new(Worker::new(&self.variables)),
            clock_skew: self.sample_range(0..2 * MAX_CLOCK_SKEW) as i64 - MAX_CLOCK_SKEW as i64,
            lease_observer: Rc::default(),
            invocations: Vec::new(),
        });
        let tasks = Rc::<TaskGroup>::default();
        isolate.invocations.push(tasks.clone());
        let invocation = Invocation {
            environment: self.clone(),
            tasks: tasks.clone(),
            request_index,
            clock_skew: isolate.clock_skew,
            lease_observer: isolate.lease_observer.clone(),
        };
        let (worker, (sender, response)) = (isolate.worker.clone(), oneshot::channel());
        tasks.spawn(&self.clock, async move {
            drop(sender.send(worker.handle_request(&invocation, request).await));
        });
        (tasks, response)
    }

    /// Carries a call once `output_gate` yields true. It proceeds even if its sender is lost.
    pub fn send_rpc<Gate: Future<Output = bool> + 'static>(
        self: &Rc<Self>,
        address: &ObjectAddress,
        message: RpcMessage<Blob>,
        output_gate: Gate,
    ) -> impl Future<Output = Result<RpcMessage<Blob>>> + use<Gate> {
        let mut objects = self.objects.borrow_mut();
        let entry = objects.entry((address.class, address.name.clone()));
        let object = entry.or_insert_with(|| Rc::new(DurableObject::new(address))).clone();
        let (environment, (sender, response)) = (self.clone(), oneshot::channel());
        let method = IncomingCall::parse(&message.text).unwrap().method.to_owned();
        if is_lease_method(&method) {
            self.sample_repetition(&object, &method, &message.text);
        }
        self.clock.spawn(async move {
            if output_gate.await
                && environment.transmit_message(&method, Fault::CallLost).await
                && let Some(message) = objects::deliver_call(&environment, &object, message).await
                && environment.transmit_message(&method, Fault::ResponseLost).await
            {
                drop(sender.send(message));
            }
        });
        response.map(|result| {
            result.map_err(|_| ErrorKind::Rpc.with_message("the connection was lost"))
        })
    }

    /// May deliver a copy of a call, before or after the original, and discard its response. A
    /// repeated return is not recorded as a fault, so the model allows it no effect.
    fn sample_repetition(self: &Rc<Self>, object: &Rc<DurableObject>, method: &str, text: &str) {
        let rates = self.fault_rates.get();
        let is_repeated = if method == ReturnLease::METHOD {
            self.sample_bool(rates.repeated_return)
        } else {
            self.sample_fault(Fault::LeaseRepeated, rates.lease_network)
        };
        if !is_repeated {
            return;
        }
        self.count_event(&format!("{method}: repeated"));
        let max_delay = self.sample_choice(&[MAX_LATENCY, SECOND, MAX_NETWORK_DELAY]);
        let (environment, object) = (self.clone(), object.clone());
        let message = RpcMessage { text: text.into(), body: None };
        self.clock.spawn(async move {
            environment.clock.sleep(environment.sample_range(0..max_delay)).await;
            objects::deliver_call(&environment, &object, message).await;
        });
    }

    /// Returns whether a message arrives. It may outlast its timeout, and be overtaken by others.
    async fn transmit_message(&self, method: &str, loss: Fault) -> bool {
        let rates = self.fault_rates.get();
        let lease_rate = if is_lease_method(method) { rates.lease_network } else { 0.0 };
        let sample_network_fault = |fault| {
            let occurs = self.sample_fault(fault, rates.network.max(lease_rate) / 2.0);
            if occurs && is_lease_method(method) {
                self.count_event(&format!("{method}: {fault:?}"));
            }
            occurs
        };
        let max_delay = if sample_network_fault(Fault::CallDelayed) {
            self.sample_choice(&[SECOND, MAX_NETWORK_DELAY, MAX_NETWORK_DELAY])
        } else if method == ReturnLease::METHOD
            && self.sample_fault(Fault::ReturnDelayed, rates.late_return)
        {
            MAX_RETURN_DELAY
        } else {
            MAX_LATENCY
        };
        self.clock.sleep(self.sample_range(0..max_delay)).await;
        !sample_network_fault(loss)
    }
}

fn is_lease_method(method: &str) -> bool {
    [LeaseRequest::METHOD, ReturnLease::METHOD].contains(&method)
}
