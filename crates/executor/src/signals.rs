//! Signals. Process 1 ignores whatever it has no handler for, so even dying must be arranged.

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};

use crate::pod::Exit;

const HEARD: [Signal; 7] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGWINCH,
];

pub struct Signals {
    received: mpsc::Receiver<Signal>,
    /// One of those received asks the container to end.
    pub stopping: bool,
    /// Whether SIGTERM has come, even while nobody asks for the next signal.
    pub terminated: watch::Receiver<bool>,
}

impl Signals {
    pub fn listen() -> Result<Self> {
        let (sender, received) = mpsc::channel(HEARD.len());
        let (terminate, terminated) = watch::channel(false);
        for kind in HEARD {
            let mut stream = signal(SignalKind::from_raw(kind as i32)).context("listening for signals")?;
            let (sender, terminate) = (sender.clone(), terminate.clone());
            tokio::spawn(async move {
                while stream.recv().await.is_some() {
                    if kind == Signal::SIGTERM {
                        terminate.send_replace(true);
                    }
                    _ = sender.send(kind).await;
                }
            });
        }
        Ok(Self { received, stopping: false, terminated })
    }

    pub async fn next(&mut self) -> Signal {
        let Some(signal) = self.received.recv().await else { return std::future::pending().await };
        self.stopping |= matches!(signal, Signal::SIGINT | Signal::SIGQUIT | Signal::SIGTERM);
        signal
    }

    /// Gives up on `work` if the container is asked to end, as a program without handlers would.
    pub async fn unless_stopped<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Exit> {
        let mut work = Box::pin(work);
        loop {
            tokio::select! {
                done = &mut work => return Ok(done),
                signal = self.next() => if self.stopping {
                    return Err(Exit { code: exit_code(signal), report: None });
                },
            }
        }
    }
}

/// What a shell reports for a process that this signal ended.
pub fn exit_code(signal: Signal) -> u8 {
    128 + signal as u8
}
