//! Taking in what clients write into Suspend nodes: `resume`, `stop` with a selector, and `node set`.
//!
//! Each status write is guarded by the version whose edits were taken in, so none can be overwritten unseen.

use std::collections::BTreeMap;
use std::time::Instant;

use serde_json::Value;
use tiphys_engine::view::CUT_MARK;
use tiphys_engine::{names, view};
use tiphys_model::mail::Edit;
use tiphys_model::{Node, Phase, Run};

use super::object::Workflow;
use super::publish::INTERVAL;
use super::visit::Visit;
use crate::decide::Order;
use crate::trouble::Result;

/// The object shows a few hundred of the first. Many more may have begun to wait since it was written.
const SUSPENDED_READ: usize = 20_000;

/// The object's Suspend nodes by id, as we last wrote them or took them in.
#[derive(Debug, PartialEq)]
pub(super) struct Shown(BTreeMap<String, Value>);

impl Shown {
    pub fn of(object: &Workflow) -> Self {
        let nodes = object.nodes().into_iter().flatten().filter(|(_, node)| node["type"] == "Suspend");
        Self(nodes.map(|(id, node)| (id.clone(), node.clone())).collect())
    }
}

impl Visit<'_> {
    pub async fn take_in_edits(&mut self, run: &Run, object: &Workflow) -> Result<()> {
        let now = Shown::of(object);
        if now.0.is_empty() || self.memory.shown.as_ref() == Some(&now) || !self.shows(object, run) {
            return Ok(());
        }
        let Ok(program) = self.program(run).await? else { return Ok(()) };
        let mut orders = Vec::new();
        for (shard, row) in self.term.store.pictures().suspended(run.id, SUSPENDED_READ).await? {
            let id = names::node_id(&run.name, &row);
            let Some(written) = now.0.get(&id) else { continue };
            // A new leader does not know what was shown, and goes by the row.
            let before = match &self.memory.shown {
                Some(shown) => shown.0.get(&id).cloned(),
                None => view::node(&program, &row),
            };
            let edit = before.and_then(|before| edit(&row, &before, written));
            orders.extend(edit.map(|edit| self.term.desk.order(Order::Edit { shard, edit, command: None })));
        }
        if !futures::future::try_join_all(orders).await?.is_empty() {
            // Gives the shard time to apply them, so that the user does not see them undone for a moment.
            self.memory.next_write = Some(Instant::now() + INTERVAL / 2);
        }
        self.memory.shown = Some(now);
        Ok(())
    }
}

/// What a client changed between `before` and `written`, for the node that waits in `row`.
fn edit(row: &Node, before: &Value, written: &Value) -> Option<Edit> {
    // Otherwise the object shows the node of the same name from before a retry.
    if before["phase"] != "Running" || before["startedAt"] != written["startedAt"] {
        return None;
    }
    let whole = |text: &Value| text.as_str().filter(|text| !text.ends_with(CUT_MARK)).map(str::to_owned);
    let parameters = |node: &Value| node["outputs"]["parameters"].as_array().cloned().unwrap_or_default();
    let old_parameters = parameters(before);
    let supplied = |parameter: Value| {
        let old = old_parameters.iter().find(|old| old["name"] == parameter["name"])?;
        let value = whole(&parameter["value"]).filter(|_| old["value"].is_null())?;
        Some((parameter["name"].as_str()?.to_owned(), value))
    };
    let edit = Edit {
        path: row.path.clone(),
        phase: written["phase"].as_str().and_then(Phase::parse).filter(|phase| phase.is_terminal()),
        message: whole(&written["message"]).filter(|_| written["message"] != before["message"]),
        outputs: parameters(written).into_iter().filter_map(supplied).collect(),
    };
    (edit.phase.is_some() || edit.message.is_some() || !edit.outputs.is_empty()).then_some(edit)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn node(phase: &str, started: &str, value: Option<&str>) -> Value {
        json!({"phase": phase, "startedAt": started, "outputs": {"parameters": [{"name": "go", "value": value}]}})
    }

    #[test]
    fn a_phase_a_message_and_a_supplied_value_are_edits() {
        let mut written = node("Failed", "t", Some("no"));
        written["message"] = "why".into();
        let outputs = [("go".into(), "no".into())].into();
        let expected =
            Edit { phase: Some(Phase::Failed), message: Some("why".into()), outputs, ..Edit::default() };
        assert_eq!(edit(&Node::default(), &node("Running", "t", None), &written), Some(expected));
    }

    #[test]
    fn what_we_wrote_ourselves_is_no_edit() {
        let cut = format!("long{CUT_MARK}");
        for (before, written) in [
            (node("Running", "t", Some("a")), node("Running", "t", Some("a"))),
            (node("Running", "t", None), node("Running", "t", Some(&cut))),
            (node("Running", "after the retry", None), node("Failed", "t", None)),
            (node("Failed", "t", None), node("Failed", "t", None)),
        ] {
            assert_eq!(edit(&Node::default(), &before, &written), None, "{written}");
        }
    }
}
