//! Hosts engines: decides what to load, feeds them, gathers their commits, and acts once those land.
//!
//! It has no I/O. `poll_*` yields a job, and `handle_*` takes its result. Memory is trusted only while
//! every commit is known to have landed: on any doubt the engine goes, with its orders, and is loaded again.

mod resident;
mod turns;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tiphys_engine::{Action, Input, Program};
use tiphys_model::{Answer, Commit, Path, Query, ShardId, Slot, Time};
use tiphys_store::{Error, Loaded, Mailbox, Result, SlotLease};
use tokio_util::sync::CancellationToken;

use self::resident::Resident;
pub use self::resident::contain;
use self::turns::Turns;
use crate::backoff::backoff;
use crate::driver::{Driver, Output};
use crate::metrics;

/// Half of the store's connections, so that a takeover leaves room for commits and mail.
const CONCURRENT_LOADS: usize = 4;
/// A batch closes at this many rows or after this much work, whichever comes first. Both bound how
/// long a small run waits for the transaction before its own.
const BATCH_ROWS: usize = 2000;
const BATCH_WORK: Duration = Duration::from_millis(50);
/// A run whose requests queue up for the API server loses nothing by committing only this often, and a
/// transaction costs far more than a row. The rest ends early if its queue runs low.
const REST: Duration = Duration::from_millis(400);
/// Short, so that work resumes soon after an outage. It costs one connection attempt each time.
const LONGEST_OUTAGE_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_FAULT_PAUSE: Duration = Duration::from_secs(30);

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

/// `None` if the shard no longer exists.
pub type LoadResult = Result<Option<(Arc<Program>, Loaded)>>;

struct Hosted {
    ticket: Ticket,
    state: State,
    /// Reloads since a commit last landed.
    failures: u32,
    /// To give the next engine, until a commit has recorded it.
    broken: Option<String>,
}

enum State {
    /// Is loaded again at this time.
    Resting(Time),
    Queued,
    Loading,
    Resident(Box<Resident>),
}

/// The commits of one transaction, and what follows each if it lands.
#[derive(Default)]
pub struct Batch {
    pub commits: Vec<(SlotLease, Commit)>,
    sequels: Vec<Sequel>,
}

struct Sequel {
    ticket: Ticket,
    actions: Vec<Action>,
    more: bool,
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
    Fenced(SlotLease),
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
                self.shards.insert(shard, Hosted { ticket, state: State::Queued, failures: 0, broken: None });
                self.to_load.push_back(ticket);
            }
        }
    }

    pub fn drop_slot(&mut self, slot: Slot) {
        let inside = self.shards.values().filter(|hosted| hosted.ticket.lease.slot == slot);
        for shard in inside.map(|hosted| hosted.ticket.shard).collect::<Vec<_>>() {
            self.unload(shard);
        }
        self.driver.cancel_chores(slot);
    }

    pub fn poll_load(&mut self, now: Now) -> Option<Ticket> {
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
                return Some(ticket);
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
        let had_trouble = matches!(&result, Ok(Some((_, loaded))) if loaded.had_trouble);
        let result = result.and_then(|found| {
            found.map(|(program, loaded)| Resident::load(program, loaded).map_err(Error::Data)).transpose()
        });
        match result {
            Ok(Some((mut resident, pods))) => {
                tracing::debug!(shard = %ticket.shard, "loaded a shard");
                let owner = resident.owner.clone();
                resident.inbox.splice(0..0, hosted.broken.clone().map(Input::Broken));
                hosted.state = State::Resident(Box::new(resident));
                for (attempt, pod) in pods {
                    self.driver.follow(&owner, attempt, pod, now.instant);
                }
                self.effects.extend(had_trouble.then_some(Effect::Trouble(ticket, None)));
                self.give_turn(ticket.shard);
            }
            Ok(None) => self.unload(ticket.shard),
            Err(error) if error.is_transient() => {
                hosted.state = State::Queued;
                self.to_load.push_back(ticket);
            }
            // Without an engine we cannot even drain its pods. A newer release may be able to read it.
            Err(Error::Data(cause)) => {
                tracing::error!(shard = %ticket.shard, cause, "cannot load a shard");
                self.effects.push_back(Effect::Trouble(ticket, Some(cause)));
                self.reload(ticket.shard, "unreadable", LONGEST_FAULT_PAUSE, now);
            }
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

    pub fn handle_answer(&mut self, ticket: Ticket, path: Path, answer: Answer) {
        if self.resident(ticket).is_some() {
            self.feed(ticket.shard, Input::Answer(path, answer));
        }
    }

    /// Passes on the driver's answers, and wakes whatever is due.
    pub fn handle_time(&mut self, now: Now) {
        self.collect_outputs();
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
        let (mut batch, mut rows) = (Batch::default(), 0);
        let mut now = clock();
        let closing = now.instant + BATCH_WORK;
        while rows < BATCH_ROWS
            && now.instant < closing
            && let Some(shard) = self.turns.pop()
        {
            // A shard that was loaded a moment ago must have its pods' sightings before its first turn.
            self.collect_outputs();
            if let Some((commit, sequel)) = self.take_turn(shard, now) {
                rows += 1 + commit.nodes.len();
                batch.commits.push((sequel.ticket.lease, commit));
                batch.sequels.push(sequel);
            }
            now = clock();
        }
        for (_, commit) in batch.commits.iter().filter(|(_, commit)| self.driver.has_backlog(commit.run)) {
            self.turns.rest(commit.run, now.instant + REST);
        }
        (!batch.commits.is_empty()).then_some(batch)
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
        let resident = self.resident(ticket).filter(|resident| resident.has_turn)?;
        resident.has_turn = false;
        let earlier_timer = resident.timer;
        let turn = resident.take_turn(now.time);
        resident.committing = true;
        let timer = resident.timer;
        if let Some(at) = earlier_timer {
            self.timers.remove(&(at, shard));
        }
        self.timers.extend(timer.map(|at| (at, shard)));
        match turn {
            Ok(turn) => {
                let sequel = Sequel { ticket, actions: turn.actions, more: turn.more };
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
    fn act(&mut self, Sequel { ticket, actions, more }: Sequel, now: Now) {
        let Some(resident) = self.resident(ticket) else { return };
        resident.committing = false;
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
            self.give_turn(ticket.shard);
        } else if !(resident.busy
            || resident.committing
            || resident.has_turn
            || resident.reading_mail
            || has_mail)
        {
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
                    hosted.broken.get_or_insert(cause);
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
        let at = now.time + backoff(hosted.failures, longest_pause);
        hosted.state = State::Resting(at);
        self.timers.insert((at, shard));
        self.shards.insert(shard, hosted);
    }

    fn unload(&mut self, shard: ShardId) {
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
