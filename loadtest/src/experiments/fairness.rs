//! Whether a large run, or one whose pods cannot be scheduled, starves a small workflow.

use std::num::NonZeroUsize;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Subject, judged, submit_loop, terminate, watch_until};
use crate::kubelet::Script;
use crate::stack::Stack;

/// Between two samples, so that each meets the load in another state.
const PAUSE: Duration = Duration::from_millis(300);
/// A run that has started no pod for this long has reached its cap on unscheduled pods.
const STANDSTILL: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    subject: Subject,
    /// The size of the large runs, which are terminated once they have been measured.
    #[arg(long, default_value = "150000")]
    pods: NonZeroUsize,
    /// How many one-pod workflows are timed in each case, one after the other. The median counts.
    #[arg(long, default_value = "21")]
    samples: NonZeroUsize,
    #[arg(long, default_value = "3")]
    workers: NonZeroUsize,
    /// Each worker's limit on API requests a second [default: Tiphys' own].
    #[arg(long)]
    qps: Option<u32>,
}

pub(super) fn run(options: &Options) -> Result<(Stack, bool)> {
    let stack = options.subject.start(|builder| {
        let qps = options.qps.into_iter().flat_map(|qps| ["--qps".to_owned(), qps.to_string()]);
        builder.workers(options.workers.get()).worker_flags(qps).script(|pod| match pod.workflow() {
            Some("unschedulable") => Script::unscheduled(),
            _ => Script::default(),
        })
    })?;
    let (pods, samples) = (options.pods.get(), options.samples.get());
    let progress = || stack.checker().progress();
    println!("A one-pod workflow, from its submission to its final phase (scripted kubelet)\n");
    println!("{:34} {:>8} {:>8}", "", "Median", "Worst");

    let (idle, line) = sample(&stack, "idle", "On an idle Tiphys", samples)?;
    println!("{line}");
    let target = (3 * idle).max(idle + Duration::from_secs(1));
    let mut all_met = true;
    let mut beside = |name: &str| -> Result<()> {
        let (median, line) = sample(&stack, name, &format!("Beside {pods} pods, {name}"), samples)?;
        all_met &= median <= target;
        println!("{line}  target {target:.2?}: {}", judged(median <= target));
        terminate(&stack, name)
    };

    let before = progress().pods_ended;
    submit_loop(&stack, "running", pods)?;
    stack.wait_until("the run is under way", || progress().pods_ended > before + (pods / 100).min(1000))?;
    beside("running")?;

    let mut before = progress().pods_started;
    submit_loop(&stack, "unschedulable", pods)?;
    stack.wait_until("the run is under way", || progress().pods_started > before)?;
    while std::mem::replace(&mut before, progress().pods_started) != before {
        sleep(STANDSTILL);
    }
    beside("unschedulable")?;
    Ok((stack, all_met))
}

/// The median, and a line of the table.
fn sample(stack: &Stack, case: &str, title: &str, samples: usize) -> Result<(Duration, String)> {
    let finished = || stack.checker().progress().workflows_finished;
    let mut times = Vec::new();
    for index in 0..samples {
        let name = format!("small-{case}-{index}");
        stack.checker().catch_up()?;
        let (before, submitted) = (finished(), Instant::now());
        submit_loop(stack, &name, 1)?;
        watch_until(stack, &format!("{name} has ended"), || finished() > before)?;
        times.push(submitted.elapsed());
        stack.wait_for_phase(&name, "Succeeded")?;
        sleep(PAUSE);
    }
    times.sort();
    let (median, worst) = (times[samples / 2], times[samples - 1]);
    Ok((median, format!("{title:34} {:6.3} s {:6.3} s", median.as_secs_f64(), worst.as_secs_f64())))
}
