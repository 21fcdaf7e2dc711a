//! Standing by, taking the lease, keeping it, and giving it up.
//!
//! The lease only says when a standby may try. What keeps two leaders apart is the epoch, which every
//! write checks, so a leader carries on through an outage of any length until it is told otherwise.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tiphys_cluster::Objects;
use tiphys_store::{Error, Leader, Store};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use crate::grpc::Sessions;
use crate::{metrics, term};

/// Most of the time that a handover takes.
const STANDBY_POLL: Duration = Duration::from_millis(250);
/// Past this the lease is left to lapse, so that a shutdown does not wait for the database.
const RESIGN_PATIENCE: Duration = Duration::from_secs(2);

pub(crate) struct Replica {
    pub config: Config,
    pub store: Store,
    pub objects: Arc<dyn Objects>,
    pub url: String,
    /// `None` between terms.
    pub current: watch::Sender<Option<Sessions>>,
}

impl Replica {
    pub async fn campaign(&self, shutdown: &CancellationToken) {
        let holder = uuid::Uuid::new_v4().to_string();
        while let Some(leader) = shutdown.run_until_cancelled(self.stand_by(&holder)).await {
            tracing::info!(epoch = %leader.epoch(), "leading");
            metrics::leading(true);
            shutdown.run_until_cancelled(self.lead(&leader)).await;
            if let Some(sessions) = self.current.send_replace(None) {
                sessions.term_ended.cancel();
            }
            metrics::leading(false);
            tracing::info!(epoch = %leader.epoch(), "no longer leading");
            if !matches!(timeout(RESIGN_PATIENCE, leader.resign()).await, Ok(Ok(()))) {
                tracing::warn!("cannot hand the lease over, so it will lapse");
            }
            shutdown.run_until_cancelled(sleep(2 * STANDBY_POLL)).await;
        }
    }

    async fn stand_by(&self, holder: &str) -> Leader {
        loop {
            let taken = self.store.leases().try_lead(holder, &self.url, self.config.lease()).await;
            self.note_ready(taken.as_ref().err());
            match taken {
                Ok(Some(leader)) => return leader,
                _ => sleep(STANDBY_POLL).await,
            }
        }
    }

    async fn lead(&self, leader: &Leader) {
        tokio::select! {
            () = term::serve(&self.config, &self.store, &self.objects, leader, &self.current) => {}
            () = self.keep(leader) => {}
        }
    }

    /// Returns when another replica has taken over.
    async fn keep(&self, leader: &Leader) {
        let lease = self.config.lease();
        let (mut renewed_at, mut was_failing, mut has_lapsed) = (Instant::now(), false, false);
        loop {
            sleep(lease / 8).await;
            let late = |_| Err(Error::Unavailable("no answer to a renewal".into()));
            let renewed = timeout(lease / 2, leader.renew(lease)).await.unwrap_or_else(late);
            if renewed == Err(Error::Fenced) {
                return;
            }
            self.note_ready(renewed.as_ref().err());
            if (renewed.is_err() || was_failing)
                && let Some(sessions) = &*self.current.borrow()
            {
                sessions.fleet.excuse_all();
            }
            was_failing = renewed.is_err();
            if renewed.is_ok() {
                renewed_at = Instant::now();
            }
            // The term goes on, but a leader that cannot write leads nothing, and must not seem to.
            if has_lapsed != (renewed_at.elapsed() > lease) {
                has_lapsed = !has_lapsed;
                metrics::leading(!has_lapsed);
            }
        }
    }

    /// A database that only refuses writes leaves us ready: the API can still read, and say what is wrong.
    fn note_ready(&self, error: Option<&Error>) {
        let outage = if self.store.health().own_refusal().is_some() { None } else { error };
        let was_ready = self.config.ready.swap(outage.is_none(), Ordering::Relaxed);
        if was_ready && let Some(error) = outage {
            tracing::warn!(%error, "waiting for the database");
        }
    }
}
