//! Runs cases on a real API server with the scripted kubelet, under Argo's controller or under Tiphys.
//!
//! Each has a cluster of its own, so a workflow has the same name and namespace under both.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use super::case::{Case, Run, repository};
use super::outcomes;
use crate::api::{pods_path, workflows_path};
use crate::argo::{self, Controller};
use crate::control_plane::ControlPlane;
use crate::corpus::{self, has_ended, nodes};
use crate::objects::{Pod, Revision, WORKFLOW_LABEL};
use crate::postgres::Postgres;
use crate::runtime::{Task, lock};
use crate::stack::{Builder, Stack};
use crate::watch::{Event, Source, Versioned, follow};

/// Argo waits a second between steps, so many cases must be under way to keep a core busy.
const AT_ONCE: usize = 48;

pub struct Cluster {
    /// Without it, the stack has Tiphys' servers.
    argo: Option<Controller>,
    seen: Arc<Mutex<Seen>>,
    patience: Duration,
    probes: usize,
    /// By kind and name.
    defined: HashSet<String>,
    _watches: [Task; 2],
    stack: Stack,
}

/// The cases under way, by name.
type Seen = HashMap<String, Progress>;

struct Progress {
    run: Run,
    victim: Option<String>,
    changed_at: Instant,
}

#[derive(Deserialize)]
struct Object(Value);

impl Versioned for Object {
    fn revision(&self) -> Revision {
        Revision::deserialize(&self.0["metadata"]["resourceVersion"]).unwrap_or_default()
    }
}

impl Cluster {
    pub fn of_argo(program: &Path, logs: Option<PathBuf>, patience: Duration) -> Result<Self> {
        let builder = Stack::builder(PathBuf::new()).coordinators(0).workers(0);
        let mut cluster = Self::start(builder, logs, patience, |pod, script| {
            argo::with_sidecar(pod, script, |name| outcomes::output(pod, name))
        })?;
        // Labelling a pod as completed would cost the API server a fourth more.
        let tuning = argo::Options {
            requeue: Duration::from_secs(1),
            qps: 1000,
            node_events: false,
            workflow_events: false,
            cleanup_workers: 0,
            offload: None,
        };
        let stack = &cluster.stack;
        cluster.argo = Some(Controller::start(
            program,
            stack.control_plane(),
            stack.namespace(),
            stack.logs(),
            &tuning,
        )?);
        Ok(cluster)
    }

    pub fn of_tiphys(
        program: PathBuf,
        shard_size: usize,
        logs: Option<PathBuf>,
        patience: Duration,
    ) -> Result<Self> {
        let builder = Stack::builder(program).lease_seconds(60).shard_size(shard_size);
        let builder = builder.coordinator_flags(["--event-qps", "0"]);
        let cluster = Self::start(builder, logs, patience, outcomes::with_executor)?;
        cluster.stack.wait_until_ready()?;
        Ok(cluster)
    }

    fn start(
        mut builder: Builder,
        logs: Option<PathBuf>,
        patience: Duration,
        executor: fn(&Pod, crate::kubelet::Script) -> crate::kubelet::Script,
    ) -> Result<Self> {
        let seen = Arc::<Mutex<Seen>>::default();
        if let Some(logs) = logs {
            builder = builder.logs(logs);
        }
        let cases = Arc::clone(&seen);
        let builder = builder.script(move |pod| {
            let victim = pod.workflow().and_then(|name| lock(&cases).get(name)?.victim.clone());
            executor(pod, outcomes::script(pod, victim.as_deref()))
        });
        let stack = builder.start_on(ControlPlane::start()?, Postgres::start()?)?;
        corpus::furnish(&stack, stack.namespace(), &[], &repository())?;

        let watch = |path: String, see: fn(&mut Seen, Value)| {
            let seen = Arc::clone(&seen);
            Task::spawn(follow(stack.api().clone(), Source::new(path), move |event| {
                if let Event::Applied { object: Object(mut object), .. } = event {
                    object["metadata"].as_object_mut().map(|metadata| metadata.remove("managedFields"));
                    see(&mut lock(&seen), object);
                }
            }))
        };
        let _watches = [
            watch(format!("{}?", workflows_path(stack.namespace())), see_workflow),
            watch(format!("{}?fieldSelector=status.phase%3DPending", pods_path(stack.namespace())), see_pod),
        ];
        Ok(Self { argo: None, seen, patience, probes: 0, defined: HashSet::new(), _watches, stack })
    }

    /// Calls `ended` with each case as it ends, or once it is plain that it never will.
    pub fn run(&mut self, cases: &[&Case], mut ended: impl FnMut(&Case, Run) -> Result<()>) -> Result<()> {
        for object in cases.iter().flat_map(|case| case.definitions.iter()) {
            if self.defined.insert(format!("{} {}", object["kind"], object["metadata"]["name"])) {
                corpus::define(&self.stack, self.stack.namespace(), object)?;
            }
        }
        // Argo reads definitions from its caches.
        self.probe()?;
        let (mut waiting, mut running) = (cases.iter(), Vec::new());
        loop {
            for case in waiting.by_ref().take(AT_ONCE - running.len()) {
                self.submit(case)?;
                running.push(case);
            }
            if running.is_empty() {
                return if self.argo.is_none() { self.stack.check().map(drop) } else { Ok(()) };
            }
            self.pause()?;
            // A busy machine can keep a case still for long, but not while a later workflow runs through.
            let is_still = |progress: &Progress, at: Instant| progress.changed_at + self.patience < at;
            let now = Instant::now();
            let has_still = lock(&self.seen).values().any(|progress| is_still(progress, now));
            let still_since = if has_still { now.checked_sub(self.patience) } else { None };
            if has_still {
                self.probe()?;
            }
            for case in std::mem::take(&mut running) {
                let mut seen = lock(&self.seen);
                let progress = &seen[case.name()];
                let workflow = &progress.run.workflow;
                if has_ended(workflow) || still_since.is_some_and(|since| progress.changed_at < since) {
                    let run = seen.remove(case.name()).map(|progress| progress.run).unwrap_or_default();
                    drop(seen);
                    // Argo would look at it every second, and it may hold a lock.
                    if !has_ended(&run.workflow) {
                        self.stack.api().delete(&self.stack.workflow_path(case.name()))?;
                    }
                    ended(case, run)?;
                    continue;
                }
                let waits = nodes(workflow).any(|node| node["type"] == "HTTP" || is_approval(workflow, node));
                let workflow = waits.then(|| workflow.clone());
                drop(seen);
                workflow.map_or(Ok(()), |workflow| self.attend(case, &workflow))?;
                running.push(case);
            }
        }
    }

    fn submit(&self, case: &Case) -> Result<()> {
        let progress =
            Progress { run: Run::default(), victim: case.victim.clone(), changed_at: Instant::now() };
        lock(&self.seen).insert(case.name().into(), progress);
        self.stack.create(case.workflow.clone()).with_context(|| case.name().to_owned()).map(drop)
    }

    /// Runs a workflow of one pod to its end.
    fn probe(&mut self) -> Result<()> {
        self.probes += 1;
        let template = json!({"name": "main", "container": {"image": "none", "command": ["true"]}});
        let name = self.stack.create(json!({
            "apiVersion": "argoproj.io/v1alpha1",
            "kind": "Workflow",
            "metadata": {"name": format!("probe-{}", self.probes)},
            "spec": {"entrypoint": "main", "templates": [template]},
        }))?;
        while !self.stack.workflow(&name)?.is_finished() {
            self.pause()?;
        }
        Ok(())
    }

    fn pause(&mut self) -> Result<()> {
        std::thread::sleep(Duration::from_millis(500));
        self.argo.as_mut().map_or(Ok(()), Controller::health)?;
        self.stack.health()
    }

    /// Gives a workflow what it waits for from outside.
    fn attend(&self, case: &Case, workflow: &Value) -> Result<()> {
        if nodes(workflow).any(|node| is_approval(workflow, node)) {
            corpus::approve(&self.stack, self.stack.namespace(), workflow)?;
        }
        let Some(argo) = &self.argo else { return Ok(()) };
        argo.answer_requests(case.name(), |id| {
            let step = workflow["status"]["nodes"][id]["name"].as_str()?;
            let fails = outcomes::fails(case.victim.as_deref(), case.name(), step);
            let (phase, message) = if fails { ("Failed", "received 500") } else { ("Succeeded", "") };
            Some(json!({"phase": phase, "message": message, "outputs": {"result": outcomes::value(step, "result")}}))
        })
    }
}

/// A Suspend node that does not end by itself.
fn is_approval(workflow: &Value, node: &Value) -> bool {
    let mut templates = workflow["spec"]["templates"].as_array().into_iter().flatten();
    node["type"] == "Suspend"
        && node["phase"] == "Running"
        && !templates.any(|it| it["name"] == node["templateName"] && it["suspend"].get("duration").is_some())
}

fn see_workflow(seen: &mut Seen, workflow: Value) {
    if let Some(progress) = workflow["metadata"]["name"].as_str().and_then(|name| seen.get_mut(name)) {
        // Argo may write the same status for ever.
        if progress.run.workflow["status"] != workflow["status"] {
            progress.changed_at = Instant::now();
        }
        progress.run.workflow = workflow;
    }
}

fn see_pod(seen: &mut Seen, pod: Value) {
    let workflow = pod["metadata"]["labels"][WORKFLOW_LABEL].as_str();
    let Some(progress) = workflow.and_then(|name| seen.get_mut(name)) else { return };
    if !progress.run.pods.iter().any(|known| known["metadata"]["uid"] == pod["metadata"]["uid"]) {
        progress.run.pods.push(pod);
    }
}
