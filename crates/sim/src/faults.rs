//! The faults that strike processes, and when. Those of single messages are the network's.
//!
//! None of them may change what a workflow comes to.

use std::time::Duration;

use tiphys_model::Time;

use crate::network::LONGEST_FAULT_MS;
use crate::rng::Rng;

pub enum Fault {
    Worker(usize, WorkerFault),
    StopDatabase(Duration),
    /// The next is elected this much later.
    KillLeader(Duration),
    DelayWorkflowWatch(Duration),
    ExpireWorkflowWatch,
    /// Someone deletes the pods that have not been started.
    DeleteGatedPods,
}

#[derive(Clone, Copy)]
pub enum WorkerFault {
    Crash,
    Pause(Duration),
    /// From the coordinator.
    CutOff(Duration),
    StallWatch(Duration),
    ExpireWatch,
}

pub struct Faults {
    rng: Rng,
    end: Time,
    workers: usize,
}

impl Faults {
    pub fn new(rng: Rng, end: Time, workers: usize) -> Self {
        Self { rng, end, workers }
    }

    /// No fault begins after this.
    pub fn end(&self) -> Time {
        self.end
    }

    pub fn first_delay(&mut self) -> Duration {
        self.rng.millis(1000)
    }

    /// A fault, and the time until the next.
    pub fn deal(&mut self, now: Time) -> Option<(Fault, Duration)> {
        if now >= self.end {
            return None;
        }
        let (worker, length) = (self.rng.below(self.workers), self.rng.millis(LONGEST_FAULT_MS));
        let fault = match self.rng.below(11) {
            0 => Fault::Worker(worker, WorkerFault::Crash),
            1 | 2 => Fault::Worker(worker, WorkerFault::Pause(length)),
            3 => Fault::Worker(worker, WorkerFault::CutOff(length)),
            4 => Fault::Worker(worker, WorkerFault::StallWatch(length)),
            5 => Fault::Worker(worker, WorkerFault::ExpireWatch),
            6 => Fault::StopDatabase(length),
            7 => Fault::KillLeader(length),
            8 => Fault::DelayWorkflowWatch(length),
            9 => Fault::ExpireWorkflowWatch,
            _ => Fault::DeleteGatedPods,
        };
        let most = self.rng.pick(&[200, 2000, 20_000]);
        Some((fault, self.rng.millis(most)))
    }
}
