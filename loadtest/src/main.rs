//! `loadtest`: measures one run of Tiphys on loopback, and judges its promises.

use std::process::ExitCode;

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use tiphys_loadtest::{bench, examples, experiments, oracle};

#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    bench: bench::Options,
}

#[derive(Subcommand)]
enum Command {
    /// Runs examples under Argo's controller and under Tiphys, and compares their node trees.
    Compare(oracle::Options),
    /// Lints examples, and runs them with real containers. It runs inside scripts/real-node.
    Examples(examples::Options),
    #[command(flatten)]
    Experiment(experiments::Experiment),
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let passed = match &arguments.command {
        None => measure(&arguments.bench),
        Some(Command::Compare(options)) => oracle::run(options),
        Some(Command::Examples(options)) => examples::run(options),
        Some(Command::Experiment(experiment)) => experiment.run(),
    };
    match passed {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("loadtest: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn measure(options: &bench::Options) -> Result<bool> {
    if let Some(conflict) = options.conflict() {
        Arguments::command().error(ErrorKind::ArgumentConflict, conflict).exit();
    }
    if cfg!(debug_assertions) {
        eprintln!("This is a debug build, so its figures say little. `make loadtest` builds a release.");
    }
    let report = bench::run(options)?;
    print!("{report}");
    Ok(report.failures().is_empty())
}
