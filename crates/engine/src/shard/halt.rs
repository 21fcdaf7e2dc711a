//! Halts: how they spread down a tree, and what a halted node ends as.

use tiphys_model::{Halt, Node, Path, Phase, Role, Stage};

use super::context::Context;

pub const FAIL_FAST: &str = "template has failed or errored children and failFast enabled";

/// The part of a parent's halt that reaches a child with this role.
pub fn inherited(halt: Option<Halt>, role: Role) -> Option<Halt> {
    halt.filter(|halt| match role {
        // An exit handler may need the pool.
        Role::Exit | Role::Pool => !halt.spares_exit_handlers(),
        Role::Hook => *halt > Halt::Dismiss,
        _ => true,
    })
}

/// The halt that has cut a Steps, a group or a DAG short, so that `continueOn` forgives nothing in it.
pub fn cutting_short(cx: &Context, node: &Node) -> Option<Halt> {
    node.halt.filter(|halt| *halt >= Halt::Deadline || cx.run.broken.is_some())
}

/// The name of the `spec.shutdown` strategy behind a halt.
fn strategy(halt: Halt) -> Option<&'static str> {
    match halt {
        Halt::Stop => Some("Stop"),
        Halt::Terminate | Halt::Abandon => Some("Terminate"),
        Halt::FailFast | Halt::Dismiss | Halt::Deadline => None,
    }
}

pub fn stopped_message(halt: Halt) -> Option<String> {
    strategy(halt).map(|strategy| format!("Stopped with strategy '{strategy}'"))
}

/// What a node ends as when a halt cuts it short.
pub fn result(halt: Halt, had_pod: bool) -> (Phase, String) {
    // Argo's message has two spaces for a pod that existed, and users match on it.
    let gap = if had_pod { "  " } else { " " };
    match (halt, strategy(halt)) {
        (_, Some(strategy)) => (Phase::Failed, format!("workflow shutdown with strategy:{gap}{strategy}")),
        (Halt::Dismiss, _) => (Phase::Succeeded, String::new()),
        (Halt::Deadline, _) => (Phase::Failed, "Step exceeded its deadline".into()),
        _ => (Phase::Failed, FAIL_FAST.into()),
    }
}

/// Raises the halt of a node and of all that inherits it. Offered fan-outs pass it on as they step.
pub fn raise(cx: &mut Context, path: &Path, halt: Halt) {
    if cx.tree[path].halt < Some(halt) {
        spread(cx, path, halt);
    }
}

/// Halts the whole shard.
pub fn raise_all(cx: &mut Context, halt: Halt) {
    raise(cx, &cx.tree.top_path(), halt);
}

/// Raises it in the subtree even if the node at `path` has it already.
pub fn spread(cx: &mut Context, path: &Path, halt: Halt) {
    let mut spared: Option<&Path> = None;
    let mut reached = Vec::new();
    for node in cx.tree.subtree(path) {
        if spared.is_some_and(|spared| node.path.starts_with(spared)) {
            continue;
        }
        if node.path != *path && inherited(Some(halt), node.role).is_none() {
            spared = Some(&node.path);
        } else if node.stage != Stage::Done && node.halt < Some(halt) {
            reached.push(node.path.clone());
        }
    }
    for path in reached {
        cx.tree.update(&path, |node| node.halt = Some(halt));
        cx.agenda.wake(&path);
    }
}
