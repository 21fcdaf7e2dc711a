//! The state machine of one shard.
//!
//! The engine is level-triggered. An input changes a node and puts it on the agenda, and stepping a
//! node derives from its row what it must do next. So a load only has to step every unfinished node,
//! and nothing that is owed needs a queue of its own.

mod artifacts;
mod call;
pub(crate) mod census;
mod commit;
pub(crate) mod dag;
mod failures;
mod fanout;
mod gather;
mod halt;
mod hooks;
mod inputs;
mod items;
mod limits;
mod memoize;
mod metrics;
mod offer;
mod outputs;
mod permits;
mod pods;
mod reopen;
mod retry;
mod root;
mod steps;
mod suspend;
mod tree;
mod vars;
mod volumes;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tiphys_model::mail::ToShard;
use tiphys_model::{
    Answer, Commit, Halt, Head, Key, Node, Path, Query, ShardId, ShardRow, Stage, Time, Wait,
};

use self::census::Waits;
pub use self::offer::range_head;
use self::permits::Permits;
pub use self::pods::expects_pod;
pub use self::root::root_head;
use self::tree::Tree;
use crate::{Action, Fuel, Input, Program, Turn};

/// How often what follows the clock is looked at. Argo's own pass comes every ten seconds.
const CLOCK_TICK: Duration = Duration::from_secs(5);

/// Each takes about a kilobyte of a worker's memory. Only recursion, or a loop that cannot leave its
/// shard, comes near it.
const MAX_LIVE_NODES: usize = 500_000;

/// Rows that no engine can have written for this plan.
#[derive(Debug, thiserror::Error)]
#[error("node {path:?} of shard {shard} is corrupt: {cause}")]
pub struct Corrupt {
    shard: ShardId,
    path: Path,
    cause: &'static str,
}

/// One part of a run's tree.
///
/// Call [`Shard::apply`] for each input that has gathered, then [`Shard::advance`]. Commit its turn,
/// and only then perform the actions.
#[derive(Debug)]
pub struct Shard {
    program: Arc<Program>,
    parent: Option<ShardId>,
    /// The fields of the head that live nowhere else. Its `top`, accounts and summary are stale.
    head: Head,
    /// The head as last committed, less its top, to tell whether it has changed.
    stored: Head,
    sealed: bool,
    busy: bool,
    tree: Tree,
    permits: Permits,
    lock_holders: BTreeSet<Path>,
    /// The loops that start no more items until fewer of them wait for locks or reads.
    backlogged: BTreeSet<Path>,
    /// The locks that can never be had, and why, as this turn's mail says.
    denied: BTreeMap<Key, String>,
    waits: Waits,
    /// The names of ended pods that still have our finalizer, by UID.
    unreleased: BTreeMap<String, String>,
    /// The nodes to step in this turn.
    agenda: VecDeque<Path>,
    /// The nodes to step in the next, because the fuel ran out.
    starved: Vec<Path>,
    timers: BTreeSet<(Time, Path)>,
    now: Time,
    /// What is left for this turn.
    fuel: Fuel,
    commit: Commit,
    actions: Vec<Action>,
}

/// What came of looking at a node once. An error ends the node in Error, with that message.
type Step = Result<Flow, String>;

enum Flow {
    /// It has moved on, so look again.
    Moved,
    /// It waits for something that will put it on the agenda.
    Blocked,
}

impl Shard {
    /// `live` are the rows that were last written with `NodeWrite::live`, in any order.
    pub fn load(program: Arc<Program>, row: ShardRow, live: Vec<Node>) -> Result<Self, Corrupt> {
        let mut head = row.head;
        let top = std::mem::take(&mut head.top);
        let summary = std::mem::take(&mut head.summary);
        head.summary = summary.without_steps_apart();
        let sealed = top.stage == Stage::Done && head.unreleased.is_empty();
        let mut shard = Self {
            parent: row.parent,
            sealed,
            busy: false,
            tree: Tree::new(program.clone(), top, live, summary),
            permits: Permits::new(head.shared.clone(), &head.accounts),
            lock_holders: BTreeSet::new(),
            backlogged: BTreeSet::new(),
            denied: BTreeMap::new(),
            waits: Waits::default(),
            unreleased: head.unreleased.iter().map(|pod| (pod.uid.clone(), pod.name.clone())).collect(),
            agenda: VecDeque::new(),
            starved: Vec::new(),
            timers: BTreeSet::new(),
            now: Time::default(),
            fuel: Fuel::default(),
            commit: Commit { run: row.run, shard: row.id, version: row.version, ..Commit::default() },
            actions: head.unreleased.iter().cloned().map(Action::Release).collect(),
            stored: head.clone(),
            head,
            program,
        };
        shard.check()?;
        shard.restore_holds();
        shard.restore_orders();
        shard.wake_all();
        Ok(shard)
    }

    fn check(&self) -> Result<(), Corrupt> {
        let plan = &self.program.plan;
        for node in self.tree.nodes() {
            let cause = if node.template.is_some_and(|id| id.0 as usize >= plan.templates.len()) {
                "its template is not in the plan"
            } else if node.site.is_some_and(|id| id.0 as usize >= plan.sites.len()) {
                "its site is not in the plan"
            } else if node.path != self.tree.top
                && node.path.parent().is_none_or(|up| self.tree.get(&up).is_none())
            {
                "its parent is missing"
            } else {
                continue;
            };
            return Err(Corrupt { shard: self.commit.shard, path: node.path.clone(), cause });
        }
        Ok(())
    }

    pub fn apply(&mut self, now: Time, input: Input) {
        self.now = now;
        match input {
            Input::Letter(id, letter) => {
                self.commit.consumed.push(id);
                self.read_letter(letter);
            }
            Input::Pod(attempt, event) => self.on_pod_event(&attempt, event),
            Input::Released { uid } => self.on_released(&uid),
            Input::Answer(path, answer) => {
                if self.tree.get(&path).is_some() && self.tree.scratch(&path).asked {
                    self.tree.scratch(&path).answer = Some(answer);
                    self.wake(&path);
                    self.shorten_backlog(&path);
                }
            }
            Input::Broken(cause) => self.give_up(cause),
        }
    }

    /// Kills the shard's pods, and has the run end in Error.
    fn give_up(&mut self, cause: String) {
        if !self.sealed {
            self.head.broken.get_or_insert(cause);
            self.halt(&self.tree.top.clone(), Halt::Terminate);
        }
    }

    fn read_letter(&mut self, letter: ToShard) {
        match letter {
            ToShard::Reopen(order) => self.begin_reopening(order),
            ToShard::Pause(paused) => {
                self.head.paused = paused;
                self.wake_all();
            }
            // The ledger has voided a sealed shard's grants, and the rest no longer matters.
            _ if self.sealed => {}
            ToShard::Start => {}
            ToShard::Grant { key, count } => self.permits.grant(key, count),
            ToShard::Deny { key, message } => {
                self.permits.waiters(&key).iter().for_each(|waiter| self.wake(waiter));
                self.denied.insert(key, message);
            }
            ToShard::Halt(halt) => self.halt(&self.tree.top.clone(), halt),
            ToShard::Fail(cause) => self.give_up(cause),
            ToShard::Report { fanout, report } => self.on_report(&fanout, report),
            ToShard::Edit(edit) => self.on_edit(edit),
        }
    }

    /// Steps what the inputs and the timers have woken.
    pub fn advance(&mut self, now: Time, fuel: Fuel) -> Turn {
        (self.now, self.fuel) = (now, fuel);
        let too_wide = || {
            let limit =
                format!("the run has passed the limit of {MAX_LIVE_NODES} unfinished nodes in one shard");
            (self.tree.len() > MAX_LIVE_NODES).then_some(limit)
        };
        if let Some(cause) =
            self.program.spec.settings.past_node_limit(self.tree.summary.nodes).or_else(too_wide)
        {
            self.give_up(cause);
        }
        let due = self.timers.iter().take_while(|(time, _)| *time <= now).map(|(_, path)| path.clone());
        for path in due.chain(std::mem::take(&mut self.starved)).collect::<Vec<_>>() {
            self.wake(&path);
        }
        while let Some(path) = self.agenda.pop_front().or_else(|| self.permits.next_served()) {
            self.step(&path);
        }
        self.denied.clear();
        self.end_turn()
    }

    pub fn next_timer(&self) -> Option<Time> {
        self.timers.first().map(|(time, _)| *time)
    }

    /// Whether the shard had pods, reads or timers at the end of its last turn. If not, only mail
    /// can move it, so it need not stay in memory.
    pub fn is_busy(&self) -> bool {
        self.busy
    }

    fn step(&mut self, path: &Path) {
        self.stop_waiting(path);
        while self.tree.get(path).is_some_and(|node| node.stage != Stage::Done) {
            match self.step_once(path) {
                Ok(Flow::Moved) => self.stop_waiting(path),
                Ok(Flow::Blocked) => {
                    self.emit_metrics(path, false);
                    return self.fire_hooks(path);
                }
                Err(message) => {
                    self.stop_waiting(path);
                    call::fail_call(self, path, message);
                }
            }
        }
    }

    /// Takes back all that a node said it waits for. Its step says it again if it still does.
    fn stop_waiting(&mut self, path: &Path) {
        self.permits.dequeue(path);
        self.waits.clear(path);
        if self.tree.get(path).is_some() {
            let scratch = self.tree.scratch(path);
            scratch.queued = false;
            if let Some(time) = scratch.timer.take() {
                self.timers.remove(&(time, path.clone()));
            }
        }
    }

    fn wake(&mut self, path: &Path) {
        if self.tree.get(path).is_some() && !std::mem::replace(&mut self.tree.scratch(path).queued, true) {
            self.agenda.push_back(path.clone());
        }
    }

    /// Children before their parents, so that a loop sees what its items wait for before it starts more.
    fn wake_all(&mut self) {
        let unfinished = self.tree.nodes().filter(|node| node.stage != Stage::Done);
        let mut above: Vec<Path> = Vec::new();
        for path in unfinished.map(|node| node.path.clone()).collect::<Vec<_>>() {
            while let Some(passed) = above.pop_if(|above| !path.starts_with(above)) {
                self.wake(&passed);
            }
            above.push(path);
        }
        above.iter().rev().for_each(|path| self.wake(path));
    }

    fn block(&mut self, path: &Path, wait: Wait) -> Step {
        self.waits.set(path, wait, 1);
        Ok(Flow::Blocked)
    }

    /// Whether `time` has come. If not, the node is stepped again then.
    fn has_come(&mut self, path: &Path, time: Time) -> bool {
        let timer = &mut self.tree.scratch(path).timer;
        if time > self.now && timer.is_none_or(|earlier| time < earlier) {
            if let Some(later) = timer.replace(time) {
                self.timers.remove(&(later, path.clone()));
            }
            self.timers.insert((time, path.clone()));
        }
        time <= self.now
    }

    /// For a node whose hooks or metrics follow the clock.
    fn step_again_soon(&mut self, path: &Path) {
        if self.tree[path].stage == Stage::Body {
            self.has_come(path, self.now + CLOCK_TICK);
        }
    }

    /// The answer to the node's query, if it has come. If not, the node is stepped again when it does.
    fn ask(&mut self, path: &Path, query: impl FnOnce() -> Query) -> Option<Answer> {
        let scratch = self.tree.scratch(path);
        if let Some(answer) = scratch.answer.take() {
            scratch.asked = false;
            return Some(answer);
        }
        if !std::mem::replace(&mut scratch.asked, true) {
            self.actions.push(Action::Ask(path.clone(), query()));
        }
        self.waits.set(path, Wait::Read, 1);
        None
    }

    fn ask_for_nodes(
        &mut self,
        path: &Path,
        query: impl FnOnce() -> Query,
    ) -> Result<Option<Vec<Node>>, String> {
        match self.ask(path, query) {
            Some(Answer::Nodes(nodes)) => Ok(Some(nodes)),
            Some(other) => Err(refusal(other)),
            None => Ok(None),
        }
    }

    /// Whether the node may make a child now. If not, it is stepped again when it may.
    fn may_start(&mut self, path: &Path) -> bool {
        if self.is_held_back(path) {
            return false;
        }
        if self.fuel.is_spent() {
            self.starved.push(path.clone());
        }
        !self.fuel.is_spent()
    }

    /// Whether `spec.suspend` holds the node back. If so, that is what it waits for.
    fn is_held_back(&mut self, path: &Path) -> bool {
        let paused = self.is_paused(path);
        if paused {
            self.waits.set(path, Wait::Paused, 1);
        }
        paused
    }

    /// A halt ends a suspension, and an exit handler that has begun is not held back. Otherwise a stop
    /// could never end a suspended workflow.
    fn is_paused(&self, path: &Path) -> bool {
        self.head.paused && self.tree.top().halt.is_none() && !self.tree[path].lineage.on_exit
    }

    fn set_message(&mut self, path: &Path, message: &str) {
        if self.tree[path].message != message {
            self.tree.update(path, |node| node.message = message.to_owned());
        }
    }
}

/// The message for an answer that is not the one that was hoped for.
fn refusal(answer: Answer) -> String {
    match answer {
        Answer::Refused(message) => message,
        _ => "a read got the answer to another query".to_owned(),
    }
}
