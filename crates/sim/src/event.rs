//! What can be due at a moment of simulated time.

use std::rc::Rc;

use tiphys_model::{RunId, ShardId, Slot};
use tiphys_store::SlotLease;
use tiphys_worker::decide::Request;

use crate::worker::{Callback, Process};
use crate::world::World;

pub enum Event {
    Leader(ToLeader),
    /// A gRPC message arrives for the worker with this name.
    Message(String, ToWorker),
    /// Runs in that process once it is not paused, unless it has crashed.
    InWorker(Process, Callback),
    /// A worker's request or transaction reaches its server, whatever has become of the worker.
    AtServer(Box<dyn FnOnce(&mut World)>),
    /// A request reaches the API server after its sender has given up on it.
    LateRequest(Rc<Request>),
    Fault,
    /// A user resumes the Suspend nodes that wait for one.
    Resume,
}

#[derive(Clone)]
pub enum ToLeader {
    Elect,
    Tick,
    ReadMail,
    Heartbeat { worker: String, given_up: Vec<SlotLease> },
}

#[derive(Clone, Copy)]
pub enum ToWorker {
    SlotAssigned,
    SlotRecalled(SlotLease),
    HasMail(RunId, ShardId, Slot),
}
