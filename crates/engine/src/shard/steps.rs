//! Steps templates and their groups.

use tiphys_lang::plan::{Body, Site};
use tiphys_model::mail::Report;
use tiphys_model::{Node, Path, Phase, Role, SiteId, Stage, State};

use super::call::is_call_error;
use super::{Flow, Shard, Step, halt};
use crate::{Program, names};

fn groups<'a>(program: &'a Program, node: &Node) -> &'a [Vec<SiteId>] {
    match &program.template_of(node).body {
        Body::Steps(groups) => groups,
        _ => &[],
    }
}

pub(super) fn continues_on(site: &Site, phase: Phase) -> bool {
    phase == Phase::Failed && site.continue_on_failed || phase == Phase::Error && site.continue_on_error
}

impl Shard {
    pub(super) fn step_steps(&mut self, path: &Path, group: u32) -> Step {
        let node = &self.tree[path];
        let next = match self.tree.get(&path.child(group)) {
            Some(latest) if latest.stage != Stage::Done => return Ok(Flow::Blocked),
            Some(latest) if latest.phase.is_failure() => {
                // In Argo the error of a step's hook is that of the workflow, if nothing lies between.
                let is_fatal = node.role == Role::Entry
                    && latest.phase == Phase::Error
                    && self.tree.children(&latest.path).any(has_failed_hook);
                let phase = if is_fatal { Phase::Error } else { Phase::Failed };
                return self.end_template(path, phase, latest.message.clone());
            }
            Some(_) => group + 1,
            None => group,
        };
        // A manual retry has kept it, and has run an earlier group again for its daemons.
        if self.tree.get(&path.child(next)).is_some() {
            self.tree.update(path, |node| node.state = State::Steps { group: next });
            self.step(&path.child(next));
            return Ok(Flow::Moved);
        }
        if next as usize >= groups(&self.program, node).len() {
            return self.end_template(path, Phase::Succeeded, String::new());
        }
        if let Some(halt) = node.halt {
            let (phase, message) = halt::outcome(halt, false);
            return self.end_template(path, phase, message);
        }
        if !self.may_start(path) {
            return Ok(Flow::Blocked);
        }
        self.tree.update(path, |node| node.state = State::Steps { group: next });
        let group = self.draft(path, path.child(next), &format!("[{next}]"), Role::Group, None);
        self.spawn(Node { state: State::Group, stage: Stage::Body, phase: Phase::Running, ..group });
        Ok(Flow::Moved)
    }

    /// Ends a Steps or DAG node, once its daemons have.
    pub(super) fn end_template(&mut self, path: &Path, phase: Phase, message: String) -> Step {
        if !self.dismiss_daemons(path) {
            return Ok(Flow::Blocked);
        }
        if phase == Phase::Succeeded {
            if let Some(cause) = self.head.broken.clone().filter(|_| self.tree[path].halt.is_some()) {
                return Err(cause);
            }
            self.resolve_outputs(path)?;
        }
        self.conclude(path, phase, message);
        Ok(Flow::Moved)
    }

    pub(super) fn step_group(&mut self, path: &Path) -> Step {
        let program = self.program.clone();
        let sites = path.index().and_then(|group| groups(&program, &self.tree[path]).get(group as usize));
        let sites = sites.ok_or("the step group is not in the plan")?;
        let count = sites.len() as u32;
        while let index = self.tree.scratch(path).cursor
            && index < count
        {
            if self.tree.get(&path.child(index)).is_none() {
                if self.tree[path].halt.is_some() {
                    break;
                }
                let site = sites[index as usize];
                if !(self.may_start(path) && self.start_site(path, index, site, Role::Step, count - index)) {
                    return Ok(Flow::Blocked);
                }
            }
            self.tree.scratch(path).cursor += 1;
        }
        if self.tree.unfulfilled(path) > 0 {
            return Ok(Flow::Blocked);
        }
        let (phase, message) = self.judge_group(path, count);
        self.conclude(path, phase, message);
        Ok(Flow::Moved)
    }

    fn judge_group(&self, path: &Path, count: u32) -> (Phase, String) {
        let group = &self.tree[path];
        let steps: Vec<_> = self.tree.children(path).collect();
        let stopped = group.halt.is_some_and(|halt| halt.kills());
        if let Some(cause) = steps.iter().find_map(|step| start_error(step)).filter(|_| !stopped) {
            return (Phase::Error, cause);
        }
        if !stopped && steps.iter().any(|step| step.phase.is_failure() && self.is_fail_fast(step)) {
            return (Phase::Failed, halt::FAIL_FAST.into());
        }
        let forgives = halt::cutting_short(self, group).is_none();
        if let Some(id) = steps.iter().find_map(|step| self.unforgiven(step, forgives)) {
            return (Phase::Failed, format!("child '{id}' failed"));
        }
        let cut_short = |step: &&Node| {
            start_error(step).is_some() || step.fanout().is_some_and(|fanout| fanout.done.tally.unstarted > 0)
        };
        match group.halt {
            Some(halt) if steps.len() < count as usize || steps.iter().any(cut_short) => {
                halt::outcome(halt, false)
            }
            _ => (Phase::Succeeded, String::new()),
        }
    }

    /// The id of the node whose failure `continueOn` does not cover: the step, or one of its items.
    fn unforgiven(&self, step: &Node, forgives: bool) -> Option<String> {
        let site = self.program.site_of(step);
        let counts = |phase| step.phase.is_failure() && !(forgives && continues_on(site, phase));
        let Some(fanout) = step.fanout() else {
            return counts(step.phase).then(|| names::node_id(self.program.name(), step));
        };
        let any =
            [Phase::Failed, Phase::Error].into_iter().any(|p| fanout.done.tally.get(p) > 0 && counts(p));
        fanout.done.first_failure.clone().filter(|_| any).map(|(_, id)| id)
    }
}

/// Why a step, one of its items or one of their hooks could not run. `continueOn` does not cover that.
pub(super) fn start_error(step: &Node) -> Option<String> {
    match &step.state {
        State::Skipped if step.phase == Phase::Error => Some(step.message.clone()),
        _ if is_call_error(step) => {
            Some(format!("step group deemed errored due to child {} error: {}", step.name, step.message))
        }
        State::Fanout(fanout) => {
            fanout.done.broken.clone().or(fanout.done.error.clone().map(|(_, cause)| cause))
        }
        _ => step.data.hook_failure.clone().map(|(_, cause)| cause),
    }
}

fn has_failed_hook(step: &Node) -> bool {
    // A loop keeps one error. An item that could not start would be among its failures.
    let is_a_hooks = |done: &Report| done.error.is_some() && done.tally.get(Phase::Error) == 0;
    step.data.hook_failure.is_some() || step.fanout().is_some_and(|fanout| is_a_hooks(&fanout.done))
}
