//! The end of a turn: sealing, and gathering what has changed into one commit.

use tiphys_model::mail::{ToCoordinator, ToShard};
use tiphys_model::pod::PodRef;
use tiphys_model::{Commit, Head, Holds, HoldsTexts, Stage, State, Summary, Text, Wait, Waiting};

use super::Shard;
use crate::Turn;

/// The waits that only mail can end.
const IDLE: [Wait; 7] = [
    Wait::Paused,
    Wait::Suspended,
    Wait::Lock,
    Wait::Parallelism,
    Wait::TemplateParallelism,
    Wait::UnscheduledCap,
    Wait::Shards,
];

/// A shard with more nodes than this stays in memory while it waits, since each load reads them all.
const DEAR_TO_LOAD: usize = 1000;
const DEAR_BYTES: usize = 1 << 20;

impl Shard {
    pub(super) fn end_turn(&mut self) -> Turn {
        self.settle_permits();
        if !self.sealed && self.tree.top().stage == Stage::Done && self.unreleased.is_empty() {
            self.seal();
        }
        let mut head = self.current_head();
        let more = !self.starved.is_empty();
        let was_busy = self.busy;
        self.busy = more
            || !self.timers.is_empty()
            || self.tree.len() > DEAR_TO_LOAD
            || head.summary.waits.keys().any(|wait| !IDLE.contains(wait))
            || head.summary.waits.contains_key(&Wait::Shards) && self.holds_large_texts();

        let writes = self.tree.take_writes();
        let mail = &self.commit;
        let has_mail =
            !(mail.consumed.is_empty() && mail.to_coordinator.is_empty() && mail.to_shards.is_empty());
        // The store's `busy` is still right for a fresh load, whose `was_busy` is only a default.
        let went_idle = was_busy && !self.busy;
        let has_rows = writes.top || !writes.nodes.is_empty() || !writes.steps.is_empty();
        let changed = has_rows || has_mail || went_idle || head != self.stored;
        let commit = changed.then(|| {
            let Commit { run, shard, version, .. } = self.commit;
            let next = Commit { run, shard, version: version + 1, ..Commit::default() };
            self.stored = head.clone();
            head.summary.steps.extend(writes.steps);
            let mut commit = Commit {
                head: Head { top: self.tree.top().clone(), ..head },
                top_data_changed: writes.top_data,
                sealed: self.sealed,
                busy: self.busy,
                nodes: writes.nodes,
                ..std::mem::replace(&mut self.commit, next)
            };
            commit.texts = commit.texts_mut().filter_map(Text::set_apart).collect();
            commit.texts.sort_by_key(Text::reference);
            commit.texts.dedup_by_key(|text| text.reference());
            commit
        });
        Turn { commit, actions: std::mem::take(&mut self.actions), more }
    }

    /// Each report of a child shard would have them read again.
    fn holds_large_texts(&self) -> bool {
        self.tree.nodes().flat_map(|node| node.data.texts()).map(Text::size).sum::<usize>() > DEAR_BYTES
    }

    fn settle_permits(&mut self) {
        let mut changes = self.permits.settle();
        for change in changes.iter_mut().filter(|change| change.limit.is_none()) {
            change.limit = self.size_of(&change.key);
        }
        if !changes.is_empty() {
            // First, so that the ledger knows what we hold before an offer asks it for more.
            self.commit.to_coordinator.insert(0, ToCoordinator::Permits(changes));
        }
    }

    /// Every node has ended, every pod is released, and every child shard has sealed.
    fn seal(&mut self) {
        self.sealed = true;
        // The workflow's locks are not returned. The barrier frees them as it writes the phase.
        self.permits.void();
        self.lock_holders.clear();
        let (top, broken) = (self.tree.top.clone(), self.head.broken.clone());
        self.tree.update(&top, |node| {
            node.holds = Holds::default();
            if let State::Fanout(fanout) = &mut node.state {
                fanout.done.sealed = true;
                fanout.done.broken = broken;
            }
        });
        self.report();
        self.commit.to_coordinator.push(ToCoordinator::Sealed);
    }

    /// Tells the parent shard what has become of our items. One report a commit is enough.
    pub(super) fn report(&mut self) {
        if let (Some(parent), Some(fanout)) = (self.parent, self.tree.top().fanout()) {
            let letter = ToShard::Report { fanout: self.tree.top.clone(), report: fanout.done.clone() };
            self.commit.to_shards = vec![(parent, letter)];
        }
    }

    /// The head but for its top.
    fn current_head(&self) -> Head {
        let unreleased: Vec<_> = self
            .unreleased
            .iter()
            .map(|(uid, name)| PodRef { name: name.clone(), uid: uid.clone() })
            .collect();
        let mut waits = self.waits.summarize(&self.tree);
        if let Some(first) = unreleased.first() {
            let count = unreleased.len() as u32;
            waits.insert(Wait::Releasing, Waiting { count, name: first.name.clone(), ..Waiting::default() });
        }
        Head {
            top: Default::default(),
            generation: self.head.generation,
            started_at: self.head.started_at,
            slots: self.head.slots,
            shared: self.permits.shared(),
            accounts: self.permits.accounts(),
            unreleased,
            paused: self.head.paused,
            reopening: self.head.reopening.clone(),
            broken: self.head.broken.clone(),
            summary: Summary { waits, locks: self.lock_uses(), ..self.tree.summary.without_steps_apart() },
        }
    }
}
