//! The shards that a worker may have died of. One that is under suspicion is loaded only while no other
//! such shard is on trial, so that a second death names it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tiphys_model::{ShardId, Time};
use tiphys_store::Reading;

/// A shard that never falls quiet has shown by then that it is harmless.
const LONGEST_TRIAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Suspects {
    waiting: VecDeque<ShardId>,
    /// The one on trial, and whether its try has been marked.
    alone: Option<(ShardId, bool)>,
    /// The marked shards that are loaded, and when their trials end.
    watched: BTreeMap<ShardId, Time>,
    acquitted: Vec<ShardId>,
}

impl Suspects {
    pub fn push(&mut self, shard: ShardId) {
        self.waiting.push_back(shard);
    }

    /// The next to load, if none is on trial.
    pub fn poll_trial(&mut self) -> Option<ShardId> {
        let shard = self.waiting.pop_front_if(|_| self.alone.is_none())?;
        self.alone = Some((shard, false));
        Some(shard)
    }

    /// For a load that begins now. A trial is marked once, however often the database fails it.
    pub fn begin_load(&mut self, shard: ShardId) -> Reading {
        match &mut self.alone {
            Some((alone, is_marked)) if *alone == shard => {
                if std::mem::replace(is_marked, true) {
                    Reading::Alone
                } else {
                    Reading::FirstAlone
                }
            }
            _ => Reading::Usual,
        }
    }

    pub fn watch(&mut self, shard: ShardId, now: Time) {
        self.watched.entry(shard).or_insert(now + LONGEST_TRIAL);
    }

    /// The shard has done all that it had to do, or no engine will read it.
    pub fn end_trial(&mut self, shard: ShardId) {
        let was_alone = self.alone.take_if(|(alone, _)| *alone == shard).is_some();
        if self.watched.remove(&shard).is_some() || was_alone {
            self.acquitted.push(shard);
        }
    }

    /// We give the shard up while we live, so its next owner need not suspect it.
    pub fn let_go(&mut self, shard: ShardId, was_loaded: bool) {
        self.waiting.retain(|waiting| *waiting != shard);
        self.end_trial(shard);
        self.acquitted.extend((!was_loaded).then_some(shard));
    }

    pub fn take_acquitted(&mut self, now: Time) -> Vec<ShardId> {
        let over = self.watched.iter().filter(|(_, until)| **until <= now).map(|(shard, _)| *shard);
        over.collect::<Vec<_>>().into_iter().for_each(|shard| self.end_trial(shard));
        std::mem::take(&mut self.acquitted)
    }
}
