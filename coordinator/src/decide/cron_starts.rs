//! How many Workflows that crons have made may be starting at once.
//!
//! Thousands of crons may be due in one minute. Started together, their pods fill the workers' queues and the
//! API server, and every other Workflow waits behind them. So the next starts only when a worker has got to an
//! earlier one: the burst goes as fast as the cluster takes it, and waits here, where it is in nobody's way.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::name::Name;

pub(super) const AT_ONCE: usize = 8;
/// A root shard commits its first nodes, and then, once the API server has made their pods, the pods' UIDs.
const COMMITS: u32 = 2;
/// A run may begin by waiting for a lock or a quota, and hints may be lost. This keeps up a least rate.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);

/// When each stops counting, and its commits so far.
#[derive(Default)]
pub(super) struct CronStarts(BTreeMap<Name, (Instant, u32)>);

impl CronStarts {
    /// `None` if another may begin now. Otherwise the time by which one may.
    pub fn full_until(&self, now: Instant) -> Option<Instant> {
        let ends = self.0.values().map(|(end, _)| *end).filter(|end| *end > now);
        if ends.clone().count() < AT_ONCE { None } else { ends.min() }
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
