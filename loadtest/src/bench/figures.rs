//! The numbers of one run, in the form that `loadtest table` keeps.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Figures {
    /// From the first submission until the last final phase, or until the time limit.
    pub seconds: f64,
    pub finished: bool,
    /// Those that ran to an end.
    pub pods: usize,
    /// The most that could run at one time. Like `writes`, it is unknown without an API server.
    pub peak_pods: Option<usize>,
    pub writes: Option<i64>,
    pub costs: Vec<Cost>,
    pub drain: Option<Drain>,
}

/// One server, over all the processes that it has been.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cost {
    pub name: String,
    pub cpu_seconds: f64,
    pub peak_bytes: u64,
}

/// Both times count from the order to terminate.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Drain {
    pub live_pods: usize,
    pub last_start_seconds: f64,
    pub seconds: f64,
}

impl Figures {
    pub fn rate(&self) -> f64 {
        self.pods as f64 / self.seconds
    }

    pub fn a_pod(&self, total: f64) -> f64 {
        total / self.pods.max(1) as f64
    }

    /// Milliseconds a pod, of the servers whose names start with one of these.
    pub fn cpu(&self, names: &[&str]) -> Option<f64> {
        self.sum(names, |cost| self.a_pod(1000.0 * cost.cpu_seconds))
    }

    /// The sum of their peaks, which need not have come at one time.
    pub fn mebibytes(&self, names: &[&str]) -> Option<f64> {
        self.sum(names, |cost| cost.peak_bytes as f64 / f64::from(1 << 20))
    }

    fn sum(&self, names: &[&str], value: impl Fn(&Cost) -> f64) -> Option<f64> {
        let chosen = self.costs.iter().filter(|cost| names.iter().any(|name| cost.name.starts_with(name)));
        chosen.map(value).reduce(|a, b| a + b)
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cut_off = if self.finished { "" } else { ", cut off" };
        writeln!(f, "Time              {:.1} s{cut_off}", self.seconds)?;
        writeln!(f, "Pods a second     {:.1}", self.rate())?;
        if let Some(Drain { live_pods, last_start_seconds, seconds }) = self.drain {
            write!(f, "Terminated        with {live_pods} live pods, and drained in {seconds:.1} s.")?;
            writeln!(f, " The last gate was lifted after {last_start_seconds:.2} s")?;
        }
        writeln!(f, "\nProcess              CPU   CPU a pod  Peak memory")?;
        for Cost { name, cpu_seconds, peak_bytes } in &self.costs {
            let a_pod = self.a_pod(1000.0 * cpu_seconds);
            writeln!(f, "{name:14} {cpu_seconds:7.1} s {a_pod:8.3} ms {:8} MiB", peak_bytes >> 20)?;
        }
        Ok(())
    }
}
