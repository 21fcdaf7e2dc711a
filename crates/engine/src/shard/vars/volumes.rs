//! `spec.volumes`, whose tags may name the inputs and steps of the templates around a pod.

use std::borrow::Cow;

use serde_json::Value;
use tiphys_model::{Node, State, Var};

use super::facts::Facts;
use super::scope::Vars;

/// The key of `NodeData::vars` under which a child shard has the volumes, as far as the shards above
/// have substituted them. No tag can name it.
const CAPTURED: &str = "{{volumes}}";

/// The workflow's volumes for the pod of `node`. As in Argo, the outermost template goes first.
pub fn around<'a>(facts: Facts<'a>, node: &Node) -> Cow<'a, Value> {
    let plan = &facts.program.plan;
    let mut volumes = Cow::Borrowed(match facts.tree.top().data.vars.get(CAPTURED) {
        Some(Var::Json(captured)) => captured,
        _ => &plan.spec["volumes"],
    });
    if !plan.volumes_read_templates {
        return volumes;
    }
    let above = facts.tree.paths_above(&node.path).into_iter().filter_map(|path| facts.tree.get(&path));
    for frame in above.filter(|above| matches!(above.state, State::Steps { .. } | State::Dag)) {
        let vars = Vars::inside(facts, frame).for_volumes();
        for (index, volume) in volumes.to_mut().as_array_mut().into_iter().flatten().enumerate() {
            // One that names an absent output harms only the pods that mount it.
            if let Ok(rendered) = vars.render_json(&format!("volumes[{index}]"), volume.clone()) {
                *volume = rendered;
            }
        }
    }
    volumes
}

/// What the child shards under the fan-out `node` need, if anything.
pub fn capture(facts: Facts, node: &Node) -> Option<(String, Var)> {
    facts
        .program
        .plan
        .volumes_read_templates
        .then(|| (CAPTURED.to_owned(), Var::Json(around(facts, node).into_owned())))
}
