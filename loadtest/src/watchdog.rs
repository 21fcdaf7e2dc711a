//! A memory cap, kept as Kubernetes keeps one: a process above it is killed, and started again.

use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::process::{self, Process};
use crate::runtime::lock;

/// A process may pass the cap by what it allocates in this time.
const PERIOD: Duration = Duration::from_millis(10);
/// Kubernetes waits ten seconds and more, which would only make tests slow.
const RESTART_PAUSE: Duration = Duration::from_millis(500);

/// What befell one server, over all the processes that it has been.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// The kernel's own record of the peak resident size, so no peak between two looks is missed.
    pub peak_bytes: u64,
    /// For passing the cap.
    pub kills: u32,
    /// Ends that nobody asked for.
    pub crashes: u32,
}

#[derive(Debug)]
pub(crate) struct Watchdog {
    cap_bytes: u64,
    record: Mutex<Record>,
    /// The process that was last found dead, and when.
    dead: Mutex<Option<(u32, Instant)>>,
}

impl Watchdog {
    pub fn new(cap_mebibytes: u64) -> Self {
        Self { cap_bytes: cap_mebibytes << 20, record: Mutex::default(), dead: Mutex::default() }
    }

    pub fn record(&self) -> Record {
        *lock(&self.record)
    }

    /// Notes the size of a process. True if it has passed the cap, and the caller must kill it.
    pub fn measure(&self, id: u32) -> bool {
        let peak = process::kibibytes(id, "status", "VmHWM:").unwrap_or(0) << 10;
        let mut record = lock(&self.record);
        record.peak_bytes = record.peak_bytes.max(peak);
        record.kills += u32::from(peak > self.cap_bytes);
        peak > self.cap_bytes
    }

    pub fn note_crash(&self) {
        lock(&self.record).crashes += 1;
    }

    /// One look at a process. One that has been dead for a moment is replaced by that of `start`.
    pub fn check(&self, process: &mut Process, start: impl FnOnce() -> Result<Process>) {
        let mut dead = lock(&self.dead);
        match dead.filter(|(id, _)| *id == process.id()) {
            Some((_, since)) if since.elapsed() < RESTART_PAUSE => return,
            Some(_) => match start() {
                Ok(next) => return *process = next,
                Err(error) => eprintln!("the watchdog cannot start a server again: {error:#}"),
            },
            None if process.exit_status().is_some() => self.note_crash(),
            None if self.measure(process.id()) => process.kill(),
            None => return,
        }
        *dead = Some((process.id(), Instant::now()));
    }
}

/// A thread that calls a function every [`PERIOD`], until this is dropped.
#[derive(Debug)]
pub(crate) struct Ticker(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Ticker {
    pub fn start(mut look: impl FnMut() + Send + 'static) -> Self {
        let (running, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                look();
            }
        });
        Self(Some((running, thread)))
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        if let Some((running, thread)) = self.0.take() {
            drop(running);
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use anyhow::ensure;

    use super::*;
    use crate::process::{Scratch, until_ok};

    #[test]
    fn a_process_above_the_cap_is_killed_once_and_replaced() {
        let scratch = Scratch::on_disk("watchdog").unwrap();
        let shell =
            |script| Process::spawn(Command::new("sh").args(["-c", script]), &scratch.path().join("log"));
        let mut process = shell("text=$(yes | head -c 40000000); while sleep 1; do :; done").unwrap();
        let (first, watchdog) = (process.id(), Watchdog::new(32));
        until_ok(|| {
            watchdog.check(&mut process, || shell("exec sleep 600"));
            ensure!(process.id() != first);
            Ok(())
        })
        .unwrap();
        let Record { peak_bytes, kills, crashes } = watchdog.record();
        assert!(peak_bytes > 32 << 20 && process.exit_status().is_none());
        assert_eq!((kills, crashes), (1, 0));
    }
}
