//! `loadtest`: measures one run of Tiphys on loopback, and judges its promises.

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use tiphys_loadtest::bench::{self, Options};

fn main() -> ExitCode {
    let options = Options::parse();
    if let Some(conflict) = options.conflict() {
        Options::command().error(ErrorKind::ArgumentConflict, conflict).exit();
    }
    if cfg!(debug_assertions) {
        eprintln!("This is a debug build, so its figures say little. `make loadtest` builds a release.");
    }
    match bench::run(&options) {
        Ok(report) => {
            print!("{report}");
            if report.failures().is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
        }
        Err(error) => {
            eprintln!("loadtest: {error:#}");
            ExitCode::FAILURE
        }
    }
}
