//! The real executor of a pool's pod, as a process on this machine. Its items' commands are this machine's too.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::process::{Process, Scratch, Signal, tail};

const POLL: Duration = Duration::from_millis(20);

/// Killed when dropped.
pub(super) struct Executor {
    main: Process,
    scratch: Scratch,
}

impl Executor {
    /// Runs the pod's init container to its end, and starts `main`.
    pub async fn start(tiphys: &Path, pod: &Value) -> Result<Self> {
        let scratch = Scratch::on_disk("pod")?;
        let log = scratch.path().join("log");
        let spawn = |container: &Value| Process::spawn(&mut command(tiphys, container, scratch.path()), &log);
        let code = exit_code(&mut spawn(&pod["spec"]["initContainers"][0])?).await;
        ensure!(code == 0, "its init container exited {code}: {}", tail(&log, 5));
        Ok(Self { main: spawn(&pod["spec"]["containers"][0])?, scratch })
    }

    pub fn signal(&mut self, signal: Signal) {
        self.main.signal(signal);
    }

    pub async fn exit_code(&mut self) -> i32 {
        exit_code(&mut self.main).await
    }

    pub fn message(&self) -> Result<String> {
        fs::read_to_string(self.scratch.path().join("message")).context("reading its termination message")
    }
}

fn command(tiphys: &Path, container: &Value, folder: &Path) -> Command {
    let list = |field: &str| container[field].as_array().into_iter().flatten();
    let mut command = Command::new(tiphys);
    command.arg("executor").args(list("command").chain(list("args")).skip(1).filter_map(Value::as_str));
    command.current_dir(folder).env_clear().env("PATH", "/usr/bin:/bin");
    command
        .envs(list("env").filter_map(|variable| variable["name"].as_str().zip(variable["value"].as_str())));
    command.env("TIPHYS_POD_DIR", folder.join("pod")).env("TIPHYS_TERMINATION_LOG", folder.join("message"));
    command
}

async fn exit_code(process: &mut Process) -> i32 {
    loop {
        match process.exit_status() {
            Some(status) => return status.code().unwrap_or(128 + status.signal().unwrap_or_default()),
            None => tokio::time::sleep(POLL).await,
        }
    }
}
