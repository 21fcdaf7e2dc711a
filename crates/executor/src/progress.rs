//! Self-reported progress: from the last line of a file to the API. It is a courtesy, so it fails no step.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use tiphys_model::exec;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::link::Api;
use crate::pod::{self, Pod};

pub const FILE: &str = "progress";

/// Each report is a write to the API server, from what may be thousands of pods. The first comes sooner.
const FIRST_REPORT: Duration = Duration::from_secs(3);
const INTERVAL: Duration = Duration::from_secs(30);

pub struct Reporter {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Reporter {
    pub fn start(pod: &Pod) -> Result<Self> {
        let file = pod.dir.join(FILE);
        pod::write(&file, b"", 0o666)?;
        let (stop, stopped) = oneshot::channel();
        Ok(Self { stop, task: tokio::spawn(report(pod.api.clone(), file, stopped)) })
    }

    /// Reports once more, if there is news.
    pub async fn finish(self) {
        drop(self.stop);
        _ = self.task.await;
    }
}

async fn report(api: Option<Api>, file: PathBuf, mut stopped: oneshot::Receiver<()>) {
    let Some(api) = api else {
        return eprintln!("tiphys: progress is not reported, {}", pod::NO_API);
    };
    let (mut reported, mut pause, mut is_last) = (None, FIRST_REPORT, false);
    while !is_last {
        is_last = tokio::time::timeout(pause, &mut stopped).await.is_ok();
        if let Some(progress) = latest(&file).filter(|progress| reported != Some(*progress)) {
            match api.report_progress(progress).await {
                Ok(()) => reported = Some(progress),
                Err(error) => eprintln!("tiphys: reporting progress: {error:#}"),
            }
            pause = INTERVAL;
        }
    }
}

fn latest(file: &Path) -> Option<(u32, u32)> {
    let mut file = File::open(file).ok()?;
    file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(64))).ok()?;
    let mut tail = String::new();
    file.take(128).read_to_string(&mut tail).ok()?;
    exec::parse_progress(tail.trim().lines().last()?)
}
