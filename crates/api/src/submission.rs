//! New Workflows, from what users submit: a manifest with options, a template, a cron or an earlier
//! run. No I/O. Manifests are users' JSON, so no member is trusted to have the right type.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tiphys_cluster::Kind;
use tiphys_model::labels;

pub(crate) const CREATOR: &str = "workflows.argoproj.io/creator";

/// Argo's `submitOptions`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SubmitOptions {
    pub name: Option<String>,
    pub generate_name: Option<String>,
    pub entry_point: Option<String>,
    pub service_account: Option<String>,
    pub pod_priority_class_name: Option<String>,
    pub priority: Option<i32>,
    /// Each is `NAME=VALUE`.
    pub parameters: Option<Vec<String>>,
    pub artifacts: Option<Vec<String>>,
    /// `NAME=VALUE`, separated by commas.
    pub labels: Option<String>,
    pub annotations: Option<String>,
    pub owner_reference: Option<Value>,
    pub dry_run: bool,
    pub server_dry_run: bool,
}

impl SubmitOptions {
    pub fn apply(&self, workflow: &mut Value) -> Result<(), String> {
        if self.artifacts.as_ref().is_some_and(|artifacts| !artifacts.is_empty()) {
            return Err("submitOptions.artifacts is not supported: give them in spec.arguments".into());
        }
        let texts = [
            ("metadata", "name", &self.name),
            ("metadata", "generateName", &self.generate_name),
            ("spec", "entrypoint", &self.entry_point),
            ("spec", "serviceAccountName", &self.service_account),
            ("spec", "podPriorityClassName", &self.pod_priority_class_name),
        ];
        for (part, field, text) in texts {
            if let Some(text) = text.as_deref().filter(|text| !text.is_empty()) {
                object(workflow, &[part])?.insert(field.into(), text.into());
            }
        }
        if let Some(priority) = self.priority {
            object(workflow, &["spec"])?.insert("priority".into(), priority.into());
        }
        for (field, list) in [("labels", &self.labels), ("annotations", &self.annotations)] {
            for pair in list.iter().flat_map(|list| list.split(',')).filter(|pair| !pair.is_empty()) {
                let (name, value) = split(pair)?;
                object(workflow, &["metadata", field])?.insert(name.into(), value.into());
            }
        }
        if let Some(owner) = &self.owner_reference {
            let metadata = object(workflow, &["metadata"])?;
            let owners = items(metadata.get("ownerReferences")).chain([owner]).cloned().collect();
            metadata.insert("ownerReferences".into(), owners);
        }
        override_parameters(workflow, self.parameters.as_deref().unwrap_or_default())
    }
}

pub(crate) fn split(pair: &str) -> Result<(&str, &str), String> {
    pair.split_once('=').ok_or_else(|| format!("expected NAME=VALUE, and got {pair:?}"))
}

fn items(list: Option<&Value>) -> impl Iterator<Item = &Value> {
    list.and_then(Value::as_array).into_iter().flatten()
}

/// The object at `path`, made if it is absent.
pub(crate) fn object<'a>(
    mut value: &'a mut Value,
    path: &[&str],
) -> Result<&'a mut Map<String, Value>, String> {
    let wrong = |depth: usize| match depth {
        0 => "the manifest must be an object".to_owned(),
        _ => format!("{} must be an object", path[..depth].join(".")),
    };
    for (depth, name) in path.iter().enumerate() {
        value = value.as_object_mut().ok_or_else(|| wrong(depth))?.entry(*name).or_insert(Value::Null);
        if value.is_null() {
            *value = json!({});
        }
    }
    value.as_object_mut().ok_or_else(|| wrong(path.len()))
}

fn override_parameters(workflow: &mut Value, pairs: &[String]) -> Result<(), String> {
    for pair in pairs {
        let (name, value) = split(pair)?;
        let arguments = object(workflow, &["spec", "arguments"])?;
        let mut parameters: Vec<Value> = items(arguments.get("parameters")).cloned().collect();
        let given = json!({"name": name, "value": value});
        match parameters.iter_mut().find(|parameter| parameter["name"] == name) {
            Some(parameter) => *parameter = given,
            None => parameters.push(given),
        }
        arguments.insert("parameters".into(), parameters.into());
    }
    Ok(())
}

/// The kind that `argo submit --from` names, in any of kubectl's spellings.
pub(crate) fn source_kind(text: &str) -> Option<Kind> {
    match text.to_lowercase().trim_end_matches('s') {
        "cronworkflow" | "cronwf" | "cwf" => Some(Kind::CronWorkflow),
        "workflowtemplate" | "wftmpl" => Some(Kind::WorkflowTemplate),
        "clusterworkflowtemplate" | "cwftmpl" | "cwft" | "clusterwftmpl" => {
            Some(Kind::ClusterWorkflowTemplate)
        }
        _ => None,
    }
}

pub(crate) fn from_template(kind: Kind, name: &str) -> Value {
    let (label, reference) = match kind {
        Kind::ClusterWorkflowTemplate => {
            (labels::CLUSTER_WORKFLOW_TEMPLATE, json!({"name": name, "clusterScope": true}))
        }
        _ => (labels::WORKFLOW_TEMPLATE, json!({"name": name})),
    };
    json!({
        "metadata": {"generateName": format!("{name}-"), "labels": {label: name}},
        "spec": {"workflowTemplateRef": reference},
    })
}

pub(crate) fn from_cron(cron: &Value, now: jiff::Timestamp) -> Result<Value, String> {
    let name = cron["metadata"]["name"].as_str().unwrap_or_default();
    let mut workflow = json!({
        "metadata": {
            "generateName": format!("{name}-"),
            "labels": {labels::CRON_WORKFLOW: name},
            "annotations": {labels::SCHEDULED_TIME: format!("{now:.0}")},
            "finalizers": cron["spec"]["workflowMetadata"]["finalizers"],
            "ownerReferences": [{
                "apiVersion": Kind::CronWorkflow.api_version(),
                "kind": Kind::CronWorkflow.as_str(),
                "name": name,
                "uid": cron["metadata"]["uid"],
                "controller": true,
                "blockOwnerDeletion": true,
            }],
        },
        "spec": cron["spec"]["workflowSpec"],
    });
    for field in ["labels", "annotations"] {
        let given = cron["spec"]["workflowMetadata"][field].as_object().cloned().unwrap_or_default();
        object(&mut workflow, &["metadata", field])?.extend(given);
    }
    object(&mut workflow, &["metadata"])?.retain(|_, value| !value.is_null());
    Ok(workflow)
}

pub(crate) fn resubmission(old: &Value, parameters: &[String]) -> Result<Value, String> {
    let (metadata, name) = (&old["metadata"], old["metadata"]["name"].as_str().unwrap_or_default());
    let prefix = metadata["generateName"].as_str().map_or_else(|| format!("{name}-"), str::to_owned);
    let mut workflow = json!({"metadata": {"generateName": prefix}, "spec": old["spec"]});
    for field in
        ["labels", "annotations", "ownerReferences"].into_iter().filter(|field| !metadata[field].is_null())
    {
        workflow["metadata"][field] = metadata[field].clone();
    }
    // A deadline of 0 was how the run was terminated.
    object(&mut workflow, &["spec"])?
        .retain(|field, value| field != "shutdown" && (field != "activeDeadlineSeconds" || *value != 0));
    let kept = object(&mut workflow, &["metadata", "labels"])?;
    kept.retain(|label, _| {
        !label.starts_with(CREATOR)
            && ![labels::PHASE, labels::COMPLETED, labels::ARCHIVING_STATUS].contains(&&**label)
    });
    kept.insert(labels::RESUBMITTED_FROM.into(), name.into());
    object(&mut workflow, &["metadata", "annotations"])?.retain(|annotation, _| {
        ![labels::RUN, labels::RETRY_COMMAND, labels::ITEM_PROGRESS].contains(&&**annotation)
    });
    override_parameters(&mut workflow, parameters)?;
    Ok(workflow)
}

/// Makes a resubmission what `argo resubmit --memoized` would create, but for the nodes: the coordinator has
/// those. `marker` names the run that they are from.
pub(crate) fn memoize(workflow: &mut Value, marker: String) {
    workflow["metadata"]["annotations"][labels::RUN] = marker.into();
    workflow["status"] = json!({"conditions": [{"type": "Completed", "status": "False"}]});
}

/// A user's name as a label's value, the way Argo writes it.
pub(crate) fn label_value(text: &str) -> String {
    let safe: String =
        text.chars().map(|c| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '-' }).collect();
    safe[safe.len().saturating_sub(63)..].trim_matches(|c: char| !c.is_ascii_alphanumeric()).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parameter_replaces_its_namesake_and_keeps_its_equals_signs() {
        let mut workflow =
            json!({"spec": {"arguments": {"parameters": [{"name": "a", "valueFrom": {}}, {"name": "b"}]}}});
        override_parameters(&mut workflow, &["a=x=y".into(), "c=".into()]).unwrap();
        assert_eq!(
            workflow["spec"]["arguments"]["parameters"],
            json!([{"name": "a", "value": "x=y"}, {"name": "b"}, {"name": "c", "value": ""}])
        );
    }

    #[test]
    fn a_member_of_the_wrong_type_is_named() {
        let options = SubmitOptions { labels: Some("a=b".into()), ..SubmitOptions::default() };
        assert_eq!(
            options.apply(&mut json!({"metadata": {"labels": []}})),
            Err("metadata.labels must be an object".into())
        );
        assert_eq!(options.apply(&mut json!({"metadata": 1})), Err("metadata must be an object".into()));
    }

    #[test]
    fn a_resubmission_forgets_how_the_first_run_ended() {
        let old = json!({
            "metadata": {
                "name": "a", "uid": "1", "finalizers": [labels::FINALIZER],
                "labels": {"team": "x", labels::PHASE: "Failed", labels::COMPLETED: "true", CREATOR: "b"},
                "annotations": {"note": "y", labels::RUN: "z"},
            },
            "spec": {"shutdown": "Stop", "entrypoint": "main"},
            "status": {"phase": "Failed"},
        });
        let metadata = json!({"generateName": "a-", "labels": {"team": "x", labels::RESUBMITTED_FROM: "a"}, "annotations": {"note": "y"}});
        assert_eq!(
            resubmission(&old, &[]),
            Ok(json!({"metadata": metadata, "spec": {"entrypoint": "main"}}))
        );
    }

    #[test]
    fn any_user_name_makes_a_label() {
        assert_eq!(label_value("system:serviceaccount:a:b"), "system-serviceaccount-a-b");
        assert_eq!(label_value(&format!("{}é", "a".repeat(70))), "a".repeat(62));
    }
}
