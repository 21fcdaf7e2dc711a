//! Measures what a run costs: CPU and memory from `/proc`, and writes from the API server's own metrics.

use std::collections::HashMap;
use std::ops::{Add, Sub};

use anyhow::Result;
use http::Method;

use crate::metrics::Metrics;
use crate::process;
use crate::stack::Stack;

/// Linux reports CPU time in hundredths of a second on every architecture.
const TICKS_A_SECOND: f64 = 100.0;

/// One server, over all the processes that it has been.
#[derive(Debug)]
pub struct Usage {
    pub name: String,
    pub peak_bytes: u64,
    /// By process id, as last seen.
    ticks: HashMap<u32, u64>,
    ticks_at_start: u64,
}

impl Usage {
    pub fn cpu_seconds(&self) -> f64 {
        self.ticks.values().sum::<u64>().saturating_sub(self.ticks_at_start) as f64 / TICKS_A_SECOND
    }
}

/// Requests to create, change or delete, whatever their answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Writes {
    pub pods: i64,
    pub workflows: i64,
    pub events: i64,
}

impl Writes {
    pub fn total(self) -> i64 {
        self.pods + self.workflows + self.events
    }
}

impl Add for Writes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            pods: self.pods + other.pods,
            workflows: self.workflows + other.workflows,
            events: self.events + other.events,
        }
    }
}

impl Sub for Writes {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            pods: self.pods - other.pods,
            workflows: self.workflows - other.workflows,
            events: self.events - other.events,
        }
    }
}

#[derive(Debug)]
pub struct Meter {
    pub usage: Vec<Usage>,
    /// What API servers that have since been killed had counted, less what came before the run.
    carried: Writes,
}

impl Meter {
    pub fn start(stack: &Stack) -> Result<Self> {
        let mut meter = Self { usage: Vec::new(), carried: own_writes(stack) - served_writes(stack)? };
        meter.sample(stack);
        for usage in &mut meter.usage {
            usage.ticks_at_start = usage.ticks.values().sum();
        }
        Ok(meter)
    }

    /// A process that is killed counts up to the last of these calls.
    pub fn sample(&mut self, stack: &Stack) {
        let control_plane = stack.control_plane();
        for server in stack.servers() {
            self.record(server.name(), server.process_id(), alone);
        }
        self.record("postgres", stack.postgres().process_id(), with_children);
        self.record("kube-apiserver", control_plane.api_server_id(), alone);
        self.record("etcd", Some(control_plane.etcd_id()), alone);
        self.record("loadtest", Some(std::process::id()), alone);
    }

    /// The API server's counters die with it, so this comes before each kill.
    pub fn carry_writes(&mut self, stack: &Stack) -> Result<()> {
        self.carried = self.carried + served_writes(stack)?;
        Ok(())
    }

    /// The contender's writes: all that were served, less those of the kubelet, the checker and the submitter.
    pub fn writes(&self, stack: &Stack) -> Result<Writes> {
        Ok(self.carried + served_writes(stack)? - own_writes(stack))
    }

    fn record(&mut self, name: &str, id: Option<u32>, measure: fn(u32) -> Option<(u64, u64)>) {
        let Some((id, (ticks, bytes))) = id.and_then(|id| Some((id, measure(id)?))) else { return };
        let index = self.usage.iter().position(|usage| usage.name == name).unwrap_or_else(|| {
            self.usage.push(Usage {
                name: name.to_owned(),
                peak_bytes: 0,
                ticks: HashMap::new(),
                ticks_at_start: 0,
            });
            self.usage.len() - 1
        });
        let usage = &mut self.usage[index];
        usage.peak_bytes = usage.peak_bytes.max(bytes);
        let seen = usage.ticks.entry(id).or_default();
        *seen = ticks.max(*seen);
    }
}

/// CPU ticks, and the kernel's own record of the peak resident size.
fn alone(id: u32) -> Option<(u64, u64)> {
    Some((ticks(id, 11..13)?, kibibytes(id, "status", "VmHWM:")? << 10))
}

/// CPU ticks of ended and live children too, and the present size with shared pages counted once.
fn with_children(id: u32) -> Option<(u64, u64)> {
    let mut family = process::children(id);
    let ticks = ticks(id, 11..15)? + family.iter().filter_map(|&child| ticks(child, 11..13)).sum::<u64>();
    family.push(id);
    Some((ticks, family.iter().filter_map(|&id| kibibytes(id, "smaps_rollup", "Pss:")).sum::<u64>() << 10))
}

/// Fields 11 and 12 are a process's own user and system time, and 13 and 14 those of its ended children.
fn ticks(id: u32, fields: std::ops::Range<usize>) -> Option<u64> {
    process::stat(id)?.get(fields)?.iter().map(|field| field.parse::<u64>().ok()).sum()
}

fn kibibytes(id: u32, file: &str, key: &str) -> Option<u64> {
    let text = std::fs::read_to_string(format!("/proc/{id}/{file}")).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

fn own_writes(stack: &Stack) -> Writes {
    let (pods, workflows) = stack.api().written();
    Writes { pods: pods.cast_signed(), workflows: workflows.cast_signed(), events: 0 }
}

fn served_writes(stack: &Stack) -> Result<Writes> {
    let metrics = Metrics { text: stack.api().request(Method::GET, "/metrics", None)? };
    let mut writes = Writes::default();
    for sample in metrics.samples("apiserver_request_total") {
        let counter = match (sample.label("verb"), sample.label("resource"), sample.label("subresource")) {
            // Only the kubelet writes a pod's status and binding.
            ("GET" | "LIST" | "WATCH" | "CONNECT", ..) | (_, "pods", "status" | "binding") => continue,
            (_, "pods", _) => &mut writes.pods,
            (_, "workflows", _) => &mut writes.workflows,
            (_, "events", _) => &mut writes.events,
            _ => continue,
        };
        *counter += sample.value as i64;
    }
    Ok(writes)
}
