//! The engines' turns for one batch. A round owns all that it needs, so it can be run on any thread.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tiphys_engine::{Fuel, Input, Shard, Turn};
use tiphys_model::Time;

use super::batches::Kind;
use super::loader::Ticket;
use super::resident::{Reservation, contain};

/// A round ends at this many rows or bytes, or after this much work, whichever comes first. They bound
/// how long a run waits for the transaction before its own.
const ROWS: usize = 2000;
pub(super) const BYTES: usize = 8 << 20;
const WORK: Duration = Duration::from_millis(50);

/// An engine that is out of the host for its turn, with what it is to take in.
pub(super) struct Lent {
    pub ticket: Ticket,
    pub engine: Box<Shard>,
    pub inputs: Vec<Input>,
    /// Of the answers among `inputs`.
    pub reservations: Vec<Reservation>,
    pub fuel: Fuel,
}

pub struct Round {
    pub(super) kind: Kind,
    /// When the inputs were taken. At a later time, a timer could fire ahead of what has arrived since.
    pub(super) time: Time,
    pub(super) waiting: VecDeque<Lent>,
    /// An error is a panic's message, and that engine must not be used again.
    pub(super) taken: Vec<(Lent, Result<Turn, String>)>,
}

impl Round {
    /// Whether it may take long. A large run's turn can take a second, as when it cuts a long list into pages.
    pub fn is_large(&self) -> bool {
        self.kind != Kind::Small
    }

    /// Gives the engines their turns, until there is enough for a batch.
    pub fn run(&mut self, clock: impl Fn() -> Instant) {
        let (closing, mut rows, mut bytes) = (clock() + WORK, 0, 0);
        while let Some(mut lent) = self.waiting.pop_front() {
            let turn = contain(|| {
                lent.inputs.drain(..).for_each(|input| lent.engine.apply(self.time, input));
                lent.engine.advance(self.time, lent.fuel)
            });
            if let Ok(Turn { commit: Some(commit), .. }) = &turn {
                (rows, bytes) = (rows + 1 + commit.nodes.len(), bytes + commit.bytes());
            }
            self.taken.push((lent, turn));
            if rows >= ROWS || bytes >= BYTES || clock() >= closing {
                break;
            }
        }
    }
}
