//! The two ends of a pod's life that need no state: building its manifest, and reading its status.

mod assess;
mod build;
mod containers;
mod executor;
mod outputs;
mod placement;
mod secrets;
mod task;
#[cfg(test)]
mod tests;
mod token;
mod usage;
mod wrap;

use serde_json::Value;
use tiphys_lang::Scope;
use tiphys_lang::plan::{Plan, Template};
use tiphys_model::pod::{Attempt, Ending};
use tiphys_model::{Phase, RunSpec, Time, Values, Wait};

pub use assess::assess;
pub use build::build;
pub use outputs::read_upload;
pub use task::{archives_logs, log_artifact};
pub use token::{token, upload_mark, verify_token};

/// All that a pod is built from.
pub struct Request<'a> {
    pub run: &'a RunSpec,
    pub plan: &'a Plan,
    pub template: &'a Template,
    /// The enclosing Steps or DAG, whose selector, affinity and tolerations are inherited.
    pub boundary: Option<&'a Template>,
    /// `spec.volumes`, with the tags filled in that only the templates around this one can answer.
    pub workflow_volumes: &'a Value,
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

impl Manifest {
    /// Of its texts.
    pub fn bytes(&self) -> usize {
        fn bytes(value: &Value) -> usize {
            match value {
                Value::String(text) => text.len(),
                Value::Array(items) => items.iter().map(bytes).sum(),
                Value::Object(fields) => fields.values().map(bytes).sum(),
                _ => 0,
            }
        }
        bytes(&self.pod) + self.download.as_ref().map_or(0, Vec::len)
    }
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
    /// The step's own containers have their result, and others keep the pod from ending.
    Finished(Ending),
    /// It was deleted with our gate still on.
    NeverRan,
    /// Its node refused it, and its whole history was seen and shows no start. If it is not replaced, `ending` stands.
    TurnedAway {
        reason: String,
        ending: Ending,
    },
    Ended(Ending),
}
