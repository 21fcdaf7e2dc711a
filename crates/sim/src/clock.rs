//! Simulated time, which jumps from one timer to the next.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tiphys_model::Time;
use tiphys_worker::decide::Now;

const START: Time = Time(1_800_000_000_000);

/// What is due at the same time comes out in the order in which it went in.
pub struct Timers<T> {
    due: BTreeMap<(Time, u64), T>,
    added: u64,
}

impl<T> Default for Timers<T> {
    fn default() -> Self {
        Self { due: BTreeMap::new(), added: 0 }
    }
}

impl<T> Timers<T> {
    pub fn add(&mut self, time: Time, value: T) {
        self.added += 1;
        self.due.insert((time, self.added), value);
    }

    pub fn next_time(&self) -> Option<Time> {
        self.due.first_key_value().map(|((time, _), _)| *time)
    }

    pub fn pop_due(&mut self, now: Time) -> Option<T> {
        Some(self.due.first_entry().filter(|next| next.key().0 <= now)?.remove())
    }
}

pub struct Clock {
    now: Time,
    /// Stands for [`START`]. Only differences from it are used.
    origin: Instant,
}

impl Clock {
    pub fn new() -> Self {
        Self { now: START, origin: Instant::now() }
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn elapsed(&self) -> Duration {
        self.now.since(START)
    }

    /// The wall clock and the monotonic one, as a worker reads them.
    pub fn read(&self) -> Now {
        Now { time: self.now, instant: self.origin + self.elapsed() }
    }

    pub fn advance_to(&mut self, time: Time) {
        self.now = time;
    }
}
