//! Which objects get a run.

use serde_json::json;
use tiphys_engine::Wishes;
use tiphys_lang::gofmt;
use tiphys_model::{Phase, Run, Time};

use super::action::{Action, Decided};
use super::known::Known;
use super::resolve::Resolved;
use super::workflow::Workflow;

/// For an object that has no run. It is `Ok` if the object is not ours to run, and needs nothing more.
pub(super) fn admit(known: &Known, object: &Workflow, now: Time) -> Decided<()> {
    if object.is_deleting() || object.is_completed() {
        let is_anothers = object.marked_by().is_some_and(|database| database != known.controller.database);
        if object.is_tracked() && !is_anothers && known.facts.object_write.is_none() {
            let untrack = json!({"metadata": {"finalizers": object.finalizers_if_tracked(false)}});
            return Err(Action::PatchObject(object.guard(untrack)));
        }
        return Ok(());
    }
    let has_started = !matches!(object.phase(), "" | "Pending") || object.marked_by().is_some();
    if has_started && !object.looks_retried() {
        // The watch may still show a deleted object of ours, whose run is in the archive.
        if !known.facts.is_object_fresh {
            return Err(Action::ReadObject);
        }
        return if known.facts.has_warned { Ok(()) } else { Err(Action::WarnOfForeign) };
    }
    let resolved = known.resolved(|| Ok(known.controller.manifest(object)))?;
    Err(Action::Admit { run: new_run(object, resolved, now).into(), spec: resolved.spec.clone() })
}

/// It has finished already, if the workflow is refused.
fn new_run(object: &Workflow, resolved: &Resolved, now: Time) -> Run {
    let name = object.name();
    let mut run = Run {
        uid: object.uid().into(),
        namespace: name.namespace,
        name: name.name,
        labels: object.labels(),
        created_at: gofmt::parse_rfc3339(object.metadata("creationTimestamp")).unwrap_or(now),
        object_exists: true,
        ..Run::default()
    };
    let (phase, message) = match (inherited_status(object), &resolved.program) {
        (Some(reason), _) => (Phase::Failed, reason.into()),
        (None, Err(refusal)) => refusal.clone(),
        (None, Ok(program)) => {
            run.priority = Wishes::read(program, object).priority;
            run.labels.extend(program.plan.labels.clone());
            return run;
        }
    };
    Run { phase, message, started_at: Some(now), finished_at: Some(now), ..run }
}

/// Nodes that arrive with a new object stand for work that is not to be done again. Ignoring them would do it.
fn inherited_status(object: &Workflow) -> Option<&'static str> {
    if object.looks_retried() {
        Some("cannot retry: this Tiphys has no record of the first run. Resubmit the workflow instead")
    } else if object.nodes().is_some() || object["status"]["compressedNodes"].is_string() {
        Some(
            "invalid spec: status.nodes: `resubmit --memoized` is not supported. Retry the original workflow instead",
        )
    } else {
        None
    }
}
