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

pub use archive::{ArchiveFilter, LabelTerm};
pub use authority::Certified;
pub use chores::Chore;
pub use commands::PendingCommand;
pub use commit::{Landed, SlotLease};
pub use connect::{Backend, Identity, SLOTS, Store};
pub use error::{Error, Result};
pub use health::Refusal;
pub use hosting::{DueDiscard, Found, Loaded, Mailbox, Reading};
pub use leadership::{Leader, SlotOwner};
pub use memos::Cache;
pub use observe::{PodSample, ShardMark};
pub use pool::Tx;
pub use runs::Retried;
pub use search::{Among, NodeBatch, NodeKind, NodeScan};
