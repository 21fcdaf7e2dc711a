//! How the Secrets that a task names reach its executor, and not the step's own code.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tiphys_model::exec::{self, Step, Task};
use tiphys_model::{Artifact, ArtifactLocation};

use crate::json::{append, list};

/// Variables by name. The kubelet fills them in, so no secret passes through Tiphys.
pub(super) type Secrets = BTreeMap<String, Value>;

pub(super) fn of_inputs(task: &Task) -> Secrets {
    let mut secrets = of_artifacts(task, task.inputs.iter().map(|input| &input.artifact));
    match &task.step {
        Some(Step::Http(spec)) => find(spec, &mut secrets),
        Some(Step::Data(spec)) => {
            task.repository.iter().chain([spec]).for_each(|each| find(each, &mut secrets))
        }
        Some(Step::Resource { .. }) | None => {}
    }
    secrets
}

pub(super) fn of_outputs(task: &Task) -> Secrets {
    of_artifacts(task, task.artifacts.iter().chain(&task.logs))
}

fn of_artifacts<'a>(task: &Task, artifacts: impl Iterator<Item = &'a Artifact>) -> Secrets {
    let mut secrets = Secrets::new();
    for location in artifacts.filter_map(|artifact| ArtifactLocation::of(artifact, task.repository.as_ref()))
    {
        find(&location.fields.into(), &mut secrets);
    }
    secrets
}

/// Argo names every selector of a Secret's key `secretKeyRef` or `...Secret`.
fn find(value: &Value, found: &mut Secrets) {
    list(value).iter().for_each(|item| find(item, found));
    for (field, value) in value.as_object().into_iter().flatten() {
        match (value["name"].as_str(), value["key"].as_str()) {
            (Some(name), Some(key)) if field.ends_with("Secret") || field == "secretKeyRef" => {
                let name = exec::secret_variable(name, key);
                found.insert(name.clone(), json!({"name": name, "valueFrom": {"secretKeyRef": value}}));
            }
            _ => find(value, found),
        }
    }
}

/// Has the init container pass what uploads take to the executor in `main`, through a volume in memory. The
/// variables of `main` are shared with its probes and hooks, and the template and the image can set them.
pub(super) fn hand_over(task: &Task, init: &mut Value, main: &mut Value, spec: &mut Value) {
    append(spec, "volumes", [json!({"name": exec::HANDOVER_VOLUME, "emptyDir": {"medium": "Memory"}})]);
    for container in [&mut *init, &mut *main] {
        append(
            container,
            "volumeMounts",
            [json!({"name": exec::HANDOVER_VOLUME, "mountPath": exec::HANDOVER_DIR})],
        );
    }
    let (mut secrets, given) = (of_outputs(task), of_inputs(task));
    secrets.retain(|name, _| !given.contains_key(name));
    append(init, "env", secrets.into_values());
    // These start beside the executor, and must not find what it has yet to take away.
    for at in ["startupProbe", "readinessProbe", "livenessProbe", "lifecycle/postStart", "lifecycle/preStop"]
    {
        if let Some(Value::Array(words)) = main.pointer_mut(&format!("/{at}/exec/command")) {
            words.splice(..0, [exec::PROGRAM, "after-handover", "--"].map(Value::from));
        }
    }
}
