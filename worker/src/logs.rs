//! Copies the logs that no executor lived to archive, from the kubelet to where they outlast their pod.
//!
//! The repository is reached only with the Secrets that its location names. Where that cannot be done,
//! the database takes the log, so that an outage of storage holds up no terminate.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use futures::TryStreamExt;
use tiphys_artifacts::{Access, Bucket, Identity, Location, Secrets};
use tiphys_cluster::{Error, Kind, LogOptions, Objects, Pods, found};
use tiphys_engine::Program;
use tiphys_model::pod::PodRef;
use tiphys_model::{Answer, OwedLog, RunId};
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
    objects: Arc<dyn Objects>,
    access: Access,
    turns: Semaphore,
    /// When each run's repository last failed.
    outages: DashMap<RunId, Instant>,
}

enum Kept {
    InRepository,
    InDatabase,
}

enum Setback {
    /// The database or the API server is down, which is waited out.
    Outage,
    /// The kubelet may yet answer.
    Unanswered(String),
    Lost(String),
}

impl LogKeeper {
    pub fn new(store: Store, pods: Arc<dyn Pods>, objects: Arc<dyn Objects>) -> Self {
        let access = Access::of_server(Identity::Nowhere);
        Self { store, pods, objects, access, turns: Semaphore::new(AT_ONCE), outages: DashMap::new() }
    }

    pub async fn keep(&self, program: &Program, pod: &PodRef, logs: &[OwedLog]) -> Answer {
        let (mut archived, mut trouble) = (Vec::new(), None);
        for log in logs {
            match self.keep_one(program, pod, log).await {
                Ok(Kept::InRepository) => archived.push(log.artifact.clone()),
                Ok(Kept::InDatabase) => {}
                Err(cause) => trouble = Some(cause),
            }
        }
        Answer::LogsKept { archived, trouble }
    }

    async fn keep_one(&self, program: &Program, pod: &PodRef, log: &OwedLog) -> Result<Kept, String> {
        let mut unanswered_since = None;
        loop {
            match self.try_keep(program, pod, log).await {
                Ok(kept) => return Ok(kept),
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

    async fn try_keep(&self, program: &Program, pod: &PodRef, log: &OwedLog) -> Result<Kept, Setback> {
        let _turn = self.turns.acquire().await;
        let text = match self.read(program.namespace(), pod, &log.container).await {
            // The executor stores what it has when it gets SIGTERM.
            Err(Setback::Lost(_)) if self.archive(program, log, None).await => return Ok(Kept::InRepository),
            read => read?,
        };
        if self.archive(program, log, Some(&text)).await {
            return Ok(Kept::InRepository);
        }
        match self.store.parcels().put_log(program.run, &pod.uid, &log.container, &text).await {
            Ok(()) => Ok(Kept::InDatabase),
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

    /// Whether the repository now has the log: `text`, or more of it from the executor.
    async fn archive(&self, program: &Program, log: &OwedLog, text: Option<&[u8]>) -> bool {
        self.outages.retain(|_, since| since.elapsed() < PATIENCE);
        if self.outages.contains_key(&program.run) {
            return false;
        }
        let written = timeout(TRY_TIMEOUT, self.write(program, log, text)).await;
        written.unwrap_or_else(|_| Err("no answer".into())).unwrap_or_else(|cause| {
            let (namespace, workflow) = (program.namespace(), program.name());
            tracing::info!(namespace, workflow, cause, "the logs of killed steps go to the database");
            self.outages.insert(program.run, Instant::now());
            false
        })
    }

    async fn write(&self, program: &Program, log: &OwedLog, text: Option<&[u8]>) -> Result<bool, String> {
        let settings = &program.spec.settings;
        let Some(location) = Location::of(&log.artifact, settings.artifact_repository.as_ref()) else {
            return Ok(false);
        };
        let secret =
            async |name: String| found(self.objects.get(Kind::Secret, program.namespace(), &name).await);
        let secrets = Secrets::read(&location, secret).await.map_err(|error| error.to_string())?;
        let bucket = match Bucket::open(&location, &secrets, &self.access) {
            Err(error) if error.lacks_credentials() => return Ok(false),
            bucket => bucket.map_err(|error| error.to_string())?,
        };
        let stored = bucket.info(&location.key).await.map_err(|error| error.to_string())?;
        // Stores give whole seconds.
        let stored = stored.filter(|stored| stored.modified.as_secs() >= log.since.as_secs());
        let Some(text) = text.filter(|text| stored.as_ref().is_none_or(|it| it.size < text.len() as u64))
        else {
            return Ok(stored.is_some());
        };
        let mark =
            tiphys_engine::task::upload_mark(settings).map(|run| tiphys_artifacts::mark(&run, &log.artifact));
        let put = bucket.put(&location.key, text.to_vec().into(), mark.as_deref()).await;
        put.map(|()| true).map_err(|error| error.to_string())
    }
}
