//! The static program inside a pod. `tiphys_model::exec` is its contract.
//!
//! It runs in the user's image, so it may assume no shell, libraries, certificates or user database.

mod artifacts;
mod command;
mod fit;
mod link;
mod net;
mod outputs;
mod pod;
mod progress;
mod request;
mod resource;
mod run;
mod siblings;
mod signals;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use tiphys_model::exec::{self, Report, Step};

pub use crate::artifacts::Bucket;
use crate::pod::{Outcome, Pod};
use crate::signals::Signals;

const USAGE: &str = "usage: tiphys-executor init | step | run CONTAINER -- COMMAND...";

/// Runs the executor as this process. `args` do not include the program's name.
///
/// It takes over signals and child processes and starts its own runtime, so call it first in `main`.
pub fn main(args: impl IntoIterator<Item = impl Into<OsString>>) -> ExitCode {
    let args: Vec<OsString> = args.into_iter().map(Into::into).collect();
    let mode = match args.as_slice() {
        [mode] if mode == "init" => Mode::Init,
        [mode] if mode == "step" => Mode::Step,
        [mode, container, dashes, command @ ..] if mode == "run" && dashes == "--" => {
            // The builder puts a second `--` before an entrypoint that was looked up.
            let skip = usize::from(command.first().is_some_and(|word| word == "--"));
            Mode::Run {
                container: container.to_string_lossy().into_owned(),
                command: command[skip..].to_vec(),
            }
        }
        [flag] if flag == "--version" => {
            println!("tiphys-executor {}", env!("CARGO_PKG_VERSION"));
            return ExitCode::SUCCESS;
        }
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.context("starting the executor").and_then(|runtime| {
        let outcome = runtime.block_on(perform(mode));
        // A thread may be blocked on a name lookup or a full pipe.
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|error| Outcome::error(&error)).conclude()
}

enum Mode {
    Init,
    Step,
    Run { container: String, command: Vec<OsString> },
}

async fn perform(mode: Mode) -> Result<Outcome> {
    let mut signals = Signals::listen()?;
    let pod = match signals.unless_stopped(Pod::load()).await {
        Ok(pod) => pod?,
        Err(stopped) => return Ok(stopped),
    };
    let outcome = match mode {
        Mode::Init => signals.unless_stopped(init(&pod)).await.unwrap_or_else(Ok),
        Mode::Step => signals.unless_stopped(step(&pod)).await.unwrap_or_else(Ok),
        Mode::Run { container, command } => run::run(&pod, &container, command, &mut signals).await,
    };
    // From here on a SIGTERM is ignored: the grace period is for getting the result out.
    Ok(pod.deliver(outcome?).await)
}

async fn init(pod: &Pod) -> Result<Outcome> {
    pod.install()?;
    for input in &pod.task.inputs {
        artifacts::fetch_input(pod, input).await?;
    }
    Ok(Outcome::default())
}

async fn step(pod: &Pod) -> Result<Outcome> {
    let result = match &pod.task.step {
        Some(Step::Http(spec)) => request::call(spec).await,
        Some(Step::Resource { spec, namespace, owner }) => {
            resource::perform(pod, spec, namespace, owner.as_ref()).await
        }
        Some(Step::Data(spec)) => artifacts::list_paths(pod, spec).await,
        None => bail!("the task in {} has no step", exec::TASK_VAR),
    };
    // As in Argo, whatever goes wrong in these is the step's failure and not the executor's.
    Ok(result.unwrap_or_else(|error| Outcome {
        code: 1,
        report: Some(Report { message: Some(pod::describe(&error)), ..Report::default() }),
    }))
}
