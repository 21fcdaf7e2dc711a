//! Compares the node trees of two Workflows.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::corpus::nodes;

const FIELDS: [&str; 5] = ["id", "displayName", "type", "phase", "templateName"];
/// The order of a node's edges follows timing in Argo, so they are compared as sets.
const EDGES: [&str; 3] = ["boundaryID", "children", "outboundNodes"];

/// One line for each difference.
pub fn differences(argo: &Value, ours: &Value) -> Vec<String> {
    let (left, right) = (facts(argo), facts(ours));
    let mut lines = Vec::new();
    let (theirs, own) = (&argo["status"], &ours["status"]);
    if theirs["phase"] != own["phase"] {
        lines.push(format!(
            "the workflow: {} {} in Argo, {} {} in Tiphys",
            theirs["phase"], theirs["message"], own["phase"], own["message"]
        ));
    }
    for name in left.keys().chain(right.keys()).collect::<BTreeSet<_>>() {
        match (left.get(name), right.get(name)) {
            (Some(left), Some(right)) => {
                let fields = FIELDS.iter().chain(&EDGES).zip(left.iter().zip(right));
                let unequal = fields.filter(|(_, (left, right))| left != right);
                lines.extend(unequal.map(|(field, (left, right))| {
                    format!("{name}: {field} is [{left}] in Argo, [{right}] in Tiphys")
                }));
            }
            (Some(only), None) => lines.push(format!("{name}: {} {}, only in Argo", only[2], only[3])),
            (None, Some(only)) => lines.push(format!("{name}: {} {}, only in Tiphys", only[2], only[3])),
            (None, None) => {}
        }
    }
    lines
}

/// By node name, the values of [`FIELDS`] and then of [`EDGES`].
fn facts(workflow: &Value) -> BTreeMap<&str, Vec<String>> {
    let name_of = |id: &Value| {
        let id = text(id);
        workflow["status"]["nodes"][id]["name"].as_str().map_or_else(|| format!("{id}?"), str::to_owned)
    };
    let describe = |node: &Value| {
        let edges = EDGES.iter().map(|field| {
            let ids = match &node[field] {
                Value::Null => &[],
                Value::Array(ids) => ids.as_slice(),
                id => std::slice::from_ref(id),
            };
            Vec::from_iter(ids.iter().map(name_of).collect::<BTreeSet<_>>()).join(", ")
        });
        FIELDS.iter().map(|field| text(&node[field]).to_owned()).chain(edges).collect()
    };
    nodes(workflow).map(|node| (text(&node["name"]), describe(node))).collect()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn workflow() -> Value {
        json!({"status": {"phase": "Succeeded", "nodes": {
            "w": {"id": "w", "name": "w", "type": "DAG", "phase": "Succeeded", "children": ["w-1", "w-2"]},
            "w-1": {"id": "w-1", "name": "w.a", "type": "Pod", "phase": "Succeeded", "boundaryID": "w"},
            "w-2": {"id": "w-2", "name": "w.b", "type": "Pod", "phase": "Succeeded", "boundaryID": "w"},
        }}})
    }

    #[test]
    fn every_compared_field_can_differ_and_the_order_of_edges_cannot() {
        for (pointer, value, expected) in [
            ("/phase", json!("Failed"), 1),
            ("/nodes/w-1/id", json!("w-3"), 1),
            ("/nodes/w-1/type", json!("Retry"), 1),
            ("/nodes/w-1/phase", json!("Failed"), 1),
            ("/nodes/w-1/boundaryID", json!("w-2"), 1),
            ("/nodes/w-1/name", json!("w.c"), 3),
            ("/nodes/w/children", json!(["w-1"]), 1),
            ("/nodes/w/children", json!(["w-2", "w-1"]), 0),
        ] {
            let mut ours = workflow();
            *ours["status"].pointer_mut(pointer).unwrap() = value;
            assert_eq!(differences(&workflow(), &ours).len(), expected, "{pointer}");
        }
    }
}
