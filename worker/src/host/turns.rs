//! Which shard's engine runs next. Runs take turns, so one with hundreds of shards delays no other.

use std::collections::{HashMap, VecDeque};

use tiphys_model::{RunId, ShardId};

#[derive(Default)]
pub struct Turns {
    runs: VecDeque<RunId>,
    shards: HashMap<RunId, VecDeque<ShardId>>,
}

impl Turns {
    pub fn push(&mut self, run: RunId, shard: ShardId) {
        let shards = self.shards.entry(run).or_default();
        if shards.is_empty() {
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
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_with_one_shard_does_not_wait_for_all_of_a_large_one() {
        let mut turns = Turns::default();
        (1..=3).for_each(|shard| turns.push(RunId(1), ShardId(shard)));
        turns.push(RunId(2), ShardId(9));
        assert_eq!(std::iter::from_fn(|| turns.pop()).collect::<Vec<_>>(), [1, 9, 2, 3].map(ShardId));
    }
}
