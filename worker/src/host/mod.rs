//! Hosts engines: decides what to load, feeds them, gathers their commits, and acts once those land.
//!
//! It has no I/O. `poll_*` yields a job, and `handle_*` takes its result. Memory is trusted only while
//! every commit is known to have landed: on any doubt the engine goes, with its orders, and is loaded again.

mod resident;
mod suspects;
mod turns;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tiphys_engine::{Action, Fuel, Input, Program};
use tiphys_model::crash::{UNREADABLE_PATIENCE, Wreck};
use tiphys_model::{Answer, Commit, Halt, Path, Query, ShardId, Slot, Time};
use tiphys_store::{Error, Mailbox, Reading, Result, SlotLease};
use tokio_util::sync::CancellationToken;

pub use self::resident::{Resident, Room, contain};
use self::suspects::Suspects;
use self::turns::Turns;
use crate::backoff::backoff;
use crate::driver::{Driver, Output};
use crate::metrics;

/// Half of the store's connections, so that a takeover leaves room for commits and mail.
const CONCURRENT_LOADS: usize = 4;
/// What one turn may start: a few tens of milliseconds.
const FUEL: Fuel = Fuel { nodes: 2000, bytes: 4 << 20 };
/// A run starts nothing while its pods that are yet to be created take this much, and looks again soon.
const MANIFEST_BYTES: usize = 32 << 20;
const MANIFEST_PAUSE: Duration = Duration::from_millis(50);
/// A batch closes at this many rows or bytes, or after this much work, whichever comes first. They bound
/// how long a small run waits for the transaction before its own. A larger commit goes apart.
const BATCH_ROWS: usize = 2000;
const BATCH_BYTES: usize = 8 << 20;
const BATCH_WORK: Duration = Duration::from_millis(50);
/// A run whose requests queue up for the API server loses nothing by committing only this often, and a
/// transaction costs far more than a row. The rest ends early if its queue runs low.
const REST: Duration = Duration::from_millis(400);
/// Short, so that work resumes soon after an outage. It costs one connection attempt each time.
const LONGEST_OUTAGE_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_FAULT_PAUSE: Duration = Duration::from_secs(30);
/// How often an engine may fail to end a broken shard before that is done without one.
const BROKEN_TRIES: u32 = 3;
/// Between looks at a shard that has no engine.
const WRECK_PAUSE: Duration = Duration::from_secs(1);

/// Engines read the wall clock, and pacing needs one that cannot jump.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub time: Time,
    pub instant: Instant,
}

/// One load of one shard. A result that comes back for an earlier load is ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub shard: ShardId,
    pub lease: SlotLease,
    load: u64,
}

pub type LoadResult = Result<Load>;

pub enum Load {
    /// The shard no longer exists.
    Nothing,
    Shard(Box<Resident>),
    /// It was not read, and has to be loaded alone.
    Suspect,
    Wreck(Box<Wreck>),
}

struct Hosted {
    ticket: Ticket,
    state: State,
    /// Reloads since a commit last landed.
    failures: u32,
    /// To give the next engine, until a commit has recorded it.
    broken: Option<String>,
    had_engine: bool,
    unreadable_since: Option<Time>,
}

enum State {
    /// Is loaded again at this time.
    Resting(Time),
    Queued,
    /// Or it waits for its trial, or is being sealed as a wreck.
    Loading,
    Resident(Box<Resident>),
}

/// The commits of one transaction, and what follows each if it lands.
#[derive(Default)]
pub struct Batch {
    pub commits: Vec<(SlotLease, Commit)>,
    sequels: Vec<Sequel>,
}

impl Batch {
    fn push(&mut self, commit: Commit, sequel: Sequel) {
        self.commits.push((sequel.ticket.lease, commit));
        self.sequels.push(sequel);
    }
}

struct Sequel {
    ticket: Ticket,
    actions: Vec<Action>,
    more: bool,
    _rooms: Vec<Room>,
}

pub struct Ask {
    pub ticket: Ticket,
    pub path: Path,
    pub query: Query,
    pub program: Arc<Program>,
    /// Cancelled when the engine is gone.
    pub wanted: CancellationToken,
}

/// What the host needs from the shell, besides the jobs that are polled by name.
pub enum Effect {
    Ask(Box<Ask>),
    /// Hand the slot back.
    Fenced(SlotLease),
    /// Answer with [`Host::handle_wreck_sealed`].
    SealWreck(Ticket, Box<Wreck>),
    /// Mark the shard so that its next load finds a wreck.
    Condemn(Ticket, String),
    /// Take the marks off these shards.
    Acquit(Vec<ShardId>),
    /// Why the shard cannot be loaded, or `None` now that it can, for `tiphys why`.
    Trouble(Ticket, Option<String>),
    Discarded {
        uid: String,
        succeeded: bool,
    },
}

pub struct Host {
    pub driver: Driver,
    shards: HashMap<ShardId, Hosted>,
    to_load: VecDeque<Ticket>,
    loading: usize,
    last_load: u64,
    /// While the database is unavailable: how often it has been, and when to try it again.
    outage: Option<(u32, Time)>,
    /// Shards that may have mail that no read has been started for.
    has_mail: BTreeSet<ShardId>,
    turns: Turns,
    /// Commits that would hold up a batch, each for a transaction of its own.
    large: VecDeque<Batch>,
    suspects: Suspects,
    timers: BTreeSet<(Time, ShardId)>,
    effects: VecDeque<Effect>,
}

impl Host {
    pub fn new(driver: Driver) -> Self {
        Self {
            driver,
            shards: HashMap::new(),
            to_load: VecDeque::new(),
            loading: 0,
            last_load: 0,
            outage: None,
            has_mail: BTreeSet::new(),
            turns: Turns::default(),
            large: VecDeque::new(),
            suspects: Suspects::default(),
            timers: BTreeSet::new(),
            effects: VecDeque::new(),
        }
    }

    /// The shard has mail or is busy. The cache must have listed its slot, so that the engine hears
    /// of its pods' ends before its timers fire.
    pub fn wake(&mut self, shard: ShardId, lease: SlotLease) {
        match self.shards.get(&shard).map(|hosted| &hosted.state) {
            Some(State::Loading | State::Resident(_)) => _ = self.has_mail.insert(shard),
            Some(State::Resting(_) | State::Queued) => {}
            None => {
                self.last_load += 1;
                let ticket = Ticket { shard, lease, load: self.last_load };
                self.shards.insert(
                    shard,
                    Hosted {
                        ticket,
                        state: State::Queued,
                        failures: 0,
                        broken: None,
                        had_engine: false,
                        unreadable_since: None,
                    },
                );
                self.to_load.push_back(ticket);
            }
        }
    }

    pub fn drop_slot(&mut self, slot: Slot) {
        let inside = self.shards.values().filter(|hosted| hosted.ticket.lease.slot == slot);
        let mut inside: Vec<_> = inside.map(|hosted| (hosted.ticket.shard, hosted.had_engine)).collect();
        inside.sort();
        for (shard, had_engine) in inside {
            self.suspects.let_go(shard, had_engine);
            self.unload(shard);
        }
        self.driver.cancel_chores(slot);
    }

    pub fn poll_load(&mut self, now: Now) -> Option<(Ticket, Reading)> {
        if let Some(hosted) = self.suspects.poll_trial().and_then(|shard| self.shards.get(&shard)) {
            self.to_load.push_front(hosted.ticket);
        }
        let limit = match self.outage {
            Some((_, until)) if now.time < until => 0,
            Some(_) => 1,
            None => CONCURRENT_LOADS,
        };
        while self.loading < limit {
            let ticket = self.to_load.pop_front()?;
            if let Some(hosted) = self.hosted(ticket) {
                hosted.state = State::Loading;
                self.loading += 1;
                return Some((ticket, self.suspects.begin_load(ticket.shard)));
            }
        }
        None
    }

    pub fn handle_loaded(&mut self, ticket: Ticket, result: LoadResult, now: Now) {
        self.loading -= 1;
        self.outage = result.as_ref().is_err_and(Error::is_transient).then(|| {
            let failures = self.outage.map_or(1, |(failures, _)| failures.saturating_add(1));
            (failures, now.time + backoff(failures, LONGEST_OUTAGE_PAUSE))
        });
        let Some(hosted) = self.hosted(ticket) else { return };
        match result {
            Ok(Load::Shard(mut resident)) => {
                tracing::debug!(shard = %ticket.shard, "loaded a shard");
                let (owner, pods) = (resident.owner.clone(), std::mem::take(&mut resident.pods));
                let (had_trouble, is_marked) = (resident.had_trouble, resident.is_marked);
                resident.inbox.splice(0..0, hosted.broken.clone().map(Input::Broken));
                (hosted.state, hosted.had_engine, hosted.unreadable_since) =
                    (State::Resident(resident), true, None);
                for (attempt, pod) in pods {
                    self.driver.follow(&owner, attempt, pod, now.instant);
                }
                self.suspects.handle_loaded(ticket.shard, is_marked, now.time);
                self.effects.extend(had_trouble.then_some(Effect::Trouble(ticket, None)));
                self.give_turn(ticket.shard);
            }
            Ok(Load::Nothing) => self.unload(ticket.shard),
            Ok(Load::Suspect) => self.suspects.push(ticket.shard),
            Ok(Load::Wreck(wreck)) => self.handle_wreck(ticket, wreck, now),
            Err(error) if error.is_transient() => {
                hosted.state = State::Queued;
                self.to_load.push_back(ticket);
            }
            Err(error) => self.fail(ticket, error, now),
        }
    }

    /// Ends a shard without an engine: first its pods, and then its rows.
    fn handle_wreck(&mut self, ticket: Ticket, wreck: Box<Wreck>, now: Now) {
        let Some(hosted) = self.hosted(ticket) else { return };
        // The cache may not yet show a pod that our engine has started. With a new lease comes a new list.
        if hosted.had_engine {
            return self.fail(ticket, Error::Fenced, now);
        }
        let is_news = hosted.unreadable_since.is_none();
        let is_due = now.time >= *hosted.unreadable_since.get_or_insert(now.time) + UNREADABLE_PATIENCE;
        hosted.failures = 1;
        self.suspects.end_trial(ticket.shard);
        if is_news && !wreck.sealed {
            tracing::error!(shard = %ticket.shard, cause = wreck.cause, "cannot load a shard");
            metrics::reloaded("unreadable");
            self.effects.push_back(Effect::Trouble(ticket, Some(wreck.cause.clone())));
        }
        // Until then a newer release may yet read it.
        let is_lost = wreck.is_condemned || wreck.halt.is_some() || is_due;
        let abandoned = wreck.halt == Some(Halt::Abandon);
        if is_lost && self.driver.clear_away(wreck.run, ticket.shard, abandoned, now.instant) {
            self.effects.push_back(Effect::SealWreck(ticket, wreck));
        } else {
            self.rest(ticket, now.time + WRECK_PAUSE);
        }
    }

    pub fn handle_wreck_sealed(&mut self, ticket: Ticket, result: Result<()>, now: Now) {
        match result {
            _ if self.hosted(ticket).is_none() => {}
            Ok(()) => self.unload(ticket.shard),
            Err(error) => self.fail(ticket, error, now),
        }
    }

    /// The mailboxes to read. Call it only when the read before has been handled.
    pub fn poll_mail(&mut self) -> Vec<Ticket> {
        let mut tickets = Vec::new();
        self.has_mail.retain(|shard| match self.shards.get_mut(shard) {
            Some(Hosted { state: State::Resident(resident), ticket, .. }) => {
                resident.reading_mail = true;
                tickets.push(*ticket);
                false
            }
            // The load may have taken its snapshot before the letter came.
            Some(Hosted { state: State::Loading, .. }) => true,
            _ => false,
        });
        tickets
    }

    /// If the read has failed, the slow poll finds the mail again.
    pub fn handle_mail(
        &mut self,
        tickets: &[Ticket],
        mail: Result<BTreeMap<ShardId, Result<Mailbox>>>,
        now: Now,
    ) {
        let mut mail = mail.ok();
        for &ticket in tickets {
            let Some(resident) = self.resident(ticket) else { continue };
            resident.reading_mail = false;
            match mail.as_mut().map(|mail| mail.remove(&ticket.shard).unwrap_or(Ok(Vec::new()))) {
                Some(Ok(mailbox)) if !resident.is_outdated_by(&mailbox) => resident.deliver(mailbox),
                Some(_) => self.reload(ticket.shard, "outdated", Duration::ZERO, now),
                None => {}
            }
            self.settle(ticket, false);
        }
    }

    pub fn handle_answer(&mut self, ticket: Ticket, path: Path, answer: Answer, room: Option<Room>) {
        if let Some(resident) = self.resident(ticket) {
            resident.asks -= 1;
            resident.rooms.extend(room);
            self.feed(ticket.shard, Input::Answer(path, answer));
        }
    }

    /// Passes on the driver's answers, and wakes whatever is due.
    pub fn handle_time(&mut self, now: Now) {
        self.collect_outputs();
        let acquitted = self.suspects.take_acquitted(now.time);
        self.effects.extend((!acquitted.is_empty()).then_some(Effect::Acquit(acquitted)));
        self.turns.rouse(now.instant, |run| self.driver.has_backlog(run));
        while self.timers.first().is_some_and(|(at, _)| *at <= now.time)
            && let Some((_, shard)) = self.timers.pop_first()
        {
            match self.shards.get_mut(&shard) {
                Some(Hosted { state: state @ State::Resting(_), ticket, .. }) => {
                    *state = State::Queued;
                    self.to_load.push_back(*ticket);
                }
                _ => self.give_turn(shard),
            }
        }
    }

    /// Gives engines their turns. Call it only when the batch before has been handled, so that all
    /// that happened meanwhile goes into one transaction.
    pub fn poll_batch(&mut self, clock: impl Fn() -> Now) -> Option<Batch> {
        let (mut batch, mut rows, mut bytes) = (Batch::default(), 0, 0);
        let mut now = clock();
        let closing = now.instant + BATCH_WORK;
        while rows < BATCH_ROWS
            && bytes < BATCH_BYTES
            && now.instant < closing
            && let Some(shard) = self.turns.pop()
        {
            // A shard that was loaded a moment ago must have its pods' sightings before its first turn.
            self.collect_outputs();
            if let Some((commit, sequel)) = self.take_turn(shard, now) {
                match commit.bytes() {
                    own @ ..BATCH_BYTES => {
                        (rows, bytes) = (rows + 1 + commit.nodes.len(), bytes + own);
                        batch.push(commit, sequel);
                    }
                    _ => self.large.push_back_mut(Batch::default()).push(commit, sequel),
                }
            }
            now = clock();
        }
        for (_, commit) in batch.commits.iter().filter(|(_, commit)| self.driver.has_backlog(commit.run)) {
            self.turns.rest(commit.run, now.instant + REST);
        }
        (!batch.commits.is_empty()).then_some(batch)
    }

    /// The next large commit, which may be written beside a batch. Call it only when the one before has been handled.
    pub fn poll_large(&mut self) -> Option<Batch> {
        self.large.pop_front()
    }

    pub fn handle_landed(&mut self, batch: Batch, results: Vec<Result<()>>, now: Now) {
        for (sequel, result) in batch.sequels.into_iter().zip(results) {
            let Some(hosted) = self.hosted(sequel.ticket) else { continue };
            match result {
                Ok(()) => {
                    (hosted.failures, hosted.broken) = (0, None);
                    self.act(sequel, now);
                }
                Err(error) => self.fail(sequel.ticket, error, now),
            }
        }
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.effects.pop_front()
    }

    pub fn has_turns(&self) -> bool {
        !self.turns.is_empty()
    }

    pub fn next_wake(&self, now: Now) -> Option<Instant> {
        let resume = self.outage.map(|(_, until)| until).filter(|until| *until > now.time);
        let timer = self.timers.first().map(|(at, _)| *at).into_iter().chain(resume).min();
        let timer = timer.and_then(|at| now.instant.checked_add(at.since(now.time)));
        [timer, self.turns.next_wake(), self.driver.next_wake()].into_iter().flatten().min()
    }

    /// How many shards are loaded, and how many wait after a failure.
    pub fn census(&self) -> (usize, usize) {
        let count = |test: fn(&Hosted) -> bool| self.shards.values().filter(|hosted| test(hosted)).count();
        (count(|hosted| matches!(hosted.state, State::Resident(_))), count(|hosted| hosted.failures > 0))
    }

    fn collect_outputs(&mut self) {
        while let Some(output) = self.driver.poll_output() {
            match output {
                Output::Input(shard, input) => self.feed(shard, input),
                Output::Discarded(uid) => self.effects.push_back(Effect::Discarded { uid, succeeded: true }),
                Output::DiscardFailed(uid) => {
                    self.effects.push_back(Effect::Discarded { uid, succeeded: false })
                }
            }
        }
    }

    fn take_turn(&mut self, shard: ShardId, now: Now) -> Option<(Commit, Sequel)> {
        let ticket = self.shards.get(&shard)?.ticket;
        let run = self.resident(ticket)?.owner.run;
        let is_full = self.driver.bytes_to_create(run) >= MANIFEST_BYTES;
        let resident = self.resident(ticket).filter(|resident| resident.has_turn)?;
        resident.has_turn = false;
        let earlier_timer = resident.timer;
        let mut turn = resident.take_turn(now.time, if is_full { Fuel::default() } else { FUEL });
        if is_full && turn.as_mut().is_ok_and(|turn| std::mem::take(&mut turn.more)) {
            resident.timer = resident.timer.into_iter().chain([now.time + MANIFEST_PAUSE]).min();
        }
        let _rooms = std::mem::take(&mut resident.rooms);
        resident.committing = true;
        let timer = resident.timer;
        if let Some(at) = earlier_timer {
            self.timers.remove(&(at, shard));
        }
        self.timers.extend(timer.map(|at| (at, shard)));
        match turn {
            Ok(turn) => {
                let sequel = Sequel { ticket, actions: turn.actions, more: turn.more, _rooms };
                match turn.commit {
                    Some(commit) => return Some((commit, sequel)),
                    None => self.act(sequel, now),
                }
            }
            Err(panic) => self.fail(ticket, Error::Data(panic), now),
        }
        None
    }

    /// All that the engine has decided is now in the database.
    fn act(&mut self, Sequel { ticket, actions, more, .. }: Sequel, now: Now) {
        let Some(resident) = self.resident(ticket) else { return };
        resident.committing = false;
        resident.asks += actions.iter().filter(|action| matches!(action, Action::Ask(..))).count();
        let (owner, program, alive) =
            (resident.owner.clone(), resident.program.clone(), resident.alive.clone());
        let timer_is_due = resident.timer.is_some_and(|at| at <= now.time);
        for action in actions {
            match action {
                Action::Pod { attempt, name, want } => {
                    self.driver.want(&owner, attempt, name, want, now.instant)
                }
                Action::Release(pod) => self.driver.release(&owner, ticket.shard, pod, now.instant),
                Action::Ask(path, query) => {
                    let ask = Ask { ticket, path, query, program: program.clone(), wanted: alive.clone() };
                    self.effects.push_back(Effect::Ask(Box::new(ask)));
                }
                Action::Note(note) => metrics::note(note),
            }
        }
        self.settle(ticket, more || timer_is_due);
    }

    /// Gives the shard another turn if it needs one, and unloads it if it needs nothing.
    fn settle(&mut self, ticket: Ticket, more: bool) {
        let has_mail = self.has_mail.contains(&ticket.shard);
        let Some(resident) = self.resident(ticket) else { return };
        if more || !resident.inbox.is_empty() {
            return self.give_turn(ticket.shard);
        }
        if resident.committing || resident.has_turn {
            return;
        }
        let (is_needed, is_quiet) = (resident.busy || resident.reading_mail || has_mail, resident.asks == 0);
        if is_quiet {
            self.suspects.end_trial(ticket.shard);
        }
        if !is_needed {
            self.unload(ticket.shard);
        }
    }

    fn fail(&mut self, ticket: Ticket, error: Error, now: Now) {
        let shard = ticket.shard;
        match error {
            Error::Fenced => {
                self.unload(shard);
                self.effects.push_back(Effect::Fenced(ticket.lease));
            }
            Error::Conflict => self.reload(shard, "conflict", LONGEST_OUTAGE_PAUSE, now),
            Error::Data(cause) => {
                tracing::error!(%shard, cause, "a shard is broken, and its workflow will end with Error");
                if let Some(hosted) = self.hosted(ticket) {
                    let is_hopeless = hosted.broken.is_some() && hosted.failures >= BROKEN_TRIES;
                    let cause = hosted.broken.get_or_insert(cause).clone();
                    self.effects.extend(is_hopeless.then_some(Effect::Condemn(ticket, cause)));
                }
                self.reload(shard, "broken", LONGEST_FAULT_PAUSE, now);
            }
            Error::InDoubt(_) | Error::Unavailable(_) | Error::Setup(_) => {
                self.reload(shard, "database", LONGEST_OUTAGE_PAUSE, now);
            }
        }
    }

    fn reload(&mut self, shard: ShardId, reason: &'static str, longest_pause: Duration, now: Now) {
        let Some(mut hosted) = self.evict(shard) else { return };
        tracing::debug!(%shard, reason, "reloading a shard");
        metrics::reloaded(reason);
        self.last_load += 1;
        hosted.ticket.load = self.last_load;
        hosted.failures = hosted.failures.saturating_add(1);
        let (ticket, at) = (hosted.ticket, now.time + backoff(hosted.failures, longest_pause));
        self.shards.insert(shard, hosted);
        self.rest(ticket, at);
    }

    fn rest(&mut self, ticket: Ticket, until: Time) {
        if let Some(hosted) = self.hosted(ticket) {
            hosted.state = State::Resting(until);
            self.timers.insert((until, ticket.shard));
        }
    }

    fn unload(&mut self, shard: ShardId) {
        self.suspects.end_trial(shard);
        self.evict(shard);
    }

    fn evict(&mut self, shard: ShardId) -> Option<Hosted> {
        let hosted = self.shards.remove(&shard)?;
        let timer = match &hosted.state {
            State::Resting(at) => Some(*at),
            State::Resident(resident) => resident.timer,
            State::Queued | State::Loading => None,
        };
        if let Some(at) = timer {
            self.timers.remove(&(at, shard));
        }
        self.driver.cancel_shard(shard);
        Some(hosted)
    }

    fn feed(&mut self, shard: ShardId, input: Input) {
        if let Some(Hosted { state: State::Resident(resident), .. }) = self.shards.get_mut(&shard) {
            resident.inbox.push(input);
            self.give_turn(shard);
        }
    }

    /// One that is committing gets its turn when that has landed.
    fn give_turn(&mut self, shard: ShardId) {
        if let Some(Hosted { state: State::Resident(resident), .. }) = self.shards.get_mut(&shard)
            && !resident.has_turn
            && !resident.committing
        {
            resident.has_turn = true;
            self.turns.push(resident.owner.run, shard);
        }
    }

    fn hosted(&mut self, ticket: Ticket) -> Option<&mut Hosted> {
        self.shards.get_mut(&ticket.shard).filter(|hosted| hosted.ticket == ticket)
    }

    fn resident(&mut self, ticket: Ticket) -> Option<&mut Resident> {
        match &mut self.hosted(ticket)?.state {
            State::Resident(resident) => Some(resident),
            _ => None,
        }
    }
}
