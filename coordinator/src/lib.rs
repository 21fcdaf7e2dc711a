//! Admission, partitioning, placement, permits, the barrier, status and cron.
//!
//! Every replica listens and stands by. The one that holds the lease runs a `term`, whose tasks are:
//!
//! ```text
//! Workflow watch ─▶ queues ─▶ workflows ─instructions─▶ mail ◀──letters── the database
//!                     ▲          └─▶ status              │ wake-ups
//!                     └─────────────hints───────────── fleet ◀──gRPC──▶ workers
//! ```
//!
//! What they decide is in [`decide`], which has no I/O. Beside them run `cron` and `cleanup`.

mod argo_database;
mod claims;
mod cleanup;
mod config;
mod cron;
pub mod decide;
mod estimates;
mod events;
mod fleet;
mod gauges;
mod grpc;
mod lease;
mod mail;
pub mod metrics;
mod mutex;
mod name;
mod namespaces;
mod objects;
mod plugins;
mod queues;
mod run_stats;
mod semaphores;
mod template_changes;
mod term;
mod traces;
mod trouble;
mod workflows;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tiphys_cluster::Objects;
use tiphys_store::Store;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub use config::{Config, Configured, Tls};
pub use name::Name;

/// Why a coordinator cannot run at all. Outages are waited out, and are no error.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen for workers on {address}")]
    Listen { address: SocketAddr, source: std::io::Error },
    #[error("cannot serve workers")]
    Serve(#[from] tonic::transport::Error),
}

/// Runs one replica until `shutdown`, and then hands the leadership over.
pub async fn run(
    config: Config,
    store: Store,
    objects: Arc<dyn Objects>,
    shutdown: CancellationToken,
) -> Result<(), Error> {
    let cannot_listen = |source| Error::Listen { address: config.grpc, source };
    let listener = TcpListener::bind(config.grpc).await.map_err(cannot_listen)?;
    let address = listener.local_addr().map_err(cannot_listen)?;
    let scheme = if config.tls.is_some() { "https" } else { "http" };
    let url = config.advertise.clone().unwrap_or_else(|| format!("{scheme}://{address}"));
    tracing::info!(%address, %url, "listening for workers");

    let (current, sessions) = watch::channel(None);
    let server = grpc::server(&config, listener, store.identity().secret.clone(), sessions)?;
    let replica = lease::Replica { config, store, objects, url, current };
    let result = tokio::select! {
        result = server => result.map_err(Error::from),
        () = replica.campaign(&shutdown) => Ok(()),
    };
    replica.config.ready.store(false, Ordering::Relaxed);
    result
}
