//! DAG templates. A task that ends costs work only along its own edges.

use std::collections::BTreeSet;

use tiphys_lang::plan::{Body, Dag, Task, TaskResult};
use tiphys_model::{Halt, Node, Path, Phase, Role, Stage};

use super::call::step_suffix;
use super::census::is_single;
use super::steps::continues_on;
use super::{Flow, Shard, Step, halt};
use crate::Program;

/// Where a DAG stands, by task index.
#[derive(Debug)]
pub(super) struct DagProgress {
    targets: Vec<u32>,
    /// The targets and their ancestors, in the order in which Argo visits them.
    order: Vec<u32>,
    /// Each task's place in `order`.
    rank: Vec<Option<u32>>,
    /// How many of the tasks that each one needs are not fulfilled, or miss something themselves. Only a
    /// manual retry leaves a fulfilled task that does: it starts daemons again and keeps what followed.
    missing: Vec<u32>,
    /// The ranks of the tasks that miss nothing and have no node.
    ready: BTreeSet<u32>,
}

impl DagProgress {
    pub fn holds_back(&self, task: u32) -> bool {
        self.rank[task as usize].is_some() && self.missing[task as usize] > 0
    }
}

pub(crate) fn dag_of<'a>(program: &'a Program, node: &Node) -> Option<&'a Dag> {
    match &program.plan[node.template?].body {
        Body::Dag(dag) => Some(dag),
        _ => None,
    }
}

/// The tasks that nothing depends on, in the order of their names.
pub(crate) fn leaves(dag: &Dag) -> Vec<u32> {
    dag.by_name.values().copied().filter(|&task| dag.tasks[task as usize].needed_by.is_empty()).collect()
}

/// `targets` and their ancestors, depth first, each task after all that it needs.
pub(super) fn visit(dag: &Dag, targets: &[u32]) -> Vec<u32> {
    let mut seen = vec![false; dag.tasks.len()];
    let mut order = Vec::new();
    let mut stack = vec![(None, targets.iter())];
    while let Some((task, needs)) = stack.last_mut() {
        match needs.next() {
            Some(&need) if std::mem::replace(&mut seen[need as usize], true) => {}
            Some(&need) => stack.push((Some(need), dag.tasks[need as usize].needs.iter())),
            None => {
                order.extend(*task);
                stack.pop();
            }
        }
    }
    order
}

impl Shard {
    pub(super) fn step_dag(&mut self, path: &Path) -> Step {
        let program = self.program.clone();
        let dag = dag_of(&program, &self.tree[path]).ok_or("the DAG is not in the plan")?;
        if self.tree.scratch(path).dag.is_none() {
            self.tree.scratch(path).dag = Some(Box::new(self.survey(path, dag)?));
            let waiting =
                self.tree.children(path).filter(|task| !matches!(task.stage, Stage::Body | Stage::Done));
            for task in waiting.map(|task| task.path.clone()).collect::<Vec<_>>() {
                self.step(&task);
            }
        }
        while let progress = self.progress(path)
            && let Some(&rank) = progress.ready.first()
        {
            let (task, waiting) = (progress.order[rank as usize], progress.ready.len() as u32);
            if !self.start_task(path, dag, task, waiting) {
                return Ok(Flow::Blocked);
            }
            self.progress(path).ready.remove(&rank);
        }
        if self.tree.unfulfilled(path) > 0 || !self.dismiss_daemons(path) {
            return Ok(Flow::Blocked);
        }
        let progress = self.tree.scratch(path).dag.take().expect("it was surveyed above");
        let (phase, message) = self.judge_dag(path, dag, &progress);
        self.end_template(path, phase, message)
    }

    fn progress(&mut self, path: &Path) -> &mut DagProgress {
        self.tree.scratch(path).dag.as_mut().expect("a DAG is surveyed before it starts tasks")
    }

    fn survey(&mut self, path: &Path, dag: &Dag) -> Result<DagProgress, String> {
        let targets = self.targets(path, dag)?;
        let order = visit(dag, &targets);
        let mut rank = vec![None; dag.tasks.len()];
        for (place, &task) in (0..).zip(&order) {
            rank[task as usize] = Some(place);
        }
        let node = |task: u32| self.tree.get(&path.child(task));
        let mut missing = vec![0; dag.tasks.len()];
        for &task in &order {
            let is_missing =
                |&&need: &&u32| missing[need as usize] > 0 || !node(need).is_some_and(Node::is_fulfilled);
            missing[task as usize] = dag.tasks[task as usize].needs.iter().filter(is_missing).count() as u32;
        }
        let is_ready = |task: u32| missing[task as usize] == 0 && node(task).is_none();
        let ready = (0..).zip(&order).filter(|(_, task)| is_ready(**task)).map(|(place, _)| place).collect();
        Ok(DagProgress { targets, order, rank, missing, ready })
    }

    /// A `target` is resolved once and kept, for later loads and for the view.
    fn targets(&mut self, path: &Path, dag: &Dag) -> Result<Vec<u32>, String> {
        if let Some(target) = dag.target.as_ref().filter(|_| self.tree[path].data.targets.is_empty()) {
            let is_named = |task: &Task, name: &str| step_suffix(self, path, task.site)[1..] == *name;
            let find = |name| {
                let expanded =
                    || dag.tasks.iter().position(|task| is_named(task, name)).map(|task| task as u32);
                dag.by_name
                    .get(name)
                    .copied()
                    .or_else(expanded)
                    .ok_or_else(|| format!("target '{name}' is not defined"))
            };
            let names = self.vars(path).render(target)?;
            let targets = names.split_whitespace().map(find).collect::<Result<Vec<_>, _>>()?;
            if !targets.is_empty() {
                self.tree.update_data(path, |data| data.targets = targets);
            }
        }
        let chosen = &self.tree[path].data.targets;
        Ok(if chosen.is_empty() { leaves(dag) } else { chosen.clone() })
    }

    /// Whether the task has been dealt with: started, omitted, or passed over for a halt.
    fn start_task(&mut self, path: &Path, dag: &Dag, index: u32, waiting: u32) -> bool {
        let task = &dag.tasks[index as usize];
        let has =
            |need, result| self.tree.get(&path.child(need)).is_some_and(|node| has_result(node, result));
        let runs = task.depends.as_ref().is_none_or(|depends| depends.holds(&has));
        let halted = self.tree[path].halt;
        match halted {
            Some(halt) if runs || halt == Halt::FailFast => true,
            _ if !self.may_start(path) => false,
            _ if runs => self.start_site(path, index, task.site, Role::Task, waiting),
            _ => {
                let suffix = step_suffix(self, path, task.site);
                let node = self.draft(path, path.child(index), &suffix, Role::Task, Some(task.site));
                self.spawn_ended(node, Phase::Omitted, "omitted: depends condition not met".into());
                true
            }
        }
    }

    /// A task has just become fulfilled. Before the DAG's first step, its survey will see that.
    pub(super) fn count_task(&mut self, path: &Path, task: &Path) {
        let program = self.program.clone();
        let (Some(dag), Some(index)) = (dag_of(&program, &self.tree[path]), task.index()) else { return };
        if self.tree.dag_progress(path).is_none_or(|progress| progress.holds_back(index)) {
            return;
        }
        let mut settled = vec![index];
        while let Some(task) = settled.pop() {
            for &next in &dag.tasks[task as usize].needed_by {
                let is_fulfilled = self.tree.get(&path.child(next)).map(Node::is_fulfilled);
                let progress = self.progress(path);
                if !progress.holds_back(next) {
                    continue;
                }
                progress.missing[next as usize] -= 1;
                match is_fulfilled {
                    _ if progress.holds_back(next) => {}
                    None => progress.ready.extend(progress.rank[next as usize]),
                    Some(true) => settled.push(next),
                    Some(false) => self.wake(&path.child(next)),
                }
            }
        }
    }

    /// Only targets count. One that did not run has the phase of what came before it.
    fn judge_dag(&self, path: &Path, dag: &Dag, progress: &DagProgress) -> (Phase, String) {
        let node = &self.tree[path];
        let mut phases = vec![None; dag.tasks.len()];
        for &task in &progress.order {
            phases[task as usize] = self.tree.get(&path.child(task)).map(|node| match node.phase {
                Phase::Skipped | Phase::Omitted => {
                    let mut before =
                        dag.tasks[task as usize].needs.iter().filter_map(|&need| phases[need as usize]);
                    before.find(|phase: &Phase| phase.is_failure()).unwrap_or(Phase::Succeeded)
                }
                phase => phase,
            });
        }
        if let Some(cause) = self.tree.children(path).find_map(|task| task.fanout()?.done.broken.clone()) {
            return (Phase::Error, cause);
        }
        let stopped = node.halt.is_some_and(Halt::kills);
        let any_failed = phases.iter().flatten().any(|phase| phase.is_failure());
        if !stopped && any_failed && self.program.template_of(node).fail_fast {
            return (Phase::Failed, halt::FAIL_FAST.into());
        }
        let site = |task: u32| &self.program.plan[dag.tasks[task as usize].site];
        let mut failures = progress.targets.iter().filter_map(|&task| {
            phases[task as usize].filter(|phase| phase.is_failure() && !continues_on(site(task), *phase))
        });
        let failure = if dag.fail_fast { failures.next() } else { failures.next_back() };
        let cut_short = progress.targets.iter().any(|&task| phases[task as usize].is_none());
        // Argo fails a DAG that is shut down, even if its last pod got to its end.
        let was_killed = halt::cutting_short(self, node).is_some_and(|halt| {
            let has_lost_hook = |task: &Node| task.data.hook_failure.is_some();
            halt >= Halt::Stop || any_failed || self.tree.children(path).any(has_lost_hook)
        });
        match (failure, node.halt) {
            (Some(phase), _) => (phase, String::new()),
            (None, Some(halt)) if cut_short || was_killed => halt::outcome(halt, false),
            (None, _) => (Phase::Succeeded, String::new()),
        }
    }
}

fn has_result(node: &Node, result: TaskResult) -> bool {
    let items = node.fanout().filter(|_| !is_single(node)).map(|fanout| fanout.done.tally);
    match result {
        TaskResult::Is(phase) => node.phase == phase,
        TaskResult::Daemoned => node.daemoned && !node.phase.is_terminal(),
        TaskResult::AnySucceeded => items.is_some_and(|items| items.get(Phase::Succeeded) > 0),
        TaskResult::AllFailed => items.is_some_and(|items| items.get(Phase::Failed) == items.total()),
    }
}
