//! `loadtest neighbours`: whether a heavy workflow or client can crash a server or hold up the others.
//!
//! Each row gets servers of its own, under a memory cap. Tests make small forms of the rows from
//! [`workloads`], on a [`Simulation`] or on a [`Stack`] with a `memory_cap`.

mod objects;
mod runs;
mod simulation;
mod trial;
pub mod workloads;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;

pub use self::objects::{catch_up, create_crons, create_finished, requests};
pub use self::simulation::Simulation;
use self::trial::Trial;
use crate::bench::cpu_seconds;
use crate::stack::Stack;
use crate::tools;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// The binary under test [default: `tiphys` beside this program].
    #[arg(long, value_name = "FILE")]
    tiphys: Option<PathBuf>,
    /// Run each row at a tenth of its size.
    #[arg(long)]
    tenth: bool,
    /// Run only these rows.
    #[arg(long, value_name = "ROW", value_delimiter = ',')]
    only: Vec<Row>,
    /// A server that passes this is killed, and started again. The default is the limit in deploy/base.
    #[arg(long, value_name = "MIB", default_value_t = 2048)]
    memory_cap: u64,
    /// How long any one workflow may take.
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    time_limit: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Row {
    /// 150,000 items, each picking from a 6 MiB list
    Pick,
    /// A withParam of 1,500,000 small objects, 59 MiB
    Param,
    /// A retry with no limit around a step that errs before any pod
    Retry,
    /// Gathering 3,000 results of 500 records, 66 MiB
    Gather,
    /// Gathering 40,000 results of 20 KiB
    TooMuch,
    /// Gathering past 128 MiB, read through ??
    Defaulted,
    /// An exit handler that loops over 45,000 workflow.failures
    Failures,
    /// 1,000 watch clients that stop reading, among 200 finished Workflows
    Watch,
    /// Recursion with two calls a level
    Recursion,
    /// 1,000 crons that are due at once
    Crons,
    /// A memoized loop of 150,000 items
    Memoize,
    /// A memoized loop of 1,000 items, on an API server
    Cache,
    /// Listing 4,000 Workflows
    List,
}

impl Row {
    fn needs_cluster(self) -> bool {
        matches!(self, Self::Watch | Self::Crons | Self::Cache | Self::List)
    }

    fn load(self) -> fn(&Trial, usize) -> Result<()> {
        match self {
            Self::Pick => runs::pick,
            Self::Param => runs::param,
            Self::Retry => runs::retry,
            Self::Gather => runs::gather,
            Self::TooMuch => runs::too_much,
            Self::Defaulted => runs::defaulted,
            Self::Failures => runs::failures,
            Self::Watch => objects::watch,
            Self::Recursion => runs::recursion,
            Self::Crons => objects::crons,
            Self::Memoize => runs::memoize,
            Self::Cache => runs::cache,
            Self::List => objects::list,
        }
    }
}

/// Prints each row as it ends. Returns whether all met their targets.
pub fn run(options: &Options) -> Result<bool> {
    let tiphys = tools::tiphys(options.tiphys.as_deref())?;
    let (share, size) = if options.tenth { (10, ", at a tenth") } else { (1, "") };
    println!(
        "A server's memory is its peak resident size. A backend's is its anonymous pages, sampled every"
    );
    println!("10 ms, which leaves out the shared buffers. The cap is {} MiB.", options.memory_cap);
    let mut missed = Vec::new();
    for row in if options.only.is_empty() { Row::value_variants() } else { &options.only } {
        let value = row.to_possible_value().context("a row has no name")?;
        let (name, title) = (value.get_name(), value.get_help().cloned().unwrap_or_default());
        let (start, pods): (fn(_, _, _) -> _, _) = match row.needs_cluster() {
            true => (Trial::on_cluster, "scripted kubelet"),
            false => (Trial::simulated, "simulated pods"),
        };
        println!("\n{name}: {title}{size} ({pods})");
        let trial = start(&tiphys, options.memory_cap, Duration::from_secs(options.time_limit))?;
        let (report, met) = trial.measure(|trial| row.load()(trial, share))?;
        print!("{report}");
        missed.extend((!met).then(|| name.to_owned()));
    }
    println!(
        "\n{}",
        if missed.is_empty() { "PASSED".into() } else { format!("FAILED: {}", missed.join(", ")) }
    );
    Ok(missed.is_empty())
}

/// The CPU time of the API server and etcd so far.
fn api_server_seconds(stack: &Stack) -> f64 {
    let control_plane = stack.control_plane();
    control_plane.api_server_id().map_or(0.0, cpu_seconds) + cpu_seconds(control_plane.etcd_id())
}
