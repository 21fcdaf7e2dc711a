//! How many Workflows that crons have made may be starting at once.
//!
//! Thousands of crons may be due in one minute. Started together, their pods fill the workers' queues and the
//! API server, and every other Workflow waits behind them. So the next starts only when a worker has got to an
//! earlier one: the burst goes as fast as the cluster takes it, and waits here, where it is in nobody's way.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::name::Name;

/// Another Workflow takes about as long to start as this many do together.
pub(super) const AT_ONCE: usize = 6;
/// Leaves room for the others when a webhook hangs on one namespace's pods. No two can have this many.
pub(super) const AT_ONCE_A_NAMESPACE: usize = 4;
/// A root shard commits its first nodes, and then, once the API server has made their pods, the pods' UIDs.
const COMMITS: u32 = 2;
/// So that a few runs on a dead worker hold up no others. A cluster that is merely slow must not reach this,
/// or it would be given more than it takes.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);

/// When each stops counting, and its commits so far.
#[derive(Default)]
pub(super) struct CronStarts(BTreeMap<Name, (Instant, u32)>);

impl CronStarts {
    pub fn has_room(&self, namespace: &str, now: Instant) -> bool {
        let starting = self.0.iter().filter(|(_, (end, _))| *end > now);
        starting.clone().count() < AT_ONCE
            && starting.filter(|(name, _)| name.namespace == namespace).count() < AT_ONCE_A_NAMESPACE
    }

    /// When time alone will make room.
    pub fn next_end(&self, now: Instant) -> Option<Instant> {
        self.0.values().map(|(end, _)| *end).filter(|end| *end > now).min()
    }

    pub fn begin(&mut self, name: &Name, now: Instant) {
        self.0.retain(|_, (end, _)| *end > now);
        self.0.insert(name.clone(), (now + PATIENCE, 0));
    }

    /// Returns whether that has made room.
    pub fn handle_commit(&mut self, name: &Name) -> bool {
        let Some((_, commits)) = self.0.get_mut(name) else { return false };
        *commits += 1;
        *commits >= COMMITS && self.0.remove(name).is_some()
    }

    pub fn end(&mut self, name: &Name) {
        self.0.remove(name);
    }
}
