//! P5 for limits that are edited, judged on the commits: only they show when a node was let in.

use std::collections::{BTreeMap, BTreeSet};

use tiphys_engine::Sizes;
use tiphys_model::control::Batch;
use tiphys_model::mail::{ToCoordinator, ToShard};
use tiphys_model::{AttemptStage, Commit, Key, Node, Path, Role, RunId, ShardId, Stage, State};

use crate::database::Database;

#[derive(Default)]
pub struct SizeChecker {
    /// The overrides that each shard has yet to read.
    unread: BTreeMap<(RunId, ShardId), i64>,
    /// The nodes that count against each limit, whether or not it has a size.
    counted: BTreeMap<(RunId, Key), BTreeSet<Path>>,
}

impl SizeChecker {
    pub fn saw_batch(&mut self, database: &Database, batch: &Batch) {
        for (shard, _) in batch.letters.iter().filter(|(_, letter)| matches!(letter, ToShard::Override(_))) {
            let open = database.shard(*shard).filter(|it| !it.sealed);
            open.into_iter().for_each(|it| *self.unread.entry((it.open.run, *shard)).or_default() += 1);
        }
    }

    pub fn saw_commit(&mut self, database: &Database, commit: &Commit) {
        let run = commit.run;
        // A shard may start nodes under the old size in the turn in which it reads the new one.
        let is_settled = self.unread.iter().all(|((of, _), count)| *of != run || *count == 0);
        for letter in &commit.to_coordinator {
            let ToCoordinator::Permits(changes) = letter else { continue };
            for paid in changes.iter().filter(|change| change.key == Key::Override) {
                *self.unread.entry((run, commit.shard)).or_default() += paid.held;
            }
        }
        if commit.sealed {
            self.unread.remove(&(run, commit.shard));
        }
        for counted in self.counted.iter_mut().filter(|((of, _), _)| *of == run).map(|(_, nodes)| nodes) {
            commit.removed.iter().for_each(|path| _ = counted.remove(path));
        }

        let plan = &database.runs.program(run).plan;
        let (sizes, mut grown) = (Sizes::new(plan, database.run(run).overrides.as_ref()), Vec::new());
        for node in commit.nodes.iter().map(|write| &write.node).filter(|node| !node.path.is_in_pool()) {
            let caller = node.site.and_then(|site| plan[site].owner).zip(node.lineage.boundary);
            let of_template = caller.map(|(owner, boundary)| {
                let key = Key::Template(node.path.prefix(boundary.depth.into()));
                (key, sizes.template_parallelism(owner), is_called(node))
            });
            let of_workflow = (Key::Parallelism, sizes.workflow().parallelism, is_ordered(node));
            for (key, size, counts) in of_template.into_iter().chain([of_workflow]) {
                let counted = self.counted.entry((run, key.clone())).or_default();
                // A pod that is made again has kept its permit, so it is not let in anew.
                if !counts {
                    counted.remove(&node.path);
                } else if counted.insert(node.path.clone()) {
                    grown.extend(size.map(|size| (key, size, &node.name)));
                }
            }
        }
        for (key, size, name) in grown.into_iter().filter(|_| is_settled) {
            let count = self.counted[&(run, key.clone())].len();
            assert!(
                count <= size as usize,
                "P5: {name} makes {count} under {key:?}, whose size is now {size}"
            );
        }
    }
}

fn is_called(node: &Node) -> bool {
    matches!(node.role, Role::Step | Role::Task | Role::Item)
        && !matches!(node.stage, Stage::Permit | Stage::Done)
        && !matches!(node.state, State::Group | State::Fanout(_) | State::Suspend { .. })
        // A reopened node that is halted winds down without a permit.
        && (node.holds.template || !node.phase.is_terminal() && node.halt.is_none())
}

fn is_ordered(node: &Node) -> bool {
    node.holds.parallelism
        || node.stage == Stage::Body && node.attempt().is_some_and(|it| it.stage != AttemptStage::Queued)
}
