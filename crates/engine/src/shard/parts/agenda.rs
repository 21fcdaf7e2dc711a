//! Which nodes to step, and when: now, in the next turn, or at a time.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};

use tiphys_model::{Path, Time};

use crate::Fuel;

#[derive(Debug, Default)]
pub struct Agenda {
    /// The children of the node that is being stepped. They go before all else, so that the tree grows
    /// depth first.
    children: Vec<Path>,
    queue: VecDeque<Path>,
    queued: HashSet<Path>,
    next_turn: Vec<Path>,
    timers: BTreeSet<(Time, Path)>,
    timer_of: HashMap<Path, Time>,
    /// The loops that start no more items until fewer of them wait for locks or reads.
    backlogged: BTreeSet<Path>,
    /// What is left for this turn.
    fuel: Fuel,
}

impl Agenda {
    /// Wakes what was left for this turn, and the timers that are due.
    pub fn begin_turn(&mut self, now: Time, fuel: Fuel) {
        self.fuel = fuel;
        let due = self.timers.iter().take_while(|(time, _)| *time <= now).map(|(_, path)| path.clone());
        for path in due.chain(std::mem::take(&mut self.next_turn)).collect::<Vec<_>>() {
            self.wake(&path);
        }
    }

    pub fn pop(&mut self) -> Option<Path> {
        let path = self.queue.pop_front()?;
        self.queued.remove(&path);
        Some(path)
    }

    pub fn wake(&mut self, path: &Path) {
        if self.queued.insert(path.clone()) {
            self.queue.push_back(path.clone());
        }
    }

    /// Has a child of the node that is being stepped go as far as it can, before that node goes on.
    pub fn step_first(&mut self, child: Path) {
        self.children.push(child);
    }

    pub fn has_children(&self) -> bool {
        !self.children.is_empty()
    }

    pub fn take_children(&mut self) -> Vec<Path> {
        std::mem::take(&mut self.children)
    }

    pub fn wake_next_turn(&mut self, path: &Path) {
        self.next_turn.push(path.clone());
    }

    pub fn needs_next_turn(&self) -> bool {
        !self.next_turn.is_empty()
    }

    /// A node has one timer, the earliest that it has asked for.
    pub fn wake_at(&mut self, path: &Path, time: Time) {
        if self.timer_of.get(path).is_none_or(|set| time < *set) {
            self.cancel_timer(path);
            self.timer_of.insert(path.clone(), time);
            self.timers.insert((time, path.clone()));
        }
    }

    pub fn cancel_timer(&mut self, path: &Path) {
        if let Some(time) = self.timer_of.remove(path) {
            self.timers.remove(&(time, path.clone()));
        }
    }

    pub fn next_timer(&self) -> Option<Time> {
        self.timers.first().map(|(time, _)| *time)
    }

    pub fn wake_when_backlog_shortens(&mut self, fanout: &Path) {
        self.backlogged.insert(fanout.clone());
    }

    /// A node waits for its locks or its read no more, so the loops above it may start another item.
    pub fn shorten_backlog(&mut self, path: &Path) {
        let loops: Vec<_> = self.backlogged.extract_if(.., |fanout| path.starts_with(fanout)).collect();
        loops.iter().for_each(|fanout| self.wake(fanout));
    }

    pub fn spend(&mut self, nodes: u32, bytes: usize) {
        self.fuel.nodes = self.fuel.nodes.saturating_sub(nodes);
        self.fuel.bytes = self.fuel.bytes.saturating_sub(bytes);
    }

    pub fn has_fuel(&self) -> bool {
        self.fuel.nodes > 0 && self.fuel.bytes > 0
    }
}
