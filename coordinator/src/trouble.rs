//! Why a leader's task must try again. None of it is a workflow's fault.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio_util::sync::CancellationToken;

/// Between tries of something that an outage has failed.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub(crate) type Result<T, E = Trouble> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Trouble {
    #[error(transparent)]
    Store(#[from] tiphys_store::Error),
    #[error("the API server: {0}")]
    Cluster(#[from] tiphys_cluster::Error),
    #[error("Argo's database at {0}")]
    ArgoDatabase(String),
    /// The instruction may have taken effect all the same.
    #[error("the mailbox is being reloaded")]
    Mailbox,
}

#[derive(Clone)]
pub(crate) struct Reporter {
    pub term_ended: CancellationToken,
    /// Whether this replica reaches the database.
    pub ready: Arc<AtomicBool>,
}

impl Reporter {
    /// Logs why `doing` must be tried again, and ends the term if another leader has taken over.
    pub fn report(&self, doing: &str, trouble: impl Into<Trouble>) {
        match trouble.into() {
            Trouble::Store(tiphys_store::Error::Fenced) => self.term_ended.cancel(),
            // The lease has told of the outage once, which is enough.
            Trouble::Store(error) if error.is_transient() && !self.ready.load(Ordering::Relaxed) => {
                tracing::debug!(%error, doing, "will try again");
            }
            error => tracing::warn!(%error, doing, "will try again"),
        }
    }
}
