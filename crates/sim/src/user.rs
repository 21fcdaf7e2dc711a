//! What users and their clients do to Workflows, and what Kubernetes does when one is gone.

use std::time::Duration;

use serde_json::{Value, json};
use tiphys_engine::names;
use tiphys_model::mail::Edit;
use tiphys_model::{Command, CommandId, Halt, Path, Phase, RunId, labels};

use crate::event::{Event, ToLeader};
use crate::world::World;

/// The leader polls for commands more often than it ticks.
const COMMAND_POLL: Duration = Duration::from_millis(100);

/// `spec` is YAML.
pub fn manifest(name: &str, spec: &str) -> Value {
    let spec = tiphys_lang::yaml::parse_value(spec).unwrap_or_else(|error| panic!("bad YAML: {error}"));
    let metadata = json!({"name": name, "namespace": "default"});
    json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": metadata, "spec": spec})
}

/// Like the others, it does nothing if there is no such Workflow.
pub fn edit_spec(world: &mut World, name: &str, spec: Value) {
    _ = world.objects.patch(name, &json!({"spec": spec}));
}

pub fn shut_down(world: &mut World, name: &str, halt: Halt) {
    edit_spec(world, name, json!({"shutdown": if halt == Halt::Stop { "Stop" } else { "Terminate" }}));
}

pub fn command(world: &mut World, run: RunId, command: Command) -> CommandId {
    if command == Command::Abandon {
        world.checker.saw_abandon(run);
    }
    world.after(COMMAND_POLL, Event::Leader(ToLeader::Poll));
    world.database.runs.submit(run, command)
}

/// As `argo retry` edits the object of a failed run, but for the nodes that it deletes.
pub fn argo_retry(world: &mut World, name: &str) {
    if world.objects.get(name).is_some_and(|object| matches!(object.phase(), "Failed" | "Error")) {
        let reset = json!({
            "metadata": {"labels": {labels::COMPLETED: null}},
            "spec": {"shutdown": null},
            "status": {"phase": null, "message": null, "finishedAt": null},
        });
        _ = world.objects.patch(name, &reset);
    }
}

/// Takes the finalizer off, and deletes the object.
pub fn force_delete(world: &mut World, name: &str) {
    if let Ok(object) = world.objects.patch(name, &json!({"metadata": {"finalizers": null}})) {
        world.checker.saw_force_delete(object.uid());
        world.objects.delete(name);
    }
}

/// Resumes every Suspend node that waits for a user: `in_object` as `argo resume` does, or else by a command.
pub fn resume_all(world: &mut World, in_object: bool) {
    let waiting: Vec<_> = world.database.suspended().map(|(run, _, path)| (run, path.clone())).collect();
    for (run, path) in waiting {
        world.checker.saw_edit(run, &path);
        if in_object {
            resume_in_object(world, run, &path);
            continue;
        }
        let edit = Command::Edit(Edit { path, phase: Some(Phase::Succeeded), ..Edit::default() });
        let is_asked_for = world.database.runs.unanswered().any(|pending| {
            pending.command.as_ref() == Some(&edit) && pending.run.is_some_and(|it| it.id == run)
        });
        if !is_asked_for {
            command(world, run, edit);
        }
    }
}

fn resume_in_object(world: &mut World, run: RunId, path: &Path) {
    let run = world.database.run(run);
    let Some((_, row)) = world.database.node(run.id, path) else { return };
    let id = names::node_id(&run.name, &row);
    if world.objects.by_uid(&run.uid).is_some_and(|it| it["status"]["nodes"][&id]["phase"] == "Running") {
        _ = world.objects.patch(&run.name, &json!({"status": {"nodes": {id: {"phase": "Succeeded"}}}}));
    }
}

/// Kubernetes deletes the pods whose Workflow is gone.
pub fn collect_garbage(world: &mut World) {
    let World { cluster, objects, clock, .. } = world;
    cluster.delete_pods(clock.now(), |pod| {
        let owner = pod.manifest["metadata"]["ownerReferences"][0]["uid"].as_str();
        pod.view.deletion.is_none() && owner.is_some_and(|uid| objects.by_uid(uid).is_none())
    });
}
