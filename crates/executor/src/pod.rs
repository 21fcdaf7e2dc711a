//! The executor's surroundings: its directory, its task, its secrets, and the way its report leaves.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result, anyhow};
use serde_json::Value;
use tiphys_artifacts::{Access, Identity};
use tiphys_model::exec::{self, Link, Report, Task};
use tokio::sync::watch;

use crate::handover::Credentials;
use crate::link::Api;
use crate::outage::Outages;

const LINK_FILE: &str = "link.json";
const SCRIPT_FILE: &str = "script";
/// A message and an error of this size fit together in the smallest share that a usual pod gets.
pub const MAX_NOTE_BYTES: usize = 700;
/// For a server that has taken a request and says nothing. It is time for a part on a slow link.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(300);
pub const NO_API: &str = "and the coordinator has no address for pods to reach its API";

pub struct Pod {
    pub dir: PathBuf,
    /// It runs as plain processes, so nothing is mounted.
    pub is_local: bool,
    pub task: Task,
    pub api: Option<Api>,
    pub credentials: Arc<Credentials>,
    pub outages: Arc<Outages>,
}

/// How the container ends.
#[derive(Default)]
pub struct Exit {
    pub code: u8,
    pub report: Option<Report>,
}

impl Pod {
    pub async fn load(credentials: Credentials, terminated: watch::Receiver<bool>) -> Result<Self> {
        let local_dir = local_dir().map(std::path::absolute).transpose()?;
        let is_local = local_dir.is_some();
        let dir = local_dir.unwrap_or_else(|| exec::DIR.into());
        let link = given(exec::LINK_VAR, &dir.join(LINK_FILE))?;
        let link: Option<Link> =
            link.map(|json| serde_json::from_slice(&json)).transpose().context(exec::LINK_VAR)?;
        let api = link.map(|link| Api { link, environment: credentials.environment.clone() });
        let task = match (given(exec::TASK_VAR, &dir.join(exec::TASK_FILE))?, &api) {
            (Some(task), _) => task,
            (None, Some(api)) => api.download().await.context("downloading the step's inputs")?,
            (None, None) => return Err(anyhow!("the step's inputs are too large for its pod, {NO_API}")),
        };
        let task: Task = serde_json::from_slice(&task).context("reading the task")?;
        let outages = Arc::new(Outages::new(task.has_deadline, terminated, api.clone()));
        Ok(Self { dir, is_local, task, api, credentials: credentials.into(), outages })
    }

    /// The value that a selector of a Secret's key names. `None` if there is no selector.
    pub fn secret(&self, selector: &Value) -> Result<Option<&str>> {
        self.credentials.secrets.get(selector).map_err(anyhow::Error::msg)
    }

    /// A pod's identity is the workflow's own.
    pub fn access(&self) -> Access {
        Access {
            identity: Identity::Anywhere,
            environment: self.credentials.environment.clone(),
            folder: env::var_os(exec::ARTIFACT_DIR_VAR).map(PathBuf::from),
            patience: self.outages.clone(),
            timeout: ANSWER_TIMEOUT,
        }
    }

    /// Leaves what the pod's other containers need. They may run as other users.
    pub fn install(&self) -> Result<()> {
        fs::create_dir_all(&self.dir).with_context(|| format!("making {}", self.dir.display()))?;
        if !self.is_local {
            fs::copy("/proc/self/exe", exec::PROGRAM).context("copying the executor into the pod")?;
            fs::set_permissions(exec::PROGRAM, Permissions::from_mode(0o755))?;
        }
        write(&self.dir.join(exec::TASK_FILE), &serde_json::to_vec(&self.task)?, 0o644)?;
        if let Some(Api { link, .. }) = &self.api {
            write(&self.dir.join(LINK_FILE), &serde_json::to_vec(link)?, 0o644)?;
        }
        if self.task.script.is_none() {
            return Ok(());
        }
        let staging = self.dir.join(exec::STAGING);
        fs::create_dir_all(&staging).with_context(|| format!("making {}", staging.display()))?;
        // As Argo's volume, it is for any user to write in. One that the kubelet has made is so already.
        _ = fs::set_permissions(&staging, Permissions::from_mode(0o777));
        self.write_script()
    }

    pub fn write_script(&self) -> Result<()> {
        let Some(script) = &self.task.script else { return Ok(()) };
        let path = self.dir.join(exec::STAGING).join(SCRIPT_FILE);
        // In a pool there is one already, perhaps another user's.
        _ = fs::remove_file(&path);
        write(&path, script.as_bytes(), 0o755)
    }

    /// An empty file in the pod's directory, if it is `wanted`.
    pub fn create(&self, name: &str, wanted: bool) -> Result<Option<File>> {
        let create = || File::create(self.dir.join(name));
        wanted.then(create).transpose().with_context(|| format!("making {}", self.dir.join(name).display()))
    }

    /// At Argo's path, if it is mounted there.
    pub fn script(&self) -> PathBuf {
        let [own, argos] =
            [self.dir.join(exec::STAGING), exec::STAGING_DIR.into()].map(|dir| dir.join(SCRIPT_FILE));
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        if identity(&own).is_some_and(|own| Some(own) == identity(&argos)) { argos } else { own }
    }

    pub fn message_limit(&self) -> usize {
        let limit = env::var(exec::MESSAGE_LIMIT_VAR).ok().and_then(|limit| limit.parse().ok());
        limit.unwrap_or(self.task.message_limit)
    }

    /// Uploads a report that is longer than `limit`, and leaves a pointer in its place.
    pub async fn deliver(&self, mut outcome: Exit, limit: usize) -> Exit {
        let Some(report) = &mut outcome.report else { return outcome };
        clip_notes(report, MAX_NOTE_BYTES);
        if report.to_message().len() <= limit {
            return outcome;
        }

        if !report.outputs.is_empty() || report.exchange.is_some() {
            let uploaded = self.upload(report).await;
            let (message, error) = (report.message.take(), report.error.take());
            let Report { command_succeeded, interrupted, .. } = *report;
            *report = Report { message, error, command_succeeded, interrupted, ..Report::default() };
            report.uploaded = uploaded.is_ok();
            if let Err(error) = uploaded {
                outcome.add_error(&error);
            }
        }
        let mut room = MAX_NOTE_BYTES;
        while let Some(report) =
            outcome.report.as_mut().filter(|report| room > 0 && report.to_message().len() > limit)
        {
            room /= 2;
            clip_notes(report, room);
        }
        outcome
    }

    async fn upload(&self, report: &Report) -> Result<()> {
        let parcel = serde_json::to_vec(report)?;
        let size = parcel.len();
        let limit = exec::MAX_PARCEL_BYTES >> 20;
        anyhow::ensure!(
            size <= exec::MAX_PARCEL_BYTES,
            "the step's outputs take more than {limit} MiB as JSON"
        );
        let too_large =
            || format!("the step's outputs ({size} bytes) are too large for a termination message, {NO_API}");
        let api = self.api.as_ref().with_context(too_large)?;
        api.upload(parcel.into()).await.context("uploading the step's outputs")
    }
}

impl Exit {
    pub fn success(report: Report) -> Self {
        Self { code: 0, report: Some(report) }
    }

    pub fn error(error: &anyhow::Error) -> Self {
        let report = Report { error: Some(describe(error)), ..Report::default() };
        Self { code: exec::EXECUTOR_ERROR, report: Some(report) }
    }

    /// Records trouble that came after the command. A command that failed keeps its exit code.
    pub fn add_error(&mut self, error: &anyhow::Error) {
        let report = self.report.get_or_insert_default();
        report.error.get_or_insert_with(|| describe(error));
        if self.code == 0 {
            report.command_succeeded = true;
            self.code = exec::EXECUTOR_ERROR;
        }
    }

    /// Writes the termination message.
    pub fn conclude(self) -> ExitCode {
        // A failure with nothing to add leaves the file empty, so that `FallbackToLogsOnError` works.
        let Some(mut report) = self.report.filter(|report| self.code == 0 || *report != Report::default())
        else {
            return self.code.into();
        };
        if let Some(error) = &report.error {
            eprintln!("tiphys: {error}");
        }
        clip_notes(&mut report, MAX_NOTE_BYTES);
        let log = termination_log();
        match fs::write(&log, report.to_message()) {
            Ok(()) => self.code.into(),
            Err(error) => {
                eprintln!("tiphys: writing {}: {error}", log.display());
                let lost = self.code == 0 && report != Report::default();
                if lost { exec::EXECUTOR_ERROR } else { self.code }.into()
            }
        }
    }
}

/// An error and its causes, less those that it already quotes.
pub fn describe(error: &anyhow::Error) -> String {
    let causes = error.chain().skip(1).map(ToString::to_string);
    causes.fold(
        error.to_string(),
        |text, cause| if text.contains(&cause) { text } else { format!("{text}: {cause}") },
    )
}

pub fn termination_log() -> PathBuf {
    env::var_os(exec::TERMINATION_LOG_VAR).map_or_else(|| "/dev/termination-log".into(), PathBuf::from)
}

/// The pod's directory, if it runs as plain processes.
pub fn local_dir() -> Option<PathBuf> {
    env::var_os(exec::DIR_VAR).map(PathBuf::from)
}

/// Text that is present and not empty.
pub fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

pub fn write(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    let written =
        fs::write(path, bytes).and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)));
    written.with_context(|| format!("writing {}", path.display()))
}

fn given(variable: &str, file: &Path) -> Result<Option<Vec<u8>>> {
    match env::var(variable).map(String::into_bytes).or_else(|_| fs::read(file)) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("reading {}", file.display())),
    }
}

pub fn clip_notes(report: &mut Report, room: usize) {
    for note in
        [&mut report.message, &mut report.error].into_iter().flatten().filter(|note| note.len() > room)
    {
        note.truncate(note.floor_char_boundary(room.saturating_sub('…'.len_utf8())));
        note.push('…');
    }
}
