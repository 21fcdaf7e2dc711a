//! The shards that a worker may have died of. One that is under suspicion is loaded only while no other
//! such shard is on trial, so that a second death names it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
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
    /// Those that have stood trial here. They may be loaded again before their marks are off.
    tried: BTreeSet<ShardId>,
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
            _ if self.tried.contains(&shard) => Reading::Alone,
            _ => Reading::Usual,
        }
    }

    pub fn handle_loaded(&mut self, shard: ShardId, is_marked: bool, now: Time) {
        if is_marked {
            self.watched.entry(shard).or_insert(now + LONGEST_TRIAL);
        } else {
            self.tried.remove(&shard);
        }
    }

    /// The shard has done all that it had to do, or no engine will read it.
    pub fn end_trial(&mut self, shard: ShardId) {
        let was_alone = self.alone.take_if(|(alone, _)| *alone == shard).is_some();
        self.tried.extend(was_alone.then_some(shard));
        if self.watched.remove(&shard).is_some() || was_alone {
            self.acquitted.push(shard);
        }
    }

    /// We give the shard up while we live, so its next owner need not suspect it.
    pub fn let_go(&mut self, shard: ShardId, was_loaded: bool) {
        self.waiting.retain(|waiting| *waiting != shard);
        self.end_trial(shard);
        self.tried.remove(&shard);
        self.acquitted.extend((!was_loaded).then_some(shard));
    }

    pub fn take_acquitted(&mut self, now: Time) -> Vec<ShardId> {
        let over = self.watched.iter().filter(|(_, until)| **until <= now).map(|(shard, _)| *shard);
        over.collect::<Vec<_>>().into_iter().for_each(|shard| self.end_trial(shard));
        std::mem::take(&mut self.acquitted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_is_on_trial_at_a_time_and_each_is_marked_once() {
        let (mut suspects, [first, second]) = (Suspects::default(), [1, 2].map(ShardId));
        [first, second].into_iter().for_each(|shard| suspects.push(shard));
        assert_eq!([(); 2].map(|()| suspects.poll_trial()), [Some(first), None]);
        assert_eq!([(); 2].map(|()| suspects.begin_load(first)), [Reading::FirstAlone, Reading::Alone]);

        suspects.handle_loaded(first, true, Time(0));
        assert_eq!(suspects.take_acquitted(Time(0)), []);
        assert_eq!(suspects.take_acquitted(Time(0) + LONGEST_TRIAL), [first]);
        assert_eq!((suspects.poll_trial(), suspects.begin_load(first)), (Some(second), Reading::Alone));
    }
}
