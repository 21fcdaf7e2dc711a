//! What becomes of messages, requests and transactions on their way. Once the faults end, all arrive.

use std::time::Duration;

use tiphys_model::Time;

use crate::rng::Rng;

/// Well past the lease, so that a pause or an outage often outlasts it.
pub const LONGEST_FAULT_MS: usize = 25_000;

/// Of a transaction.
#[derive(Clone, Copy)]
pub struct WriteFate {
    pub lands: bool,
    /// Its sender learns whether it has landed.
    pub is_known: bool,
}

/// Of a request to the API server.
pub enum RequestFate {
    Served,
    Throttled,
    /// Only a create can be. Any other request is served, and its reply is lost.
    OverQuota,
    ReplyLost,
    /// It is served this long after its sender has given up on it.
    ServedLate(Duration),
    Lost,
}

pub struct Network {
    rng: Rng,
    faults_end: Time,
}

impl Network {
    pub fn new(rng: Rng, faults_end: Time) -> Self {
        Self { rng, faults_end }
    }

    fn is_faulty(&mut self, now: Time, percent: usize) -> bool {
        now < self.faults_end && self.rng.percent(percent)
    }

    /// Now and then a request is held up for so long that its sender has been replaced.
    pub fn latency(&mut self, now: Time) -> Duration {
        let most = if self.is_faulty(now, 1) { self.rng.pick(&[500, 500, LONGEST_FAULT_MS]) } else { 5 };
        self.rng.millis(most)
    }

    /// The delay of each copy of a gRPC message, which may be lost, repeated or overtaken.
    pub fn deliveries(&mut self, now: Time) -> Vec<Duration> {
        let copies = if self.is_faulty(now, 20) { self.rng.pick(&[0, 2]) } else { 1 };
        (0..copies).map(|_| self.latency(now)).collect()
    }

    /// Whether a leader dies between one of its writes and the next. If so, how soon another is elected.
    pub fn sudden_death(&mut self, now: Time) -> Option<Duration> {
        self.is_faulty(now, 4).then(|| self.rng.millis(2000))
    }

    pub fn fate_of_write(&mut self, now: Time) -> WriteFate {
        let is_known = !self.is_faulty(now, 5);
        WriteFate { lands: is_known || self.rng.percent(50), is_known }
    }

    pub fn fate_of_request(&mut self, now: Time) -> RequestFate {
        if !self.is_faulty(now, 8) {
            return RequestFate::Served;
        }
        match self.rng.below(12) {
            0..3 => RequestFate::Throttled,
            3..5 => RequestFate::OverQuota,
            5..8 => RequestFate::ReplyLost,
            8..10 => RequestFate::ServedLate(self.rng.millis(LONGEST_FAULT_MS)),
            _ => RequestFate::Lost,
        }
    }
}
