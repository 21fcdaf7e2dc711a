//! One row's servers, and what is measured in every row: memory, the database and a neighbour's time.

use std::fmt::Write;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::simulation::{LIST_CHILDREN_EVERY, Simulation};
use super::workloads;
use crate::control_plane::ControlPlane;
use crate::postgres::{Durability, Postgres};
use crate::process::{self, poll};
use crate::rest::Rest;
use crate::runtime::lock;
use crate::stack::Stack;
use crate::watchdog::{Record, Ticker};

const SERVER_MEBIBYTES: u64 = 512;
const BACKEND_MEBIBYTES: u64 = 256;
const NEIGHBOUR_DELAY: Duration = Duration::from_secs(1);
const IDLE_SAMPLES: usize = 5;
/// Between two neighbours, so that they are no load of their own.
const PAUSE: Duration = Duration::from_millis(300);
/// A row whose servers have ended this often is in a crash loop.
const MOST_ENDS: u32 = 6;

enum Servers {
    Simulated(Simulation),
    Cluster(Box<Stack>),
}

pub(super) struct Trial {
    servers: Servers,
    time_limit: Duration,
    neighbours: AtomicUsize,
    /// Held by a neighbour while it runs, and by the row while it prepares its load.
    exclusive: Mutex<()>,
    /// The row's own targets, and whether each was met.
    findings: Mutex<Vec<(String, bool)>>,
}

/// A workflow that has ended.
pub(super) struct Ended {
    pub phase: String,
    pub took: Duration,
    /// What `tiphys get -o json` prints.
    pub summary: Value,
}

impl Trial {
    pub fn simulated(tiphys: &Path, cap_mebibytes: u64, time_limit: Duration) -> Result<Self> {
        Ok(Self::on(Servers::Simulated(Simulation::start(tiphys, cap_mebibytes, &[])?), time_limit))
    }

    /// With the scripted kubelet, and no limit on the rate of requests about pods.
    pub fn on_cluster(tiphys: &Path, cap_mebibytes: u64, time_limit: Duration) -> Result<Self> {
        let builder = Stack::builder(tiphys).memory_cap(cap_mebibytes).worker_flags(["--qps", "0"]);
        let stack = builder.start_on(ControlPlane::start()?, Postgres::start_with(Durability::Disk)?)?;
        stack.wait_until_ready()?;
        stack.wait_for_balance()?;
        Ok(Self::on(Servers::Cluster(stack.into()), time_limit))
    }

    fn on(servers: Servers, time_limit: Duration) -> Self {
        Self {
            servers,
            time_limit,
            neighbours: AtomicUsize::new(0),
            exclusive: Mutex::default(),
            findings: Mutex::default(),
        }
    }

    pub fn stack(&self) -> Result<&Stack> {
        let Servers::Cluster(stack) = &self.servers else { bail!("this row has no cluster") };
        Ok(stack)
    }

    pub fn rest(&self) -> Result<Rest> {
        match &self.servers {
            Servers::Simulated(simulation) => simulation.rest(),
            Servers::Cluster(stack) => stack.rest(),
        }
    }

    /// The result of a query for one number.
    pub fn count(&self, query: &str) -> Result<usize> {
        match &self.servers {
            Servers::Simulated(simulation) => simulation.count(query),
            Servers::Cluster(stack) => Ok(stack.sql(query)?.parse()?),
        }
    }

    pub fn database_bytes(&self) -> Result<usize> {
        self.count("SELECT pg_database_size(current_database())")
    }

    pub fn records(&self) -> [(&'static str, Record); 2] {
        let (coordinator, worker) = match &self.servers {
            Servers::Simulated(simulation) => (simulation.coordinator(), simulation.workers()),
            Servers::Cluster(stack) => (stack.coordinator(0).record(), stack.worker(0).record()),
        };
        [("coordinator", coordinator), ("worker", worker)]
    }

    /// No neighbour is timed meanwhile: creating thousands of objects is the API server's load, and not the row's.
    pub fn prepare<T>(&self, work: impl FnOnce() -> T) -> T {
        let _alone = lock(&self.exclusive);
        work()
    }

    pub fn judge(&self, met: bool, finding: String) {
        lock(&self.findings).push((finding, met));
    }

    /// Gives up at the time limit, or when the servers are in a crash loop.
    pub fn wait_for<T>(&self, what: &str, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let answer = poll(what, self.time_limit, || {
            let ends: u32 = self.records().iter().map(|(_, record)| record.kills + record.crashes).sum();
            if ends >= MOST_ENDS { Ok(Some(None)) } else { Ok(probe()?.map(Some)) }
        });
        answer?.ok_or_else(|| anyhow::anyhow!("the servers kept dying before {what}"))
    }

    pub fn wait_for_end(&self, name: &str) -> Result<String> {
        self.wait_for(&format!("{name} has ended"), || self.rest()?.final_phase(name))
    }

    pub fn run(&self, workflow: &Value) -> Result<Ended> {
        let began = Instant::now();
        let name = self.rest()?.submit(workflow)?;
        let (phase, took) = (self.wait_for_end(&name)?, began.elapsed());
        Ok(Ended { phase, took, summary: self.rest()?.summary(&name)? })
    }

    /// Runs a row beside one-pod workflows. Returns its report, and whether it met every target.
    pub fn measure(&self, row: impl FnOnce(&Self) -> Result<()>) -> Result<(String, bool)> {
        let idle = (0..IDLE_SAMPLES).map(|_| self.neighbour()).collect::<Result<Vec<_>>>()?;
        let (backend, _ticker) = self.watch_backends();
        let (size_before, began, is_over) = (self.database_bytes()?, Instant::now(), AtomicBool::new(false));
        let (outcome, took, beside) = thread::scope(|scope| {
            let neighbours = scope.spawn(|| {
                let mut times = Vec::new();
                while times.is_empty() || !is_over.load(Ordering::Relaxed) {
                    sleep(PAUSE);
                    times.push(self.neighbour());
                }
                times
            });
            let (outcome, took) = (row(self), began.elapsed());
            is_over.store(true, Ordering::Relaxed);
            (outcome, took, neighbours.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        if let Err(error) = outcome {
            self.judge(false, format!("{error:#}"));
        }

        for (name, Record { peak_bytes, kills, crashes }) in self.records() {
            let ends = if kills + crashes > 0 {
                format!(", killed {kills} times, crashed {crashes}")
            } else {
                String::new()
            };
            let met = peak_bytes <= SERVER_MEBIBYTES << 20 && ends.is_empty();
            self.judge(met, format!("Largest {name}: {} MiB{ends}, of {SERVER_MEBIBYTES}", peak_bytes >> 20));
        }
        let backend = backend.load(Ordering::Relaxed) >> 20;
        let finding = format!("Largest PostgreSQL backend: {backend} MiB, of {BACKEND_MEBIBYTES}");
        self.judge(backend < BACKEND_MEBIBYTES, finding);
        self.judge_neighbours(idle, beside);
        if let Servers::Cluster(stack) = &self.servers {
            let verdict = stack.checker().verdict()?;
            if !verdict.violations.is_empty() {
                self.judge(false, verdict.to_string());
            }
        }

        let growth = self.database_bytes()?.saturating_sub(size_before) >> 20;
        let mut report = format!("          {took:.1?} in all, and the database grew by {growth} MiB\n");
        let findings = lock(&self.findings);
        for (finding, met) in findings.iter() {
            writeln!(report, "  {:7} {finding}", if *met { "met" } else { "MISSED" })?;
        }
        Ok((report, findings.iter().all(|(_, met)| *met)))
    }

    fn neighbour(&self) -> Result<Duration> {
        let _alone = lock(&self.exclusive);
        let name = format!("neighbour-{}", self.neighbours.fetch_add(1, Ordering::Relaxed));
        let Ended { phase, took, .. } = self.run(&workloads::one_pod(&name))?;
        ensure!(phase == "Succeeded", "{name} ended {phase}");
        Ok(took)
    }

    fn judge_neighbours(&self, idle: Vec<Duration>, beside: Vec<Result<Duration>>) {
        let (times, failures): (Vec<_>, Vec<_>) = beside.into_iter().partition(Result::is_ok);
        if let Some(Err(error)) = failures.first() {
            self.judge(false, format!("{} one-pod workflows did not succeed: {error:#}", failures.len()));
        }
        let count = times.len();
        let ((idle, idle_worst), (median, worst)) =
            (spread(idle), spread(times.into_iter().flatten().collect()));
        self.judge(
            median <= idle + NEIGHBOUR_DELAY,
            format!(
                "A one-pod workflow: {idle:.2?} idle (worst {idle_worst:.2?}), {median:.2?} beside it (worst \
                 {worst:.2?} of {count}), of {NEIGHBOUR_DELAY:?} more"
            ),
        );
    }

    /// A backend's own memory is its anonymous pages, which leaves out the shared buffers. The kernel keeps
    /// no peak of those, so they are sampled.
    fn watch_backends(&self) -> (Arc<AtomicU64>, Ticker) {
        let postgres = match &self.servers {
            Servers::Simulated(simulation) => simulation.postgres(),
            Servers::Cluster(stack) => stack.postgres(),
        };
        let (parent, peak) = (postgres.process_id(), Arc::new(AtomicU64::new(0)));
        let backends = move || (parent.map(process::children).unwrap_or_default(), Instant::now());
        let (mut known, largest) = (backends(), peak.clone());
        let ticker = Ticker::start(move || {
            if known.1.elapsed() > LIST_CHILDREN_EVERY {
                known = backends();
            }
            let sizes = known.0.iter().filter_map(|id| process::kibibytes(*id, "status", "RssAnon:"));
            largest.fetch_max(sizes.max().unwrap_or(0) << 10, Ordering::Relaxed);
        });
        (peak, ticker)
    }
}

/// The median and the worst.
pub(super) fn spread(mut times: Vec<Duration>) -> (Duration, Duration) {
    times.sort();
    (times.get(times.len() / 2).copied().unwrap_or_default(), times.last().copied().unwrap_or_default())
}
