//! Which shard's engine runs next. Runs take turns, so one with hundreds of shards delays no other.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Instant;

use tiphys_model::{RunId, ShardId};

#[derive(Default)]
pub struct Turns {
    /// Those of `shards` that do not rest.
    runs: VecDeque<RunId>,
    shards: HashMap<RunId, VecDeque<ShardId>>,
    resting: BTreeMap<RunId, Instant>,
}

impl Turns {
    pub fn push(&mut self, run: RunId, shard: ShardId) {
        let shards = self.shards.entry(run).or_default();
        if shards.is_empty() && !self.resting.contains_key(&run) {
            self.runs.push_back(run);
        }
        shards.push_back(shard);
    }

    pub fn pop(&mut self) -> Option<ShardId> {
        let run = self.runs.pop_front()?;
        let shards = self.shards.get_mut(&run)?;
        let shard = shards.pop_front();
        if shards.is_empty() {
            self.shards.remove(&run);
        } else {
            self.runs.push_back(run);
        }
        shard
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// Holds back the run's next turns, unless some of its last are still owed.
    pub fn rest(&mut self, run: RunId, until: Instant) {
        if !self.shards.contains_key(&run) {
            self.resting.insert(run, until);
        }
    }

    /// Ends the rests that are over, and those of the runs that can no longer afford one.
    pub fn rouse(&mut self, now: Instant, may_rest: impl Fn(RunId) -> bool) {
        for (run, _) in self.resting.extract_if(.., |run, until| *until <= now || !may_rest(*run)) {
            self.runs.extend(self.shards.contains_key(&run).then_some(run));
        }
    }

    pub fn next_wake(&self) -> Option<Instant> {
        self.resting.values().copied().min()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn drain(turns: &mut Turns) -> Vec<i64> {
        std::iter::from_fn(|| turns.pop()).map(|shard| shard.0).collect()
    }

    #[test]
    fn a_run_with_one_shard_does_not_wait_for_all_of_a_large_one() {
        let mut turns = Turns::default();
        (1..=3).for_each(|shard| turns.push(RunId(1), ShardId(shard)));
        turns.push(RunId(2), ShardId(9));
        assert_eq!(drain(&mut turns), [1, 9, 2, 3]);
    }

    #[test]
    fn a_rest_holds_back_its_own_run_until_its_time_or_until_the_run_needs_its_turn() {
        let (mut turns, now) = (Turns::default(), Instant::now());
        let later = now + Duration::from_secs(1);
        [1, 2].into_iter().for_each(|run| turns.rest(RunId(run), later));
        (1..=3).for_each(|id| turns.push(RunId(id), ShardId(id)));
        turns.rouse(now, |_| true);
        assert_eq!((drain(&mut turns), turns.next_wake()), (vec![3], Some(later)));

        turns.rouse(now, |run| run != RunId(2));
        assert_eq!(drain(&mut turns), [2]);
        turns.rouse(later, |_| true);
        assert_eq!((drain(&mut turns), turns.next_wake()), (vec![1], None));
    }
}
