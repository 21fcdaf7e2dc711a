//! How credentials reach the executor in `main`, and stay from the command beside it.
//!
//! The init container's variables are the executor's own: the Secrets, and whatever identity a webhook has
//! injected. It leaves them in a file in memory. The executor in `main` closes itself to inspection, and
//! takes the file away, before any of the user's code runs.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tiphys_artifacts::{Environment, Secrets};
use tiphys_model::exec;

use crate::command::{self, Copies};
use crate::pod::{self, Exit};
use crate::signals::Signals;

/// The mode that is `run`, in the child of process 1.
pub const CHILD: &str = "run-as-child";
const FILE: &str = "credentials.json";
const POLL: Duration = Duration::from_millis(10);

#[derive(Serialize, Deserialize)]
pub struct Credentials {
    pub secrets: Secrets,
    pub environment: Arc<Environment>,
}

pub fn is_mounted() -> bool {
    pod::local_dir().is_none() && Path::new(exec::HANDOVER_DIR).is_dir()
}

/// A folder of our own: the volume's is sticky, so another user could not remove a file from it.
fn folder() -> PathBuf {
    pod::local_dir().unwrap_or_else(|| exec::HANDOVER_DIR.into()).join("handover")
}

impl Credentials {
    pub fn of_process() -> Self {
        let variables =
            env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Self { secrets: Secrets::among(variables), environment: Arc::new(Environment::of_process()) }
    }

    pub fn leave(&self) -> Result<()> {
        // The init container and `main` may run as different users. Local processes share one.
        let mode = match pod::local_dir() {
            Some(_) => 0o700,
            None if is_mounted() => 0o777,
            None => return Ok(()),
        };
        let folder = folder();
        let made = fs::create_dir_all(&folder)
            .and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(mode)));
        made.with_context(|| format!("making {}", folder.display()))?;
        pod::write(&folder.join(FILE), &serde_json::to_vec(self)?, 0o644)
    }

    /// The pods of a run that 0.1.0 admitted have their Secrets in the variables of `main`.
    pub fn take() -> Result<Self> {
        let (own, file) = (Self::of_process(), folder().join(FILE));
        if file.exists() || !own.secrets.is_empty() {
            // Without CAP_SYS_PTRACE, not even root can then read our memory or our variables.
            nix::sys::prctl::set_dumpable(false).context("hiding the executor's memory")?;
        }
        let left: Self = match fs::read(&file).and_then(|json| fs::remove_file(&file).map(|()| json)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(own),
            json => serde_json::from_slice(&json.with_context(|| format!("taking {}", file.display()))?)
                .ok()
                .with_context(|| format!("{} is damaged", file.display()))?,
        };
        Ok(Self { secrets: left.secrets.or(own.secrets), environment: left.environment })
    }
}

/// Process 1 must stay open to inspection, since programs log to `/proc/1/fd/1`. So it holds nothing, and
/// its child does the work.
pub async fn run_as_child(words: &[OsString], signals: &mut Signals) -> Result<Exit> {
    let mut child = Command::new(exec::PROGRAM);
    child.args([CHILD, exec::MAIN_CONTAINER, "--"]).args(words);
    let finished = command::supervise(child, &Copies::default(), false, signals).await?;
    Ok(Exit { code: finished.context("starting the executor's child")?.code, report: None })
}

/// Becomes a probe's or a hook's command, once the credentials have been taken.
pub fn exec_after(program: &OsStr, args: &[OsString]) -> ExitCode {
    while folder().join(FILE).exists() {
        thread::sleep(POLL);
    }
    let (code, message) = command::not_started(program, &Command::new(program).args(args).exec());
    eprintln!("tiphys: {message}");
    code.into()
}
