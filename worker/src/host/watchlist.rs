//! The shards that have items in pools. API replicas write their letters, and send no hint, so their
//! mailboxes are read often while letters keep coming.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use tiphys_model::ShardId;

/// Also how long results gather for one commit.
const SHORTEST_PAUSE: Duration = Duration::from_millis(40);
const LONGEST_PAUSE: Duration = Duration::from_millis(320);

#[derive(Default)]
pub struct Watchlist {
    shards: BTreeSet<ShardId>,
    last_read: Option<Instant>,
    /// Reads since one of the shards last had a turn.
    idle_reads: u32,
}

impl Watchlist {
    pub fn handle_turn(&mut self, shard: ShardId, awaits_pool: bool) {
        if awaits_pool {
            self.shards.insert(shard);
            self.idle_reads = 0;
        } else {
            self.remove(shard);
        }
    }

    pub fn remove(&mut self, shard: ShardId) {
        self.shards.remove(&shard);
    }

    /// The shards whose mail is to be read now.
    pub fn poll(&mut self, now: Instant) -> Vec<ShardId> {
        if self.next_wake(now).is_none_or(|at| at > now) {
            return Vec::new();
        }
        (self.last_read, self.idle_reads) = (Some(now), self.idle_reads.saturating_add(1));
        self.shards.iter().copied().collect()
    }

    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        // A few reads find nothing even while items end all the time, since pods gather their results too.
        let pause =
            SHORTEST_PAUSE.saturating_mul(2_u32.saturating_pow(self.idle_reads / 4)).min(LONGEST_PAUSE);
        (!self.shards.is_empty()).then(|| self.last_read.map_or(now, |last| last + pause))
    }
}
