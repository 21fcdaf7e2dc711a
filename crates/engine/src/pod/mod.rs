//! The two ends of a pod's life that need no state: building its manifest, and reading its status.

mod assess;
mod build;
mod containers;
mod outputs;
mod placement;
mod task;
#[cfg(test)]
mod tests;
mod token;
mod usage;
mod wrap;

use std::collections::BTreeMap;

use serde_json::Value;
use tiphys_lang::Scope;
use tiphys_lang::plan::{Plan, Template};
use tiphys_model::pod::Attempt;
use tiphys_model::{Member, Phase, RunSpec, Time, Values, Wait};

pub use assess::assess;
pub use build::build;
pub use outputs::read_upload;
pub use token::{token, verify_token};

/// All that a pod is built from.
pub struct Request<'a> {
    pub run: &'a RunSpec,
    pub plan: &'a Plan,
    pub template: &'a Template,
    /// The enclosing Steps or DAG, whose selector, affinity and tolerations are inherited.
    pub boundary: Option<&'a Template>,
    pub attempt: &'a Attempt,
    pub pod_name: &'a str,
    pub node_name: &'a str,
    pub node_id: &'a str,
    /// Resolved. An artifact has the template's `path` and so on, and the argument's location.
    pub inputs: &'a Values,
    /// Answers every variable of the template: `workflow.*`, `inputs.*`, `pod.name`, `retries` and so on.
    pub scope: &'a dyn Scope,
    /// Something reads `outputs.result`.
    pub capture_result: bool,
    pub on_exit: bool,
    /// When the workflow's deadline passes. `None` in an exit handler.
    pub workflow_deadline: Option<Time>,
    /// When the template's `timeout` passes.
    pub timeout_at: Option<Time>,
    /// When a retry's `backoff.maxDuration` passes.
    pub retry_deadline: Option<Time>,
    /// The hosts on which earlier attempts failed, if the retry strategy avoids them.
    pub avoid_hosts: &'a [String],
    pub now: Time,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Manifest {
    /// The pod, without our gate, finalizer and slot label, which go on after the user's patches.
    pub pod: Value,
    /// What the executor fetches from the API because it is too large for the pod. The worker stores
    /// it before it creates the pod.
    pub download: Option<Vec<u8>>,
}

/// What a sighting of a pod means for its node.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// It has not ended. `phase` is Pending or Running, and `ready` is what a daemon waits for.
    Live {
        phase: Phase,
        message: String,
        wait: Wait,
        ready: bool,
    },
    /// It was deleted with our gate still on.
    NeverRan,
    /// Its node refused it, with no sign ever seen that it started. If it is not replaced, `ending` stands.
    TurnedAway {
        reason: String,
        ending: Ending,
    },
    Ended(Ending),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ending {
    /// Succeeded, Failed or Error.
    pub phase: Phase,
    pub message: String,
    pub exit_code: Option<i32>,
    /// By the pod's own timestamps.
    pub finished_at: Option<Time>,
    /// It was deleted or disrupted before it had finished. Never with Succeeded.
    pub interrupted: bool,
    pub outputs: Collected,
    /// Argo's `resourcesDuration`.
    pub resources: BTreeMap<String, i64>,
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Collected {
    #[default]
    Nothing,
    /// Parameters by name and value, artifacts with their locations, and `result`.
    Inline(Values),
    /// The executor uploaded them: ask `Query::Upload`, and pass the answer to [`read_upload`].
    Uploaded,
}
