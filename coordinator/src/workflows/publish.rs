//! Writing a run's status, labels and finalizer to its object, in one guarded patch of what has changed.

use std::time::{Duration, Instant};

use serde_json::{Map, Value, json};
use tiphys_engine::{Program, view};
use tiphys_model::{Halt, Phase, Picture, Run, Time, labels};

use super::agenda::Next;
use super::edits::Shown;
use super::object::{Workflow, marker};
use super::visit::Visit;
use crate::decide::Order;
use crate::metrics;
use crate::trouble::{Result, Trouble};

/// A client's own write gives up after a few conflicts, so ours leave it room. Only a generation's first
/// and final writes do not wait for this.
pub(super) const INTERVAL: Duration = Duration::from_secs(1);
const LARGE_INTERVAL: Duration = Duration::from_secs(5);
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);

/// The fields of `status` that are ours. Others are left as they are.
const FIELDS: [&str; 16] = [
    "phase",
    "startedAt",
    "finishedAt",
    "message",
    "progress",
    "estimatedDuration",
    "resourcesDuration",
    "outputs",
    "synchronization",
    "persistentVolumeClaims",
    "conditions",
    "artifactRepositoryRef",
    "artifactGCStatus",
    "storedTemplates",
    "storedWorkflowTemplateSpec",
    "nodes",
];

impl Visit<'_> {
    /// Shows `run` as given, which may be a step ahead of its record.
    pub async fn publish(&mut self, run: &Run, object: &Workflow) -> Result<Next> {
        let began = Instant::now();
        let is_urgent = run.phase.is_terminal() || !self.shows(object, run) || lacks_finalizer(run, object);
        if let Some(later) = self.memory.next_write.filter(|later| *later > began && !is_urgent) {
            return Ok(Next::Publish(later));
        }
        let program = self.program(run).await?.ok();
        let picture = self.picture(run).await?;
        let settings = program.as_ref().filter(|_| run.phase == Phase::Running).map(|it| &it.spec.settings);
        if let Some(message) = settings.and_then(|it| it.past_node_limit(picture.summary.nodes))
            && picture.root.as_ref().is_some_and(|root| root.top.halt < Some(Halt::Terminate))
        {
            self.term.desk.order(Order::Fail { run: run.id, message }).await?;
        }
        let mut status = view::status(program.as_deref(), &picture);
        if let Some(delay) = self.memory.delay.as_ref().filter(|_| run.phase == Phase::Running) {
            status["message"] = format!("Waiting to start: {delay}").into();
        }
        let interval = interval(program.as_deref(), &picture, began.elapsed());
        if !run.settled {
            self.term.workflows.glance_at(&picture);
        }
        if let Err(error) = self.term.store.progress().sample(&picture, Time::now()).await {
            tracing::debug!(workflow = %self.name, %error, "a throughput sample is lost");
        }

        let marker = marker(&self.term.store.identity().database, run);
        let patch_for = |status: &Value| patch(object, &picture.run, program.as_deref(), &marker, status);
        let Some(patch) = patch_for(&status) else { return Ok(Next::Rest(began + interval)) };
        let mut result = self.set_fields(object, patch).await;
        if let Err(Trouble::Cluster(tiphys_cluster::Error::Rejected(cause))) = &result
            && let Some(fields) = status.as_object_mut()
            && fields.remove("nodes").is_some()
        {
            // The object is too large, or a CRD dislikes a node. The phase must get through all the same.
            tracing::warn!(workflow = %self.name, cause, "the status was rejected: leaving its nodes out");
            fields.remove("outputs");
            fields.remove("storedTemplates");
            fields.remove("storedWorkflowTemplateSpec");
            result = self.set_fields(object, patch_for(&status).unwrap_or_else(|| json!({}))).await;
        }
        if let Err(Trouble::Cluster(tiphys_cluster::Error::InDoubt(_))) = &result {
            self.memory.shown = None;
        }
        let written = result?;
        if let Some(phase) = Phase::parse(written.phase()).filter(|_| written.phase() != object.phase()) {
            metrics::entered(&run.namespace, phase);
        }
        if self.term.config.event_qps > 0 {
            self.term.chores.events.observe(&picture, &object["status"], &written["status"]);
        }
        self.memory.shown = Some(Shown::of(&written));
        Ok(Next::Rest(*self.memory.next_write.insert(Instant::now() + interval)))
    }

    async fn picture(&self, run: &Run) -> Result<Picture> {
        let stored = match run.root {
            Some(_) => self.term.store.pictures().get(run.id, view::STATUS_ROWS).await,
            None => Ok(None),
        };
        let mut picture = match stored {
            Err(error @ tiphys_store::Error::Data(_)) => {
                tracing::error!(workflow = %self.name, %error, "showing the run without its nodes");
                Picture::default()
            }
            stored => stored?.unwrap_or_default(),
        };
        // The barrier may have passed since `run` was read. Its own visit will show that, and settle it.
        picture.run = Run { halt: picture.run.halt, ..run.clone() };
        let sizes = self.term.desk.sizes.borrow();
        for standing in &mut picture.contended {
            standing.size = standing.size.or_else(|| *sizes.get(&standing.lock)?);
        }
        Ok(picture)
    }
}

/// A run that is dear to show is shown less often: every shard is read, and the API server decodes and
/// stores the whole manifest at each write.
fn interval(program: Option<&Program>, picture: &Picture, making: Duration) -> Duration {
    let steps = program.map_or(0, |program| program.plan.sites.len()) as u32;
    let for_size = Duration::from_millis(1) * (picture.summary.pods.total() / 10).max(steps);
    for_size.min(LARGE_INTERVAL).max(making * 10).clamp(INTERVAL, LONGEST_INTERVAL)
}

/// Kubernetes takes no new finalizer on an object that is being deleted.
fn lacks_finalizer(run: &Run, object: &Workflow) -> bool {
    !run.phase.is_terminal() && !object.is_tracked() && !object.is_deleting()
}

/// The fields to set, or `None` if the object needs no change. A merge patch could not write the nulls
/// that clients expect for times that are not set.
fn patch(
    object: &Workflow,
    run: &Run,
    program: Option<&Program>,
    marker: &str,
    status: &Value,
) -> Option<Value> {
    let is_final = run.phase.is_terminal();
    let mut wanted = json!({"labels": {}, "annotations": {}});
    if let Some(program) = program.filter(|_| object.marked_by().is_none()) {
        wanted = json!({"labels": program.plan.labels, "annotations": program.plan.annotations});
    }
    wanted["labels"][labels::PHASE] = status["phase"].clone();
    wanted["labels"][labels::COMPLETED] = is_final.to_string().into();
    wanted["annotations"][labels::RUN] = marker.into();
    let mut metadata = Map::new();
    for field in ["labels", "annotations"] {
        let old = object["metadata"][field].as_object();
        let mut entries = old.cloned().unwrap_or_default();
        entries.extend(wanted[field].as_object().cloned().unwrap_or_default());
        if old != Some(&entries) {
            metadata.insert(field.into(), entries.into());
        }
    }
    if lacks_finalizer(run, object) || is_final && object.is_tracked() {
        metadata.insert("finalizers".into(), object.finalizers_if_tracked(!is_final));
    }

    let old = &object["status"];
    let mut new = old.as_object().cloned().unwrap_or_default();
    // A workflow that is refused keeps the nodes that it came with.
    for field in FIELDS.into_iter().filter(|field| *field != "nodes" || run.root.is_some() || !is_final) {
        match status.get(field) {
            _ if field == "conditions" => {
                new.insert(field.into(), with_foreign_conditions(&status[field], &old[field]))
            }
            Some(value) => new.insert(field.into(), value.clone()),
            None => new.remove(field),
        };
    }
    let new = Value::Object(new);
    (!metadata.is_empty() || !is_same(old, &new)).then(|| json!({"metadata": metadata, "status": new}))
}

fn with_foreign_conditions(ours: &Value, old: &Value) -> Value {
    let ours = ours.as_array().map_or(&[][..], Vec::as_slice);
    let is_foreign = |condition: &&Value| {
        condition["type"] != "Completed"
            && condition["type"] != "PodRunning"
            && ours.iter().all(|own| own["type"] != condition["type"])
    };
    let foreign = old.as_array().into_iter().flatten().filter(is_foreign);
    ours.iter().chain(foreign).cloned().collect()
}

/// A field that is null counts as missing, since a CRD may drop it.
fn is_same(old: &Value, new: &Value) -> bool {
    let (Value::Object(old_fields), Value::Object(new_fields)) = (old, new) else { return old == new };
    new_fields.iter().all(|(field, value)| is_same(&old[field], value))
        && old_fields.iter().all(|(field, value)| value.is_null() || new_fields.contains_key(field))
}

#[cfg(test)]
mod tests {
    use tiphys_model::ShardId;

    use super::*;

    fn running() -> Workflow {
        Workflow::from(json!({
            "metadata": {
                "uid": "u",
                "labels": {labels::PHASE: "Running", labels::COMPLETED: "false"},
                "annotations": {labels::RUN: "d/u/0"},
                "finalizers": ["theirs", labels::FINALIZER],
            },
            "status": {
                "phase": "Running",
                "message": "Stopping",
                "theirs": true,
                "conditions": [{"type": "SpecWarning"}],
                "nodes": {"a": {"phase": "Running", "name": "a"}, "placeholder": {}},
            },
        }))
    }

    #[test]
    fn the_final_write_carries_phase_time_labels_and_finalizer_and_spares_what_is_not_ours() {
        let run = Run { phase: Phase::Failed, root: Some(ShardId(1)), ..Run::default() };
        let status = json!({
            "phase": "Failed",
            "finishedAt": "then",
            "conditions": [{"type": "Completed"}],
            "nodes": {"a": {"phase": "Failed", "name": "a"}},
        });
        let expected = json!({
            "metadata": {"labels": {labels::PHASE: "Failed", labels::COMPLETED: "true"}, "finalizers": ["theirs"]},
            "status": {
                "phase": "Failed",
                "finishedAt": "then",
                "theirs": true,
                "conditions": [{"type": "Completed"}, {"type": "SpecWarning"}],
                "nodes": {"a": {"phase": "Failed", "name": "a"}},
            },
        });
        assert_eq!(patch(&running(), &run, None, "d/u/0", &status), Some(expected));
    }

    #[test]
    fn a_condition_of_ours_is_not_kept_a_second_time_as_foreign() {
        let ours = json!([{"type": "SpecWarning", "message": "new"}]);
        assert_eq!(with_foreign_conditions(&ours, &json!([{"type": "SpecWarning", "message": "old"}])), ours);
    }

    #[test]
    fn a_status_that_has_not_changed_is_not_written() {
        let run = Run { phase: Phase::Running, root: Some(ShardId(1)), ..Run::default() };
        let status = json!({"phase": "Running", "finishedAt": null, "message": "Stopping", "nodes": running()["status"]["nodes"]});
        assert_eq!(patch(&running(), &run, None, "d/u/0", &status), None);
    }
}
