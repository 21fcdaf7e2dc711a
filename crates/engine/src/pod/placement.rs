//! What narrows a pod's choice of node after the user's patches.

use serde_json::{Value, json};

use crate::Error;
use crate::error::Result;
use crate::json::{append, take, take_list};

const REQUIRED: [&str; 3] = ["affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution"];

/// Turns `nodeName`, which a gated pod may not have, into an affinity, and keeps a retry off `avoid_hosts`.
pub(super) fn constrain(spec: &mut Value, avoid_hosts: &[String]) -> Result<()> {
    if let Some(node) = take(spec, "nodeName").as_str().filter(|node| !node.is_empty()) {
        // With one node to choose from, avoiding it would leave the retry Pending for ever.
        return require(
            spec,
            "matchFields",
            &json!({"key": "metadata.name", "operator": "In", "values": [node]}),
        );
    }
    if avoid_hosts.is_empty() {
        return Ok(());
    }
    let elsewhere = json!({"key": "kubernetes.io/hostname", "operator": "NotIn", "values": avoid_hosts});
    require(spec, "matchExpressions", &elsewhere)
}

/// Terms are alternatives, so a requirement goes into each of them.
fn require(spec: &mut Value, kind: &str, requirement: &Value) -> Result<()> {
    let mut required = spec;
    for field in REQUIRED {
        required = &mut required[field];
        if required.is_null() {
            *required = json!({});
        } else if !required.is_object() {
            return Err(Error::Invalid(format!("{field}: expected a map, and found {required}")));
        }
    }
    let mut terms = take_list(required, "nodeSelectorTerms");
    if terms.is_empty() {
        terms.push(json!({}));
    }
    for term in &mut terms {
        append(term, kind, [requirement.clone()]);
    }
    append(required, "nodeSelectorTerms", terms);
    Ok(())
}
