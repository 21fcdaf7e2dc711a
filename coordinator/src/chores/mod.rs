//! The leader's work around runs, as opposed to running them.

use std::sync::Arc;

use tiphys_engine::Program;
use tiphys_model::Run;
use tokio::task::JoinSet;

use crate::term::Term;
use crate::trouble::Result;

/// Spawns the tasks that run for as long as this replica leads.
pub(crate) fn spawn(_term: &Arc<Term>, _tasks: &mut JoinSet<()>) {}

/// Runs when a run's turn has come, in each generation, before its root shard is made or reopened. It
/// may run again for the same generation. Trouble delays the run, and a message ends it with Error.
pub(crate) async fn before_start(_term: &Term, _run: &Run, _program: &Program) -> Result<Option<String>> {
    Ok(None)
}
