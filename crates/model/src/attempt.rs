//! One attempt at a step's task, and what it comes to. Only its field `pod` depends on what runs it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::pod::PodState;
use crate::{Member, Phase, Time, Values, is_default};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Attempt {
    #[serde(skip_serializing_if = "is_default")]
    pub stage: AttemptStage,
    #[serde(skip_serializing_if = "is_default")]
    pub exit_code: Option<i32>,
    /// Self-reported, as done and total.
    #[serde(skip_serializing_if = "is_default")]
    pub progress: Option<(u32, u32)>,
    /// Argo's `resourcesDuration`, in seconds by resource.
    #[serde(skip_serializing_if = "is_default")]
    pub resources: BTreeMap<String, i64>,
    /// Once it has run: the containers whose logs are to be archived, until they are.
    #[serde(skip_serializing_if = "is_default")]
    pub logs_to_keep: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub pod: PodState,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum AttemptStage {
    /// It waits for its permits, and nothing can be running it.
    #[default]
    Queued,
    /// It has its permits. From here on a gated pod may exist.
    Ordered,
    /// It is being killed for its `timeout` or `pendingTimeout`.
    TimedOut,
    /// It has its result, while sidecars or injected containers run on and are being stopped. The pod's
    /// status will then say that it has failed, so this result stands in place of that.
    Stopping(Box<Ending>),
    /// The node gets this phase and message once its outputs are read from the store.
    Collecting {
        phase: Phase,
        message: String,
    },
    /// The same, once the logs that its executor did not archive are copied.
    KeepingLogs {
        phase: Phase,
        message: String,
    },
    Ended,
}

impl AttemptStage {
    /// Whether something may be running it, or may be about to.
    pub fn is_under_way(&self) -> bool {
        matches!(self, Self::Ordered | Self::TimedOut | Self::Stopping(_))
    }
}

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
