//! The runtime that a worker is cheapest on.
//!
//! Waking a thread for one answer of the API server costs more than handling that answer. So a worker has
//! one thread for all its I/O, and while its requests queue up, that thread lets a few answers gather before it looks.

use std::cell::Cell;
use std::io;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};

const LONGEST_NAP: Duration = Duration::from_millis(30);
/// Engines take turns on other threads too, and get the stack there that they have on the main one.
const STACK_BYTES: usize = 8 << 20;

thread_local! {
    static NAP: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// For [`run`](crate::run), which also works on any other.
pub fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread()
        .thread_stack_size(STACK_BYTES)
        .on_thread_park(|| std::thread::sleep(NAP.get()))
        .enable_all()
        .build()
}

/// How long the API server has lately taken to answer.
#[derive(Debug, Default)]
pub(crate) struct Latency(Duration);

impl Latency {
    pub fn observe(&mut self, took: Duration) {
        self.0 = (self.0 * 15 + took) / 16;
    }

    /// Sets what this thread sleeps each time that it runs out of work.
    pub fn allow_naps(&self, allowed: bool) {
        NAP.set(if allowed { self.nap() } else { Duration::ZERO });
    }

    /// An answer waits half of it on average, so a sixth of a request's time. None beside a quick server.
    fn nap(&self) -> Duration {
        Some(LONGEST_NAP.min(self.0 / 3)).filter(|nap| nap.as_millis() > 3).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nap_follows_the_latency_within_its_bounds() {
        let mut latency = Latency::default();
        let mut nap_at = |millis| {
            (0..200).for_each(|_| latency.observe(Duration::from_millis(millis)));
            latency.nap().as_millis()
        };
        assert_eq!([35_000, 61, 10].map(&mut nap_at), [30, 20, 0]);
    }
}
