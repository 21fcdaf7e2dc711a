//! All SQL, for PostgreSQL and SQLite. Each query is written once: the `sql` module says how.
//!
//! The store decides nothing. It fences writes, and turns rows into the records of `tiphys-model`.

mod archive;
mod authority;
mod chores;
mod commands;
mod commit;
mod conditions;
mod connect;
mod control;
mod crashes;
mod error;
mod health;
mod hosting;
mod inbound;
mod leadership;
mod mail;
mod memos;
pub mod metrics;
mod observe;
mod parcels;
mod picture;
mod pool;
mod records;
mod runs;
mod search;
mod semaphores;
pub mod sql;
mod steps;
mod target;
mod texts;
mod value;

pub use archive::{Archive, ArchiveFilter};
pub use authority::{Authority, Certified};
pub use chores::{Chore, ChoreWrites, Chores};
pub use commands::{CommandWrites, Commands, PendingCommand};
pub use commit::{Commits, Landed, SlotLease};
pub use connect::{Backend, Identity, SLOTS, Store};
pub use control::{Control, OpenShards};
pub use crashes::Crashes;
pub use error::{Error, Result};
pub use health::{HealthCheck, Refusal};
pub use hosting::{DueDiscard, Found, Hosting, Loaded, Mailbox, Reading};
pub use inbound::Inbox;
pub use leadership::{Leader, Leases, SlotOwner};
pub use mail::post;
pub use memos::{Cache, Memos};
pub use observe::{PodSample, Progress, ShardMark};
pub use parcels::Parcels;
pub use picture::Pictures;
pub use pool::Tx;
pub use records::{Records, arm_discards, insert_shard};
pub use runs::{Retried, RunWrites, Runs, insert_run};
pub use search::{Among, NodeBatch, NodeKind, NodeScan, Nodes};
pub use semaphores::Semaphores;
pub use texts::Texts;
