//! Where a DAG stands. A task that ends costs work only along its own edges.

use std::collections::BTreeSet;

use tiphys_lang::plan::Dag;

use crate::program::visit;

/// Says of a task whether its node is fulfilled, or `None` if it has no node.
pub trait IsFulfilled: Fn(u32) -> Option<bool> {}

impl<F: Fn(u32) -> Option<bool>> IsFulfilled for F {}

/// By task index.
#[derive(Debug)]
pub struct Tasks {
    targets: Vec<u32>,
    /// The targets and their ancestors, in the order in which Argo visits them.
    order: Vec<u32>,
    /// Each task's position in `order`.
    rank: Vec<Option<u32>>,
    /// How many of the tasks that each one needs are not fulfilled, or miss something themselves. Only a
    /// manual retry leaves a fulfilled task that does: it starts daemons again and keeps what followed.
    missing: Vec<u32>,
    /// The ranks of the tasks that miss nothing and have no node.
    ready: BTreeSet<u32>,
}

impl Tasks {
    pub fn survey(dag: &Dag, targets: Vec<u32>, is_fulfilled: impl IsFulfilled) -> Self {
        let order = visit(dag, &targets);
        let mut rank = vec![None; dag.tasks.len()];
        let mut missing = vec![0; dag.tasks.len()];
        let mut ready = BTreeSet::new();
        for (position, &task) in (0..).zip(&order) {
            let is_missing = |&&need: &&u32| missing[need as usize] > 0 || is_fulfilled(need) != Some(true);
            let count = dag.tasks[task as usize].needs.iter().filter(is_missing).count() as u32;
            (rank[task as usize], missing[task as usize]) = (Some(position), count);
            if count == 0 && is_fulfilled(task).is_none() {
                ready.insert(position);
            }
        }
        Self { targets, order, rank, missing, ready }
    }

    pub fn targets(&self) -> &[u32] {
        &self.targets
    }

    pub fn in_order(&self) -> &[u32] {
        &self.order
    }

    pub fn holds_back(&self, task: u32) -> bool {
        self.rank[task as usize].is_some() && self.missing[task as usize] > 0
    }

    /// The first task that may start, and how many may.
    pub fn first_ready(&self) -> Option<(u32, u32)> {
        Some((self.order[*self.ready.first()? as usize], self.ready.len() as u32))
    }

    pub fn pop_ready(&mut self) {
        self.ready.pop_first();
    }

    /// Takes in that `task` is fulfilled. Returns the unfinished nodes that waited for it and now may go on.
    pub fn fulfil(&mut self, dag: &Dag, task: u32, is_fulfilled: impl IsFulfilled) -> Vec<u32> {
        let mut settled = if self.holds_back(task) { Vec::new() } else { vec![task] };
        let mut freed = Vec::new();
        while let Some(task) = settled.pop() {
            for &next in &dag.tasks[task as usize].needed_by {
                if !self.holds_back(next) {
                    continue;
                }
                self.missing[next as usize] -= 1;
                match is_fulfilled(next) {
                    _ if self.holds_back(next) => {}
                    None => self.ready.extend(self.rank[next as usize]),
                    Some(true) => settled.push(next),
                    Some(false) => freed.push(next),
                }
            }
        }
        freed
    }
}
