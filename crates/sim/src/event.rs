//! What can be due at a moment of simulated time.

use std::rc::Rc;

use tiphys_coordinator::Name;
use tiphys_coordinator::decide::lifecycle::Action;
use tiphys_model::{RunId, ShardId, Slot};
use tiphys_store::SlotLease;
use tiphys_worker::decide::Request;

use crate::objects::WorkflowWrite;
use crate::pool_pods::ToPoolPod;
use crate::worker::{Callback, Process};
use crate::world::World;

pub enum Event {
    Leader(ToLeader),
    /// For the leader of this term.
    Reconciler(u64, ToReconciler),
    /// A gRPC message arrives for the worker with this name.
    Message(String, ToWorker),
    /// Runs in that process once it is not paused, unless it has crashed.
    InWorker(Process, Callback),
    /// For the executor in the pod with this UID.
    InPoolPod(String, ToPoolPod),
    /// A worker's request or transaction reaches its server, whatever has become of the worker.
    AtServer(Box<dyn FnOnce(&mut World)>),
    /// A request reaches the API server after its sender has given up on it.
    LateRequest(Rc<Request>),
    Fault,
    /// A user resumes the Workflows that are suspended, if `workflows_too`, and the Suspend nodes that wait.
    Resume {
        workflows_too: bool,
    },
    CollectGarbage,
}

pub enum ToReconciler {
    /// An action reaches its server.
    Perform(Name, Action),
    /// With the number of the watch that brings it.
    Watched(u64, WorkflowWrite),
    Alarm,
}

#[derive(Clone)]
pub enum ToLeader {
    Elect,
    Tick,
    ReadMail,
    /// For commands and for lost hints.
    Poll,
    Committed(RunId),
    Heartbeat {
        worker: String,
        given_up: Vec<SlotLease>,
    },
}

#[derive(Clone, Copy)]
pub enum ToWorker {
    SlotAssigned,
    SlotRecalled(SlotLease),
    HasMail(RunId, ShardId, Slot),
}
