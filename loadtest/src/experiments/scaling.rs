//! What more workers give when each one's `--qps` is the bottleneck.

use std::num::NonZeroUsize;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::value_parser;

use super::{Subject, judged, submit_loop, terminate};
use crate::stack::Stack;

/// So many workers must give so many times the rate of one.
const TARGETS: [(usize, f64); 3] = [(1, 1.0), (2, 1.8), (4, 3.4)];
const WRITES_A_POD: f64 = 3.0;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    subject: Subject,
    /// Each worker's limit on API requests a second. The machine must manage four times as many.
    #[arg(long, default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    qps: u32,
    /// The size of each run, which is terminated once it has been measured.
    #[arg(long, default_value = "20000")]
    pods: NonZeroUsize,
    /// How long each rate is measured. A quarter of that passes first, uncounted.
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u64).range(1..=3600))]
    seconds: u64,
}

pub(super) fn run(options: &Options) -> Result<(Stack, bool)> {
    let flags = ["--qps".to_owned(), options.qps.to_string()];
    let stack = options.subject.start(|builder| builder.workers(4).worker_flags(flags))?;
    println!("Pods a second of one run, with --qps {} for each worker (scripted kubelet)\n", options.qps);

    let (mut all_met, mut of_one) = (true, None);
    let mut measure = |workers: usize, target: f64, how: &str| -> Result<()> {
        let rate = rate(&stack, Duration::from_secs(options.seconds))?;
        // Ratios to a worker that the machine held back would flatter.
        let allowed = f64::from(options.qps) / WRITES_A_POD;
        let is_limited = of_one.is_some() || rate >= 0.8 * allowed;
        ensure!(
            is_limited,
            "one worker ran {rate:.1} of {allowed:.1} pods a second: --qps is not the bottleneck"
        );
        let ratio = rate / *of_one.get_or_insert(rate);
        all_met &= ratio >= target;
        print!("{workers} {how:15} {rate:8.1}");
        match workers {
            1 => println!(),
            _ => println!("  {ratio:.2} times  target {target}: {}", judged(ratio >= target)),
        }
        Ok(())
    };

    // The first run begins on one worker, and the others join it.
    for (workers, target) in TARGETS {
        set_workers(&stack, workers)?;
        if workers == 1 {
            submit_loop(&stack, "joined", options.pods.get())?;
        }
        measure(workers, target, if workers == 1 { "from the start" } else { "joining mid-run" })?;
    }
    terminate(&stack, "joined")?;

    for &(workers, target) in &TARGETS[1..] {
        let name = format!("with-{workers}");
        set_workers(&stack, workers)?;
        submit_loop(&stack, &name, options.pods.get())?;
        measure(workers, target, "from the start")?;
        terminate(&stack, &name)?;
    }
    Ok((stack, all_met))
}

fn set_workers(stack: &Stack, count: usize) -> Result<()> {
    for (index, worker) in stack.workers().iter().enumerate() {
        match (index < count, worker.is_up()) {
            (true, false) => worker.restart()?,
            (false, true) => _ = worker.terminate()?,
            _ => {}
        }
    }
    stack.wait_for_balance()
}

/// The wait beforehand uses up the burst that a rate limit allows.
fn rate(stack: &Stack, window: Duration) -> Result<f64> {
    let ended = || stack.checker().progress().pods_ended;
    let earlier = ended();
    stack.wait_until("a pod has ended", || ended() > earlier)?;
    sleep(window / 4);
    let (began, before) = (Instant::now(), ended());
    sleep(window);
    Ok((ended() - before) as f64 / began.elapsed().as_secs_f64())
}
