//! One replica's time as the leader: what its tasks share, and where they are spawned.
//!
//! Nothing here outlives the term. The next one starts from the database and a fresh list of Workflows.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tiphys_cluster::Objects;
use tiphys_store::{Leader, Store};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::desk::{self, Desk};
use crate::fleet::{self, Fleet};
use crate::trouble::Trouble;
use crate::workflows::{self, Workflows};
use crate::{Config, census, chores, semaphores};

/// Between tries of something that an outage has failed.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct Term {
    pub config: Arc<Config>,
    /// For reads.
    pub store: Store,
    /// For writes, which it fences.
    pub leader: Leader,
    pub objects: Arc<dyn Objects>,
    pub fleet: Fleet,
    pub desk: Desk,
    pub workflows: Workflows,
    pub chores: chores::Chores,
    pub ended: CancellationToken,
}

impl Term {
    /// Waits for the database, and starts the leader's tasks. They are aborted when the set is dropped.
    pub async fn begin(
        config: &Arc<Config>,
        store: &Store,
        objects: &Arc<dyn Objects>,
        leader: &Leader,
    ) -> (Arc<Self>, JoinSet<()>) {
        let (slots, runs) = loop {
            match tokio::try_join!(store.leases().slot_owners(), store.runs().unsettled()) {
                Ok(state) => break state,
                Err(error) => tracing::warn!(%error, "cannot take up the leader's work yet"),
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        };
        let (desk, orders) = Desk::new();
        let term = Arc::new(Self {
            config: config.clone(),
            store: store.clone(),
            leader: leader.clone(),
            objects: objects.clone(),
            fleet: Fleet::new(config.lease(), slots),
            desk,
            workflows: Workflows::new(config, &runs),
            chores: chores::Chores::default(),
            ended: CancellationToken::new(),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(fleet::place(term.clone()));
        tasks.spawn(desk::serve(term.clone(), orders));
        tasks.spawn(semaphores::follow_all(term.clone()));
        tasks.spawn(census::take(term.clone()));
        workflows::spawn(&term, &mut tasks);
        chores::spawn(&term, &mut tasks);
        (term, tasks)
    }

    /// Returns when the term is over. A task that panics ends it, since its memory cannot be trusted.
    pub async fn serve(&self, mut tasks: JoinSet<()>) {
        while let Some(Some(done)) = self.ended.run_until_cancelled(tasks.join_next()).await {
            if let Err(error) = done {
                return tracing::error!(%error, "a leader's task has failed");
            }
        }
    }

    /// Logs why `doing` must be tried again, and ends the term if another leader has taken over.
    pub fn complain(&self, doing: &str, trouble: impl Into<Trouble>) {
        match trouble.into() {
            Trouble::Store(tiphys_store::Error::Fenced) => self.ended.cancel(),
            // The lease has told of the outage once, which is enough.
            Trouble::Store(error) if error.is_transient() && !self.is_ready() => {
                tracing::debug!(%error, doing, "will try again");
            }
            error => tracing::warn!(%error, doing, "will try again"),
        }
    }

    fn is_ready(&self) -> bool {
        self.config.ready.load(std::sync::atomic::Ordering::Relaxed)
    }
}

/// A panic ends the term, so a poisoned lock is not held for long.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
