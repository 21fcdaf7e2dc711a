//! `loadtest table`: every contender in turn, each on servers of its own, and the targets that follow.

mod plot;
mod print;
mod targets;
mod trials;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};

pub(crate) use self::targets::Bound;
use self::trials::{Results, Trial};
use crate::bench::{Figures, RIVAL};
use crate::process::Scratch;

/// The processes whose costs are the contender's own.
const CONTENDER: [&str; 3] = ["coordinator", "worker", RIVAL];
/// A trial that takes longer is not repeated.
const REPEATED_UNDER_SECONDS: f64 = 200.0;
const ARGO_SECONDS: u32 = 30 * 60;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Argo's workflow-controller. Without it, Argo's trials are left out.
    #[arg(long, value_name = "FILE")]
    argo: Option<PathBuf>,
    /// The binary under test [default: `tiphys` beside this program].
    #[arg(long, value_name = "FILE")]
    tiphys: Option<PathBuf>,
    /// Keep the results here as they come, and do not repeat the runs that it holds.
    #[arg(long, value_name = "FILE")]
    results: Option<PathBuf>,
    /// Run only the trials whose arguments contain this. May be repeated.
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    only: Vec<String>,
    /// How often a trial of under 200 seconds is run. The median counts.
    #[arg(long, default_value = "3")]
    runs: NonZeroUsize,
    /// Draw time and memory against size, as SVG.
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

/// Each run's report goes to standard error. Returns whether no target was missed.
pub fn run(options: &Options) -> Result<bool> {
    let mut results = options.results.as_deref().map(read).transpose()?.unwrap_or_default();
    let mut trials = trials::all();
    trials.retain(|trial| options.argo.is_some() || !trial.is_argo());
    trials.retain(|trial| {
        options.only.is_empty() || options.only.iter().any(|it| trial.arguments().contains(it))
    });
    // In rounds, so that a machine whose speed drifts treats all contenders alike.
    for round in 0..options.runs.get() {
        for &trial in &trials {
            let runs = results.runs(trial);
            if runs.len() == round && runs.iter().all(|run| run.seconds < REPEATED_UNDER_SECONDS) {
                results.add(trial, measure(options, trial).with_context(|| trial.arguments())?);
                if let Some(file) = &options.results {
                    fs::write(file, serde_json::to_vec(&results)?)
                        .with_context(|| file.display().to_string())?;
                }
            }
        }
    }
    let targets = targets::judge(&results);
    print!("{}\n{}", print::targets(&targets), print::trials(&results));
    if let Some(file) = &options.plot {
        plot::draw(&results, file).with_context(|| file.display().to_string())?;
    }
    Ok(targets.iter().all(|target| target.is_met() != Some(false)))
}

fn read(file: &Path) -> Result<Results> {
    let results = match fs::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Results::default()),
        bytes => bytes.map_err(anyhow::Error::from).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
    };
    results.with_context(|| file.display().to_string())
}

/// In a process of its own, so that no run inherits another's memory or network namespace.
fn measure(options: &Options, trial: Trial) -> Result<Figures> {
    eprintln!("\n=== loadtest {}", trial.arguments());
    let scratch = Scratch::on_disk("trial")?;
    let file = scratch.path().join("figures.json");
    let mut command = Command::new(env::current_exe()?);
    command.args(trial.arguments().split(' ')).arg("--figures").arg(&file).stdout(io::stderr());
    if let Some(tiphys) = &options.tiphys {
        command.arg("--tiphys").arg(tiphys);
    }
    if let Some(argo) = &options.argo
        && trial.is_argo()
    {
        command.arg("--argo").arg(argo);
        command.args(["--time-limit", "--patience"].map(|flag| format!("{flag}={ARGO_SECONDS}")));
    }
    let status = command.status()?;
    let figures: Option<Figures> = fs::read(&file).ok().map(|it| serde_json::from_slice(&it)).transpose()?;
    let figures = figures.with_context(|| format!("the run failed ({status})"))?;
    // A time bought with a broken promise is no result. Of Argo, we also report how far it got.
    ensure!(status.success() || trial.is_argo(), "the run did not pass");
    Ok(Figures { finished: status.success(), ..figures })
}

/// As in 150,000.
fn grouped(number: usize) -> String {
    indicatif::HumanCount(number as u64).to_string()
}
