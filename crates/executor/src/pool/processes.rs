//! The items' processes. Each item has a process group, and nothing that it started outlives it.

use std::cell::RefCell;
use std::collections::HashSet;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpgid, getpgrp};
use tokio::sync::watch;

use super::output::Output;
use crate::command::Finished;

/// A process that is stuck in the kernel does not hold up the pod for longer than this many milliseconds.
const SWEEPS: usize = 1000;

pub struct Processes {
    /// From SIGTERM to SIGKILL.
    grace: Duration,
    /// The commands that run, each the leader of its group.
    leaders: RefCell<HashSet<Pid>>,
}

impl Processes {
    pub fn new(grace: Duration) -> Result<Self> {
        nix::sys::prctl::set_child_subreaper(true).context("adopting the items' orphans")?;
        Ok(Self { grace, leaders: RefCell::default() })
    }

    /// Runs the command to its end, which `stop` hastens. The inner error is the reason that it could not start.
    pub async fn run(
        &self,
        command: Command,
        output: &Output,
        mut stop: watch::Receiver<bool>,
    ) -> Result<io::Result<Finished>> {
        let mut command = tokio::process::Command::from(command);
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = match command.spawn() {
            Ok(child) => child,
            Err(error) => return Ok(Err(error)),
        };
        let started = child.id().zip(child.stdout.take().zip(child.stderr.take()));
        let (pid, (stdout, stderr)) = started.expect("it has just been started, with pipes");
        let pid = Pid::from_raw(pid.cast_signed());
        self.leaders.borrow_mut().insert(pid);

        let (ended, has_ended) = watch::channel(false);
        let enforce = async {
            _ = stop.wait_for(|asked| *asked).await;
            _ = killpg(pid, Signal::SIGTERM);
            tokio::time::sleep(self.grace).await;
            _ = killpg(pid, Signal::SIGKILL);
            std::future::pending().await
        };
        let wait = async {
            let status = tokio::select! {
                status = child.wait() => status,
                never = enforce => never,
            };
            ended.send_replace(true);
            status
        };
        let (status, copied) = tokio::join!(wait, output.follow(stdout, stderr, has_ended));
        _ = killpg(pid, Signal::SIGKILL);
        self.leaders.borrow_mut().remove(&pid);
        self.end_orphans().await;

        let status = status.context("waiting for the command")?;
        let code = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(-1) as u8;
        Ok(Ok(Finished { code, copied }))
    }

    pub fn signal_all(&self, signal: Signal) {
        self.leaders.borrow().iter().for_each(|leader| _ = killpg(*leader, signal));
    }

    /// Waits for those that have ended, and gives the others.
    pub fn reap_orphans(&self) -> Vec<Pid> {
        let children = fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
        let children = children.split_whitespace().filter_map(|pid| pid.parse().ok()).map(Pid::from_raw);
        // Those in our own group fetch artifacts.
        let is_orphan =
            |pid: &Pid| !self.leaders.borrow().contains(pid) && getpgid(Some(*pid)) != Ok(getpgrp());
        let lives = |pid: &Pid| waitpid(*pid, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive);
        children.filter(is_orphan).filter(lives).collect()
    }

    /// A daemon leaves its item's group, so it can be told from a neighbour's only when no item runs.
    async fn end_orphans(&self) {
        for _ in 0..SWEEPS {
            let orphans = if self.leaders.borrow().is_empty() { self.reap_orphans() } else { Vec::new() };
            if orphans.is_empty() {
                return;
            }
            orphans.into_iter().for_each(|pid| _ = kill(pid, Signal::SIGKILL));
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}
