//! How long pods stop starting when a worker or the leader goes.
//!
//! Several workflows each have one pod running and the next waiting. The server gets its signal, the
//! pods end, and a new workflow is submitted. The clock stops when the last of them all has a new pod.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Subject, judged, submit_loop, watch_until};
use crate::bench::Shape;
use crate::kubelet::Script;
use crate::runtime::lock;
use crate::stack::{Server, Stack};

const AFTER_DEATH: Duration = Duration::from_secs(15);
const AFTER_SIGTERM: Duration = Duration::from_secs(2);
/// Enough for every worker to have some.
const WORKFLOWS: usize = 9;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    subject: Subject,
    /// How often each of the four is done. The worst time counts.
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
}

#[derive(Clone, Copy)]
enum Victim {
    Worker,
    Leader,
}

impl Victim {
    /// The worker with the most shards, or the coordinator that leads.
    fn find(self, stack: &Stack) -> Result<&Server> {
        let (servers, gauge) = match self {
            Self::Worker => (stack.workers(), "tiphys_worker_shards_loaded"),
            Self::Leader => (stack.coordinators(), "tiphys_leader"),
        };
        stack.wait_for(&format!("a server has some {gauge}"), || {
            let values =
                servers.iter().filter_map(|it| Some((it.metrics().ok()?.sum(gauge, &[])? as u64, it)));
            Ok(values.filter(|(value, _)| *value > 0).max_by_key(|(value, _)| *value).map(|(_, it)| it))
        })
    }
}

pub(super) fn run(options: &Options) -> Result<(Stack, bool)> {
    let rounds = options.rounds.get();
    // The workflows that have started a pod since this was last cleared.
    let started = Arc::new(Mutex::new(BTreeSet::new()));
    let stack = options.subject.start(|builder| {
        let started = Arc::clone(&started);
        builder.coordinators(2).workers(3).script(move |pod| {
            let workflow = pod.workflow().unwrap_or_default();
            lock(&started).insert(workflow.to_owned());
            if workflow.starts_with("chain") { Script::hold() } else { Script::default() }
        })
    })?;
    for index in 0..WORKFLOWS {
        stack.create(Shape::Chain.manifest(&format!("chain-{index}"), 4 * rounds + 1))?;
    }

    println!(
        "Until pods start again, with 3 workers and 2 coordinators at their defaults (scripted kubelet)\n"
    );
    let (mut all_met, mut submitted) = (true, 0);
    for (title, victim, is_death) in [
        ("kill -9 of a worker", Victim::Worker, true),
        ("kill -9 of the leader", Victim::Leader, true),
        ("SIGTERM to a worker", Victim::Worker, false),
        ("SIGTERM to the leader", Victim::Leader, false),
    ] {
        let mut times = Vec::new();
        for _ in 0..rounds {
            stack.wait_until("each chain has a pod running", || {
                let running = stack.kubelet().running() == WORKFLOWS;
                running && stack.checker().progress().workflows_finished == submitted
            })?;
            let server = victim.find(&stack)?;
            lock(&started).clear();
            let signalled = Instant::now();
            if is_death {
                server.kill();
            } else {
                server.terminate()?;
            }
            stack.kubelet().release(|_| true);
            submitted += 1;
            submit_loop(&stack, &format!("new-{submitted}"), 1)?;
            watch_until(&stack, "every workflow has a new pod", || lock(&started).len() > WORKFLOWS)?;
            times.push(signalled.elapsed());

            server.restart()?;
            stack.wait_until_ready()?;
            stack.wait_for_balance()?;
        }
        let worst = *times.iter().max().context("there was no round")?;
        let target = if is_death { AFTER_DEATH } else { AFTER_SIGTERM };
        all_met &= worst <= target;
        let met = judged(worst <= target);
        println!("{title:22} {:6.2} s  target {target:?}: {met}  {times:.2?}", worst.as_secs_f64());
    }

    stack.kubelet().release_all();
    for index in 0..WORKFLOWS {
        stack.wait_for_phase(&format!("chain-{index}"), "Succeeded")?;
    }
    Ok((stack, all_met))
}
