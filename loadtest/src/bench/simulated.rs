//! One measured run of Tiphys alone: simulated pods, PostgreSQL and gRPC.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::meter::Meter;
use super::{Figures, Options, TICK};
use crate::local::Local;
use crate::process::{self, tail};
use crate::tools;

/// Finding PostgreSQL's processes and their sizes costs far more than a look at one of ours.
const DATABASE_EVERY: Duration = Duration::from_secs(1);

/// The time is that of the whole command, with its start and its end.
pub fn run(options: &Options) -> Result<Figures> {
    let manifest: Vec<_> = super::objects(options)?.iter().map(ToString::to_string).collect();
    let local = Local::new(&tools::tiphys(options.tiphys.as_deref())?, &manifest.join("\n---\n"))?;
    let mut flags = vec![format!("--workers={}", options.workers)];
    flags.extend(options.shard_size.map(|pods| format!("--shard-size={pods}")));
    let mut meter = Meter::default();
    meter.family("postgres", local.postgres().process_id());
    meter.zero();

    let (began, mut tiphys) = (Instant::now(), local.start(flags)?);
    let (mut workers, mut database_at) = (Vec::new(), began);
    let status = loop {
        meter.process("coordinator", Some(tiphys.id()));
        if workers.len() < options.workers.get() {
            workers = process::children(tiphys.id());
        }
        for (index, &id) in workers.iter().enumerate() {
            meter.process(&format!("worker-{index}"), Some(id));
        }
        if database_at.elapsed() > DATABASE_EVERY {
            meter.family("postgres", local.postgres().process_id());
            database_at = Instant::now();
        }
        if let Some(status) = tiphys.exit_status() {
            break status;
        }
        sleep(TICK);
    };
    let seconds = began.elapsed().as_secs_f64();
    meter.family("postgres", local.postgres().process_id());
    ensure!(status.success(), "tiphys run failed ({status}):\n{}", tail(&local.log(), 20));

    let pods = local.pods_created()?;
    let is_right = options.manifest.is_some() || pods == options.pods.get();
    ensure!(is_right, "{pods} pods ran, instead of {}", options.pods);
    Ok(Figures { seconds, finished: true, pods, costs: meter.costs(), ..Figures::default() })
}
