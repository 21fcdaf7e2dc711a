//! `estimatedDuration`, from the last Succeeded run of the same cron or template.
//!
//! It has its own task and its own connection, so however slow the query is, only estimates wait.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use tiphys_model::{Run, RunId, labels};
use tiphys_store::{Leader, Store};
use tokio::sync::Notify;

use crate::decide::Urgency;
use crate::mutex::lock;
use crate::queues::Queues;
use crate::trouble::{RETRY_PAUSE, Reporter, Result};

/// The labels that make runs comparable, the most telling first.
const COMPARABLE_BY: [&str; 3] =
    [labels::CRON_WORKFLOW, labels::WORKFLOW_TEMPLATE, labels::CLUSTER_WORKFLOW_TEMPLATE];
/// Beyond this the oldest go without, as they are the likeliest to have finished.
const BACKLOG: usize = 10_000;

#[derive(Default)]
pub(crate) struct Estimates {
    wanted: Mutex<BTreeSet<RunId>>,
    asked: Notify,
}

impl Estimates {
    /// Never waits.
    pub fn ask(&self, run: &Run) {
        if run.estimated_duration.is_none() && COMPARABLE_BY.iter().any(|key| run.labels.contains_key(*key)) {
            let mut wanted = lock(&self.wanted);
            wanted.insert(run.id);
            if wanted.len() > BACKLOG {
                wanted.pop_first();
            }
            self.asked.notify_one();
        }
    }
}

pub(crate) async fn serve(
    estimates: Arc<Estimates>,
    store: Store,
    leader: Leader,
    queues: Arc<Queues>,
    reporter: Reporter,
) {
    match store.runs().unsettled().await {
        Ok(inherited) => inherited.iter().for_each(|run| estimates.ask(run)),
        Err(error) => tracing::warn!(%error, "the runs of the last leader get no estimate"),
    }
    loop {
        let next = lock(&estimates.wanted).pop_first();
        let Some(run) = next else {
            estimates.asked.notified().await;
            continue;
        };
        if let Err(trouble) = estimate(&store, &leader, &queues, run).await {
            reporter.report("estimating a duration", trouble);
            tokio::time::sleep(RETRY_PAUSE).await;
            lock(&estimates.wanted).insert(run);
        }
    }
}

async fn estimate(store: &Store, leader: &Leader, queues: &Queues, run: RunId) -> Result<()> {
    let Some(run) = store.runs().get(run).await?.filter(|run| !run.settled) else { return Ok(()) };
    for (key, value) in COMPARABLE_BY.into_iter().filter_map(|key| run.labels.get_key_value(key)) {
        if let Some(seconds) = store.chores().last_success_seconds(&run, key, value).await? {
            // Argo's clients read 0 as no estimate.
            leader.chores().set_estimate(run.id, seconds.max(1)).await?;
            queues.enqueue_run(run.id, Urgency::Progress);
            break;
        }
    }
    Ok(())
}
