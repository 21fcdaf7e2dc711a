//! Judges P1, P2 and P5 in one namespace, from the API server's watch history and nothing else.

mod history;
mod judge;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

pub use self::history::{Finish, History, PodRecord, Progress, WorkflowRecord};
pub use self::judge::{Leftovers, Promise, Verdict, Violation};
use crate::api::{Api, pods_path, workflows_path};
use crate::objects::{INSTANCE_LABEL, Object, Revision};
use crate::runtime::{Task, lock};
use crate::watch::{Source, follow};

/// Time for a list of 150,000 pods on a busy machine.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(600);

/// Where markers go: a namespace that always exists, and that no test fills, limits or deletes.
const MARKER_NAMESPACE: &str = "kube-public";

/// Stops when dropped.
pub struct Checker {
    api: Api,
    history: Arc<Mutex<History>>,
    _watches: [Task; 2],
}

impl Checker {
    /// Returns once it is watching.
    pub fn start(api: Api, namespace: &str) -> Result<Self> {
        let history = Arc::new(Mutex::new(History::new(namespace)));
        // The watches span all namespaces so that they show the markers.
        let source =
            |list: String, watch: &str| Source { list: format!("{list}?"), watch: format!("{watch}?") };
        let pods = source(pods_path(namespace), "/api/v1/pods");
        let workflows = source(workflows_path(namespace), "/apis/argoproj.io/v1alpha1/workflows");
        let (for_pods, for_workflows) = (Arc::clone(&history), Arc::clone(&history));
        let _watches = [
            Task::spawn(follow(api.clone(), pods, move |event| lock(&for_pods).handle_pod(event))),
            Task::spawn(follow(api.clone(), workflows, move |event| {
                lock(&for_workflows).handle_workflow(event)
            })),
        ];
        let checker = Self { api, history, _watches };
        checker.reach(Revision(1), Revision(1))?;
        Ok(checker)
    }

    /// The totals so far, which may lag behind the API server.
    pub fn progress(&self) -> Progress {
        lock(&self.history).progress
    }

    /// Judges everything that happened before this call.
    pub fn verdict(&self) -> Result<Verdict> {
        self.history(History::verdict)
    }

    /// Reads a history that holds everything that happened before this call.
    pub fn history<T>(&self, read: impl FnOnce(&History) -> T) -> Result<T> {
        self.catch_up()?;
        let history = lock(&self.history);
        ensure!(
            history.unreadable.is_empty(),
            "cannot judge objects that do not parse: {:?}",
            history.unreadable
        );
        Ok(read(&history))
    }

    /// A quiet watch does not say how far it has come, so this writes an object for each to pass.
    pub fn catch_up(&self) -> Result<()> {
        let metadata = json!({"generateName": "marker-", "labels": {INSTANCE_LABEL: "loadtest-marker"}});
        let pod = json!({"metadata": metadata, "spec": {
            "schedulingGates": [{"name": "loadtest.tiphys.io/never"}],
            "containers": [{"name": "marker", "image": "none"}],
        }});
        let workflow = json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": metadata, "spec": {}});
        let pods = self.mark(&pods_path(MARKER_NAMESPACE), &pod)?;
        let workflows = self.mark(&workflows_path(MARKER_NAMESPACE), &workflow)?;
        self.reach(pods, workflows)
    }

    fn mark(&self, collection: &str, marker: &Value) -> Result<Revision> {
        let Object { metadata } = Object::deserialize(self.api.create(collection, marker)?)?;
        self.api.delete(&format!("{collection}/{}", metadata.name))?;
        Ok(metadata.resource_version)
    }

    fn reach(&self, pods: Revision, workflows: Revision) -> Result<()> {
        let deadline = Instant::now() + CATCH_UP_TIMEOUT;
        let reached = || {
            let history = lock(&self.history);
            history.pod_cursor.reached >= pods && history.workflow_cursor.reached >= workflows
        };
        while !reached() {
            ensure!(Instant::now() < deadline, "the checker's watches are {CATCH_UP_TIMEOUT:?} behind");
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }
}
