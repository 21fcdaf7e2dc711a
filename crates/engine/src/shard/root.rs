//! The workflow itself: lock, main tree, drain, exit handler, drain. The barrier comes after.

use tiphys_model::{Halt, Head, Node, Path, Phase, Query, Role, RootStage, Stage, State, Time, Var};

use super::vars::{FAILURES, STATUS};
use super::{Flow, Shard, Step, halt};
use crate::Program;

/// The head of a new run's root shard.
pub fn root_head(program: &Program, now: Time) -> Head {
    let top = Node {
        name: program.name().to_owned(),
        started_at: now,
        stage: Stage::Locks,
        state: State::Root(RootStage::Locks),
        ..Node::default()
    };
    Head { top, generation: program.spec.generation, started_at: now, ..Head::default() }
}

impl Shard {
    pub(super) fn step_root(&mut self, stage: RootStage) -> Step {
        let root = Path::root();
        if stage > RootStage::Locks
            && self.tree.top().halt < Some(Halt::Deadline)
            && let Some(deadline) = self.program.deadline(self.head.started_at)
            && self.has_come(&root, deadline)
        {
            self.halt(&root, Halt::Deadline);
        }
        let next = match stage {
            RootStage::Locks => return self.lock_workflow(&root),
            RootStage::Main if self.run_entry(&root) => RootStage::Failures,
            RootStage::Failures if self.list_failures(&root)? => RootStage::Exit,
            RootStage::Exit if !self.is_held_back(&root) && self.run_hooks(&root) => {
                let (phase, message) = self.judge_workflow(&root);
                self.conclude(&root, phase, message);
                self.finish(&root);
                return Ok(Flow::Moved);
            }
            _ => return Ok(Flow::Blocked),
        };
        self.tree.update(&root, |node| node.state = State::Root(next));
        Ok(Flow::Moved)
    }

    fn lock_workflow(&mut self, root: &Path) -> Step {
        let (program, now) = (self.program.clone(), self.now);
        // A reopened tree has to wind down. A new one has nothing to clean up after.
        let begun = self.tree.get(&root.child(0)).is_some();
        let halted = self.tree.top().halt;
        match halted {
            Some(halt) if !begun => {
                let (phase, message) = self.overrule(Phase::Failed, halt::outcome(halt, false).1);
                self.conclude(root, phase, message);
                self.finish(root);
                return Ok(Flow::Moved);
            }
            None if !self.lock(root, &program.plan.locks)? => return Ok(Flow::Blocked),
            _ => {}
        }
        self.head.started_at = now;
        self.tree.update(root, |node| (node.state, node.started_at) = (State::Root(RootStage::Main), now));
        self.set_message(root, "");
        self.enter_body(root)
    }

    /// Whether the main tree has ended.
    fn run_entry(&mut self, root: &Path) -> bool {
        let path = root.child(0);
        if self.tree.get(&path).is_none() {
            if !self.may_start(root) {
                return false;
            }
            self.spawn(self.draft(root, path.clone(), "", Role::Entry, Some(self.program.plan.entry)));
        }
        let entry = &self.tree[&path];
        if entry.stage != Stage::Done {
            if entry.daemoned {
                self.halt(&path, Halt::Dismiss);
            }
            return false;
        }
        let status = if entry.phase.is_failure() { entry.phase } else { Phase::Succeeded };
        let (status, _) = self.overrule(status, String::new());
        self.tree.update_data(root, |data| data.vars.insert(STATUS.into(), Var::text(status.as_str())));
        true
    }

    /// Whether `workflow.failures` is known, or not needed.
    fn list_failures(&mut self, root: &Path) -> Result<bool, String> {
        if !self.program.plan.reads_failures || self.tree.top().halt >= Some(Halt::Terminate) {
            return Ok(true);
        }
        let mut failures = self.tree.scratch(root).failures.take().unwrap_or_default();
        loop {
            let Some(page) =
                self.ask_for_nodes(root, || Query::Failures { after: failures.after.clone() })?
            else {
                self.tree.scratch(root).failures = Some(failures);
                return Ok(false);
            };
            if page.is_empty() {
                break;
            }
            failures.add(&self.program, page)?;
        }
        self.tree
            .update_data(root, |data| data.vars.insert(FAILURES.into(), Var::text(failures.into_text())));
        Ok(true)
    }

    /// A failed exit handler, or a hook that could not run, fails a workflow that had succeeded, and changes no other.
    fn judge_workflow(&self, root: &Path) -> (Phase, String) {
        let parts = [root.child(0), root.exit()];
        match parts.iter().filter_map(|path| self.tree.get(path)).find(|node| node.phase.is_failure()) {
            Some(node) => self.overrule(node.phase, node.message.clone()),
            None => {
                let failure = self.tree[root].data.hook_failure.clone();
                let (phase, message) = failure.unwrap_or((Phase::Succeeded, String::new()));
                self.overrule(phase, message)
            }
        }
    }

    fn overrule(&self, phase: Phase, message: String) -> (Phase, String) {
        let stopped = self.tree.top().halt.and_then(halt::stopped_message).filter(|_| phase.is_failure());
        match &self.head.broken {
            Some(cause) => (Phase::Error, cause.clone()),
            None => (phase, stopped.unwrap_or(message)),
        }
    }
}
