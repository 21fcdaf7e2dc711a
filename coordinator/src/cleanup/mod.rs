//! What is left to do once a run has finished. It is stored as rows, and so outlives the leader.

mod argo_archive;
mod artifacts;
mod caches;
mod history;
mod progress;
mod retention;
mod tasks;
mod ttl;

pub(crate) use argo_archive::{Archiver, Unarchived};
pub(crate) use caches::prune as prune_caches;
pub(crate) use history::HistoryLimit;
pub(crate) use progress::read_spec;
pub(crate) use retention::enforce as prune_archive;
pub(crate) use tasks::{Cleaner, plan};
pub(crate) use ttl::{Expirer, TtlTimers};
