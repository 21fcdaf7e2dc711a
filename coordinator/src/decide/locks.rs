//! The queues of mutexes and semaphores, which runs share.

use std::collections::{BTreeMap, BTreeSet};

use tiphys_model::{Account, Lock, RunId, ShardId};

use super::precedence::Precedence;

#[derive(Debug, Default)]
pub(super) struct Locks {
    /// Only those that somebody holds or wants.
    queues: BTreeMap<Lock, LockQueue>,
    holdings: BTreeMap<RunId, BTreeMap<Lock, i64>>,
    /// The locks whose queues may be able to move.
    to_serve: BTreeSet<Lock>,
}

#[derive(Debug, Default)]
struct LockQueue {
    /// `None` until a semaphore's size has been looked up. Not knowing is a reason to wait.
    size: Option<u32>,
    held: i64,
    /// Each waiter with all the locks that it needs, and how many holds it wants.
    waiting: BTreeMap<(Precedence, Vec<Lock>), i64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LockCount {
    pub lock: Lock,
    pub size: Option<u32>,
    pub held: i64,
    pub wanted: i64,
}

impl LockQueue {
    fn free(&self) -> i64 {
        self.size.map_or(0, i64::from) - self.held
    }
}

impl Locks {
    /// Follows a change in one account.
    pub fn account(&mut self, precedence: &Precedence, locks: &[Lock], before: Account, after: Account) {
        let holdings = self.holdings.entry(precedence.run).or_default();
        for lock in locks {
            let fresh = || LockQueue { size: lock.is_mutex().then_some(1), ..LockQueue::default() };
            let queue = self.queues.entry(lock.clone()).or_insert_with(fresh);
            queue.held += after.held - before.held;
            match after.wanted {
                1.. => queue.waiting.insert((precedence.clone(), locks.to_vec()), after.wanted),
                _ => queue.waiting.remove(&(precedence.clone(), locks.to_vec())),
            };
            *holdings.entry(lock.clone()).or_default() += after.held - before.held;
            self.to_serve.insert(lock.clone());
        }
        holdings.retain(|_, held| *held != 0);
        if holdings.is_empty() {
            self.holdings.remove(&precedence.run);
        }
    }

    /// Lowering a size evicts nobody. `None` stops all grants until the size is known again.
    pub fn resize(&mut self, lock: &Lock, size: Option<u32>) {
        if let Some(queue) = self.queues.get_mut(lock) {
            queue.size = size;
            self.to_serve.insert(lock.clone());
        }
    }

    pub fn waiters(&self, lock: &Lock) -> impl Iterator<Item = (ShardId, &[Lock])> {
        let waiting = self.queues.get(lock).into_iter().flat_map(|queue| queue.waiting.keys());
        waiting.map(|(precedence, locks)| (precedence.shard, locks.as_slice()))
    }

    /// The next grant that is possible. Account for it before asking again.
    pub fn next_grant(&mut self) -> Option<(ShardId, Vec<Lock>, i64)> {
        while let Some(lock) = self.to_serve.pop_first() {
            let Some(queue) = self.queues.get(&lock) else { continue };
            if queue.held == 0 && queue.waiting.is_empty() {
                self.queues.remove(&lock);
            } else if queue.free() > 0 {
                let mut grants = queue.waiting.iter().map(|((precedence, locks), wanted)| {
                    (precedence.shard, locks, self.available(precedence.run, locks).min(*wanted))
                });
                if let Some((shard, locks, count)) = grants.find(|(.., count)| *count > 0) {
                    return Some((shard, locks.clone(), count));
                }
            }
        }
        None
    }

    /// As in Argo, only the workflow at the head of every queue may take locks, and it takes all or none.
    ///
    /// Unlike in Argo, a run that holds some other lock may pass a head that cannot move. That head may be
    /// waiting for this very run's lock, and then neither would ever end.
    fn available(&self, run: RunId, locks: &[Lock]) -> i64 {
        let holds_other =
            self.holdings.get(&run).is_some_and(|held| held.keys().any(|lock| !locks.contains(lock)));
        let available = |lock| {
            let queue: &LockQueue = self.queues.get(lock)?;
            let ((head, needs), _) = queue.waiting.first_key_value()?;
            let may_pass = holds_other && needs.len() > 1;
            (head.run == run || may_pass).then(|| queue.free())
        };
        locks.iter().map(|lock| available(lock).unwrap_or(0)).min().unwrap_or(0)
    }

    pub fn semaphores(&self) -> impl Iterator<Item = (&Lock, Option<u32>)> {
        self.queues.iter().filter(|(lock, _)| !lock.is_mutex()).map(|(lock, queue)| (lock, queue.size))
    }

    pub fn counts(&self) -> impl Iterator<Item = LockCount> {
        self.queues.iter().map(|(lock, queue)| LockCount {
            lock: lock.clone(),
            size: queue.size,
            held: queue.held,
            wanted: queue.waiting.values().sum(),
        })
    }
}
