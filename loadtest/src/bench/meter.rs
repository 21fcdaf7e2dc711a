//! Measures each server's CPU and memory, from `/proc`.

use std::collections::HashMap;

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

#[derive(Debug)]
pub struct Meter {
    pub usage: Vec<Usage>,
}

impl Meter {
    pub fn start(stack: &Stack) -> Self {
        let mut meter = Self { usage: Vec::new() };
        meter.sample(stack);
        for usage in &mut meter.usage {
            usage.ticks_at_start = usage.ticks.values().sum();
        }
        meter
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
