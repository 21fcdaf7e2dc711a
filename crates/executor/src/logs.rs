//! `archiveLogs`. The report lists the log only when all of it is stored.

use std::fs::{self, File};
use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result};
use tiphys_artifacts::Access;
use tiphys_model::Artifact;
use tokio::sync::{oneshot, watch};

use crate::pod::{self, Pod};
use crate::{artifacts, outage};

pub const FILE: &str = "main.log";

/// Returns the artifact, if the task asks for one.
pub async fn archive(pod: &Pod) -> Result<Option<Artifact>> {
    upload(pod, &pod.access()).await
}

async fn upload(pod: &Pod, access: &Access) -> Result<Option<Artifact>> {
    let Some(logs) = &pod.task.logs else { return Ok(None) };
    artifacts::upload(pod, logs, &pod.dir.join(FILE), access).await.context("archiving the logs")?;
    Ok(Some(logs.clone()))
}

/// Awaits the command. On SIGTERM it stores the log so far, since the SIGKILL for a command that ignores
/// that ends us too. That upload is over when this returns, so it cannot overtake the last one.
pub async fn keeping_on_sigterm<T>(
    pod: &Pod,
    mut terminated: watch::Receiver<bool>,
    command: impl Future<Output = T>,
) -> T {
    let (running, ended) = oneshot::channel::<()>();
    let command = async {
        let _running = running;
        command.await
    };
    let keep = async {
        tokio::select! {
            biased;
            _ = ended => return,
            _ = terminated.wait_for(|terminated| *terminated) => {}
        }
        let access = Access { patience: Arc::new(outage::LIMIT_WHEN_TERMINATED), ..pod.access() };
        if let Err(error) = upload(pod, &access).await {
            eprintln!("tiphys: {}", pod::describe(&error));
        }
    };
    tokio::join!(command, keep).0
}

/// The log of a step that the executor performs itself.
pub struct StepLog(Option<File>);

impl StepLog {
    pub fn create(pod: &Pod) -> Result<Self> {
        let create = |_| fs::create_dir_all(&pod.dir).and_then(|()| File::create(pod.dir.join(FILE)));
        Ok(Self(pod.task.logs.as_ref().map(create).transpose().context("making the step's log")?))
    }

    pub fn line(&self, line: &str) {
        println!("{line}");
        _ = self.0.as_ref().map(|mut file| writeln!(file, "{line}"));
    }
}
