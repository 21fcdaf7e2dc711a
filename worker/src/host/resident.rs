//! One loaded shard: its engine, and what waits to go into it.

use std::any::Any;
use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use tiphys_engine::{Fuel, Input, Program, Shard, Turn};
use tiphys_model::mail::{LetterId, ToShard};
use tiphys_model::pod::{Attempt, PodRef};
use tiphys_model::{Commit, Time};
use tiphys_store::{Loaded, Mailbox};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use crate::driver::Owner;

/// An engine whose timer stayed due would otherwise keep the whole worker spinning.
const SHORTEST_TIMER: Duration = Duration::from_millis(10);
/// A shard that holds or writes more than this is no part of a small run. So much takes a few milliseconds.
const SMALL_ROWS: usize = 64;
const SMALL_BYTES: usize = 256 << 10;

/// An answer's share of a budget in bytes. It is given back when the commit that took the answer in has landed.
pub type Reservation = OwnedSemaphorePermit;

pub struct Resident {
    engine: Shard,
    pub program: Arc<Program>,
    pub owner: Owner,
    /// Cancelled on drop, to end the queries that are under way.
    pub alive: CancellationToken,
    /// The pods that were committed and unended at the load, until the driver follows them.
    pub pods: Vec<(Attempt, PodRef)>,
    pub inbox: Vec<Input>,
    /// Of the answers in `inbox`.
    pub reservations: Vec<Reservation>,
    /// How many of its queries have no answer yet.
    pub asks: usize,
    /// An earlier load has left word that it failed.
    pub had_trouble: bool,
    /// A process may have died while it held the shard.
    pub is_marked: bool,
    /// The letters that the engine has had, of those in the latest read of its mailbox.
    given: BTreeSet<LetterId>,
    is_large: bool,
    pub timer: Option<Time>,
    pub busy: bool,
    pub has_turn: bool,
    pub committing: bool,
    pub reading_mail: bool,
}

impl Resident {
    pub fn load(program: Arc<Program>, loaded: Loaded) -> Result<Box<Self>, String> {
        let Loaded { row, live, mail, had_trouble, is_marked, .. } = loaded;
        let owner = Owner { run: row.run, slot: row.slot, namespace: program.namespace().into() };
        let is_large = row.parent.is_some() || live.len() > SMALL_ROWS;
        let engine =
            contain(|| Shard::load(program.clone(), row, live))?.map_err(|corrupt| corrupt.to_string())?;
        let pods = contain(|| engine.pods().collect())?;
        let mut resident = Self {
            engine,
            program,
            owner,
            alive: CancellationToken::new(),
            pods,
            inbox: Vec::new(),
            reservations: Vec::new(),
            asks: 0,
            had_trouble,
            is_marked,
            given: BTreeSet::new(),
            is_large,
            timer: None,
            busy: true,
            has_turn: false,
            committing: false,
            reading_mail: false,
        };
        resident.deliver(mail);
        Ok(Box::new(resident))
    }

    /// Whether its run has shown itself to be large: it has other shards, or this one has done much at once.
    pub fn is_large(&self) -> bool {
        self.is_large
    }

    /// A retry replaces the run's spec, so its letter needs an engine with the new plan.
    pub fn is_outdated_by(&self, mail: &Mailbox) -> bool {
        mail.iter().any(|(id, letter)| matches!(letter, ToShard::Reopen(_)) && !self.given.contains(id))
    }

    /// Takes the whole mailbox, from a read that began after the one before had ended. A letter that is
    /// no longer in it has been deleted, and so can never be read again.
    pub fn deliver(&mut self, mail: Mailbox) {
        self.is_large |= mail.iter().any(|(_, letter)| matches!(letter, ToShard::Report { .. }));
        let given = std::mem::replace(&mut self.given, mail.iter().map(|(id, _)| *id).collect());
        let new = mail.into_iter().filter(|(id, _)| !given.contains(id));
        self.inbox.extend(new.map(|(id, letter)| Input::Letter(id, letter)));
    }

    /// After an error, which is a panic's message, the engine must not be used again.
    pub fn take_turn(&mut self, now: Time, fuel: Fuel) -> Result<Turn, String> {
        let (engine, inbox) = (&mut self.engine, std::mem::take(&mut self.inbox));
        let (turn, busy, timer) = contain(|| {
            inbox.into_iter().for_each(|input| engine.apply(now, input));
            (engine.advance(now, fuel), engine.is_busy(), engine.next_timer())
        })?;
        (self.busy, self.timer) = (busy, timer.map(|at| at.max(now + SHORTEST_TIMER)));
        let is_large = |commit: &Commit| commit.nodes.len() > SMALL_ROWS || commit.bytes() > SMALL_BYTES;
        self.is_large = self.is_large || turn.commit.as_ref().is_some_and(is_large);
        Ok(turn)
    }
}

impl Drop for Resident {
    fn drop(&mut self) {
        self.alive.cancel();
    }
}

/// Keeps a bug that one workflow meets from the others.
pub fn contain<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic: Box<dyn Any + Send>| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        format!("internal error: {}", text.unwrap_or("a panic"))
    })
}
