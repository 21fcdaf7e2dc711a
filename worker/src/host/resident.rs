//! One loaded shard: its engine, and what waits to go into it.

use std::any::Any;
use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use tiphys_engine::{Input, Program, Shard, Turn};
use tiphys_model::Time;
use tiphys_model::mail::{LetterId, ToShard};
use tiphys_model::pod::{Attempt, PodRef};
use tiphys_store::{Loaded, Mailbox};
use tokio_util::sync::CancellationToken;

use crate::driver::Owner;

/// The nodes that one turn may step: a few tens of milliseconds.
const FUEL: u32 = 2000;
/// An engine whose timer stayed due would otherwise keep the whole worker spinning.
const SHORTEST_TIMER: Duration = Duration::from_millis(10);

pub struct Resident {
    engine: Shard,
    pub program: Arc<Program>,
    pub owner: Owner,
    /// Cancelled on drop, to end the queries that are under way.
    pub alive: CancellationToken,
    pub inbox: Vec<Input>,
    /// The letters that the engine has had, of those in the latest read of its mailbox.
    given: BTreeSet<LetterId>,
    pub timer: Option<Time>,
    pub busy: bool,
    pub has_turn: bool,
    pub committing: bool,
    pub reading_mail: bool,
}

impl Resident {
    /// Also returns the committed, unended pods.
    pub fn load(program: Arc<Program>, loaded: Loaded) -> Result<(Self, Vec<(Attempt, PodRef)>), String> {
        let Loaded { row, live, mail, .. } = loaded;
        let owner = Owner { run: row.run, slot: row.slot, namespace: program.namespace().into() };
        let (engine, pods) = contain(|| {
            let engine = Shard::load(program.clone(), row, live).map_err(|corrupt| corrupt.to_string())?;
            let pods = engine.pods().collect();
            Ok::<_, String>((engine, pods))
        })??;
        let mut resident = Self {
            engine,
            program,
            owner,
            alive: CancellationToken::new(),
            inbox: Vec::new(),
            given: BTreeSet::new(),
            timer: None,
            busy: true,
            has_turn: false,
            committing: false,
            reading_mail: false,
        };
        resident.deliver(mail);
        Ok((resident, pods))
    }

    /// A retry replaces the run's spec, so its letter needs an engine with the new plan.
    pub fn is_outdated_by(&self, mail: &Mailbox) -> bool {
        mail.iter().any(|(id, letter)| matches!(letter, ToShard::Reopen(_)) && !self.given.contains(id))
    }

    /// Takes the whole mailbox, from a read that began after the one before had ended. A letter that is
    /// no longer in it has been deleted, and so can never be read again.
    pub fn deliver(&mut self, mail: Mailbox) {
        let given = std::mem::replace(&mut self.given, mail.iter().map(|(id, _)| *id).collect());
        let new = mail.into_iter().filter(|(id, _)| !given.contains(id));
        self.inbox.extend(new.map(|(id, letter)| Input::Letter(id, letter)));
    }

    /// After an error, which is a panic's message, the engine must not be used again.
    pub fn take_turn(&mut self, now: Time) -> Result<Turn, String> {
        let (engine, inbox) = (&mut self.engine, std::mem::take(&mut self.inbox));
        let (turn, busy, timer) = contain(|| {
            inbox.into_iter().for_each(|input| engine.apply(now, input));
            (engine.advance(now, FUEL), engine.is_busy(), engine.next_timer())
        })?;
        (self.busy, self.timer) = (busy, timer.map(|at| at.max(now + SHORTEST_TIMER)));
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
