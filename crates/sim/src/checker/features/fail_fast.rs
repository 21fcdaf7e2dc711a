//! `failFast` and failure budgets: what may still start after a failure, and how a loop ends.

use std::collections::BTreeMap;

use tiphys_lang::plan::Budget;
use tiphys_model::{Node, Path, Phase, Role, ShardId, Time};

use super::record::{Moment, NodeChange, Record};
use super::{Feature, Seen};

#[derive(Default)]
pub struct FailFast {
    /// The templates and loops that are to start nothing more.
    halted: BTreeMap<Path, Halted>,
    /// The shard of each failed item of each loop that has a budget.
    failed_items: BTreeMap<Path, Vec<ShardId>>,
}

struct Halted {
    /// `None` while the only failed items wait for their hooks, since a shard reports an item once those have ended.
    since: Option<Time>,
    /// The shards that have committed the cause themselves. The others hear of it by mail.
    known_in: Vec<ShardId>,
}

/// How many items may fail, if the node is a loop with a budget.
fn tolerated(record: &Record, node: &Node) -> Option<usize> {
    let len = node.fanout()?.len;
    record.plan()[node.site?].items.as_ref()?;
    Some(match record.owner(node)?.budget? {
        Budget::Count(count) => count as usize,
        Budget::Percent(percent) => (f64::from(len) * percent / 100.0) as usize,
    })
}

/// Whether a halt of `scope` reaches `path`. It spares hooks and exit handlers.
fn reaches(scope: &Path, path: &Path) -> bool {
    path.starts_with(scope)
        && (scope.depth()..path.depth()).all(|depth| path.prefix(depth + 1).index().is_some())
}

impl FailFast {
    pub fn check_start(&self, record: &Record, change: &NodeChange, moment: Moment) {
        let node = change.node;
        for (scope, halted) in self.halted.iter().filter(|(scope, _)| reaches(scope, &node.path)) {
            let knows = halted.known_in.contains(&moment.shard)
                || halted.since.is_some_and(|since| moment.is_long_after(since));
            assert!(
                !(knows && change.has_ordered_pod()),
                "{} starts after a failure has halted it",
                node.name
            );

            // Other shards may use the permits that they have, but never get the failed step's.
            let is_child = |it: &&Node| record.boundary(it).is_some_and(|boundary| boundary.path == *scope);
            if change.became(|node| node.holds.template)
                && is_child(&node)
                && !halted.known_in.is_empty()
                && let Some(size) = record.owner(node).and_then(|owner| owner.parallelism)
            {
                let holders = record
                    .under(scope)
                    .filter(is_child)
                    .filter(|it| it.holds.template && !it.phase.is_failure());
                assert!(holders.count() < size as usize, "{} has the permit that a failure freed", node.name);
            }
        }
    }

    pub fn note_failure(&mut self, record: &Record, change: &NodeChange, moment: Moment, seen: &mut Seen) {
        let node = change.node;
        if !matches!(node.role, Role::Step | Role::Task | Role::Item) {
            return;
        }
        let fanout = if record.is_item(node) { record.parent(node) } else { None };
        let is_known_here = match fanout.and_then(|fanout| Some((fanout, tolerated(record, fanout)?))) {
            None if change.became(|node| node.phase.is_failure()) => true,
            None if change.became(Node::is_fulfilled)
                && node.phase.is_failure()
                && record.is_sharded_item(node) =>
            {
                true
            }
            // An item counts once its hooks have ended. A daemon that was ready has counted as a success.
            Some((fanout, tolerated))
                if change.became(Node::is_fulfilled) && node.phase.is_failure() && !node.daemoned =>
            {
                let failed = self.failed_items.entry(fanout.path.clone()).or_default();
                failed.push(moment.shard);
                if failed.len() <= tolerated {
                    return;
                }
                let is_known_here = failed.iter().filter(|shard| **shard == moment.shard).count() > tolerated;
                self.halt(&fanout.path, moment, is_known_here, true);
                is_known_here
            }
            _ => return,
        };
        if record.owner(node).is_some_and(|owner| owner.fail_fast)
            && let Some(template) = record.boundary(node)
        {
            let is_reported = node.is_fulfilled() || !record.is_sharded_item(node);
            self.halt(&template.path, moment, is_known_here, is_reported);
            if record.is_sharded_item(node) && node.halt.is_none_or(|halt| !halt.kills()) {
                seen.insert(Feature::FailFastInShards);
            }
        }
    }

    fn halt(&mut self, scope: &Path, moment: Moment, is_known_here: bool, is_reported: bool) {
        let halted = self.halted.entry(scope.clone()).or_insert(Halted { since: None, known_in: Vec::new() });
        halted.since = halted.since.or(is_reported.then_some(moment.now));
        halted.known_in.extend(is_known_here.then_some(moment.shard));
    }
}

/// In a finished run: a loop past its budget has failed, and one within it has run every item and succeeded.
pub fn check_budget(record: &Record, node: &Node, seen: &mut Seen) {
    let (Some(tolerated), Some(fanout)) = (tolerated(record, node), node.fanout()) else { return };
    let is_item = |it: &&Node| it.role == Role::Item && it.path.depth() == node.path.depth() + 1;
    let items: Vec<_> = record.under(&node.path).filter(is_item).collect();
    let failures = items.iter().filter(|item| item.phase.is_failure() && !item.daemoned).count();
    if failures > tolerated {
        assert!(node.phase.is_failure(), "{} is {} with {failures} failures", node.name, node.phase);
        seen.extend(fanout.delegation.is_some().then_some(Feature::BudgetSpentInShards));
    } else if node.halt.is_none() {
        let ended = (node.phase, items.len());
        assert_eq!(ended, (Phase::Succeeded, fanout.len as usize), "{} is within its budget", node.name);
        seen.extend((failures > 0).then_some(Feature::BudgetKept));
    }
}
