//! The archive's retention: forgetting runs whose objects are gone and that finished long enough ago.

use std::sync::Arc;

use tiphys_model::Time;

use super::metrics;
use super::owed::POLL;
use crate::term::Term;
use crate::trouble::Result;

const RUNS: usize = 100;
/// Rows in one statement: tens of milliseconds, so that commits are not kept waiting.
const ROWS: usize = 5000;

pub(super) async fn enforce(term: Arc<Term>) {
    loop {
        match purge_some(&term).await {
            Ok(RUNS) => continue,
            Ok(_) => {}
            Err(trouble) => term.complain("pruning the archive", trouble),
        }
        tokio::time::sleep(POLL).await;
    }
}

async fn purge_some(term: &Term) -> Result<usize> {
    if let Some(retention) = term.config.archive_retention {
        term.leader.chores().retire(Time::now() - retention, RUNS).await?;
    }
    let runs = term.store.chores().purges(RUNS).await?;
    for &run in &runs {
        while !term.store.chores().purge_some(run, ROWS).await? {}
        metrics::purged();
    }
    Ok(runs.len())
}
