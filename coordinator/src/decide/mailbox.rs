//! One step of the leader: letters and instructions in, one batch of writes out.
//!
//! [`Mailbox::step`] changes the memory as if its batch had landed. If the batch fails or is in doubt,
//! drop the mailbox and load another.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tiphys_model::control::{Batch, Inbound, OpenRun, OpenShard, Post, Snapshot, Unreadable};
use tiphys_model::crash::UNREADABLE_PATIENCE;
use tiphys_model::mail::{Edit, Offer, Reopen, Report, ToCoordinator, ToShard};
use tiphys_model::{
    Account, CommandId, Halt, Head, Key, Lock, Overrides, Path, PermitChange, RunId, RunSpec, ShardId, Slot,
    Time,
};

use super::ledger::{Claimant, Grant, Ledger};
use super::live_retry::{self, Handling};
use super::locks::LockCount;
use super::partition::{load, partition};
use super::placement::Layout;
use super::precedence::Precedence;
use super::shares::NamespaceLimits;

/// A batch that has made this many shards reads no more letters.
const BATCH_SHARDS: usize = 300;

/// What the rest of the coordinator asks for. Each is safe to repeat.
#[derive(Clone, Debug)]
pub enum Instruction {
    /// Makes the root shard of a run that has waited its turn. `run.root` is chosen here.
    Start {
        run: OpenRun,
        head: Box<Head>,
        weight: u32,
    },
    /// Starts a retried run, whose sealed root this is.
    Reopen {
        run: OpenRun,
        root: OpenShard,
        reopen: Reopen,
    },
    /// A live retry. Sent twice, it fails its batch: see [`Batch::revised`].
    Retry {
        run: RunId,
        spec: Arc<RunSpec>,
        order: Reopen,
        command: CommandId,
    },
    /// Raises a run's halt.
    Halt {
        run: RunId,
        halt: Halt,
        command: Option<CommandId>,
    },
    /// Ends a run that has passed a limit.
    Fail {
        run: RunId,
        message: String,
    },
    Pause {
        run: RunId,
        paused: bool,
    },
    /// The run's priority and limits, as its object has them now.
    Override {
        run: RunId,
        priority: i32,
        overrides: Option<Overrides>,
    },
    Edit {
        shard: ShardId,
        edit: Edit,
        command: Option<CommandId>,
    },
    /// A semaphore's size, as just looked up.
    Resize {
        lock: Lock,
        size: u32,
    },
    /// The semaphore definitely has no size, for this reason.
    Deny {
        lock: Lock,
        message: String,
    },
}

#[derive(Debug)]
pub struct Mailbox {
    runs: BTreeMap<RunId, Tree>,
    shards: BTreeMap<ShardId, OpenShard>,
    ledger: Ledger,
    /// The estimated pods of each slot's open shards.
    loads: Vec<u64>,
    last_shard: ShardId,
    /// The runs whose root has sealed, and which have not passed the barrier.
    ending: BTreeSet<RunId>,
    /// The shards whose letters wait behind one that cannot be read, and until when.
    held: BTreeMap<ShardId, Time>,
    /// The shards whose `Sealed` letter this step has read.
    just_sealed: BTreeSet<ShardId>,
    batch: Batch,
}

#[derive(Debug)]
struct Tree {
    run: OpenRun,
    /// The shards whose `Sealed` letter has not been read.
    open: BTreeSet<ShardId>,
}

impl Mailbox {
    pub fn load(snapshot: Snapshot, slots: u16) -> Self {
        let mut mailbox = Self {
            runs: BTreeMap::new(),
            shards: BTreeMap::new(),
            ledger: Ledger::default(),
            loads: vec![0; slots.into()],
            last_shard: snapshot.last_shard,
            ending: BTreeSet::new(),
            held: BTreeMap::new(),
            just_sealed: BTreeSet::new(),
            batch: Batch::default(),
        };
        snapshot.runs.into_iter().for_each(|run| mailbox.add_run(run));
        snapshot.shards.into_iter().for_each(|shard| mailbox.open(shard));
        for Tree { run, .. } in mailbox.runs.values().filter(|tree| !tree.open.contains(&tree.run.root)) {
            // A sealed root keeps the workflow's locks until the barrier.
            let root = OpenShard { id: run.root, run: run.id, ..OpenShard::default() };
            mailbox.ledger.open(claimant(run, &root));
            mailbox.ending.insert(run.id);
        }
        for (run, shard, standings) in snapshot.accounts {
            let is_root = mailbox.runs.get(&run).is_some_and(|tree| tree.run.root == shard);
            // It has sealed, and the letter that said so could not be read.
            if !is_root && !mailbox.shards.contains_key(&shard) {
                mailbox.batch.accounts.push((run, shard, Vec::new()));
            }
            for standing in standings {
                mailbox.ledger.adjust(shard, &standing.key, standing.limit, standing.account);
            }
        }
        for (run, key) in &snapshot.closed {
            mailbox.ledger.close(*run, key);
        }
        mailbox.ledger.take_changes();
        // The roots know these. Left here, they would cancel out a return in the first step, and hide it.
        mailbox.ledger.take_demands();
        mailbox
    }

    /// Letters must come in the order of their ids, and none from the [`Self::held`] shards. Those that the
    /// batch does not consume are to be read again.
    pub fn step(&mut self, now: Time, layout: &Layout, post: Post, instructions: Vec<Instruction>) -> Batch {
        for instruction in instructions {
            self.carry_out(now, layout, instruction);
        }
        for letter in post.letters {
            if self.batch.created.len() >= BATCH_SHARDS && !self.batch.consumed.is_empty() {
                break;
            }
            self.read(layout, letter);
        }
        self.hold(now, post.unreadable);
        self.pass_barriers(now);
        // Last, so that a permit returned together with a `close` is not handed out again.
        for Grant { shard, key, count } in self.ledger.grant(now, layout) {
            self.batch.letters.push((shard, ToShard::Grant { key, count }));
        }
        for (run, template, items) in self.ledger.take_demands() {
            let root =
                self.runs.get(&run).map(|tree| tree.run.root).filter(|root| self.shards.contains_key(root));
            self.batch.letters.extend(root.map(|root| (root, ToShard::Demand(template, items))));
        }
        self.batch.accounts.extend(self.ledger.take_changes());
        self.just_sealed.clear();
        std::mem::take(&mut self.batch)
    }

    /// Takes effect with the next step. Until it is first called, no pod under such a limit is granted.
    pub fn limit_namespaces(&mut self, now: Time, limits: &NamespaceLimits) {
        if self.ledger.shares.limits() == Some(limits) {
            return;
        }
        let is_first = self.ledger.shares.limits().is_none();
        let mut changed = Vec::new();
        for Tree { run, open } in self.runs.values() {
            let (old, new) = (run.overrides.as_ref().map(|it| it.namespace), limits.of(&run.namespace));
            let old = old.unwrap_or_default();
            changed.extend((old != new).then(|| (run.id, run.priority, run.overrides.clone())));
            // The last leader may have been waiting for the same.
            if new.pods.is_some() && (is_first || old.pods.is_none()) {
                open.iter().for_each(|shard| self.ledger.shares.await_count(&run.namespace, *shard));
            }
        }
        self.ledger.shares.set_limits(now, limits.clone());
        changed
            .into_iter()
            .for_each(|(run, priority, overrides)| self.set_overrides(run, priority, overrides));
    }

    /// Whether another step soon may grant more, even if no letter comes.
    pub fn is_pacing(&self) -> bool {
        self.ledger.shares.is_pacing()
    }

    pub fn held(&self) -> impl Iterator<Item = ShardId> {
        self.held.keys().copied()
    }

    pub fn shard(&self, id: ShardId) -> Option<&OpenShard> {
        self.shards.get(&id)
    }

    pub fn loads(&self) -> &[u64] {
        &self.loads
    }

    /// The semaphores that are held or wanted, with their sizes as far as they are known.
    pub fn semaphores(&self) -> impl Iterator<Item = (&Lock, Option<u32>)> {
        self.ledger.locks.semaphores()
    }

    pub fn lock_counts(&self) -> impl Iterator<Item = LockCount> {
        self.ledger.locks.counts()
    }

    fn carry_out(&mut self, now: Time, layout: &Layout, instruction: Instruction) {
        match instruction {
            Instruction::Start { run, .. } | Instruction::Reopen { run, .. }
                if self.runs.contains_key(&run.id) => {}
            Instruction::Start { run, head, weight } => {
                let load = load(1, weight, run.shard_size);
                let root =
                    self.place(layout, OpenShard { run: run.id, items: 1, load, ..OpenShard::default() });
                self.batch.created.push((root.clone(), *head));
                self.start(now, run, root, ToShard::Start);
            }
            Instruction::Reopen { run, root, reopen } => {
                self.batch.unsealed.push(root.id);
                self.start(now, run, root, ToShard::Reopen(reopen));
            }
            Instruction::Retry { run, spec, order, command } => {
                // If the run has just ended, the caller finds that nothing has run again.
                self.batch.done.push(command);
                let Some(tree) = self.runs.get(&run).filter(|it| it.open.contains(&it.run.root)) else {
                    return;
                };
                self.batch.letters.extend(tree.open.iter().map(|id| (*id, ToShard::Revised(order.revision))));
                self.batch.letters.push((tree.run.root, ToShard::Retry { order, is_unsealed: false }));
                self.batch.revised.push((run, spec));
            }
            Instruction::Halt { run, halt, command } => {
                self.batch.done.extend(command);
                self.halt(run, halt);
            }
            Instruction::Fail { run, message } => {
                self.batch
                    .letters
                    .extend(self.runs.get(&run).map(|tree| (tree.run.root, ToShard::Fail(message))));
            }
            Instruction::Pause { run, paused } => {
                let Some(tree) = self.runs.get_mut(&run).filter(|tree| tree.run.paused != paused) else {
                    return;
                };
                tree.run.paused = paused;
                self.batch.steered.push((run, tree.run.halt, paused));
                self.batch.letters.extend(tree.open.iter().map(|shard| (*shard, ToShard::Pause(paused))));
            }
            Instruction::Override { run, priority, overrides } => {
                self.set_overrides(run, priority, overrides)
            }
            Instruction::Edit { shard, edit, command } => {
                self.batch.done.extend(command);
                if self.shards.contains_key(&shard) {
                    self.batch.letters.push((shard, ToShard::Edit(edit)));
                }
            }
            Instruction::Resize { lock, size } => self.ledger.locks.resize(&lock, Some(size)),
            Instruction::Deny { lock, message } => {
                self.ledger.locks.resize(&lock, None);
                for (shard, locks) in self.ledger.locks.waiters(&lock) {
                    let deny = ToShard::Deny { key: Key::Locks(locks.to_vec()), message: message.clone() };
                    self.batch.letters.push((shard, deny));
                }
            }
        }
    }

    fn start(&mut self, now: Time, run: OpenRun, root: OpenShard, first: ToShard) {
        let run = OpenRun { overrides: self.ledger.shares.limited(&run, run.overrides.clone()), ..run };
        let (id, halt) = (run.id, run.halt);
        self.batch.started.push((id, root.id, now));
        if run.paused {
            self.batch.steered.push((id, None, true));
        }
        self.batch.overridden.push((id, run.priority, run.overrides.clone()));
        self.add_run(OpenRun { root: root.id, halt: None, ..run });
        self.wake(root, Some(first));
        if let Some(halt) = halt {
            self.halt(id, halt);
        }
    }

    fn halt(&mut self, run: RunId, halt: Halt) {
        let Some(tree) = self.runs.get_mut(&run).filter(|tree| tree.run.halt < Some(halt)) else { return };
        tree.run.halt = Some(halt);
        self.batch.steered.push((run, Some(halt), tree.run.paused));
        if tree.open.contains(&tree.run.root) {
            self.batch.letters.push((tree.run.root, ToShard::Halt(halt)));
        } else {
            self.batch.letters.extend(tree.open.iter().map(|shard| (*shard, ToShard::Halt(halt))));
        }
    }

    fn set_overrides(&mut self, run: RunId, priority: i32, overrides: Option<Overrides>) {
        let Some(Tree { run: open, open: shards }) = self.runs.get_mut(&run) else { return };
        let overrides = self.ledger.shares.limited(open, overrides);
        self.batch.overridden.push((run, priority, overrides.clone()));
        if std::mem::replace(&mut open.priority, priority) != priority {
            let shards = shards.iter().filter_map(|shard| self.shards.get(shard));
            shards.for_each(|shard| self.ledger.reorder(claimant(open, shard)));
        }
        if open.overrides != overrides {
            open.overrides = overrides;
            shards.clone().into_iter().for_each(|shard| self.send_overrides(run, shard));
        }
    }

    fn send_overrides(&mut self, run: RunId, shard: ShardId) {
        if let Some(overrides) = self.runs.get(&run).and_then(|tree| tree.run.overrides.clone()) {
            self.batch.letters.push((shard, ToShard::Override(overrides)));
            self.ledger.adjust(shard, &Key::Override, None, Account { wanted: 0, held: 1 });
        }
    }

    /// A newer release may be able to read a letter, so its sender is given up only after a while.
    fn hold(&mut self, now: Time, unreadable: Vec<Unreadable>) {
        for Unreadable { from, cause, is_condemned } in unreadable {
            self.held.insert(from, if is_condemned { now } else { now + UNREADABLE_PATIENCE });
            self.batch.troubles.push((from, cause));
        }
        let is_due = |shard: &ShardId, until: &mut Time| {
            let tree = self.shards.get(shard).and_then(|shard| self.runs.get(&shard.run));
            now >= *until || tree.is_none_or(|tree| tree.run.halt.is_some())
        };
        self.batch.condemned.extend(self.held.extract_if(.., is_due).map(|(shard, _)| shard));
    }

    fn read(&mut self, layout: &Layout, inbound: Inbound) {
        self.batch.consumed.push(inbound.id);
        let Some(sender) = self.shards.get(&inbound.from).cloned() else { return };
        let Some(tree) = self.runs.get(&sender.run) else { return };
        match inbound.letter {
            ToCoordinator::Offer(offer) => {
                let shard_size = tree.run.shard_size;
                self.cut(layout, &sender, &offer, shard_size);
            }
            ToCoordinator::Permits(changes) => {
                for PermitChange { key, limit, wanted, held, close } in changes {
                    self.ledger.adjust(sender.id, &key, limit, Account { wanted, held });
                    if close && self.ledger.close(sender.run, &key) {
                        self.batch.closed.push((sender.run, key));
                    }
                }
            }
            ToCoordinator::Halt { fanout, halt } => {
                let open = tree.open.iter().filter_map(|shard| self.shards.get(shard));
                let children = open.filter(|shard| shard.parent == Some(sender.id) && shard.top == fanout);
                self.batch.letters.extend(children.map(|child| (child.id, ToShard::Halt(halt))));
            }
            ToCoordinator::Reopen { fanout, order } => {
                for (child, report) in inbound.children {
                    self.reopen(sender.id, &fanout, &order, child, report);
                }
            }
            ToCoordinator::Retry { fanout, order, only } => {
                self.pass_retry_on(&sender, &fanout, &order, only, inbound.children);
            }
            ToCoordinator::Unclose(items) => {
                for id in self.ledger.unclose(sender.run, &items.into_iter().collect()) {
                    self.batch.closed.retain(|closed| *closed != id);
                    self.batch.unclosed.push(id);
                }
            }
            ToCoordinator::Wrecked => {
                let open = tree.open.iter().filter_map(|shard| self.shards.get(shard));
                let children = open.filter(|shard| shard.parent == Some(sender.id));
                self.batch.letters.extend(children.map(|child| (child.id, ToShard::Halt(Halt::Terminate))));
            }
            ToCoordinator::Sealed => self.seal(&sender),
        }
    }

    fn cut(&mut self, layout: &Layout, parent: &OpenShard, offer: &Offer, shard_size: u32) {
        for range in partition(offer.len, offer.weight, shard_size, layout.workers.len()) {
            let range = offer.first + range.start..offer.first + range.end;
            let items = range.end - range.start;
            let child = OpenShard {
                run: parent.run,
                parent: Some(parent.id),
                top: offer.top.path.clone(),
                start: range.start,
                items,
                load: load(items, offer.weight, shard_size),
                ..OpenShard::default()
            };
            let child = self.place(layout, child);
            // The new head has this wish in its accounts already, so nothing loads it until its first grant.
            let (id, PermitChange { key, limit, wanted, held, .. }) = (child.id, offer.wish(&range));
            self.batch.created.push((child.clone(), tiphys_engine::range_head(offer, range)));
            self.wake(child, None);
            self.ledger.adjust(id, &key, limit, Account { wanted, held });
        }
    }

    fn reopen(&mut self, parent: ShardId, fanout: &Path, order: &Reopen, child: OpenShard, report: Report) {
        let is_open = self.shards.contains_key(&child.id);
        if is_open && (!report.sealed || self.batch.unsealed.contains(&child.id)) {
            return;
        }
        // One whose `Sealed` letter cannot be read cannot be unsealed, and will not report again by itself.
        if !is_open && order.concerns(fanout, &report) {
            self.unseal(child, ToShard::Reopen(order.narrowed(fanout, &report)));
        } else {
            self.batch.letters.push((parent, ToShard::Report { fanout: fanout.clone(), report }));
        }
    }

    /// `stored` are the parent's children as they were before this batch.
    fn pass_retry_on(
        &mut self,
        parent: &OpenShard,
        fanout: &Path,
        order: &Reopen,
        only: Option<u32>,
        mut stored: Vec<(OpenShard, Report)>,
    ) {
        let created = self.batch.created.iter().map(|(shard, _)| shard);
        let created =
            created.filter(|it| only.is_none() && it.parent == Some(parent.id) && it.top == *fanout);
        stored.extend(created.map(|shard| (shard.clone(), Report::default())));
        let unsealed: BTreeSet<_> = self.batch.unsealed.iter().copied().collect();
        for (child, mut report) in stored {
            report.sealed &= !unsealed.contains(&child.id);
            let is_open = self.shards.contains_key(&child.id);
            match live_retry::handling(order, &child, report, is_open, only.is_some()) {
                Handling::Nothing => {}
                Handling::Tell(letter) => self.batch.letters.push((child.id, letter)),
                Handling::Unseal(letter) => self.unseal(child, letter),
                Handling::Answer(report) => {
                    self.batch.letters.push((parent.id, ToShard::Report { fanout: fanout.clone(), report }));
                }
            }
        }
    }

    fn unseal(&mut self, shard: OpenShard, first: ToShard) {
        // What this batch has for it from before its seal is as void as the mail that it has not read.
        if self.just_sealed.contains(&shard.id) {
            self.batch.letters.retain(|(to, _)| *to != shard.id);
        }
        self.batch.unsealed.push(shard.id);
        self.wake(shard, Some(first));
    }

    /// Gives a new shard its id, and the least loaded slot of the least loaded worker.
    fn place(&mut self, layout: &Layout, shard: OpenShard) -> OpenShard {
        let load = |slot: &Slot| self.loads[usize::from(slot.0)];
        self.last_shard.0 += 1;
        // Ties go round, so that short workflows, which never overlap, still reach every worker.
        let turn = self.last_shard.0 as usize % layout.workers.len().max(1);
        let workers = layout.workers[turn..].iter().chain(&layout.workers[..turn]);
        let slot = match workers.min_by_key(|slots| slots.iter().map(load).sum::<u64>()) {
            Some(slots) => slots.iter().copied().min_by_key(load),
            None => (0..self.loads.len() as u16).map(Slot).min_by_key(load),
        };
        OpenShard { id: self.last_shard, slot: slot.unwrap_or_default(), ..shard }
    }

    /// Opens a new or unsealed shard, and writes its first letters.
    fn wake(&mut self, shard: OpenShard, first: Option<ToShard>) {
        let Some(tree) = self.runs.get(&shard.run) else { return };
        // A shard that is reopened may have been paused when it sealed.
        if tree.run.paused || matches!(first, Some(ToShard::Reopen(_) | ToShard::Retry { .. })) {
            self.batch.letters.push((shard.id, ToShard::Pause(tree.run.paused)));
        }
        self.batch.letters.extend(first.map(|letter| (shard.id, letter)));
        let (run, id) = (shard.run, shard.id);
        self.open(shard);
        // Last, since a sealed shard answers none.
        self.send_overrides(run, id);
    }

    fn add_run(&mut self, run: OpenRun) {
        self.runs.insert(run.id, Tree { run, open: BTreeSet::new() });
    }

    fn open(&mut self, shard: OpenShard) {
        let Some(tree) = self.runs.get_mut(&shard.run) else { return };
        tree.open.insert(shard.id);
        self.loads[usize::from(shard.slot.0)] += u64::from(shard.load);
        self.ledger.open(claimant(&tree.run, &shard));
        self.shards.insert(shard.id, shard);
    }

    fn seal(&mut self, shard: &OpenShard) {
        let Some(tree) = self.runs.get_mut(&shard.run) else { return };
        tree.open.remove(&shard.id);
        self.shards.remove(&shard.id);
        self.just_sealed.insert(shard.id);
        self.loads[usize::from(shard.slot.0)] -= u64::from(shard.load);
        if shard.id != tree.run.root {
            return self.ledger.void(shard.id);
        }
        self.ending.insert(shard.run);
        // Only a root that is a wreck, or has sealed by mistake, leaves shards behind. Nobody else would ever end them.
        self.batch.letters.extend(tree.open.iter().map(|orphan| (*orphan, ToShard::Halt(Halt::Terminate))));
    }

    /// The barrier: a run ends, and frees the workflow's locks, only once every shard has sealed.
    fn pass_barriers(&mut self, now: Time) {
        let drained = |run: &RunId| self.runs.get(run).is_some_and(|tree| tree.open.is_empty());
        for run in self.ending.extract_if(.., drained).collect::<Vec<_>>() {
            if let Some(tree) = self.runs.remove(&run) {
                self.ledger.void(tree.run.root);
                self.ledger.forget(run);
                self.batch.finished.push((run, now));
            }
        }
    }
}

fn claimant(run: &OpenRun, shard: &OpenShard) -> Claimant {
    let rank = if shard.parent.is_some() { shard.top.child(shard.start) } else { Path::root() };
    let (priority, created_at) = (Reverse(run.priority), run.created_at);
    let precedence = Precedence { priority, created_at, run: run.id, rank, shard: shard.id };
    Claimant {
        precedence,
        namespace: run.namespace.clone(),
        slot: shard.slot,
        items: shard.items,
        load: shard.load,
    }
}

#[cfg(test)]
mod tests;
