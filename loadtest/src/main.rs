//! `loadtest`: measures one run of Tiphys on loopback, and judges its promises.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use tiphys_loadtest::bench::{self, Contender};
use tiphys_loadtest::{examples, experiments, neighbours, oracle, table};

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
    /// Runs workflows under Argo's controller and under Tiphys, and compares their nodes, values and pods.
    Compare(oracle::Options),
    /// Lints examples, and runs them with real containers. It runs inside scripts/real-node.
    Examples(examples::Options),
    /// Measures Tiphys beside a bare client, the Job controller and Argo, and prints the table.
    Table(table::Options),
    /// Runs heavy workflows and clients beside small workflows, under a memory cap.
    Neighbours(neighbours::Options),
    #[command(flatten)]
    Experiment(experiments::Experiment),
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let passed = match &arguments.command {
        None => measure(&arguments.bench),
        Some(Command::Compare(options)) => oracle::run(options),
        Some(Command::Examples(options)) => examples::run(options),
        Some(Command::Table(options)) => table::run(options),
        Some(Command::Neighbours(options)) => neighbours::run(options),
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
    let (passed, figures) = if options.contender == Contender::Simulated {
        let figures = bench::simulated::run(options)?;
        print!("{}\n\n{figures}", options.title());
        (true, figures)
    } else {
        let report = bench::run(options)?;
        print!("{report}");
        (report.failures().is_empty(), report.figures)
    };
    if let Some(file) = &options.figures {
        std::fs::write(file, serde_json::to_vec(&figures)?).with_context(|| file.display().to_string())?;
    }
    Ok(passed)
}
