//! What the gauges need of the runs under way, noted whenever a status is made.

use std::time::Instant;

use dashmap::DashMap;
use tiphys_model::{Picture, PoolTally, Run, RunId, Tally, Wait};

use crate::metrics;

#[derive(Default)]
pub(crate) struct RunStats(DashMap<RunId, RunStat>);

#[derive(Clone, Debug)]
pub(crate) struct RunStat {
    pub namespace: String,
    pub name: String,
    pub pods: Tally,
    pub pools: Vec<PoolTally>,
    pub waits: Vec<(Wait, u32)>,
    pub halted_since: Option<Instant>,
}

impl RunStats {
    pub fn update(&self, picture: &Picture) {
        let Picture { run, summary, root, .. } = picture;
        let is_halted = run.halt.is_some() || root.as_ref().is_some_and(|head| head.top.halt.is_some());
        let halted_since = self.0.get(&run.id).and_then(|stat| stat.halted_since);
        let stat = RunStat {
            namespace: run.namespace.clone(),
            name: run.name.clone(),
            pods: summary.pods,
            pools: summary.pools.values().copied().collect(),
            waits: summary.waits.iter().map(|(wait, waiting)| (*wait, waiting.count)).collect(),
            halted_since: is_halted.then(|| halted_since.unwrap_or_else(Instant::now)),
        };
        self.0.insert(run.id, stat);
    }

    /// This generation of the run has settled.
    pub fn finish(&self, run: &Run) {
        let halted_since = self.0.remove(&run.id).and_then(|(_, stat)| stat.halted_since);
        metrics::finished(run.phase, halted_since.map(|since| since.elapsed()));
    }

    pub fn all(&self) -> Vec<RunStat> {
        self.0.iter().map(|stat| stat.clone()).collect()
    }
}
