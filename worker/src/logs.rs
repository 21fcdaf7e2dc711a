//! Copies the logs that no executor lived to archive, from the kubelet to where they outlast their pod.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use tiphys_cluster::{Error, LogOptions, Pods};
use tiphys_engine::Program;
use tiphys_model::pod::PodRef;
use tiphys_model::{Answer, OwedLog};
use tiphys_store::Store;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

/// A kubelet rotates a log at 10 MiB by default, and serves only the newest file.
const MAX_BYTES: usize = 16 << 20;
/// Each may hold that much.
const AT_ONCE: usize = 8;
/// For one read of a log, or one write to a repository.
const TRY_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a kubelet is asked, and how long a run's logs pass by a repository that has failed.
const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_secs(2);
/// What a kubelet gives as the log itself, with status 200, when the container has been removed.
const REMOVED: &[u8] = b"unable to retrieve container logs for ";

pub struct LogKeeper {
    store: Store,
    pods: Arc<dyn Pods>,
    turns: Semaphore,
}

enum Setback {
    /// The database or the API server is down, which is waited out.
    Outage,
    /// The kubelet may yet answer.
    Unanswered(String),
    Lost(String),
}

impl LogKeeper {
    pub fn new(store: Store, pods: Arc<dyn Pods>) -> Self {
        Self { store, pods, turns: Semaphore::new(AT_ONCE) }
    }

    pub async fn keep(&self, program: &Program, pod: &PodRef, logs: &[OwedLog]) -> Answer {
        let mut trouble = None;
        for log in logs {
            trouble = self.keep_one(program, pod, log).await.err().or(trouble);
        }
        Answer::LogsKept { archived: Vec::new(), trouble }
    }

    async fn keep_one(&self, program: &Program, pod: &PodRef, log: &OwedLog) -> Result<(), String> {
        let mut unanswered_since = None;
        loop {
            match self.try_keep(program, pod, log).await {
                Ok(()) => return Ok(()),
                Err(Setback::Lost(cause)) => return Err(cause),
                Err(Setback::Unanswered(cause)) => {
                    if unanswered_since.get_or_insert_with(Instant::now).elapsed() >= PATIENCE {
                        return Err(cause);
                    }
                }
                Err(Setback::Outage) => unanswered_since = None,
            }
            sleep(PAUSE).await;
        }
    }

    async fn try_keep(&self, program: &Program, pod: &PodRef, log: &OwedLog) -> Result<(), Setback> {
        let _turn = self.turns.acquire().await;
        let text = self.read(program.namespace(), pod, &log.container).await?;
        match self.store.put_log(program.run, &pod.uid, &log.container, &text).await {
            Ok(()) => Ok(()),
            Err(tiphys_store::Error::Data(cause)) => Err(Setback::Lost(cause)),
            Err(_) => Err(Setback::Outage),
        }
    }

    async fn read(&self, namespace: &str, pod: &PodRef, container: &str) -> Result<Vec<u8>, Setback> {
        // A log is asked for by name alone, and a kubelet removes those of a deleted pod.
        match self.pods.get(namespace, &pod.name).await {
            Ok(present) if present.uid == pod.uid && present.deletion.is_none() => {}
            Err(error) if error.is_transient() => return Err(Setback::Outage),
            _ => return Err(Setback::Lost("the pod was deleted first".into())),
        }
        let read = async {
            let options = LogOptions { container: Some(container.into()), ..LogOptions::default() };
            let (mut chunks, mut end) =
                (self.pods.logs(namespace, &pod.name, options).await?, VecDeque::new());
            while let Some(chunk) = chunks.try_next().await? {
                end.extend(&chunk);
                end.drain(..end.len().saturating_sub(MAX_BYTES));
            }
            Ok::<_, Error>(Vec::from(end))
        };
        match timeout(TRY_TIMEOUT, read).await {
            Ok(Ok(text)) if text.starts_with(REMOVED) => {
                Err(Setback::Lost("its node no longer has it".into()))
            }
            Ok(Ok(text)) => Ok(text),
            Ok(Err(error)) if error.is_transient() => Err(Setback::Unanswered(error.to_string())),
            Ok(Err(error)) => Err(Setback::Lost(error.to_string())),
            Err(_) => Err(Setback::Unanswered("its node does not answer".into())),
        }
    }
}
