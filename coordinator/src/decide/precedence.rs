//! Which waiter a permit goes to first.

use std::cmp::Reverse;

use tiphys_model::{Path, RunId, ShardId, Time};

/// Sorts in the order of service: Argo's order of workflows, and then the earliest items.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Precedence {
    pub priority: Reverse<i32>,
    pub created_at: Time,
    pub run: RunId,
    /// The path of the shard's first item.
    pub rank: Path,
    pub shard: ShardId,
}
