//! Loops. The same code runs a whole loop in the shard where it began, and a range of one at the top
//! of a child shard. It keeps counts, never the items that have finished.

use std::sync::Arc;

use tiphys_lang::plan::Budget;
use tiphys_model::mail::Report;
use tiphys_model::{
    Fanout, Halt, Items, Node, NodeData, OutputsRead, Path, Phase, Query, Role, Stage, State, Var, Wait,
};

use super::call::{is_call_error, skips_all_items};
use super::census::is_single;
use super::items::Item;
use super::steps::start_error;
use super::{Flow, Shard, Step, gather, halt, items};
use crate::names;

/// A loop starts no more items while this many of its own wait for locks or reads. Otherwise
/// a semaphore around 150,000 items would make nodes of them all at once.
const BACKLOG: usize = 64;

pub(super) fn fanout_mut(node: &mut Node) -> &mut Fanout {
    match &mut node.state {
        State::Fanout(fanout) => fanout,
        _ => unreachable!("only fan-outs have items"),
    }
}

/// How many items are still to be made into nodes.
pub(super) fn remaining(fanout: &Fanout) -> u32 {
    fanout.todo.iter().map(|range| range.end - range.start).sum()
}

/// Adds the items of `other` to those of `report`.
pub(super) fn merge(report: &mut Report, other: Report) {
    report.tally.merge(&other.tally);
    report.first_failure = report.first_failure.take().into_iter().chain(other.first_failure).min();
    report.last_failure = report.last_failure.max(other.last_failure);
    report.error = report.error.take().into_iter().chain(other.error).min();
    report.broken = report.broken.take().or(other.broken);
}

/// What the step or task `node` loops over, and how many items that is.
pub(super) fn items_of(shard: &Shard, node: &Node) -> Result<Option<(Items, u32)>, String> {
    let (site, vars) = (shard.program.site_of(node), shard.caller_vars(node));
    let Some(source) = &site.items else { return Ok(None) };
    if skips_all_items(site, &vars) {
        // Argo reads no step's output for a loop that is not to run, and its list need not make sense.
        return Ok(items::expand(source, &vars.before_steps()).ok());
    }
    items::expand(source, &vars).map(Some)
}

impl Shard {
    /// Starts a step or task that has a loop.
    pub(super) fn start_loop(&mut self, node: Node) {
        match items_of(self, &node) {
            Ok(Some((items, len))) if len > 0 => self.start_fanout(node, items, len),
            Err(cause) => self.spawn_ended(node, Phase::Error, cause),
            _ => self.spawn_ended(node, Phase::Skipped, "Skipped, empty params".into()),
        }
    }

    pub(super) fn start_single(&mut self, node: Node) {
        self.start_fanout(node, Items::Single, 1);
    }

    fn start_fanout(&mut self, node: Node, items: Items, len: u32) {
        let offered = items == Items::Single || self.should_offer(&node, len);
        let todo = std::iter::once(0..len).collect();
        let fanout =
            Fanout { len, digest: items::digest(&items), range: 0..len, todo, offered, ..Fanout::default() };
        let mut node =
            Node { state: State::Fanout(fanout.into()), stage: Stage::Body, phase: Phase::Running, ..node };
        node.data = Arc::new(NodeData { items: Some(items), ..NodeData::default() });
        self.spawn(node);
    }

    pub(super) fn step_fanout(&mut self, path: &Path) -> Step {
        let offered = self.tree[path].fanout().is_some_and(|fanout| fanout.offered);
        if !(if offered { self.await_shards(path) } else { self.run_items(path) }) {
            return Ok(Flow::Blocked);
        }
        if *path == self.tree.top {
            // The parent shard judges the loop, and runs its hooks.
            self.tree.update(path, |node| node.phase = Phase::Succeeded);
            self.finish(path);
            return Ok(Flow::Moved);
        }
        let node = &self.tree[path];
        let single = is_single(node);
        let read = match single {
            true => Some(OutputsRead::ALL),
            false => {
                self.program.site_of(node).outputs_read.clone().filter(|_| node.halt < Some(Halt::Terminate))
            }
        };
        if let Some(read) = read
            && node.fanout().is_some_and(|fanout| fanout.done.broken.is_none())
        {
            let first = self.tree.scratch(path).gathered.as_ref().map_or(0, |gathered| gathered.next);
            let query = || Query::Items { fanout: path.clone(), first, outputs: read.clone() };
            let Some(mut page) = self.ask_for_nodes(path, query)? else { return Ok(Flow::Blocked) };
            if let Some(step) = page.pop_if(|_| single) {
                return self.stand_for(path, step);
            }
            if !gather::take_in(&mut self.tree, path, page, &read)? {
                return Ok(Flow::Moved);
            }
        }
        let (phase, message) = self.judge_fanout(&self.tree[path]);
        self.conclude(path, phase, message);
        Ok(Flow::Moved)
    }

    /// Starts the items that may start, and says whether the loop is over.
    fn run_items(&mut self, path: &Path) -> bool {
        let gate = self.item_gate(&self.tree[path]);
        let weight = self.program.site_of(&self.tree[path]).weight;
        while let Node { state: State::Fanout(fanout), halt: None, .. } = &self.tree[path]
            && let Some(index) = fanout.todo.first().map(|range| range.start)
        {
            let (left, place) = (remaining(fanout), path.child(index));
            if !self.may_start(path)
                || self.has_backlog(path)
                || !self.has_room(&gate, path, &place, left, weight)
            {
                return false;
            }
            self.start_item(path, index);
        }
        let over = self.tree.unfulfilled(path) == 0;
        let uncounted = |fanout: &&Fanout| fanout.done.tally.unstarted != remaining(fanout);
        if let Some(left) = self.tree[path].fanout().filter(|fanout| over && uncounted(fanout)).map(remaining)
        {
            self.tree.update(path, |node| fanout_mut(node).done.tally.unstarted = left);
        }
        over
    }

    fn has_backlog(&mut self, path: &Path) -> bool {
        let waiting =
            [Wait::Lock, Wait::Read].into_iter().flat_map(|wait| self.waits.paths_under(wait, path));
        let full = waiting.take(BACKLOG).count() == BACKLOG;
        if full {
            self.backlogged.insert(path.clone());
        }
        full
    }

    fn start_item(&mut self, path: &Path, index: u32) {
        let len = self.tree.update(path, |node| {
            let fanout = fanout_mut(node);
            fanout.todo[0].start += 1;
            fanout.todo.retain(|range| !range.is_empty());
            fanout.len
        });
        let fanout = &self.tree[path];
        let item = fanout.data.items.as_ref().and_then(|items| items::get(items, index));
        let suffix = item.as_ref().map(|item| item.suffix(index)).unwrap_or_default();
        let mut node = self.draft(path, path.child(index), &suffix, Role::Item, fanout.site);
        node.stage = Stage::Slot;
        // A single step has had its `when` judged already, and is no wider than it was.
        let node = match &item {
            Some(item) => {
                node.lineage.width = node.lineage.width.max(1).saturating_mul(len);
                self.unless_skipped(node, Some(item))
            }
            None => Some(node),
        };
        if let Some(node) = node {
            self.spawn(node);
        }
    }

    /// The `item` of a node that is one, or of a hook on such a node.
    pub(super) fn item_of(&self, node: &Node) -> Option<Item> {
        let parent = self.tree.get(&node.path.parent()?)?;
        match node.role {
            Role::Item => items::get(parent.data.items.as_ref()?, node.path.index()?),
            Role::Hook | Role::Exit if parent.role == Role::Item => self.item_of(parent),
            _ => None,
        }
    }

    /// What one fulfilled item adds to its loop. A daemon that is ready has succeeded.
    pub(super) fn report_of(&self, item: &Node) -> Report {
        let mut report = Report::default();
        let index = item.path.index().unwrap_or_default();
        report.tally.add(if item.phase.is_terminal() { item.phase } else { Phase::Succeeded });
        if item.phase.is_failure() {
            report.first_failure = Some((index, names::node_id(self.program.name(), item)));
            report.last_failure = Some((index, item.phase));
        }
        // A failure budget covers an item's refused pod or missing outputs, as it does any other failure.
        let is_budgeted =
            is_call_error(item) && item.state != State::Skipped && self.budget_of(item).is_some();
        report.error = start_error(item).filter(|_| !is_budgeted).map(|cause| (index, cause));
        report
    }

    pub(super) fn count_item(&mut self, path: &Path, item: &Path) {
        let report = self.report_of(&self.tree[item]);
        let failed = report.tally.failures() > 0;
        self.tree.update(path, |node| merge(&mut fanout_mut(node).done, report));
        if failed {
            self.weigh_failures(path);
        }
    }

    /// Halts a loop whose failures have passed what it tolerates.
    pub(super) fn weigh_failures(&mut self, path: &Path) {
        let node = &self.tree[path];
        let budgeted = self.tolerated(node).is_some();
        if !budgeted && !self.is_fail_fast(node) {
            return;
        }
        if self.is_over_budget(node) {
            self.trip_fail_fast(path);
            self.halt(path, Halt::FailFast);
        }
        if *path == self.tree.top {
            self.report();
        }
    }

    pub(super) fn budget_of(&self, node: &Node) -> Option<Budget> {
        self.program.plan[self.program.site_of(node).owner?].budget
    }

    /// How many of the loop's items may fail, if it has a failure budget.
    fn tolerated(&self, node: &Node) -> Option<u32> {
        match self.budget_of(node).filter(|_| !is_single(node))? {
            Budget::Count(count) => Some(count),
            Budget::Percent(percent) => Some((f64::from(node.fanout()?.len) * percent / 100.0) as u32),
        }
    }

    fn is_over_budget(&self, node: &Node) -> bool {
        let reports = node.fanout().into_iter().flat_map(|fanout| fanout.open.values().chain([&fanout.done]));
        reports.map(|report| report.tally.failures()).sum::<u32>() > self.tolerated(node).unwrap_or(0)
    }

    fn judge_fanout(&self, node: &Node) -> (Phase, String) {
        let Some(Fanout { done, len, .. }) = node.fanout() else { unreachable!("only fan-outs are judged") };
        if let Some(cause) = &done.broken {
            return (Phase::Error, cause.clone());
        }
        let failures = done.tally.failures();
        // A failure budget does not forgive the items that a stop has killed.
        let stopped = node.halt.is_some_and(Halt::kills);
        match (done.last_failure, self.tolerated(node), &done.error) {
            (Some((_, phase)), Some(budget), _) if failures > budget => {
                (phase, format!("{failures} of {len} items failed, and the failure budget is {budget}"))
            }
            (Some((_, phase)), budget, _) if budget.is_none() || stopped => (phase, String::new()),
            (_, _, Some((_, cause))) => (if stopped { Phase::Failed } else { Phase::Error }, cause.clone()),
            _ if done.tally.unstarted > 0 => halt::outcome(node.halt.unwrap_or(Halt::FailFast), false),
            (Some(_), ..) => {
                (Phase::Succeeded, format!("{failures} of {len} items failed, within the failure budget"))
            }
            (None, ..) => (Phase::Succeeded, String::new()),
        }
    }

    /// Ends a fan-out of one as the step that it stands for has ended, so that siblings read the same.
    fn stand_for(&mut self, path: &Path, step: Node) -> Step {
        let host = step.pod().and_then(|pod| pod.host.clone());
        let NodeData { outputs, vars, .. } = Arc::unwrap_or_clone(step.data);
        self.tree.update_data(path, |data| {
            (data.outputs, data.vars) = (outputs, vars);
            data.vars.extend(host.map(|host| ("hostNodeName".to_owned(), Var::text(host))));
        });
        self.tree.update(path, |node| {
            (node.template, node.started_at, node.finished_at) =
                (step.template, step.started_at, step.finished_at);
        });
        self.conclude(path, step.phase, step.message);
        Ok(Flow::Moved)
    }
}
