//! `tiphys run` with simulated pods, kept open as a server, under a memory cap.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::local::Local;
use crate::postgres::Postgres;
use crate::process::{self, Signal, poll, tail};
use crate::rest::Rest;
use crate::stack::PATIENCE;
use crate::watchdog::{Record, Ticker, Watchdog};

/// `tiphys run` lasts as long as its workflow. The others are submitted through its API.
const ANCHOR: &str = "
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: anchor, namespace: default}
spec: {entrypoint: main, templates: [{name: main, suspend: {}}]}";

/// Finding a process's children reads all of `/proc`.
pub(super) const LIST_CHILDREN_EVERY: Duration = Duration::from_millis(250);

/// A coordinator and two workers, with a PostgreSQL of their own. They stop when this is dropped.
pub struct Simulation {
    /// Owns the process, and so is dropped first.
    _ticker: Ticker,
    coordinator: Arc<Watchdog>,
    workers: Arc<Watchdog>,
    local: Arc<Local>,
}

impl Simulation {
    /// `flags` go to `tiphys run`. A process that passes the cap is killed, and started again.
    pub fn start(tiphys: &Path, cap_mebibytes: u64, flags: &[&str]) -> Result<Self> {
        let local = Arc::new(Local::new(tiphys, ANCHOR)?);
        let [coordinator, workers] = [(); 2].map(|()| Arc::new(Watchdog::new(cap_mebibytes)));
        let flags: Vec<String> = flags.iter().map(ToString::to_string).collect();
        let mut process = local.start(&flags)?;
        let _ticker = Ticker::start({
            let (local, coordinator, workers) = (local.clone(), coordinator.clone(), workers.clone());
            let mut processes =
                Workers { parent: process.id(), ids: BTreeSet::new(), listed_at: Instant::now() };
            move || {
                coordinator.check(&mut process, || local.start(&flags));
                let parent = process.exit_status().is_none().then(|| process.id());
                processes.check(parent, &workers);
            }
        });
        let simulation = Self { _ticker, coordinator, workers, local };
        poll("tiphys run has started its workflow", PATIENCE, || {
            let why = simulation.rest()?.summary("anchor")?["why"].to_string();
            Ok(why.contains("Suspended").then_some(()))
        })?;
        Ok(simulation)
    }

    /// Good until the coordinator is started again.
    pub fn rest(&self) -> Result<Rest> {
        let log = fs::read_to_string(self.local.log())?;
        let page = log.split_whitespace().find_map(|word| word.split_once("/#token="));
        let (url, token) = page.with_context(|| format!("tiphys run has not started: {}", self.log()))?;
        Ok(Rest { url: url.into(), token: token.into(), namespace: "default".into() })
    }

    /// Submits a Workflow and waits for its end. Returns what `tiphys get -o json` then prints.
    pub fn run(&self, workflow: &Value) -> Result<Value> {
        let name = self.rest()?.submit(workflow)?;
        let ended = poll(&format!("{name} has ended"), PATIENCE, || self.rest()?.final_phase(&name));
        ended.with_context(|| self.log())?;
        self.rest()?.summary(&name)
    }

    /// Of the process that holds the coordinator and the API.
    pub fn coordinator(&self) -> Record {
        self.coordinator.record()
    }

    /// The largest peak of any worker, and the ends of all.
    pub fn workers(&self) -> Record {
        self.workers.record()
    }

    pub fn postgres(&self) -> &Postgres {
        self.local.postgres()
    }

    /// The result of a query for one number.
    pub fn count(&self, query: &str) -> Result<usize> {
        self.local.count(query)
    }

    pub fn pods_created(&self) -> Result<usize> {
        self.local.pods_created()
    }

    /// The end of what the servers have logged.
    pub fn log(&self) -> String {
        tail(&self.local.log(), 20)
    }
}

/// The workers of one `tiphys run`, which starts them again by itself.
struct Workers {
    parent: u32,
    ids: BTreeSet<u32>,
    listed_at: Instant,
}

impl Workers {
    fn check(&mut self, parent: Option<u32>, watchdog: &Watchdog) {
        if parent != Some(self.parent) {
            self.ids.clear();
        }
        let Some(parent) = parent else { return };
        self.parent = parent;
        // Until it has become a worker, a child shows its parent's size.
        let is_worker = |id: &u32| {
            process::stat(*id).is_some_and(|fields| fields.get(1) == Some(&parent.to_string()))
                && fs::read_to_string(format!("/proc/{id}/cmdline"))
                    .is_ok_and(|it| it.contains("local-worker"))
        };
        self.ids.retain(|id| {
            if !is_worker(id) {
                watchdog.note_crash();
            } else if watchdog.measure(*id) {
                process::send(*id, Signal::SIGKILL);
                self.listed_at = Instant::now();
            } else {
                return true;
            }
            false
        });
        if self.listed_at.elapsed() > LIST_CHILDREN_EVERY {
            self.ids.extend(process::children(parent).into_iter().filter(is_worker));
            self.listed_at = Instant::now();
        }
    }
}
