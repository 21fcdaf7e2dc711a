//! What the two servers have in common: flags, logs, signals and the order in which they start.

pub mod coordinator;
mod health;
pub mod worker;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use tiphys_cluster::Kubernetes;
use tiphys_store::Store;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::exit::{Outcome, usage};
use crate::logging;
use crate::signals::Signals;

#[derive(clap::Args)]
struct Common {
    /// postgres://USER:PASSWORD@HOST/DATABASE, or sqlite://FILE for servers on one machine
    #[arg(long, value_name = "URL")]
    database_url: String,
    /// [default: KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// A level, or a list such as warn,tiphys_worker=debug
    #[arg(long, value_name = "FILTER", default_value = "info", value_parser = logging::filter)]
    log_level: String,
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t)]
    log_format: logging::Format,
}

/// Makes a flag read `TIPHYS_<FLAG>`. `--help` hides the values, since one holds a password.
fn with_variable(flag: clap::Arg) -> clap::Arg {
    let name = format!("TIPHYS_{}", flag.get_long().unwrap_or_default().replace('-', "_").to_uppercase());
    flag.env(&*name.leak()).hide_env_values(true)
}

/// A server that has reached its database.
struct Started {
    store: Store,
    cluster: Arc<Kubernetes>,
    ready: Arc<AtomicBool>,
    shutdown: CancellationToken,
}

impl Common {
    /// `None` if it was told to end while it waited for the database.
    async fn start(
        &self,
        metrics: SocketAddr,
        register: impl FnOnce(),
        more_metrics: fn() -> String,
    ) -> Outcome<Option<Started>> {
        logging::start(&self.log_level, self.log_format);
        let shutdown = cancel_on_signal()?;
        let ready = Arc::default();
        health::serve(listen("--metrics", metrics).await?, Arc::clone(&ready), more_metrics)?;
        tiphys_store::metrics::register();
        tiphys_cluster::metrics::register();
        register();
        tracing::info!(version = env!("CARGO_PKG_VERSION"), %metrics, "starting");

        let cluster = Arc::new(Kubernetes::connect(self.kubeconfig.as_deref()).await.map_err(usage)?);
        let store = shutdown.run_until_cancelled(Store::connect(&self.database_url)).await;
        Ok(store.transpose().map_err(usage)?.map(|store| Started { store, cluster, ready, shutdown }))
    }
}

/// A deployment's template sets a variable to nothing where it means to leave it out.
fn given(text: &Option<String>) -> Option<String> {
    text.clone().filter(|text| !text.is_empty())
}

fn read(file: &Path) -> Result<Vec<u8>> {
    std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))
}

async fn listen(flag: &str, address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address} ({flag})"))
}

/// The first signal asks for a clean handover. The second does not wait, which is always safe.
fn cancel_on_signal() -> Result<CancellationToken> {
    let (mut signals, shutdown) = (Signals::listen()?, CancellationToken::new());
    let token = shutdown.clone();
    tokio::spawn(async move {
        signals.next().await;
        tracing::info!("shutting down");
        token.cancel();
        signals.next().await;
        std::process::exit(1);
    });
    Ok(shutdown)
}
