//! A queue in which runs take turns, so that one with hundreds of shards delays no other.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Instant;

use tiphys_model::RunId;

pub struct Turns<T> {
    /// Those of `waiting` that are not deferred.
    runs: VecDeque<RunId>,
    waiting: HashMap<RunId, VecDeque<T>>,
    deferred: BTreeMap<RunId, Instant>,
}

impl<T> Default for Turns<T> {
    fn default() -> Self {
        Self { runs: VecDeque::new(), waiting: HashMap::new(), deferred: BTreeMap::new() }
    }
}

impl<T> Turns<T> {
    pub fn push(&mut self, run: RunId, entry: T) {
        let waiting = self.waiting.entry(run).or_default();
        if waiting.is_empty() && !self.deferred.contains_key(&run) {
            self.runs.push_back(run);
        }
        waiting.push_back(entry);
    }

    pub fn pop(&mut self) -> Option<T> {
        let run = self.runs.pop_front()?;
        let waiting = self.waiting.get_mut(&run)?;
        let entry = waiting.pop_front();
        if waiting.is_empty() {
            self.waiting.remove(&run);
        } else {
            self.runs.push_back(run);
        }
        entry
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// Holds back the run's next turns, unless some of its last are still owed.
    pub fn defer(&mut self, run: RunId, until: Instant) {
        if !self.waiting.contains_key(&run) {
            self.deferred.insert(run, until);
        }
    }

    /// Lets go of the deferred runs whose time has come, and of those that can no longer afford to wait.
    pub fn resume(&mut self, now: Instant, can_wait: impl Fn(RunId) -> bool) {
        for (run, _) in self.deferred.extract_if(.., |run, until| *until <= now || !can_wait(*run)) {
            if self.waiting.contains_key(&run) {
                self.runs.push_back(run);
            }
        }
    }

    pub fn next_wake(&self) -> Option<Instant> {
        self.deferred.values().copied().min()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn drain(turns: &mut Turns<i64>) -> Vec<i64> {
        std::iter::from_fn(|| turns.pop()).collect()
    }

    #[test]
    fn a_run_with_one_shard_does_not_wait_for_all_of_a_large_one() {
        let mut turns = Turns::default();
        (1..=3).for_each(|shard| turns.push(RunId(1), shard));
        turns.push(RunId(2), 9);
        assert_eq!(drain(&mut turns), [1, 9, 2, 3]);
    }

    #[test]
    fn a_deferred_run_waits_alone_until_its_time_or_until_it_needs_its_turn() {
        let (mut turns, now) = (Turns::default(), Instant::now());
        let later = now + Duration::from_secs(1);
        [1, 2].into_iter().for_each(|run| turns.defer(RunId(run), later));
        (1..=3).for_each(|id| turns.push(RunId(id), id));
        turns.resume(now, |_| true);
        assert_eq!((drain(&mut turns), turns.next_wake()), (vec![3], Some(later)));

        turns.resume(now, |run| run != RunId(2));
        assert_eq!(drain(&mut turns), [2]);
        turns.resume(later, |_| true);
        assert_eq!((drain(&mut turns), turns.next_wake()), (vec![1], None));
    }
}
