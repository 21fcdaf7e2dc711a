//! One row of a run's tree.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::mail::{Reopen, Report};
use crate::pod::Closing;
use crate::{NodeData, Path, Phase, SiteId, TemplateId, Time, is_default};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Node {
    pub path: Path,
    /// Argo's full node name, from which its id, display name and pod name follow.
    pub name: String,
    pub role: Role,
    /// The step, task or hook that this node stands for. Groups and the root have none.
    #[serde(skip_serializing_if = "is_default")]
    pub site: Option<SiteId>,
    /// The template that it calls. A group has that of its Steps.
    #[serde(skip_serializing_if = "is_default")]
    pub template: Option<TemplateId>,
    pub lineage: Lineage,
    pub phase: Phase,
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
    pub started_at: Time,
    #[serde(skip_serializing_if = "is_default")]
    pub finished_at: Option<Time>,
    pub stage: Stage,
    pub state: State,
    #[serde(skip_serializing_if = "is_default")]
    pub halt: Option<Halt>,
    #[serde(skip_serializing_if = "is_default")]
    pub holds: Holds,
    /// A daemon that has been ready: what follows may start, although it still runs.
    #[serde(skip_serializing_if = "is_default")]
    pub daemoned: bool,
    /// Stored beside the rest, and written only when it changes.
    #[serde(skip)]
    pub data: Arc<NodeData>,
}

impl Node {
    /// Whether what comes after this node may start.
    pub fn is_fulfilled(&self) -> bool {
        self.stage == Stage::Done || self.daemoned
    }

    pub fn pod(&self) -> Option<&PodState> {
        match &self.state {
            State::Pod(pod) => Some(pod),
            _ => None,
        }
    }

    pub fn fanout(&self) -> Option<&Fanout> {
        match &self.state {
            State::Fanout(fanout) => Some(fanout),
            _ => None,
        }
    }
}

/// What a node is to its parent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// The workflow itself. Argo has no node for it.
    #[default]
    Root,
    Entry,
    Group,
    Step,
    Task,
    Item,
    Attempt,
    Hook,
    /// The exit handler of the workflow, a step or a task.
    Exit,
}

/// What a node inherits from its ancestors, which may be in another shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lineage {
    #[serde(skip_serializing_if = "is_default")]
    pub boundary: Option<Boundary>,
    /// The product of the widths of the fan-outs above, or 0 under none. It saturates.
    #[serde(skip_serializing_if = "is_default")]
    pub width: u32,
    /// How many template calls enclose this one.
    #[serde(skip_serializing_if = "is_default")]
    pub nesting: u16,
    /// Inside an exit handler, which only a terminate stops.
    #[serde(skip_serializing_if = "is_default")]
    pub on_exit: bool,
}

/// The nearest Steps or DAG node above. Its path and its name are prefixes of ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Boundary {
    pub depth: u16,
    pub name_len: u32,
    /// Its own `Lineage::width`, on which its id depends.
    pub width: u32,
}

/// How far a node is through the pipeline that every call of a template takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    /// Waits for a slot of the enclosing template. Only a reopened node exists without one.
    Slot,
    #[default]
    Inputs,
    Locks,
    /// Looks for a memoized result.
    Recall,
    Body,
    /// Has succeeded, and saves its result to the cache.
    Remember,
    /// Has its final phase, and waits for its hooks.
    Hooks,
    Done,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum State {
    /// Has no body: it was skipped or omitted, or failed before its template was known.
    #[default]
    Skipped,
    Root(RootStage),
    /// `group` is the latest group that has a node.
    Steps {
        group: u32,
    },
    Group,
    Dag,
    Fanout(Box<Fanout>),
    Retry(Retry),
    Pod(Box<PodState>),
    Suspend {
        until: Option<Time>,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum RootStage {
    #[default]
    Locks,
    Main,
    /// Reads the failed nodes for `workflow.failures`.
    Failures,
    /// Runs the workflow's hooks to their end, then its exit handler.
    Exit,
}

/// A loop over items: all of them in the shard where it began, or a range at the top of a child shard.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Fanout {
    /// The number of items in the whole loop.
    pub len: u32,
    /// A hash of all the items, by which a manual retry sees that they have changed.
    pub digest: u64,
    /// The indices that this node answers for.
    pub range: Range<u32>,
    /// The indices that have no node yet, or have yet to be offered, in order.
    pub todo: Vec<Range<u32>>,
    /// The items that have finished: here, or in child shards that have sealed.
    pub done: Report,
    pub offered: bool,
    /// The latest reports of the child shards that have reported but not sealed, by first index.
    pub open: BTreeMap<u32, Report>,
    /// The latest halt that was forwarded to the child shards.
    pub forwarded: Option<Halt>,
    /// A manual retry that goes to the child shards once the nodes above have their locks again.
    pub reopen: Option<Reopen>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Retry {
    /// How many attempts have a node.
    pub attempts: u32,
    /// The end of the backoff before the next attempt.
    #[serde(skip_serializing_if = "is_default")]
    pub not_before: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PodState {
    /// Raised when the pod is made again because it never ran. Part of its `Attempt`.
    #[serde(skip_serializing_if = "is_default")]
    pub incarnation: u32,
    /// How many of those were turned away by a node.
    #[serde(skip_serializing_if = "is_default")]
    pub replaced: u32,
    /// Raised each time its name turns out to be another pod's.
    #[serde(skip_serializing_if = "is_default")]
    pub suffix: u32,
    /// Set once the node has its permits. From then on a gated pod may exist.
    #[serde(skip_serializing_if = "is_default")]
    pub ordered: bool,
    /// Once this is committed, that pod and no other may run the attempt.
    #[serde(skip_serializing_if = "is_default")]
    pub uid: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub host: Option<String>,
    /// Kept for daemons only.
    #[serde(skip_serializing_if = "is_default")]
    pub ip: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub signs: Signs,
    /// It is being killed for its `timeout` or `pendingTimeout`.
    #[serde(skip_serializing_if = "is_default")]
    pub timed_out: bool,
    /// It has ended, and the node gets this phase and message once its outputs are read from the store.
    #[serde(skip_serializing_if = "is_default")]
    pub collecting: Option<(Phase, String)>,
    #[serde(skip_serializing_if = "is_default")]
    pub closing: Option<Box<Closing>>,
    /// The pod has ended with the labels that `podGC` selects.
    #[serde(skip_serializing_if = "is_default")]
    pub selected_for_gc: bool,
    /// The containers of an ended pod whose logs are to be archived, until they are.
    #[serde(skip_serializing_if = "is_default")]
    pub logs_owed: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub exit_code: Option<i32>,
    /// Self-reported, as done and total.
    #[serde(skip_serializing_if = "is_default")]
    pub progress: Option<(u32, u32)>,
    /// Argo's `resourcesDuration`, in seconds by resource.
    #[serde(skip_serializing_if = "is_default")]
    pub resources: BTreeMap<String, i64>,
}

impl PodState {
    /// Whether the pod has been seen to end, and its node has yet to take in what it left.
    pub fn has_ended(&self) -> bool {
        self.collecting.is_some() || matches!(self.closing.as_deref(), Some(Closing::KeepingLogs { .. }))
    }
}

/// What earlier sightings of a pod showed, and a later one may hide.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Signs {
    /// It was being deleted before it had finished, so exit 0 is no success.
    #[serde(skip_serializing_if = "is_default")]
    pub interrupted: bool,
}

/// Why a subtree is winding down. It is inherited, across shards too, and only ever rises.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Halt {
    /// Starts nothing new, and lets pods finish. A spent failure budget is the same.
    FailFast,
    /// Kills a daemon whose template has ended. The daemon has succeeded.
    Dismiss,
    /// Kills all but exit handlers.
    Deadline,
    /// Kills all but exit handlers.
    Stop,
    /// Kills all.
    Terminate,
    /// Kills all, and gives up on pods that do not end: `terminate --force`.
    Abandon,
}

impl Halt {
    pub fn kills(self) -> bool {
        self > Self::FailFast
    }

    pub fn spares_exit_handlers(self) -> bool {
        self < Self::Terminate
    }
}

/// The permits that a node holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holds {
    #[serde(skip_serializing_if = "is_default")]
    pub slot: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub locks: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub parallelism: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub unscheduled: bool,
}
