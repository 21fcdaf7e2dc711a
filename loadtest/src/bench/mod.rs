//! One measured run: what the `loadtest` program does.

mod figures;
mod meter;
mod options;
mod report;
mod rival;
mod run;
mod shape;
pub mod simulated;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

pub use self::figures::{Cost, Drain, Figures};
pub(crate) use self::meter::{Meter, cpu_seconds};
pub use self::options::{Contender, Options};
pub use self::report::Report;
pub use self::rival::RIVAL;
use self::run::Run;
pub use self::shape::Shape;
use crate::control_plane::{self, ControlPlane};
use crate::kubelet::{Lasts, Script};
use crate::postgres::{Durability, Postgres};
use crate::stack::{Stack, parse_manifest};
use crate::{argo, tools};

/// The resolution of the measured time.
const TICK: Duration = Duration::from_millis(20);

/// Starts everything, runs the workflows, and stops everything. An error means that they did not end.
pub fn run(options: &Options) -> Result<Report> {
    if options.contender.is_argo() {
        argo::leave_the_network()?;
    }
    let objects = objects(options)?;
    let workflows = objects.iter().filter(|object| object["kind"] == "Workflow").count();
    ensure!(workflows > 0, "the manifest has no Workflow");
    let stack = start(options)?;
    let run = Run::new(options, &stack, workflows)?;
    run.measure(objects).map_err(|error| anyhow::anyhow!("{error:#}\n{}", stack.diagnosis()))
}

fn objects(options: &Options) -> Result<Vec<Value>> {
    let pods = options.pods.get();
    let mut objects = match &options.manifest {
        Some(file) => {
            let text = std::fs::read_to_string(file).map_err(anyhow::Error::from);
            text.and_then(|text| parse_manifest(&text)).with_context(|| file.display().to_string())?
        }
        None => options.shape.workflows(pods).iter().map(|name| options.shape.manifest(name, pods)).collect(),
    };
    for workflow in objects.iter_mut().filter(|object| object["kind"] == "Workflow") {
        let spec = workflow["spec"].as_object_mut().context("a Workflow has no spec")?;
        spec.extend(options.parallelism.map(|most| ("parallelism".to_owned(), json!(most))));
        spec.extend(
            options.pod_gc.iter().map(|strategy| ("podGC".to_owned(), json!({"strategy": strategy}))),
        );
    }
    // Templates and ConfigMaps go first, and the sort keeps the order of the rest.
    objects.sort_by_key(|object| object["kind"] == "Workflow");
    Ok(objects)
}

fn start(options: &Options) -> Result<Stack> {
    let mut builder = Stack::builder("tiphys").coordinators(0).workers(0);
    if options.contender == Contender::Tiphys {
        builder = Stack::builder(tools::tiphys(options.tiphys.as_deref())?)
            .coordinators(options.coordinators.get())
            .workers(options.workers.get())
            .coordinator_flags(&options.coordinator_arg)
            .worker_flags(["--qps".to_owned(), options.qps.to_string()])
            .worker_flags(&options.worker_arg);
    }
    if let Some(pods) = options.shard_size {
        builder = builder.shard_size(pods.get());
    }
    if let Some(seconds) = options.lease_seconds {
        builder = builder.lease_seconds(seconds);
    }
    if let Some(folder) = &options.logs {
        builder = builder.logs(folder.clone());
    }
    // They cost CPU, so a plain benchmark goes without.
    if options.faults.is_some() {
        builder = builder.proxies();
    }
    let running = if options.holds_pods() {
        Lasts::UntilTold
    } else {
        Lasts::For(Duration::from_millis(options.pod_time))
    };
    let is_argo = options.contender.is_argo();
    builder = builder.script(move |pod| {
        let script = Script { running, ..Script::default() };
        if is_argo { argo::with_sidecar(pod, script, |_| Some(String::new())) } else { script }
    });

    let memory_limit = Some(options.api_server_memory.clone());
    let control_plane = ControlPlane::start_with(control_plane::Options { memory_limit })?;
    let stack = builder.start_on(control_plane, Postgres::start_with(Durability::Disk)?)?;
    stack.wait_until_ready()?;
    if options.contender == Contender::Tiphys {
        stack.wait_for_balance()?;
    }
    Ok(stack)
}
