//! The faults. None of them may change what a workflow comes to.

use std::rc::Rc;
use std::time::Duration;

use tiphys_cluster::{DeletePod, Error};
use tiphys_worker::decide::{Call, Reply, Request};

use crate::sim::Sim;
use crate::worker::Worker;

/// Well past the lease, so that a pause or an outage often outlasts it.
const LONGEST_FAULT_MS: usize = 25_000;

impl Sim {
    fn chance(&mut self, percent: usize) -> bool {
        self.now < self.chaos_until && self.rng.percent(percent)
    }

    pub(crate) fn is_database_down(&self) -> bool {
        self.now < self.database_down_until
    }

    /// Now and then a request is held up for so long that its sender has been replaced.
    pub(crate) fn latency(&mut self) -> Duration {
        let most = if self.chance(1) { self.rng.pick(&[500, 500, LONGEST_FAULT_MS]) } else { 5 };
        self.rng.millis(most)
    }

    /// A gRPC message, which may be lost, repeated or overtaken.
    pub(crate) fn send(&mut self, message: impl Fn(&mut Self) + Clone + 'static) {
        for _ in 0..if self.chance(20) { self.rng.pick(&[0, 2]) } else { 1 } {
            let delay = self.latency();
            self.after(delay, message.clone());
        }
    }

    /// Whether a transaction lands, and whether its sender learns which.
    pub(crate) fn fate_of_write(&mut self) -> (bool, bool) {
        match (self.is_database_down(), self.chance(5)) {
            (true, _) => (false, false),
            (false, true) => (self.rng.percent(50), false),
            (false, false) => (true, true),
        }
    }

    pub(crate) fn serve_unreliably(&mut self, request: &Rc<Request>) -> Reply {
        if !self.chance(8) {
            return self.serve(request);
        }
        match (self.rng.below(4), &request.call) {
            (0, _) | (_, Call::Get) => Err(Error::Unavailable("too many requests".into())),
            (1, Call::Create(..)) => Err(Error::Quota("exceeded quota".into())),
            (lands, _) => {
                if lands == 2 {
                    _ = self.serve(request);
                } else if lands == 3 {
                    // Long after its sender has given up on it, if at all.
                    let (request, delay) = (request.clone(), self.rng.millis(LONGEST_FAULT_MS));
                    if self.rng.percent(70) {
                        self.after(delay, move |sim| _ = sim.serve(&request));
                    }
                }
                Err(Error::InDoubt("timed out".into()))
            }
        }
    }

    pub(crate) fn wreak_havoc(&mut self) {
        if self.now >= self.chaos_until {
            return;
        }
        let (worker, length) = (self.rng.below(self.workers.len()), self.rng.millis(LONGEST_FAULT_MS));
        let (life, until) = (self.workers[worker].life, self.now + length);
        match self.rng.below(9) {
            0 => self.crash_worker(worker),
            1 | 2 => self.workers[worker].paused_until = until,
            3 => self.workers[worker].cut_off_until = until,
            4 => self.workers[worker].stale_until = until,
            5 => self.on_worker(worker, life, Duration::ZERO, Self::relist),
            6 => self.stop_database(length),
            7 => {
                self.leader = None;
                self.after(length, Self::elect_leader);
            }
            // Someone deletes the pods that have not been started.
            _ => {
                let gated =
                    self.kube.pods.values().filter(|pod| pod.view.gated).map(|pod| pod.view.name.clone());
                gated
                    .collect::<Vec<_>>()
                    .iter()
                    .for_each(|name| self.delete_pod(name, &DeletePod::default()));
            }
        }
        let calm = self.rng.pick(&[200, 2000, 20_000]);
        let pause = self.rng.millis(calm);
        self.after(pause, Self::wreak_havoc);
    }

    pub fn stop_database(&mut self, length: Duration) {
        self.database_down_until = self.now + length;
    }

    /// Kills a worker, and starts a new one in its place.
    pub fn crash_worker(&mut self, worker: usize) {
        let life = self.workers[worker].life + 1;
        self.workers[worker] = Worker::new(worker, life, self.clock());
        self.on_worker(worker, life, Duration::ZERO, Self::worker_tick);
    }
}
