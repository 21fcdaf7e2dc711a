//! Halts: how they spread down a tree, and what a halted node ends as.

use tiphys_model::{Halt, Node, Path, Phase, Role, Stage};

use super::census::is_single;
use super::limits::{Hold, boundary_path};
use super::{Flow, Shard, Step};

pub(super) const FAIL_FAST: &str = "template has failed or errored children and failFast enabled";

/// The part of a parent's halt that reaches a child with this role.
pub(super) fn inherited(halt: Option<Halt>, role: Role) -> Option<Halt> {
    halt.filter(|halt| match role {
        Role::Exit => !halt.spares_exit_handlers(),
        Role::Hook => *halt > Halt::Dismiss,
        _ => true,
    })
}

/// The halt that has cut a Steps, a group or a DAG short, so that `continueOn` forgives nothing in it.
pub(super) fn cutting_short(shard: &Shard, node: &Node) -> Option<Halt> {
    node.halt.filter(|halt| *halt >= Halt::Deadline || shard.head.broken.is_some())
}

/// The name of the `spec.shutdown` strategy behind a halt.
pub(super) fn strategy(halt: Halt) -> Option<&'static str> {
    match halt {
        Halt::Stop => Some("Stop"),
        Halt::Terminate | Halt::Abandon => Some("Terminate"),
        Halt::FailFast | Halt::Dismiss | Halt::Deadline => None,
    }
}

pub(super) fn stopped_message(halt: Halt) -> Option<String> {
    strategy(halt).map(|strategy| format!("Stopped with strategy '{strategy}'"))
}

/// What a node ends as when a halt cuts it short.
pub(super) fn outcome(halt: Halt, had_pod: bool) -> (Phase, String) {
    // Argo's message has two spaces for a pod that existed, and users match on it.
    let gap = if had_pod { "  " } else { " " };
    match (halt, strategy(halt)) {
        (_, Some(strategy)) => (Phase::Failed, format!("workflow shutdown with strategy:{gap}{strategy}")),
        (Halt::Dismiss, _) => (Phase::Succeeded, String::new()),
        (Halt::Deadline, _) => (Phase::Failed, "Step exceeded its deadline".into()),
        _ => (Phase::Failed, FAIL_FAST.into()),
    }
}

impl Shard {
    /// Raises the halt of a node and of all that inherits it. Offered fan-outs pass it on as they step.
    pub(super) fn halt(&mut self, path: &Path, halt: Halt) {
        if self.tree[path].halt < Some(halt) {
            self.spread_halt(path, halt);
        }
    }

    pub(super) fn spread_halt(&mut self, path: &Path, halt: Halt) {
        let mut spared: Option<&Path> = None;
        let mut reached = Vec::new();
        for node in self.tree.subtree(path) {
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
            self.tree.update(&path, |node| node.halt = Some(halt));
            self.wake(&path);
        }
    }

    pub(super) fn conclude_halted(&mut self, path: &Path, halt: Halt) -> Step {
        let (phase, message) = outcome(halt, false);
        self.conclude(path, phase, message);
        Ok(Flow::Moved)
    }

    /// A node has failed, which trips the `failFast` of the template that calls it. The items of a
    /// fan-out with a failure budget trip it only once that is spent.
    pub(super) fn fail_fast(&mut self, path: &Path) {
        let node = &self.tree[path];
        let budgeted = |fanout: Path| !is_single(&self.tree[&fanout]) && self.budget_of(node).is_some();
        let counts = match node.role {
            Role::Step | Role::Task => true,
            Role::Item => !path.parent().is_some_and(budgeted),
            _ => false,
        };
        if counts {
            self.trip_fail_fast(path);
        }
    }

    /// Halts the template that calls `path`, if it has `failFast`, as far as it lies in this shard.
    pub(super) fn trip_fail_fast(&mut self, path: &Path) {
        let node = &self.tree[path];
        let Some(boundary) = boundary_path(node).filter(|_| self.is_fail_fast(node)) else { return };
        // In the same commit, or the slot that the failure frees would start an item in another shard.
        if let Some(slots) = self.limit(node, Hold::Slot) {
            self.permits.close(&slots);
        }
        let scope = if self.tree.get(&boundary).is_some() { boundary } else { self.tree.top.clone() };
        self.halt(&scope, Halt::FailFast);
    }

    /// Whether the template that calls `node` has `failFast`.
    pub(super) fn is_fail_fast(&self, node: &Node) -> bool {
        self.program.site_of(node).owner.is_some_and(|owner| self.program.plan[owner].fail_fast)
    }
}
