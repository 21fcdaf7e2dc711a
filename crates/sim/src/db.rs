//! The store, in memory. Rows are kept as the bytes that the real one would hold, so that whatever an
//! engine fails to write is lost here too.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tiphys_engine::Program;
use tiphys_model::control::{Batch, Inbound, OpenRun, OpenShard, Snapshot, Standing};
use tiphys_model::mail::{LetterId, ToCoordinator, ToShard};
use tiphys_model::{
    Commit, Discard, Due, Head, Key, Node, Path, Phase, RunId, ShardId, ShardRow, SiteId, Slot, Summary,
    Tally, Time,
};
use tiphys_store::{Error, Loaded, Mailbox, SlotLease, SlotOwner};

pub const SLOTS: u16 = 6;

pub struct RunRow {
    pub program: Arc<Program>,
    pub open: OpenRun,
    pub phase: Phase,
    pub message: String,
    pub finished_at: Option<Time>,
}

pub struct ShardEntry {
    pub open: OpenShard,
    pub version: i64,
    pub sealed: bool,
    pub busy: bool,
    head: Vec<u8>,
    data: Vec<u8>,
    steps: BTreeMap<SiteId, Tally>,
    pub mail: BTreeMap<LetterId, Vec<u8>>,
}

struct NodeRow {
    shard: ShardId,
    live: bool,
    node: Vec<u8>,
    data: Option<Vec<u8>>,
}

#[derive(Default)]
pub struct Db {
    pub runs: BTreeMap<RunId, RunRow>,
    pub shards: BTreeMap<ShardId, ShardEntry>,
    nodes: BTreeMap<(RunId, Path), NodeRow>,
    inbox: BTreeMap<LetterId, (ShardId, ToCoordinator)>,
    pub slots: Vec<SlotOwner>,
    pub accounts: BTreeMap<(RunId, ShardId), Vec<Standing>>,
    closed: BTreeSet<(RunId, Key)>,
    /// By UID, with the time at which each falls due if that is known.
    pub discards: BTreeMap<String, (RunId, Slot, Discard, Option<Time>)>,
    /// Its commits are refused as bad data, until it has given itself up as broken.
    pub unstorable: Option<ShardId>,
    last_letter: i64,
    last_shard: ShardId,
    /// Rows written, to show what an event costs.
    pub writes: u64,
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("records can be stored")
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> T {
    serde_json::from_slice(bytes).expect("stored records can be read")
}

impl NodeRow {
    fn read(&self) -> Node {
        Node { data: self.data.as_deref().map(decode).unwrap_or_default(), ..decode(&self.node) }
    }
}

impl ShardEntry {
    pub fn head(&self) -> Head {
        let mut head: Head = decode(&self.head);
        head.top.data = decode(&self.data);
        head.summary.steps.extend(&self.steps);
        head
    }

    pub fn mailbox(&self) -> Mailbox {
        self.mail.iter().map(|(id, letter)| (*id, decode(letter))).collect()
    }
}

impl Db {
    pub fn new() -> Self {
        let slot = |slot| SlotOwner { slot: Slot(slot), owner: None, epoch: Default::default() };
        Self { slots: (0..SLOTS).map(slot).collect(), ..Self::default() }
    }

    pub fn holds(&self, lease: SlotLease) -> bool {
        self.slots[usize::from(lease.slot.0)].epoch == lease.epoch
    }

    fn rows(&self, run: RunId) -> impl Iterator<Item = (&Path, &NodeRow)> {
        let rows = self.nodes.range((run, Path::root())..).take_while(move |((of, _), _)| *of == run);
        rows.map(|((_, path), row)| (path, row))
    }

    pub fn nodes(&self, run: RunId) -> Vec<Node> {
        self.rows(run).map(|(_, row)| row.read()).collect()
    }

    pub fn node(&self, run: RunId, path: &Path) -> Option<(ShardId, Node)> {
        self.nodes.get(&(run, path.clone())).map(|row| (row.shard, row.read()))
    }

    pub fn children(&self, run: RunId, parent: &Path) -> Vec<Node> {
        let is_child = |path: &Path| path.depth() == parent.depth() + 1 && path.starts_with(parent);
        self.rows(run).filter(|(path, _)| is_child(path)).map(|(_, row)| row.read()).collect()
    }

    pub fn shard_nodes(&self, shard: ShardId, only_live: bool) -> Vec<Node> {
        let rows = self.shards.get(&shard).into_iter().flat_map(|entry| self.rows(entry.open.run));
        rows.filter(|(_, row)| row.shard == shard && (row.live || !only_live))
            .map(|(_, row)| row.read())
            .collect()
    }

    pub fn summary(&self, run: RunId) -> Summary {
        let mut summary = Summary::default();
        for shard in self.shards.values().filter(|shard| shard.open.run == run) {
            summary.merge(&shard.head().summary);
        }
        summary
    }

    pub fn load(&self, id: ShardId) -> Option<(Arc<Program>, Loaded)> {
        let entry = self.shards.get(&id)?;
        let (OpenShard { run, parent, slot, .. }, version, sealed) =
            (entry.open.clone(), entry.version, entry.sealed);
        let row = ShardRow { id, run, parent, slot, version, sealed, head: entry.head() };
        let program = self.runs[&run].program.clone();
        let generation = program.spec.generation;
        Some((
            program,
            Loaded {
                row,
                live: self.shard_nodes(id, true),
                mail: entry.mailbox(),
                generation,
                had_trouble: false,
            },
        ))
    }

    fn post(&mut self, to: ShardId, letter: &ToShard) {
        self.last_letter += 1;
        if let Some(shard) = self.shards.get_mut(&to) {
            shard.mail.insert(LetterId(self.last_letter), encode(letter));
        }
    }

    pub fn commit(
        &mut self,
        now: Time,
        lease: SlotLease,
        commit: &Commit,
        fenced: bool,
    ) -> Result<(), Error> {
        if fenced && !self.holds(lease) {
            return Err(Error::Fenced);
        }
        if self.unstorable == Some(commit.shard) && commit.head.broken.is_none() {
            return Err(Error::Data("a row is too large".into()));
        }
        let current = |shard: &&mut ShardEntry| !fenced || shard.version == commit.version;
        let shard = self.shards.get_mut(&commit.shard).filter(current).ok_or(Error::Conflict)?;
        (shard.version, shard.sealed, shard.busy) = (commit.version + 1, commit.sealed, commit.busy);
        let mut head = commit.head.clone();
        shard.steps.append(&mut head.summary.steps.split_off(&Summary::FIRST_STEP_APART));
        shard.head = encode(&head);
        if commit.top_data_changed {
            shard.data = encode(&commit.head.top.data);
        }
        shard.mail.retain(|id, _| !commit.consumed.contains(id));

        let run = commit.run;
        for path in &commit.removed {
            self.nodes.remove(&(run, path.clone()));
        }
        for top in &commit.abandoned {
            self.shards.retain(|_, shard| shard.open.run != run || !shard.open.top.starts_with(top));
            self.nodes.retain(|_, row| self.shards.contains_key(&row.shard));
        }
        for write in &commit.nodes {
            let key = (run, write.node.path.clone());
            let data = write.changed_data().map(encode).or_else(|| self.nodes.remove(&key)?.data);
            self.nodes.insert(
                key,
                NodeRow { shard: commit.shard, live: write.live, node: encode(&write.node), data },
            );
            self.writes += 1;
        }
        for letter in &commit.to_coordinator {
            self.last_letter += 1;
            self.inbox.insert(LetterId(self.last_letter), (commit.shard, decode(&encode(letter))));
        }
        commit.to_shards.iter().for_each(|(to, letter)| self.post(*to, letter));
        for discard in &commit.discards {
            let due = (discard.due == Due::Now).then(|| now + discard.delay);
            self.discards.insert(discard.uid.clone(), (run, lease.slot, discard.clone(), due));
        }
        Ok(())
    }

    pub fn snapshot(&self) -> Snapshot {
        let unread =
            |id| self.inbox.values().any(|(from, letter)| *from == id && *letter == ToCoordinator::Sealed);
        let open = self.shards.values().filter(|shard| !shard.sealed || unread(shard.open.id));
        Snapshot {
            runs: self
                .runs
                .values()
                .filter(|run| run.phase == Phase::Running)
                .map(|run| run.open.clone())
                .collect(),
            shards: open.map(|shard| shard.open.clone()).collect(),
            accounts: self
                .accounts
                .iter()
                .map(|((run, shard), standings)| (*run, *shard, standings.clone()))
                .collect(),
            closed: self.closed.iter().cloned().collect(),
            last_shard: self.last_shard,
        }
    }

    pub fn inbound(&self) -> Vec<Inbound> {
        let children = |from: ShardId, letter: &ToCoordinator| {
            let ToCoordinator::Reopen { fanout, .. } = letter else { return Vec::new() };
            let under = self
                .shards
                .values()
                .filter(|shard| shard.open.parent == Some(from) && shard.open.top == *fanout);
            under
                .filter_map(|shard| Some((shard.open.clone(), shard.head().top.fanout()?.done.clone())))
                .collect()
        };
        let inbound = |(id, (from, letter)): (&LetterId, &(ShardId, ToCoordinator))| Inbound {
            id: *id,
            from: *from,
            letter: letter.clone(),
            children: children(*from, letter),
        };
        self.inbox.iter().map(inbound).collect()
    }

    pub fn apply(&mut self, batch: &Batch) {
        self.inbox.retain(|id, _| !batch.consumed.contains(id));
        for (open, head) in &batch.created {
            let steps = head.summary.steps.clone().split_off(&Summary::FIRST_STEP_APART);
            let (head, data, open) = (encode(head), encode(&head.top.data), open.clone());
            self.last_shard = self.last_shard.max(open.id);
            let mail = BTreeMap::new();
            self.shards.insert(
                open.id,
                ShardEntry { open, version: 0, sealed: false, busy: false, head, data, steps, mail },
            );
        }
        for id in &batch.unsealed {
            let shard = self.shards.get_mut(id).expect("only stored shards are unsealed");
            (shard.sealed, shard.version, shard.mail) = (false, shard.version + 1, BTreeMap::new());
        }
        for (id, root, _) in &batch.started {
            let run = self.run(*id);
            (run.phase, run.open.root, run.open.halt, run.finished_at) = (Phase::Running, *root, None, None);
        }
        for (id, halt, paused) in &batch.steered {
            let run = self.run(*id);
            (run.open.halt, run.open.paused) = (*halt, *paused);
        }
        for (run, shard, standings) in &batch.accounts {
            self.accounts.insert((*run, *shard), standings.clone());
        }
        self.accounts.retain(|_, standings| !standings.is_empty());
        self.closed.extend(batch.closed.iter().cloned());
        batch.letters.iter().for_each(|(to, letter)| self.post(*to, letter));
        batch.finished.iter().for_each(|(run, time)| self.finish(*run, *time));
    }

    fn run(&mut self, id: RunId) -> &mut RunRow {
        self.runs.get_mut(&id).expect("batches name stored runs")
    }

    fn finish(&mut self, id: RunId, time: Time) {
        let top = self.shards[&self.runs[&id].open.root].head().top;
        let run = self.run(id);
        (run.phase, run.message, run.finished_at) = (top.phase, top.message, Some(time));
        self.closed.retain(|(run, _)| *run != id);
        for (_, _, discard, due) in self.discards.values_mut().filter(|(run, ..)| *run == id) {
            if discard.due == Due::OnCompletion || top.phase == Phase::Succeeded {
                due.get_or_insert(time + discard.delay);
            }
        }
    }
}
