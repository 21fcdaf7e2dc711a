//! Writing a run's status, labels and finalizer to its object, in one guarded patch of what has changed.

use serde_json::{Map, Value, json};
use tiphys_engine::trace::Trace;
use tiphys_engine::{Program, view};
use tiphys_lang::configuration::ArgoArchive;
use tiphys_model::json::list;
use tiphys_model::{Halt, Phase, Run, Time, labels};

use super::action::{Action, Decided, Requeue, StatusWrite};
use super::known::{Known, StatusProgress};
use super::pace::{self, Pace};
use super::status::{self, EDIT_CONDITION, Extent, Status};
use super::workflow::{ALL_NODES, Workflow};
use super::{restrictions, spec};
use crate::decide::mailbox::Instruction;

/// The fields of `status` that are ours. Others are left as they are.
const FIELDS: [&str; 17] = [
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
    "compressedNodes",
];
/// The conditions that go when a status lacks them. Others stay.
const PASSING: [&str; 4] = ["Completed", "PodRunning", spec::CONDITION, view::EXCERPT_CONDITION];

/// Shows `run` as given, which may be a step ahead of its record. It writes once in a reconciliation.
pub(super) fn publish(known: &Known, run: &Run, object: &Workflow, now: Time) -> Decided<Requeue> {
    if let StatusProgress::Written(interval) = known.facts.status {
        return Ok(Requeue::OnProgress(interval));
    }
    let is_urgent = run.phase.is_terminal() || !known.shows(object, run) || lacks_finalizer(run, object);
    let wait = known.cache.pacer.until_look(now);
    if !wait.is_zero() && !is_urgent {
        return Ok(Requeue::After(wait));
    }
    let compiled = known.program(run)?.ok();
    let program = compiled.map(|program| &**program);
    let (picture, took) = known.picture(run)?;
    if run.phase == Phase::Running
        && let Some(message) = program.and_then(|it| it.spec.settings.past_node_limit(picture.summary.nodes))
        && picture.root.as_ref().is_some_and(|root| root.top.halt < Some(Halt::Terminate))
        && !known.facts.has_failed_run
    {
        return Err(Action::Send(Instruction::Fail { run: run.id, message }.into()));
    }
    let look = match view::is_starting(program, picture) {
        true => pace::WHILE_STARTING,
        false => pace::between_looks(program, picture, *took),
    };
    let wait = known.cache.pacer.until_write(picture, now);
    if !wait.is_zero() && !is_urgent {
        return Ok(Requeue::After(wait.min(look)));
    }

    let Status { value: mut status, extent, object_bytes, node_bytes } =
        status::of(known, compiled, picture, object)?;
    if let Some(delay) = known.cache.delay.as_ref().filter(|_| run.phase == Phase::Running) {
        status["message"] = format!("Waiting to start: {delay}").into();
    }
    if let Some(message) = restrictions::waiting_message(known, run) {
        status["message"] = message.into();
    }
    let has_all = extent == Extent::AllNodes && picture.summary.nodes > 0;
    let mut annotations =
        vec![(labels::RUN, json!(known.marker(run))), (labels::NODES, json!(has_all.then_some(ALL_NODES)))];
    if picture.summary.has_item_progress() || object.annotation(labels::ITEM_PROGRESS).is_some() {
        annotations.push((labels::ITEM_PROGRESS, picture.summary.item_progress().into()));
    }
    if let Some(trace) = program.and_then(|program| Trace::of(&program.spec)) {
        annotations.push((labels::TRACE_ID, trace.to_string().into()));
    }
    let (before, archive) = (object.expanded(), &known.controller.configuration.argo_archive);
    let Some(fields) = patch(&before, run, program, archive, &annotations, status) else {
        return Ok(Requeue::OnProgress(look));
    };
    let (fields, pace) = (object.guard(fields), Pace::new(look, picture, object_bytes, node_bytes));
    let (program, picture) = (compiled.cloned(), picture.clone());
    Err(Action::WriteStatus(StatusWrite { fields, before, program, picture, extent, pace }.into()))
}

/// Kubernetes takes no new finalizer on an object that is being deleted.
fn lacks_finalizer(run: &Run, object: &Workflow) -> bool {
    !run.phase.is_terminal() && !object.is_tracked() && !object.is_deleting()
}

/// The fields to set, or `None` if the object needs no change. A merge patch could not write the nulls
/// that clients expect for times that are not set. An annotation that is null is taken away.
fn patch(
    object: &Workflow,
    run: &Run,
    program: Option<&Program>,
    archive: &ArgoArchive,
    annotations: &[(&str, Value)],
    mut status: Value,
) -> Option<Value> {
    let is_final = run.phase.is_terminal();
    let mut wanted = json!({"labels": {}, "annotations": {}});
    if let Some(program) = program
        && object.marked_by().is_none()
    {
        wanted = json!({"labels": program.plan.labels, "annotations": program.plan.annotations});
        // Clients compute pods' names by it, and without it by their own environment.
        let format = &mut wanted["annotations"][labels::POD_NAME_FORMAT];
        if format.is_null() {
            *format = "v2".into();
        }
    }
    wanted["labels"][labels::PHASE] = status["phase"].clone();
    wanted["labels"][labels::COMPLETED] = is_final.to_string().into();
    // Once the object shows its end, the label is the archiver's.
    if !(is_final && object.is_completed()) {
        let label = |key: &str| wanted["labels"][key].as_str().or(object.label(key));
        let is_due = is_final && archive.target().is_some() && archive.selector.matches(label);
        wanted["labels"][labels::ARCHIVING_STATUS] = is_due.then_some("Pending").into();
    }
    for (key, value) in annotations {
        wanted["annotations"][key] = value.clone();
    }
    let mut metadata = Map::new();
    for field in ["labels", "annotations"] {
        let old = object["metadata"][field].as_object();
        let mut entries = old.cloned().unwrap_or_default();
        entries.extend(wanted[field].as_object().cloned().unwrap_or_default());
        entries.retain(|_, value| !value.is_null());
        if old != Some(&entries) {
            metadata.insert(field.into(), entries.into());
        }
    }
    if lacks_finalizer(run, object) || is_final && object.is_tracked() {
        metadata.insert("finalizers".into(), object.finalizers_if_tracked(!is_final));
    }

    let old = &object["status"];
    let is_retry = object.annotation(labels::RUN) != wanted["annotations"][labels::RUN].as_str();
    status["conditions"] = with_foreign_conditions(&status["conditions"], &old["conditions"], is_retry);
    // A workflow that is refused keeps the nodes that it came with.
    let keeps_nodes = run.root.is_none() && is_final;
    let is_ours = |field: &str| {
        FIELDS.contains(&field) && !(keeps_nodes && matches!(field, "nodes" | "compressedNodes"))
    };
    for (field, value) in old.as_object().into_iter().flatten().filter(|(field, _)| !is_ours(field)) {
        status[field] = value.clone();
    }
    let has_changed = !metadata.is_empty() || !is_same(old, &status);
    has_changed.then(|| Value::from_iter([("metadata", metadata.into()), ("status", status)]))
}

fn with_foreign_conditions(ours: &Value, old: &Value, is_retry: bool) -> Value {
    let ours = list(ours);
    let stays = |condition: &&Value| {
        let kind = condition["type"].as_str().unwrap_or_default();
        let has_passed = PASSING.contains(&kind) || is_retry && kind == EDIT_CONDITION;
        !has_passed && ours.iter().all(|own| own["type"] != kind)
    };
    ours.iter().chain(list(old).iter().filter(stays)).cloned().collect()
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
        assert_eq!(
            patch(&running(), &run, None, &ArgoArchive::default(), &[(labels::RUN, "d/u/0".into())], status),
            Some(expected)
        );
    }

    #[test]
    fn a_condition_of_ours_is_not_kept_a_second_time_as_foreign() {
        let ours = json!([{"type": "SpecWarning", "message": "new"}]);
        assert_eq!(
            with_foreign_conditions(&ours, &json!([{"type": "SpecWarning", "message": "old"}]), false),
            ours
        );
    }

    #[test]
    fn a_status_that_has_not_changed_is_not_written() {
        let run = Run { phase: Phase::Running, root: Some(ShardId(1)), ..Run::default() };
        let status = json!({"phase": "Running", "finishedAt": null, "message": "Stopping", "nodes": running()["status"]["nodes"]});
        assert_eq!(
            patch(&running(), &run, None, &ArgoArchive::default(), &[(labels::RUN, "d/u/0".into())], status),
            None
        );
    }
}
