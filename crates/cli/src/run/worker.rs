//! The worker processes of a local run, from both sides.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use tiphys_cluster::Pods;
use tiphys_local::{Files, MixedPods, ProcessPods, SimulatedPods, StateDir};
use tiphys_store::Store;
use tokio::process::Command;
use tokio_util::sync::CancellationToken;

use super::Runtime;
use crate::exit::CommandResult;
use crate::logging;

pub const COMMAND: &str = "local-worker";
/// Not an argument, which every user of the machine could read.
const DATABASE_VARIABLE: &str = "TIPHYS_DATABASE_URL";
const RESTART_PAUSE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Flags {
    state: PathBuf,
    #[arg(value_enum)]
    runtime: Runtime,
    log_level: String,
    #[arg(long, env = DATABASE_VARIABLE, hide_env_values = true)]
    database_url: String,
}

pub(super) fn command(program: &Path, flags: &super::Flags, state: &StateDir, database_url: &str) -> Command {
    let mut command = Command::new(program);
    command.arg0("tiphys").arg(COMMAND).arg(state.path()).args([flags.runtime.as_str(), &flags.log_level]);
    command.env(DATABASE_VARIABLE, database_url).stdin(Stdio::piped()).stdout(Stdio::null());
    // Ctrl-C must not reach it: it has the pods to stop.
    command.process_group(0).kill_on_drop(true);
    command
}

pub(super) async fn keep_running(mut command: Command) {
    loop {
        let lifetime = async {
            let mut worker = command.spawn()?;
            // `wait` would close it.
            let _lifeline = worker.stdin.take();
            worker.wait().await
        };
        match lifetime.await {
            Ok(status) => tracing::warn!(%status, "a worker ended, and will be replaced"),
            Err(error) => tracing::warn!(%error, "cannot start a worker, and will try again"),
        }
        tokio::time::sleep(RESTART_PAUSE).await;
    }
}

pub(super) fn pods(runtime: Runtime, state: &StateDir, store: &Store) -> Arc<dyn Pods> {
    let (real, simulated) =
        (|| ProcessPods::new(state, store.clone()), || SimulatedPods::new(state, store.clone()));
    match runtime {
        Runtime::Process => Arc::new(real()),
        Runtime::Simulated => Arc::new(simulated()),
        Runtime::Mixed => Arc::new(MixedPods { real: real(), simulated: simulated() }),
    }
}

pub async fn run(flags: Flags) -> CommandResult {
    // Standard input ends when `tiphys run` does, however that dies. A worker may die at any point.
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0);
    });
    tiphys_local::name_process();
    logging::start(&flags.log_level, logging::Format::Text);
    let (state, store) = (StateDir::new(flags.state), Store::connect(&flags.database_url).await?);
    let config = tiphys_worker::Config {
        qps: 0,
        max_in_flight: flags.runtime.requests_at_once(),
        ..Default::default()
    };
    let (pods, objects) = (pods(flags.runtime, &state, &store), Arc::new(Files::new(&state)));
    tiphys_worker::run(config, store, pods, objects, CancellationToken::new()).await;
    Ok(())
}

impl Runtime {
    fn requests_at_once(self) -> usize {
        match self {
            // Each takes a thread, and they all queue for one lock.
            Self::Process | Self::Mixed => 8,
            // They cost nothing, and more at once make larger commits.
            Self::Simulated => 1024,
        }
    }
}
