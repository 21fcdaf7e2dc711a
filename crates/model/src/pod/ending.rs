//! What a pod's run comes to. It is stored while the pod outlives the step's own containers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Member, Phase, Time, Values};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ending {
    /// Succeeded, Failed or Error.
    pub phase: Phase,
    pub message: String,
    pub exit_code: Option<i32>,
    /// By the pod's own timestamps.
    pub finished_at: Option<Time>,
    /// It was deleted, disrupted or past its deadline before it had finished. Never with Succeeded.
    pub interrupted: bool,
    pub outputs: Collected,
    /// Argo's `resourcesDuration`.
    pub resources: BTreeMap<String, i64>,
    pub members: Vec<Member>,
    /// Those of the step's own containers that have started, and so have a log.
    pub started: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Collected {
    #[default]
    Nothing,
    /// Parameters by name and value, artifacts with their locations, and `result`.
    Inline(Values),
    /// The executor uploaded them, so they are the answer to `Query::Upload`.
    Uploaded,
}

/// What stands between a step's result and the end of its node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "a node holds it in a box")]
pub enum Closing {
    /// The pod runs on with sidecars or injected containers, and is being stopped. Its status will then
    /// say that it has failed, so this result stands in place of that.
    Stopping(Ending),
    /// The pod has ended, and logs that its executor did not archive are being copied from its node.
    KeepingLogs { phase: Phase, message: String },
}
