//! The floor: a bare client that makes the design's three writes a pod, and keeps no records.
//!
//! Its pod has the fields of Tiphys' own, so it is the least that a controller with these promises and Argo's
//! labels and variables can ask of the API server. Given a [`Flaw`], it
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
use crate::objects::{
    COMPLETED_LABEL, FINALIZER, GATE, Metadata, NODE_NAME_ANNOTATION, Object, Pod, WORKFLOW_LABEL,
};
use crate::runtime::{Task, lock};
use crate::watch::{Event, Source, follow};

const SLOT_LABEL: &str = "tiphys.io/slot";
/// It spares the API server a second decoding.
const UNCHECKED: &str = "?fieldValidation=Ignore";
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
        let api = api.answered_with_metadata();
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
        let workflow = self.set_phase(&workflow, "Running").await?.metadata;
        for (stage, &pods) in stages.iter().enumerate() {
            if *flaw == Some(Flaw::FinishEarly) && stage + 1 == stages.len() {
                self.set_phase(&workflow.name, "Succeeded").await?;
            }
            let run =
                |item| self.run_pod(&workflow, format!("{}-{stage}-{item}", workflow.name), stage, item);
            stream::iter(0..pods).map(Ok).try_for_each_concurrent(limit, run).await?;
        }
        if *flaw == Some(Flaw::RunTwice) {
            self.run_pod(&workflow, format!("{}-again", workflow.name), 0, 0).await?;
        }
        let phase = if self.terminated.is_cancelled() { "Failed" } else { "Succeeded" };
        self.set_phase(&workflow.name, phase).await.map(drop)
    }

    async fn set_phase(&self, workflow: &str, phase: &str) -> Result<Object> {
        let path = format!("{}/{workflow}", workflows_path(&self.namespace));
        let patch = json!({"status": {"phase": phase}});
        let reply = self.update(Method::PATCH, &path, &patch).await;
        Ok(serde_json::from_str(&reply.with_context(|| format!("patching {workflow}"))?)?)
    }

    async fn run_pod(&self, workflow: &Metadata, name: String, stage: usize, item: usize) -> Result<()> {
        let (waiter, mut ended) = oneshot::channel();
        lock(&self.waiting).insert(name.clone(), waiter);
        let path = format!("{}/{name}", pods_path(&self.namespace));
        let step = format!("{}[{stage}].item({item}:{item})", workflow.name);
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
        let release = json!({"metadata": {"uid": uid, "finalizers": null, "labels": {COMPLETED_LABEL: "true", SLOT_LABEL: null}}});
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
    async fn create(&self, workflow: &Metadata, name: &str, step: &str) -> Result<Option<String>> {
        let _permit = self.creates.acquire().await?;
        if self.terminated.is_cancelled() {
            return Ok(None);
        }
        let pod = pod(&workflow.name, &workflow.uid, name, step);
        let pods = pods_path(&self.namespace);
        let reply = match self.api.insist(&Method::POST, &format!("{pods}{UNCHECKED}"), Some(&pod)).await {
            // An earlier try got through, and its answer did not.
            Err(Failure { code: Some(409), .. }) => {
                self.api.insist(&Method::GET, &format!("{pods}/{name}"), None).await
            }
            other => other,
        };
        Ok(Some(serde_json::from_str::<Object>(&reply?)?.metadata.uid))
    }

    async fn update(&self, method: Method, path: &str, body: &Value) -> Result<String, Failure> {
        let _permit = self.updates.acquire().await;
        let query = if method == Method::PATCH { UNCHECKED } else { "" };
        self.api.insist(&method, &format!("{path}{query}"), Some(body)).await
    }
}

/// What Tiphys makes for a step that only runs `true`.
pub fn pod(workflow: &str, workflow_uid: &str, name: &str, step: &str) -> Value {
    let variables = [
        ("ARGO_WORKFLOW_NAME", workflow),
        ("ARGO_NODE_ID", name),
        ("ARGO_DEADLINE", "0001-01-01T00:00:00Z"),
        ("ARGO_PROGRESS_FILE", "/dev/null"),
        ("ARGO_CONTAINER_NAME", "main"),
    ];
    let env = variables.map(|(name, value)| json!({"name": name, "value": value}));
    json!({
        "metadata": {
            "name": name,
            "labels": {
                WORKFLOW_LABEL: workflow,
                COMPLETED_LABEL: "false",
                SLOT_LABEL: "0",
                "tiphys.io/database": workflow_uid,
            },
            "annotations": {
                NODE_NAME_ANNOTATION: step,
                "workflows.argoproj.io/node-id": name,
                "kubectl.kubernetes.io/default-container": "main",
                "tiphys.io/attempt": name,
            },
            "ownerReferences": [{
                "apiVersion": "argoproj.io/v1alpha1",
                "kind": "Workflow",
                "name": workflow,
                "uid": workflow_uid,
                "controller": true,
                "blockOwnerDeletion": true,
            }],
            "finalizers": [FINALIZER],
        },
        "spec": {
            "restartPolicy": "Never",
            "schedulingGates": [{"name": GATE}],
            "containers": [{"name": "main", "image": "busybox", "command": ["true"], "env": env}],
        },
    })
}
