//! A run's claims and disruption budget: made before its first pod, and deleted after its last.
//!
//! A retry may want them while the clean-up of the generation before is under way, perhaps on a leader
//! that was paused. So a retry marks what it reuses, and a delete names the version whose mark it read.

use serde_json::{Value, json};
use tiphys_cluster::{Error, Kind, Objects, found};
use tiphys_engine::{Program, claims};
use tiphys_model::json::list;
use tiphys_model::{Run, labels};

use crate::objects::{as_read, controller, owned_by, text};
use crate::trouble::Result;

/// Holds a claim for as long as any pod that mounts it exists, finished or not.
const PROTECTION: &str = "kubernetes.io/pvc-protection";

pub(crate) fn has_any(program: &Program) -> bool {
    let spec = &program.plan.spec;
    !list(&spec["volumeClaimTemplates"]).is_empty() || spec["podDisruptionBudget"].is_object()
}

/// The objects to create, each with the field that asks for it.
fn wanted(run: &Run, program: &Program) -> Result<Vec<(Kind, String, Value)>, String> {
    let mut wanted = Vec::new();
    for (index, claim) in claims::of(program)?.into_iter().enumerate() {
        let (metadata, field) = (&claim.template["metadata"], format!("spec.volumeClaimTemplates[{index}]"));
        // Validation leaves a claim to Kubernetes, but our own marks go into these two first.
        for map in ["labels", "annotations"] {
            if !metadata[map].is_null() && !metadata[map].is_object() {
                return Err(format!("{field}.metadata.{map}: must be a map"));
            }
        }
        let metadata = json!({
            "name": claim.name,
            "labels": metadata["labels"],
            "annotations": metadata["annotations"],
            "finalizers": metadata["finalizers"],
        });
        let object = json!({"metadata": metadata, "spec": claim.template["spec"]});
        wanted.push((Kind::PersistentVolumeClaim, field, object));
    }
    if let Some(mut spec) = claims::disruption_budget(program)? {
        if spec["selector"].is_null() {
            spec["selector"] = json!({"matchLabels": {labels::WORKFLOW: run.name}});
        }
        let object = json!({"metadata": {"name": run.name}, "spec": spec});
        wanted.push((Kind::PodDisruptionBudget, "spec.podDisruptionBudget".into(), object));
    }
    for (.., object) in &mut wanted {
        object["metadata"]["labels"][labels::WORKFLOW] = run.name.as_str().into();
        object["metadata"]["annotations"][labels::USED_BY] = format!("{}/{}", run.id, run.generation).into();
        object["metadata"]["ownerReferences"] = owned_by(Kind::Workflow, &run.name, &run.uid);
    }
    Ok(wanted)
}

/// The generation of this run that last used the object.
fn user(object: &Value, run: &Run) -> Option<u32> {
    let mark = text(&object["metadata"]["annotations"][labels::USED_BY]);
    mark.strip_prefix(&format!("{}/", run.id))?.parse().ok()
}

/// Returns why the run cannot have them, if it never can.
pub(crate) async fn provide(objects: &dyn Objects, run: &Run, program: &Program) -> Result<Option<String>> {
    let wanted = match wanted(run, program) {
        Ok(wanted) => wanted,
        Err(message) => return Ok(Some(message)),
    };
    for (kind, field, object) in wanted {
        let name = text(&object["metadata"]["name"]);
        let cause = match objects.create(kind, &run.namespace, &object).await {
            Ok(_) => None,
            Err(Error::AlreadyExists(_)) => reuse(objects, run, kind, &object).await?,
            Err(Error::Rejected(cause)) => Some(cause),
            Err(error) => return Err(error.into()),
        };
        if let Some(cause) = cause {
            // Argo's words, which alerts match on.
            let lead = if kind == Kind::PersistentVolumeClaim { "pvc create error: " } else { "" };
            return Ok(Some(format!("{lead}{field}: cannot create the {kind} {name}: {cause}")));
        }
    }
    Ok(None)
}

async fn reuse(objects: &dyn Objects, run: &Run, kind: Kind, wanted: &Value) -> Result<Option<String>> {
    let name = text(&wanted["metadata"]["name"]);
    let existing = objects.get(kind, &run.namespace, name).await?;
    let owner = controller(&existing, Kind::Workflow).filter(|owner| owner["name"] == run.name);
    let is_leaving = !existing["metadata"]["deletionTimestamp"].is_null();
    match owner {
        Some(owner) if owner["uid"] == run.uid && !is_leaving => {
            if user(&existing, run) < Some(run.generation) {
                let mark = &wanted["metadata"]["annotations"][labels::USED_BY];
                let version = &existing["metadata"]["resourceVersion"];
                let patch =
                    json!({"metadata": {"resourceVersion": version, "annotations": {labels::USED_BY: mark}}});
                objects.patch(kind, &run.namespace, name, &patch).await?;
            }
            return Ok(None);
        }
        None if !is_leaving => return Ok(Some("one of that name exists, and is not this workflow's".into())),
        // An earlier generation's, all of whose pods have ended.
        _ if user(&existing, run).is_some_and(|generation| generation < run.generation) => {
            delete(objects, run, kind, &existing).await?;
        }
        // An earlier Workflow of this name is gone, and Kubernetes collects what it owned.
        _ => {}
    }
    Err(Error::Unavailable(format!("the {kind} {name} of an earlier run is still being deleted")).into())
}

/// Deletes the budget, and the claims if `volumeClaimGC` says so.
pub(crate) async fn release(objects: &dyn Objects, run: &Run, program: &Program) -> Result<()> {
    for (kind, _, object) in wanted(run, program).unwrap_or_default() {
        if kind == Kind::PodDisruptionBudget || claims::are_collected(program, run.phase) {
            let existing = found(objects.get(kind, &run.namespace, text(&object["metadata"]["name"])).await)?;
            let is_spent = |existing: &Value| user(existing, run).is_some_and(|user| user <= run.generation);
            if let Some(existing) = existing.filter(is_spent) {
                delete(objects, run, kind, &existing).await?;
            }
        }
    }
    Ok(())
}

async fn delete(objects: &dyn Objects, run: &Run, kind: Kind, object: &Value) -> Result<()> {
    let (name, uid) = (text(&object["metadata"]["name"]), &object["metadata"]["uid"]);
    found(objects.delete(kind, &run.namespace, name, &as_read(object)).await)?;
    if !list(&object["metadata"]["finalizers"]).contains(&PROTECTION.into()) {
        return Ok(());
    }
    // Kubernetes puts the finalizer back on a claim that is not being deleted, so this comes second.
    let leaving = found(objects.get(kind, &run.namespace, name).await)?;
    if let Some(metadata) = leaving.as_ref().map(|it| &it["metadata"]).filter(|it| it["uid"] == *uid) {
        let others: Vec<_> = list(&metadata["finalizers"]).iter().filter(|it| *it != PROTECTION).collect();
        let patch =
            json!({"metadata": {"resourceVersion": metadata["resourceVersion"], "finalizers": others}});
        found(objects.patch(kind, &run.namespace, name, &patch).await)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tiphys_model::{RunId, RunSpec, Source};

    use super::*;

    fn refusal(metadata: Value) -> Option<String> {
        let workflow = json!({"metadata": {"name": "w", "namespace": "n"}, "spec": {
            "entrypoint": "main",
            "volumeClaimTemplates": [{"metadata": metadata}],
            "templates": [{"name": "main", "container": {"image": "busybox", "command": ["true"]}}],
        }});
        let spec = RunSpec { source: Source { workflow, ..Source::default() }, ..RunSpec::default() };
        wanted(&Run::default(), &Program::new(RunId(1), spec).unwrap()).err()
    }

    #[test]
    fn a_claim_whose_labels_or_annotations_are_no_map_is_refused() {
        assert_eq!(refusal(json!({"name": "work", "labels": {"a": "b"}})), None);
        for (map, value) in [("labels", json!(["a"])), ("annotations", json!("a=b"))] {
            let expected = format!("spec.volumeClaimTemplates[0].metadata.{map}: must be a map");
            assert_eq!(refusal(json!({"name": "work", map: value})), Some(expected));
        }
    }
}
