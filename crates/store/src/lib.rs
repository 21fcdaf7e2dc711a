//! All SQL, for PostgreSQL and SQLite. Each query is written once: the `sql` module says how.
//!
//! The store decides nothing. It fences writes, and turns rows into the records of `tiphys-model`.

mod chores;
mod commit;
mod commands;
mod archive;
mod conditions;
mod connect;
mod observe;
mod search;
mod control;
mod error;
mod hosting;
mod leadership;
mod mail;
pub mod metrics;
mod parcels;
mod picture;
mod pool;
mod records;
mod runs;
pub mod sql;
mod value;

pub use chores::Chore;
pub use commit::{Landed, SlotLease};
pub use commands::PendingCommand;
pub use archive::{ArchiveFilter, LabelTerm};
pub use observe::{PodSample, ShardMark};
pub use search::{Among, NodeBatch, NodeKind, NodeScan};
pub use connect::{Backend, Identity, SLOTS, Store};
pub use error::{Error, Result};
pub use hosting::{DueDiscard, Loaded, Mailbox};
pub use leadership::{Leader, SlotOwner};
pub use parcels::Direction;
pub use pool::Tx;
pub use runs::Retried;
