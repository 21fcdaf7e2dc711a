//! What is compared of a run: its status and its pods, less the times and each controller's own machinery.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::case::Run;
use super::pods;
use crate::corpus::nodes;
use crate::objects::NODE_NAME_ANNOTATION;

const NODE_ID_ANNOTATION: &str = "workflows.argoproj.io/node-id";
pub const WORKFLOW: &str = "workflow";
/// The field with the text of a message. It is not compared, but tells what went wrong.
pub const WORDING: &str = "wording";
/// The name at the end of an edge that leads to no node.
const NO_NODE: &str = "@?";
/// Stands for the value of a field of which only the presence is compared.
const PRESENT: &str = "(set)";

/// The fields of a node, or of the status, whose values are compared. Of the rest, only the presence is.
const VALUED: [&str; 16] = [
    "daemoned",
    "displayName",
    "hostNodeName",
    "id",
    "inputs",
    "memoizationStatus",
    "nodeFlag",
    "outputs",
    "persistentVolumeClaims",
    "phase",
    "podIP",
    "progress",
    "templateName",
    "templateRef",
    "templateScope",
    "type",
];
/// The order of a node's edges follows timing in Argo, so they are compared as sets.
const EDGES: [&str; 3] = ["boundaryID", "children", "outboundNodes"];
/// Whether these are set depends on how long pods and earlier runs took.
const TIMED: [&str; 2] = ["estimatedDuration", "resourcesDuration"];

/// By subject, which is [`WORKFLOW`], `node NAME` or `pod NAME`, and then by field.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Facts(BTreeMap<String, Fields>);

type Fields = BTreeMap<String, Value>;

/// A field that differs. Null stands for one that is not set.
#[derive(Clone, Debug, Serialize)]
pub struct Difference {
    pub subject: String,
    /// Empty if only one side has the subject.
    pub field: String,
    pub argo: Value,
    pub tiphys: Value,
}

impl Facts {
    pub fn of(run: &Run) -> Self {
        let Run { workflow, pods } = run;
        let (mut facts, status) = (Self::default(), &workflow["status"]);
        // A node's name begins with the workflow's, which says nothing.
        let short = |name: &Value| {
            let rest = text(name).strip_prefix(text(&workflow["metadata"]["name"]));
            rest.map_or(NO_NODE.into(), |rest| format!("@{rest}"))
        };
        let name_of = |id: &Value| short(&status["nodes"][text(id)]["name"]);
        let describe = |object: &Value| {
            let mut fields = Fields::new();
            for (field, value) in object.as_object().into_iter().flatten().filter(|(_, value)| is_set(value))
            {
                // The message of a skipped node has its condition, with the values in it.
                let is_condition = field == "message" && object["phase"] == "Skipped";
                if object.get("id").is_none() && field == "outputs" {
                    // Global outputs are in the order in which their steps ended.
                    let mut outputs = value.clone();
                    for list in outputs
                        .as_object_mut()
                        .into_iter()
                        .flat_map(|it| it.values_mut())
                        .filter_map(Value::as_array_mut)
                    {
                        list.sort_by_key(|output| text(&output["name"]).to_owned());
                    }
                    flatten(field, &outputs, &mut fields);
                } else if field == "message" && !is_condition {
                    fields.insert(field.clone(), PRESENT.into());
                    fields.insert(WORDING.into(), value.clone());
                } else if VALUED.contains(&field.as_str()) || is_condition {
                    flatten(field, value, &mut fields);
                } else if EDGES.contains(&field.as_str()) {
                    let ids = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
                    fields.insert(field.clone(), json!(ids.iter().map(name_of).collect::<BTreeSet<_>>()));
                } else if !TIMED.contains(&field.as_str()) {
                    fields.insert(field.clone(), PRESENT.into());
                }
            }
            fields
        };
        facts.0.insert(WORKFLOW.into(), describe(status));
        facts
            .0
            .extend(nodes(workflow).map(|node| (format!("node {}", short(&node["name"])), describe(node))));
        for pod in pods {
            // Argo substitutes tags in the name that a pod carries, so the id finds its node more surely.
            let annotations = &pod["metadata"]["annotations"];
            let node = status["nodes"].get(text(&annotations[NODE_ID_ANNOTATION]));
            let name = node.map_or(&annotations[NODE_NAME_ANNOTATION], |node| &node["name"]);
            // Argo's agent and its pods for artifact GC stand for no node.
            if name.is_string() {
                flatten("", &pods::essence(pod), facts.0.entry(format!("pod {}", short(name))).or_default());
            }
        }
        let uid = text(&workflow["metadata"]["uid"]);
        for value in facts.0.values_mut().flat_map(Fields::values_mut) {
            if let Some(text) = value.as_str().filter(|text| !uid.is_empty() && text.contains(uid)) {
                *value = text.replace(uid, "(uid)").into();
            }
        }
        let spec = workflow["spec"].to_string();
        if ["workflow.duration", "workflow.failures", "workflow.creationTimestamp"]
            .iter()
            .any(|it| spec.contains(it))
        {
            facts.0.values_mut().flat_map(Fields::values_mut).for_each(hide_times);
        }
        facts
    }

    /// Null if it is not set.
    pub fn get(&self, subject: &str, field: &str) -> &Value {
        self.0.get(subject).and_then(|fields| fields.get(field)).unwrap_or(&Value::Null)
    }

    pub fn fields(&self, subject: &str) -> impl Iterator<Item = (&String, &Value)> + use<'_> {
        self.0.get(subject).into_iter().flatten()
    }

    pub fn subjects(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn differences(argo: &Self, tiphys: &Self) -> Vec<Difference> {
        let mut found = Vec::new();
        for subject in argo.subjects().chain(tiphys.subjects()).collect::<BTreeSet<_>>() {
            let mut add = |field: &str, argo: Value, tiphys: Value| {
                found.push(Difference { subject: subject.into(), field: field.into(), argo, tiphys });
            };
            match (argo.0.get(subject), tiphys.0.get(subject)) {
                (Some(left), Some(right)) if left == right => {}
                (Some(left), Some(right)) => {
                    for field in left.keys().chain(right.keys()).collect::<BTreeSet<_>>() {
                        let (left, right) = (argo.get(subject, field), tiphys.get(subject, field));
                        if left != right && field != WORDING {
                            add(field, left.clone(), right.clone());
                        }
                    }
                }
                (left, right) => {
                    let outline = |fields: &Fields| fields.get("phase").cloned().unwrap_or(PRESENT.into());
                    add("", left.map(outline).unwrap_or_default(), right.map(outline).unwrap_or_default());
                }
            }
        }
        found
    }
}

impl Difference {
    /// What it has in common with the same fault in another workflow.
    pub fn kind(&self) -> String {
        let subject = self.subject.split(' ').next().unwrap_or_default();
        let side = match (&self.argo, &self.tiphys) {
            (Value::Null, _) => " only in Tiphys".into(),
            (_, Value::Null) => " only in Argo".into(),
            (argo, tiphys) if self.field == "phase" => {
                format!(" {} in Argo, {} in Tiphys", text(argo), text(tiphys))
            }
            _ => String::new(),
        };
        format!("{} {}", subject, without_brackets(&self.field)).trim_end().to_owned() + &side
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { subject, field, argo, tiphys } = self;
        write!(f, "{subject}: {field} is {argo} in Argo, {tiphys} in Tiphys")
    }
}

/// Drops what is between square brackets.
pub fn without_brackets(text: &str) -> String {
    text.split('[').map(|part| part.split_once(']').map_or(part, |(_, rest)| rest)).collect()
}

/// One field for each text or number. A list of named things goes by their names, and has their order too.
fn flatten(path: &str, value: &Value, into: &mut Fields) {
    match value {
        Value::Object(fields) => {
            let is_free = ["annotations", "labels", "nodeSelector"].contains(&path);
            for (field, value) in fields {
                let path = if is_free { format!("{path}[{field}]") } else { format!("{path}.{field}") };
                flatten(path.trim_start_matches('.'), value, into);
            }
        }
        Value::Array(items) if !items.is_empty() && items.iter().all(|item| item["name"].is_string()) => {
            let mut names = Vec::new();
            for mut item in items.iter().cloned() {
                let name = item.as_object_mut().and_then(|fields| fields.remove("name")).unwrap_or_default();
                let again = "'".repeat(names.iter().filter(|known| **known == name).count());
                flatten(&format!("{path}[{}{again}]", text(&name)), &item, into);
                names.push(name);
            }
            into.insert(path.into(), names.into());
        }
        Value::Null => {}
        // Go leaves these out of its JSON.
        Value::Bool(false) if path.ends_with(".optional") || path.ends_with(".clusterScope") => {}
        Value::String(text) if text.is_empty() && path.ends_with(".revision") => {}
        // It writes this one although it is not set, which means nothing to an executor.
        Value::String(text)
            if text.is_empty() && path.starts_with("executor.") && path.ends_with(".http.url") => {}
        Value::Array(items) if items.is_empty() => {}
        _ => drop(into.insert(path.into(), value.clone())),
    }
}

/// Takes timestamps, and durations as `workflow.duration` has them, out of texts.
fn hide_times(value: &mut Value) {
    static TIME: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ|\b\d+\.\d{6}\b").expect("the pattern is valid")
    });
    match value {
        Value::String(text) => *text = TIME.replace_all(text, "(time)").into_owned(),
        Value::Array(items) => items.iter_mut().for_each(hide_times),
        _ => {}
    }
}

/// No client of Argo's can tell an empty list or map from a missing one.
fn is_set(value: &Value) -> bool {
    !(value.is_null() || *value == json!({}) || *value == json!([]))
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run() -> Value {
        let inputs = json!({"parameters": [{"name": "a", "value": "3.10"}, {"name": "b", "value": ""}]});
        let status = json!({"phase": "Succeeded", "outputs": inputs, "nodes": {
            "w": {"id": "w", "name": "w", "type": "DAG", "phase": "Succeeded", "children": ["w-1", "w-2"]},
            "w-1": {"id": "w-1", "name": "w.a", "phase": "Succeeded", "boundaryID": "w", "inputs": inputs},
            "w-2": {"id": "w-2", "name": "w.b", "phase": "Failed", "message": "why", "startedAt": "1"},
        }});
        let main = json!({"name": "main", "args": ["x"], "env": [{"name": "A", "value": "1"}]});
        let annotations = json!({NODE_NAME_ANNOTATION: "w.a"});
        let spec = json!({"containers": [main], "volumes": [{"name": "v", "secret": {"secretName": "s"}}]});
        let pod = json!({"metadata": {"annotations": annotations}, "spec": spec});
        json!({"workflow": {"metadata": {"name": "w"}, "status": status}, "pods": [pod]})
    }

    #[test]
    fn values_and_the_presence_of_fields_can_differ_and_times_and_the_order_of_edges_cannot() {
        let facts = |run: Value| Facts::of(&serde_json::from_value(run).unwrap());
        for (pointer, value, expected) in [
            ("/workflow/status/phase", json!("Failed"), "workflow phase Succeeded in Argo, Failed in Tiphys"),
            (
                "/workflow/status/outputs/parameters/0/value",
                json!("3.1"),
                "workflow outputs.parameters.value",
            ),
            ("/workflow/status/nodes/w-1/id", json!("w-3"), "node id"),
            ("/workflow/status/nodes/w-1/boundaryID", json!("w-2"), "node boundaryID"),
            (
                "/workflow/status/nodes/w-1/inputs/parameters/1/value",
                json!(null),
                "node inputs.parameters.value only in Argo",
            ),
            ("/workflow/status/nodes/w-2/message", json!(null), "node message only in Argo"),
            ("/workflow/status/nodes/w-2/startedAt", json!("2"), ""),
            ("/workflow/status/nodes/w/children", json!(["w-1"]), "node children"),
            ("/workflow/status/nodes/w/children", json!(["w-2", "w-1"]), ""),
            ("/pods/0/spec/containers/0/args/0", json!("y"), "pod containers.args"),
            ("/pods/0/spec/containers/0/env/0/value", json!("2"), "pod containers.env.value"),
            ("/pods/0/spec/volumes/0/secret/secretName", json!("t"), "pod volumes.secret.secretName"),
            ("/pods", json!([]), "pod only in Argo"),
        ] {
            let mut ours = run();
            *ours.pointer_mut(pointer).unwrap() = value;
            let kinds: Vec<_> =
                Facts::differences(&facts(run()), &facts(ours)).iter().map(Difference::kind).collect();
            assert_eq!(kinds.join("; "), expected, "{pointer}");
        }
    }
}
