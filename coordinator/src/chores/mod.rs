//! The leader's work around runs, as opposed to running them.
//!
//! Only [`before_start`] is on the path to a run's first pod. What a finished run is owed is a row, and
//! outlives the leader. Events and estimates are best effort, and live in memory.

mod artifacts;
mod caches;
mod estimates;
mod events;
mod fixtures;
pub(crate) mod metrics;
pub(crate) mod object;
mod owed;
mod retention;
mod ttl;

use std::sync::Arc;

use tiphys_engine::Program;
use tiphys_model::Run;
use tiphys_store::Chore;
use tokio::task::JoinSet;

use crate::cron;
use crate::term::Term;
use crate::trouble::Result;

#[derive(Default)]
pub(crate) struct Chores {
    pub events: events::Events,
    estimates: estimates::Estimates,
}

/// Spawns the tasks that run for as long as this replica leads.
pub(crate) fn spawn(term: &Arc<Term>, tasks: &mut JoinSet<()>) {
    tasks.spawn(cron::serve(term.clone()));
    tasks.spawn(estimates::serve(term.clone()));
    tasks.spawn(events::send(term.clone()));
    tasks.spawn(owed::plan(term.clone()));
    for chore in Chore::ALL {
        tasks.spawn(owed::work_off(term.clone(), chore));
    }
    tasks.spawn(caches::prune(term.clone()));
    tasks.spawn(retention::enforce(term.clone()));
}

/// Runs when a run's turn has come, in each generation, before its root shard is made or reopened. It
/// may run again for the same generation. Trouble delays the run, and a message ends it with Error.
pub(crate) async fn before_start(term: &Term, run: &Run, program: &Program) -> Result<Option<String>> {
    term.chores.estimates.ask(run);
    match cron::repeats_a_tick(term, run, program).await? {
        None => fixtures::provide(term, run, program).await,
        refusal => Ok(refusal),
    }
}
