//! Shards and letters that cannot be handled: how they are told from the rest, and what they leave.
//!
//! Whatever a process may have held when it died gets a mark, and loses it once another has handled it.

use std::time::Duration;

use crate::mail::{Report, ToCoordinator, ToShard};
use crate::pool::PoolOrder;
use crate::{
    Fanout, Halt, Head, Node, Path, Phase, Role, RootStage, RunId, ShardId, Stage, State, Tally, Time,
};

/// With this many marks it is handled alone, so that no neighbour shares the blame. Each such try is
/// marked before it begins.
pub const SUSPECT: u32 = 2;
/// With this many it is not read again, and its run ends in Error. That is after four deaths.
pub const CONDEMNED: u32 = 5;

/// How long what cannot be read is left for another release, as during an upgrade. A halt ends the wait.
pub const UNREADABLE_PATIENCE: Duration = Duration::from_secs(300);

/// The cause for `what`, such as "a shard", when it is [`CONDEMNED`].
pub fn cause(what: &str) -> String {
    format!(
        "internal error: servers kept dying while they handled {what} of this run, perhaps for lack of memory"
    )
}

/// What is known of a shard without reading its records.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wreck {
    pub run: RunId,
    pub shard: ShardId,
    pub parent: Option<ShardId>,
    pub top: Path,
    pub start: u32,
    pub items: u32,
    pub sealed: bool,
    /// Its run's.
    pub halt: Option<Halt>,
    pub cause: String,
    /// Else it is only unreadable, so far.
    pub is_condemned: bool,
}

impl Wreck {
    /// The head that it seals with. `old` is the last one, as far as that can be read.
    pub fn head(&self, old: Head, now: Time) -> Head {
        let Head { top, generation, started_at, mut summary, .. } = old;
        let pools = summary.pools.values_mut().flat_map(|pool| [&mut pool.pods, &mut pool.items]);
        for tally in summary.steps.values_mut().chain([&mut summary.pods]).chain(pools) {
            tally.fail_active();
        }
        (summary.waits, summary.locks) = Default::default();
        let range = self.start..self.start + self.items;
        let (role, state) = match self.parent {
            None => (Role::Root, State::Root(RootStage::Exit)),
            Some(_) => {
                (top.role, State::Fanout(Fanout { range, done: self.report(), ..Fanout::default() }.into()))
            }
        };
        let mut top = Node { path: self.top.clone(), role, state, phase: Phase::Running, ..top };
        self.end(&mut top, now);
        Head { top, generation, started_at, broken: Some(self.cause.clone()), summary, ..Head::default() }
    }

    /// Makes an Error of a node that has not ended.
    pub fn end(&self, node: &mut Node, now: Time) {
        if !node.phase.is_terminal() {
            (node.phase, node.message, node.finished_at) = (Phase::Error, self.cause.clone(), Some(now));
        }
        node.state.end();
        (node.stage, node.holds) = (Stage::Done, Default::default());
    }

    /// A root has the pools' pods, which are gone by now. It stays a wreck, so no generation gets others.
    pub fn pool_order(&self) -> PoolOrder {
        if self.parent.is_some() { PoolOrder::WithdrawAll } else { PoolOrder::Dismiss(u32::MAX) }
    }

    pub fn to_coordinator(&self) -> [ToCoordinator; 2] {
        [ToCoordinator::Wrecked, ToCoordinator::Sealed]
    }

    /// A shard that had sealed has reported already.
    pub fn to_parent(&self) -> Option<(ShardId, ToShard)> {
        let letter = ToShard::Report { fanout: self.top.clone(), report: self.report() };
        if self.sealed { None } else { Some((self.parent?, letter)) }
    }

    pub fn report(&self) -> Report {
        let (tally, broken) = (Tally::of_unstarted(self.items), Some(self.cause.clone()));
        Report { start: self.start, tally, broken, sealed: true, ..Report::default() }
    }
}
