//! Taking in what clients write into Suspend nodes: `resume`, `stop` with a selector, and `node set`.
//!
//! Each status write is guarded by the version whose edits were taken in, so none can be overwritten unseen.

use serde_json::Value;
use tiphys_engine::view::CUT_MARK;
use tiphys_engine::{names, view};
use tiphys_model::mail::Edit;
use tiphys_model::{Node, Phase, Run, ShardId};

use super::action::{Action, Decided};
use super::known::Known;
use super::workflow::Workflow;
use crate::decide::mailbox::Instruction;

pub(super) fn pass_on(known: &Known, run: &Run, object: &Workflow) -> Decided<()> {
    let (written, shown) = (object.suspend_nodes(), known.cache.suspend_nodes.as_ref());
    if written.is_empty() || shown == Some(&written) || !known.shows(object, run) {
        return Ok(());
    }
    let Ok(program) = known.program(run)? else { return Ok(()) };
    let waiting = known.facts.nodes.as_ref().ok_or(Action::ReadSuspended(run.id))?;
    let edited = |(shard, row): &(ShardId, Node)| {
        let id = names::node_id(&run.name, row);
        let written = written.get(&id)?;
        // A new leader does not know what was shown, and goes by the row.
        let before = match shown {
            Some(shown) => shown.get(&id).cloned(),
            None => view::node(program, row),
        };
        Some(Instruction::Edit { shard: *shard, edit: edit(row, &before?, written)?, command: None })
    };
    Err(Action::SendEdits(waiting.iter().filter_map(edited).collect()))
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
        if !old["value"].is_null() {
            return None;
        }
        Some((parameter["name"].as_str()?.to_owned(), whole(&parameter["value"])?))
    };
    let edit = Edit {
        path: row.path.clone(),
        phase: written["phase"].as_str().and_then(Phase::parse).filter(|phase| phase.is_terminal()),
        message: if written["message"] == before["message"] { None } else { whole(&written["message"]) },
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
