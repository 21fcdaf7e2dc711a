//! Measures each server's CPU and memory, from `/proc`.

use std::collections::HashMap;

use super::figures::Cost;
use crate::process::{self, kibibytes};

/// Linux reports CPU time in hundredths of a second on every architecture.
const TICKS_A_SECOND: f64 = 100.0;

/// One server, over all the processes that it has been.
#[derive(Debug, Default)]
struct Usage {
    name: String,
    peak_bytes: u64,
    /// By process id, as last seen.
    ticks: HashMap<u32, u64>,
    ticks_at_start: u64,
}

/// A process that ends counts up to the last time that it was shown to the meter.
#[derive(Debug, Default)]
pub struct Meter {
    usage: Vec<Usage>,
}

impl Meter {
    /// CPU ticks, and the kernel's own record of the peak resident size.
    pub fn process(&mut self, name: &str, id: Option<u32>) {
        self.record(name, id, |id| Some((ticks(id, OWN)?, kibibytes(id, "status", "VmHWM:")? << 10)));
    }

    /// CPU ticks of ended and live children too, and the present size with shared pages counted once.
    pub fn family(&mut self, name: &str, id: Option<u32>) {
        self.record(name, id, |id| {
            let mut family = process::children(id);
            let of_live: u64 = family.iter().filter_map(|&child| ticks(child, OWN)).sum();
            family.push(id);
            let size: u64 = family.iter().filter_map(|&id| kibibytes(id, "smaps_rollup", "Pss:")).sum();
            Some((ticks(id, WITH_ENDED_CHILDREN)? + of_live, size << 10))
        });
    }

    /// Forgets the CPU time used so far.
    pub fn zero(&mut self) {
        for usage in &mut self.usage {
            usage.ticks_at_start = usage.ticks.values().sum();
        }
    }

    pub fn costs(&self) -> Vec<Cost> {
        let cost = |usage: &Usage| {
            let ticks = usage.ticks.values().sum::<u64>().saturating_sub(usage.ticks_at_start);
            let (name, peak_bytes) = (usage.name.clone(), usage.peak_bytes);
            Cost { name, cpu_seconds: ticks as f64 / TICKS_A_SECOND, peak_bytes }
        };
        self.usage.iter().map(cost).collect()
    }

    fn record(&mut self, name: &str, id: Option<u32>, measure: fn(u32) -> Option<(u64, u64)>) {
        let Some((id, (ticks, bytes))) = id.and_then(|id| Some((id, measure(id)?))) else { return };
        let index = self.usage.iter().position(|usage| usage.name == name).unwrap_or_else(|| {
            self.usage.push(Usage { name: name.to_owned(), ..Usage::default() });
            self.usage.len() - 1
        });
        let usage = &mut self.usage[index];
        usage.peak_bytes = usage.peak_bytes.max(bytes);
        let seen = usage.ticks.entry(id).or_default();
        *seen = ticks.max(*seen);
    }
}

pub(crate) fn cpu_seconds(id: u32) -> f64 {
    ticks(id, OWN).unwrap_or(0) as f64 / TICKS_A_SECOND
}

/// Fields of `/proc/ID/stat`: user and system time, and then those of the ended children.
const OWN: std::ops::Range<usize> = 11..13;
const WITH_ENDED_CHILDREN: std::ops::Range<usize> = 11..15;

fn ticks(id: u32, fields: std::ops::Range<usize>) -> Option<u64> {
    process::stat(id)?.get(fields)?.iter().map(|field| field.parse::<u64>().ok()).sum()
}
