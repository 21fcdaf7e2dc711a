//! What the engine knows of a node beyond its row. All of it is derived again after a load.

use tiphys_model::{Node, Time, Wait};

use super::failures::Failures;
use super::gather::Gathered;
use super::tasks::Tasks;

#[derive(Debug, Default)]
pub struct Scratch {
    /// A group's next step to start.
    pub cursor: u32,
    pub tasks: Option<Box<Tasks>>,
    pub gathered: Option<Box<Gathered>>,
    pub failures: Option<Box<Failures>>,
    /// The rows of a shard that is being reopened, while their large texts are read.
    pub rows: Option<Box<[Node]>>,
    pub pod: PodNotes,
}

/// What the worker has been told about a node's pod since the load, and what it has told us.
#[derive(Clone, Copy, Debug, Default)]
pub struct PodNotes {
    pub sent: Option<Sent>,
    /// An earlier owner of the shard may have created it.
    pub maybe_exists: bool,
    pub wait: Option<Wait>,
    /// When the grace period of its deletion ends.
    pub overdue_at: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sent {
    Create,
    Start,
    Cancel,
    Stop,
    Kill,
}
