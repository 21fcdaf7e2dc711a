//! The floor: a bare client that makes the design's three writes a pod, and keeps no records.
//!
//! It is the least that a controller with these promises can ask of the API server. Given a [`Flaw`], it
//! breaks a promise on purpose, to show that the checker notices.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, oneshot};
use tokio_util::sync::CancellationToken;

use crate::api::{Api, Failure, pods_path, workflows_path};
use crate::objects::{COMPLETED_LABEL, FINALIZER, GATE, NODE_NAME_ANNOTATION, Object, Pod, WORKFLOW_LABEL};
use crate::runtime::{Task, lock};
use crate::watch::{Event, Source, follow};

const WRITES_IN_FLIGHT: usize = 64;
/// As Tiphys' default cap on a run's unscheduled pods.
pub(crate) const DEFAULT_PARALLELISM: usize = 5000;
const WORKFLOWS_AT_ONCE: usize = 500;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Flaw {
    /// Writes the final phase before the last stage (P1).
    FinishEarly,
    /// Runs each workflow's first step again (P2).
    RunTwice,
    /// Starts a whole stage at once (P5).
    IgnoreParallelism,
}

/// What to do for Workflow objects that somebody else creates.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub workflows: Vec<String>,
    /// How many pods each stage of a workflow has. A stage waits for the one before it.
    pub stages: Vec<usize>,
    pub parallelism: Option<usize>,
    pub delete_pods: bool,
    pub flaw: Option<Flaw>,
}

/// Works in the background until it has finished or is dropped.
pub struct Floor {
    failure: Arc<Mutex<Option<String>>>,
    terminated: CancellationToken,
    _tasks: [Task; 2],
}

/// Who waits for which pod's end, by the pod's name.
type Waiting = Arc<Mutex<HashMap<String, oneshot::Sender<()>>>>;

struct Client {
    api: Api,
    namespace: String,
    plan: Plan,
    /// Two queues, or a release would wait behind thousands of creates.
    creates: Semaphore,
    updates: Semaphore,
    waiting: Waiting,
    terminated: CancellationToken,
}

impl Floor {
    pub fn start(api: Api, namespace: &str, plan: Plan) -> Self {
        let (waiting, failure) = (Waiting::default(), Arc::new(Mutex::new(None)));
        let source = Source::new(format!("{}?labelSelector={COMPLETED_LABEL}%3Dfalse", pods_path(namespace)));
        let watch = Task::spawn(follow(api.clone(), source, {
            let waiting = Arc::clone(&waiting);
            move |event: Event<Pod>| {
                if let Event::Applied { object: pod, .. } = event
                    && pod.has_ended()
                    && let Some(waiter) = lock(&waiting).remove(pod.name())
                {
                    let _ = waiter.send(());
                }
            }
        }));
        let (creates, updates) =
            (Semaphore::new(WRITES_IN_FLIGHT / 4), Semaphore::new(WRITES_IN_FLIGHT * 3 / 4));
        let (namespace, terminated) = (namespace.to_owned(), CancellationToken::new());
        let client =
            Client { api, namespace, plan, creates, updates, waiting, terminated: terminated.clone() };
        let work = Task::spawn({
            let failure = Arc::clone(&failure);
            async move {
                let names = stream::iter(client.plan.workflows.clone()).map(Ok);
                let done =
                    names.try_for_each_concurrent(WORKFLOWS_AT_ONCE, |name| client.run_workflow(name)).await;
                *lock(&failure) = done.err().map(|error| format!("{error:#}"));
            }
        });
        Self { failure, terminated, _tasks: [watch, work] }
    }

    /// Makes no more pods, and deletes and releases those that there are.
    pub fn terminate(&self) {
        self.terminated.cancel();
    }

    /// Fails if the API server has refused one of its writes.
    pub fn health(&self) -> Result<()> {
        match &*lock(&self.failure) {
            Some(failure) => bail!("the floor has stopped: {failure}"),
            None => Ok(()),
        }
    }
}

impl Client {
    async fn run_workflow(&self, workflow: String) -> Result<()> {
        let Plan { stages, parallelism, flaw, .. } = &self.plan;
        let limit = match parallelism {
            Some(limit) if *flaw != Some(Flaw::IgnoreParallelism) => *limit,
            _ => DEFAULT_PARALLELISM,
        };
        self.set_phase(&workflow, "Running").await?;
        for (stage, &pods) in stages.iter().enumerate() {
            if *flaw == Some(Flaw::FinishEarly) && stage + 1 == stages.len() {
                self.set_phase(&workflow, "Succeeded").await?;
            }
            let run = |item| self.run_pod(&workflow, format!("{workflow}-{stage}-{item}"), stage, item);
            stream::iter(0..pods).map(Ok).try_for_each_concurrent(limit, run).await?;
        }
        if *flaw == Some(Flaw::RunTwice) {
            self.run_pod(&workflow, format!("{workflow}-again"), 0, 0).await?;
        }
        self.set_phase(&workflow, if self.terminated.is_cancelled() { "Failed" } else { "Succeeded" }).await
    }

    async fn set_phase(&self, workflow: &str, phase: &str) -> Result<()> {
        let path = format!("{}/{workflow}", workflows_path(&self.namespace));
        let patch = json!({"status": {"phase": phase}});
        self.update(Method::PATCH, &path, &patch).await.with_context(|| format!("patching {workflow}"))
    }

    async fn run_pod(&self, workflow: &str, name: String, stage: usize, item: usize) -> Result<()> {
        let (waiter, mut ended) = oneshot::channel();
        lock(&self.waiting).insert(name.clone(), waiter);
        let path = format!("{}/{name}", pods_path(&self.namespace));
        let step = format!("{workflow}[{stage}].item({item}:{item})");
        let made = self.create(workflow, &name, &step).await.with_context(|| format!("creating {name}"))?;
        let Some(uid) = made else { return Ok(()) };

        // Without `managedFields`, as Tiphys does it, every later write of the pod is cheaper.
        let start =
            json!({"metadata": {"uid": uid, "managedFields": [{}]}, "spec": {"schedulingGates": null}});
        let run = async {
            self.update(Method::PATCH, &path, &start).await.with_context(|| format!("starting {name}"))?;
            anyhow::Ok((&mut ended).await?)
        };
        match self.terminated.run_until_cancelled(run).await {
            Some(ran) => ran?,
            None => {
                self.delete(&path, &uid).await?;
                ended.await?;
            }
        }
        let release =
            json!({"metadata": {"uid": uid, "finalizers": null, "labels": {COMPLETED_LABEL: "true"}}});
        self.update(Method::PATCH, &path, &release).await.with_context(|| format!("releasing {name}"))?;
        if self.plan.delete_pods { self.delete(&path, &uid).await } else { Ok(()) }
    }

    async fn delete(&self, path: &str, uid: &str) -> Result<()> {
        match self.update(Method::DELETE, path, &json!({"preconditions": {"uid": uid}})).await {
            Err(failure) if !failure.is_outdated() => bail!("deleting {path}: {failure}"),
            _ => Ok(()),
        }
    }

    /// Returns the pod's UID, unless the run was terminated before its turn came.
    async fn create(&self, workflow: &str, name: &str, step: &str) -> Result<Option<String>> {
        let _permit = self.creates.acquire().await?;
        if self.terminated.is_cancelled() {
            return Ok(None);
        }
        let pod = json!({
            "metadata": {
                "name": name,
                "labels": {WORKFLOW_LABEL: workflow, COMPLETED_LABEL: "false"},
                "annotations": {NODE_NAME_ANNOTATION: step},
                "finalizers": [FINALIZER],
            },
            "spec": {
                "restartPolicy": "Never",
                "schedulingGates": [{"name": GATE}],
                "containers": [{"name": "main", "image": "busybox", "command": ["true"]}],
            },
        });
        let pods = pods_path(&self.namespace);
        let reply = match self.api.insist(&Method::POST, &pods, Some(&pod)).await {
            // An earlier try got through, and its answer did not.
            Err(Failure { code: Some(409), .. }) => {
                self.api.insist(&Method::GET, &format!("{pods}/{name}"), None).await
            }
            other => other,
        };
        Ok(Some(serde_json::from_str::<Object>(&reply?)?.metadata.uid))
    }

    async fn update(&self, method: Method, path: &str, body: &Value) -> Result<(), Failure> {
        let _permit = self.updates.acquire().await;
        self.api.insist(&method, path, Some(body)).await.map(drop)
    }
}
