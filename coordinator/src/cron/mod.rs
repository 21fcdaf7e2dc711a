//! CronWorkflows. Each has a task of its own, so one that is invalid or slow holds up no other.
//!
//! Every pass reads its cron afresh. Its children come from one watch on those of all crons, and a pass reads
//! only the ones that [`family`] doubts.

mod checks;
mod child;
mod decide;
mod family;
mod reconcile;
mod timetable;
mod watch;

pub(crate) use checks::{repeats_a_tick, still_needs};
pub(crate) use reconcile::CronClient;
pub(crate) use watch::serve;
