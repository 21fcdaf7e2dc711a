//! What a turn gives besides its rows: the rest of the next commit, and the actions that follow it.

use tiphys_model::mail::{LetterId, Report, ToCoordinator, ToShard};
use tiphys_model::pool::{Enqueued, PoolOrder};
use tiphys_model::{Commit, Discard, Path, PermitChange, RunId, ShardId, ShardRow};

use crate::Action;

#[derive(Debug)]
pub struct Outbox {
    parent: Option<ShardId>,
    commit: Commit,
    actions: Vec<Action>,
}

impl Outbox {
    pub fn new(row: &ShardRow) -> Self {
        let commit = Commit { run: row.run, shard: row.id, version: row.version, ..Commit::default() };
        Self { parent: row.parent, commit, actions: Vec::new() }
    }

    pub fn run(&self) -> RunId {
        self.commit.run
    }

    pub fn shard(&self) -> ShardId {
        self.commit.shard
    }

    pub fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub fn consume(&mut self, letter: LetterId) {
        self.commit.consumed.push(letter);
    }

    pub fn tell_coordinator(&mut self, letter: ToCoordinator) {
        self.commit.to_coordinator.push(letter);
    }

    /// These go first, so that the ledger knows what we hold before an offer asks it for more.
    pub fn tell_ledger(&mut self, changes: Vec<PermitChange>) {
        if !changes.is_empty() {
            self.commit.to_coordinator.insert(0, ToCoordinator::Permits(changes));
        }
    }

    /// Tells the parent shard what has become of our items. One report a commit is enough.
    pub fn report(&mut self, fanout: &Path, report: &Report) {
        if let Some(parent) = self.parent {
            let letter = ToShard::Report { fanout: fanout.clone(), report: report.clone() };
            self.commit.to_shards = vec![(parent, letter)];
        }
    }

    pub fn discard(&mut self, pod: Discard) {
        self.commit.discards.push(pod);
    }

    pub fn enqueue(&mut self, item: Enqueued) {
        self.commit.enqueued.push(item);
    }

    pub fn order_pools(&mut self, order: PoolOrder) {
        self.commit.pool_orders.push(order);
    }

    pub fn remove_row(&mut self, path: Path) {
        self.commit.removed.push(path);
    }

    pub fn remove_shards_under(&mut self, fanout: Path) {
        self.commit.abandoned.push(fanout);
    }

    pub fn has_writes(&self) -> bool {
        let Commit { consumed, to_coordinator, to_shards, removed, .. } = &self.commit;
        !(consumed.is_empty() && to_coordinator.is_empty() && to_shards.is_empty() && removed.is_empty())
    }

    /// The commit so far, which lacks its head and its rows. The next one follows it in version.
    pub fn take_commit(&mut self) -> Commit {
        let Commit { run, shard, version, .. } = self.commit;
        std::mem::replace(&mut self.commit, Commit { run, shard, version: version + 1, ..Commit::default() })
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }
}
