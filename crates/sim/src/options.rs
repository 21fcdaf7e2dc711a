//! How a simulation is set up.

use std::time::Duration;

use serde_json::Value;
use tiphys_model::Settings;

#[derive(Clone, Debug)]
pub struct Options {
    pub seed: u64,
    pub shard_size: u32,
    pub workers: usize,
    pub unscheduled_cap: u32,
    pub window: u32,
    pub max_nodes: u32,
    pub artifact_repository: Option<Value>,
    /// How many workflows may run at once.
    pub parallelism: Option<u32>,
    /// Drops every engine after each of its commits, so that it carries on from its rows alone.
    pub reload_always: bool,
    /// For how long faults are injected.
    pub chaos: Duration,
    /// The faults also end the pods of pools, which changes what a workflow comes to.
    pub loses_pool_pods: bool,
    pub sabotage: Option<Sabotage>,
    /// A service mesh adds a container to every pod.
    pub mesh: bool,
    /// Also checks the rules of each [`Feature`](crate::Feature). They rely on how the generator writes
    /// a workflow, and on a user who resumes every Suspend node that has no duration, so this adds that user.
    pub generated: bool,
}

impl Default for Options {
    fn default() -> Self {
        let Settings { shard_size, unscheduled_cap, window, max_nodes, .. } = Settings::default();
        Self {
            seed: 0,
            shard_size,
            workers: 2,
            unscheduled_cap,
            window,
            max_nodes,
            artifact_repository: None,
            parallelism: None,
            reload_always: false,
            chaos: Duration::ZERO,
            loses_pool_pods: false,
            sabotage: None,
            mesh: false,
            generated: false,
        }
    }
}

/// A safeguard to take away, to show that the checker notices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    /// Pods start as they are created.
    Gate,
    /// The store checks neither epoch nor version.
    Fencing,
    /// A write reaches whichever pod has the name.
    Uid,
    /// A write reaches a Workflow whatever version it names.
    Version,
    /// A deleted Workflow goes at once.
    Finalizer,
    /// A pool's pod is given items whether or not its claims were committed.
    ClaimCommit,
}
