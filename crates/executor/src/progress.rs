//! Self-reported progress: from the last line of a file to the pod's annotation, which its worker watches.
//!
//! It needs the right to patch the pod. Progress is a courtesy, so trouble is logged once and ends it.

use std::env;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;
use tiphys_model::labels;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::pod;
use crate::resource::client::{Cluster, MERGE_PATCH};

pub const FILE: &str = "progress";

/// Each report is a write to the API server, from what may be thousands of pods. The first comes sooner.
const FIRST_REPORT: Duration = Duration::from_secs(3);
const INTERVAL: Duration = Duration::from_secs(30);
const LAST_REPORT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Reporter {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Reporter {
    pub fn start(dir: &Path) -> Result<Self> {
        let file = dir.join(FILE);
        pod::write(&file, b"", 0o666)?;
        let (stop, stopped) = oneshot::channel();
        let task = tokio::spawn(async move {
            if let Err(error) = report(file, stopped).await {
                eprintln!("tiphys: progress is not reported: {error:#}");
            }
        });
        Ok(Self { stop, task })
    }

    pub async fn finish(self) {
        drop(self.stop);
        _ = tokio::time::timeout(LAST_REPORT_TIMEOUT, self.task).await;
    }
}

async fn report(file: PathBuf, mut stopped: oneshot::Receiver<()>) -> Result<()> {
    let mut reported = None;
    let mut pause = FIRST_REPORT;
    loop {
        let is_last = tokio::time::timeout(pause, &mut stopped).await.is_ok();
        if let Some(progress) = latest(&file).filter(|progress| reported.as_ref() != Some(progress)) {
            let cluster = Cluster::connect().await?;
            let name = env::var("ARGO_POD_NAME").context("ARGO_POD_NAME")?;
            let path = format!("/api/v1/namespaces/{}/pods/{name}", cluster.namespace());
            let patch = json!({"metadata": {"annotations": {labels::PROGRESS: progress}}});
            cluster.send("PATCH", &path, Some((MERGE_PATCH, &patch))).await?;
            reported = Some(progress);
            pause = INTERVAL;
        }
        if is_last {
            return Ok(());
        }
    }
}

fn latest(file: &Path) -> Option<String> {
    let mut file = File::open(file).ok()?;
    file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(64))).ok()?;
    let mut tail = String::new();
    file.take(128).read_to_string(&mut tail).ok()?;
    let (done, total) = tail.trim().lines().last()?.split_once('/')?;
    let (done, total): (u32, u32) = (done.parse().ok()?, total.parse().ok()?);
    (done <= total && total > 0).then(|| format!("{done}/{total}"))
}
