//! The workflow that a request is about: its object or the archive's stand-in, its run and its plan.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use tiphys_cluster::{Kind, Selection, found};
use tiphys_engine::Program;
use tiphys_engine::view;
use tiphys_model::labels::ARCHIVING_STATUS;
use tiphys_model::{Command, CommandId, Outcome, Run, RunId, Time, labels};
use tiphys_store::ArchiveFilter;

use crate::cache::{Lru, parsed_bytes};
use crate::call::Call;
use crate::error::{Code, Error, Result};
use crate::runs::headline;
use crate::types::RunBrief;
use crate::{Api, listing};

/// Long enough for a standby to take over.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// By run and revision. `None` for a run whose spec is invalid.
pub type Programs = Lru<(RunId, u32), Option<Arc<Program>>>;

/// A run that has a plan, and so may have nodes.
#[derive(Clone)]
pub struct Planned {
    pub run: Run,
    pub program: Arc<Program>,
}

pub fn timestamp(time: Time) -> Timestamp {
    Timestamp::from_millisecond(time.0).unwrap_or_default()
}

pub fn metadata<'a>(object: &'a Value, field: &str) -> &'a str {
    object["metadata"][field].as_str().unwrap_or_default()
}

/// An object's `resourceVersion`, or 0.
pub fn version(object: &Value) -> u64 {
    metadata(object, "resourceVersion").parse().unwrap_or(0)
}

impl RunBrief {
    /// Reads a Workflow.
    pub fn of(workflow: &Value) -> Self {
        let text = |part: &str, field: &str| workflow[part][field].as_str().filter(|text| !text.is_empty());
        let time = |part, field| text(part, field)?.parse().ok();
        Self {
            namespace: metadata(workflow, "namespace").into(),
            name: metadata(workflow, "name").into(),
            uid: metadata(workflow, "uid").into(),
            phase: text("status", "phase").unwrap_or("Pending").into(),
            message: text("status", "message").unwrap_or_default().into(),
            failure: headline::failure(workflow),
            created_at: time("metadata", "creationTimestamp"),
            started_at: time("status", "startedAt"),
            finished_at: time("status", "finishedAt"),
            progress: text("status", "progress").map(Into::into),
            item_progress: (workflow["metadata"]["annotations"][labels::ITEM_PROGRESS].as_str())
                .or(text("status", "progress"))
                .map(Into::into),
            suspended: workflow["spec"]["suspend"] == true,
            shutdown: text("spec", "shutdown").map(Into::into),
            archived: workflow["metadata"]["labels"][ARCHIVING_STATUS] == "Persisted",
        }
    }
}

/// A run as a Workflow with no spec and no nodes, which is how Argo lists its archive.
pub fn outline(run: &Run) -> Value {
    let time = |time: Option<Time>| time.map(|time| format!("{:.0}", timestamp(time)));
    let mut labels = run.labels.clone();
    labels.insert(labels::PHASE.into(), run.phase.to_string());
    labels.insert(ARCHIVING_STATUS.into(), if run.object_exists { "Archived" } else { "Persisted" }.into());
    json!({
        "apiVersion": Kind::Workflow.api_version(),
        "kind": Kind::Workflow.as_str(),
        "metadata": {
            "namespace": run.namespace,
            "name": run.name,
            "uid": run.uid,
            "creationTimestamp": time(Some(run.created_at)),
            "labels": labels,
        },
        "spec": {},
        "status": {
            "phase": run.phase,
            "message": run.message,
            "startedAt": time(run.started_at),
            "finishedAt": time(run.finished_at),
        },
    })
}

impl Api {
    pub async fn program(&self, run: &Run) -> Result<Option<Arc<Program>>> {
        if let Some(known) = self.programs.get(&(run.id, run.revision())) {
            return Ok(known);
        }
        let spec = self.store.records().run_spec(run.id).await?.ok_or_else(left_the_archive)?;
        let (id, revision) = (run.id, spec.revision());
        // The spec, and the plan's copy of it.
        let compile = move || (2 * parsed_bytes(&spec), Program::new(id, spec).ok().map(Arc::new));
        let (bytes, program) = blocking(compile).await?;
        self.programs.put((id, revision), program.clone(), bytes);
        Ok(program)
    }

    /// `None` until the workflow is admitted, and for good if it is invalid.
    pub async fn planned(&self, workflow: &Value) -> Result<Option<Planned>> {
        let Some(run) = self.store.runs().by_uid(metadata(workflow, "uid")).await? else { return Ok(None) };
        Ok(self.program(&run).await?.map(|program| Planned { run, program }))
    }

    /// The Workflow that the run's object was, with an excerpt if its nodes are many.
    pub async fn archived_workflow(&self, run: &Run) -> Result<Value> {
        let spec = self.store.records().run_spec(run.id).await?.ok_or_else(left_the_archive)?;
        let picture =
            self.store.pictures().get(run.id, view::STATUS_ROWS).await?.ok_or_else(left_the_archive)?;
        let (mut workflow, mut source) = (outline(run), spec.source.workflow);
        for field in ["generateName", "annotations", "ownerReferences"] {
            if let Some(value) = source["metadata"].get(field) {
                workflow["metadata"][field] = value.clone();
            }
        }
        // It may have come with that of the run that it was resubmitted from.
        if picture.summary.has_item_progress()
            || workflow["metadata"]["annotations"][labels::ITEM_PROGRESS].is_string()
        {
            workflow["metadata"]["annotations"][labels::ITEM_PROGRESS] =
                picture.summary.item_progress().into();
        }
        workflow["spec"] = source["spec"].take();
        workflow["status"] = view::status(self.program(run).await?.as_deref(), &picture);
        Ok(workflow)
    }

    /// Puts back the workflow's outputs, if they were too large for its object.
    pub async fn with_whole_outputs(&self, mut workflow: Value) -> Result<Value> {
        if view::has_cut_outputs(&workflow["status"])
            && let Some(root) =
                self.store.runs().by_uid(metadata(&workflow, "uid")).await?.and_then(|run| run.root)
            && let Some(outputs) = self.store.records().workflow_outputs(root).await?
        {
            workflow["status"]["outputs"] = json!(outputs);
        }
        Ok(workflow)
    }

    /// Leaves the leader commands, and waits until it has committed them.
    pub async fn command(&self, run: &Run, commands: &[Command]) -> Result<()> {
        let mut ids: Vec<CommandId> = Vec::new();
        for command in commands {
            ids.push(self.store.commands().submit(run, command).await?);
        }
        for id in ids {
            match self.store.commands().await_outcome(id, PATIENCE).await? {
                Some(Outcome::Done) => {}
                Some(Outcome::Refused(reason)) => return Err(Code::Invalid.because(reason)),
                Some(Outcome::Conflict(reason)) => return Err(Code::AlreadyExists.because(reason)),
                None => return Err(late()),
            }
        }
        Ok(())
    }

    /// Selects the objects that are this Tiphys's, as Argo does.
    pub fn instance_selector(&self) -> String {
        match &self.config.instance_id {
            Some(id) => format!("{}={id}", labels::INSTANCE_ID),
            None => format!("!{}", labels::INSTANCE_ID),
        }
    }
}

pub fn late() -> Error {
    Code::Late.because(
        "the request is stored and will take effect, but has not yet: `tiphys why` says what holds it",
    )
}

fn left_the_archive() -> Error {
    Code::NotFound.because("the workflow has left the archive")
}

/// Runs work that a large manifest makes long, away from the threads that serve requests.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|_| Code::Internal.because("Tiphys failed on this manifest"))
}

impl Call {
    /// The caller's label selector, narrowed to this Tiphys's objects.
    pub fn selection(&self, labels: Option<&str>) -> Selection {
        let labels = labels.into_iter().map(str::to_owned).chain([self.api.instance_selector()]);
        Selection {
            namespace: self.namespace(),
            labels: labels.collect::<Vec<_>>().join(","),
            fields: String::new(),
        }
    }

    /// An object of the cluster, if it is this Tiphys's.
    pub async fn object(&self, kind: Kind, name: &str) -> Result<Value> {
        let object = self.objects.get(kind, &self.namespace, name).await?;
        if object["metadata"]["labels"][labels::INSTANCE_ID].as_str()
            != self.api.config.instance_id.as_deref()
        {
            return Err(
                Code::Invalid.because(format!("{name:?} belongs to a controller with another instance id"))
            );
        }
        Ok(object)
    }

    /// The Workflow that the request names, which must be in the cluster.
    pub async fn live_workflow(&self) -> Result<Value> {
        if self.name != Self::LATEST {
            return self.object(Kind::Workflow, &self.name).await;
        }
        listing::latest(self).await?.ok_or_else(|| Code::NotFound.because("the namespace has no workflow"))
    }

    /// The same, or else the latest of that name in the archive.
    pub async fn workflow(&self) -> Result<Value> {
        if let Some(run) = &self.archived {
            return self.api.archived_workflow(run).await;
        }
        let uid = self.params.get("uid");
        let absent = match self.live_workflow().await {
            Ok(live) if uid.is_none_or(|uid| uid == metadata(&live, "uid")) => return Ok(live),
            Ok(_) => Code::NotFound.because(format!("no workflow {:?} has this UID", self.name)),
            Err(error) if error.code == Code::NotFound => error,
            Err(error) => return Err(error),
        };
        let (namespace, name) = (Some(self.namespace.clone()), Some(self.name.clone()));
        let filter = ArchiveFilter { namespace, name, uid: uid.map(Into::into), ..ArchiveFilter::default() };
        match self.api.store.archive().runs(&filter, 0, 1).await?.pop() {
            // The leader may not have noticed yet that the object is gone.
            Some(run) => self.api.archived_workflow(&Run { object_exists: false, ..run }).await,
            None => Err(absent),
        }
    }

    /// The Workflow as it is after an action.
    pub async fn reread(&self, workflow: &Value) -> Result<Value> {
        let current =
            found(self.objects.get(Kind::Workflow, &self.namespace, metadata(workflow, "name")).await)?;
        current.iter().for_each(|current| self.api.mirror.expect(current));
        Ok(current.unwrap_or_else(|| workflow.clone()))
    }
}
