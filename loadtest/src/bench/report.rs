//! What a run measured, whether it passed, and how that is printed.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::meter::Usage;
use crate::checker::{Leftovers, Verdict};
use crate::stack::Writes;

#[derive(Debug)]
pub struct Report {
    pub title: String,
    /// From the first submission until the last final phase.
    pub time: Duration,
    /// How many workflows ended in each phase.
    pub phases: BTreeMap<String, usize>,
    /// Unknown for a manifest.
    pub expected_pods: Option<usize>,
    pub pod_gc: bool,
    pub writes: Writes,
    pub usage: Vec<Usage>,
    pub pods_by_worker: Vec<(String, u64)>,
    pub faults: usize,
    pub verdict: Verdict,
}

impl Report {
    /// Why the run failed. Empty if it passed.
    pub fn failures(&self) -> Vec<String> {
        let Verdict { violations, pods_ran, steps_ran, leftovers, .. } = &self.verdict;
        let mut failures = Vec::new();
        if !violations.is_empty() {
            failures.push("a promise was broken".to_owned());
        }
        if self.phases.keys().any(|phase| phase != "Succeeded") {
            failures.push("not every workflow Succeeded".to_owned());
        }
        if let Some(expected) =
            self.expected_pods.filter(|expected| (expected, expected) != (pods_ran, steps_ran))
        {
            failures.push(format!("{pods_ran} pods ran for {steps_ran} steps, instead of {expected}"));
        }
        if !is_tidy(leftovers, self.pod_gc) {
            failures.push("pods or finalizers were left behind".to_owned());
        }
        failures
    }
}

pub(super) fn is_tidy(left: &Leftovers, pod_gc: bool) -> bool {
    left.gated_pods + left.pod_finalizers + left.workflow_finalizers == 0 && !(pod_gc && left.pods > 0)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { verdict, writes, .. } = self;
        let (pods, seconds) = (verdict.pods_ran.max(1) as f64, self.time.as_secs_f64());
        let phases: Vec<_> = self.phases.iter().map(|(phase, count)| format!("{count} {phase}")).collect();
        let Leftovers { pods: pods_left, gated_pods, pod_finalizers, workflow_finalizers } =
            verdict.leftovers;

        writeln!(f, "{} (scripted kubelet)\n", self.title)?;
        writeln!(f, "Workflows         {}", phases.join(", "))?;
        writeln!(f, "Time              {seconds:.1} s")?;
        writeln!(f, "Pods a second     {:.1}", verdict.pods_ran as f64 / seconds)?;
        let Verdict { pods_ran, steps_ran, pods_created, peak_pods, .. } = verdict;
        writeln!(
            f,
            "Pods              {pods_ran} ran for {steps_ran} steps, {pods_created} made, at most {peak_pods} at once"
        )?;
        write!(f, "API writes a pod  {:.3}", writes.total() as f64 / pods)?;
        writeln!(
            f,
            " ({} of pods, {} of Workflows, {} of events)",
            writes.pods, writes.workflows, writes.events
        )?;
        writeln!(f, "Largest Workflow  {:.1} KiB", verdict.largest_workflow_bytes as f64 / 1024.0)?;
        write!(f, "Left behind       {pods_left} pods ({gated_pods} gated),")?;
        writeln!(f, " {pod_finalizers} finalizers on pods, {workflow_finalizers} on Workflows")?;
        writeln!(
            f,
            "Faults            {} injected, {} of the checker's watches expired",
            self.faults, verdict.gaps
        )?;

        writeln!(f, "\nProcess              CPU   CPU a pod  Peak memory  Pods started")?;
        for usage in &self.usage {
            let (cpu, mebibytes) = (usage.cpu_seconds(), usage.peak_bytes >> 20);
            write!(f, "{:14} {cpu:7.1} s {:8.2} ms {mebibytes:8} MiB", usage.name, 1000.0 * cpu / pods)?;
            if let Some((_, started)) = self.pods_by_worker.iter().find(|(name, _)| *name == usage.name) {
                write!(f, "  {started} ({:.1}%)", 100.0 * *started as f64 / pods)?;
            }
            writeln!(f)?;
        }

        writeln!(f, "\n{verdict}")?;
        match self.failures().as_slice() {
            [] => writeln!(f, "PASSED"),
            failures => writeln!(f, "FAILED: {}", failures.join("; ")),
        }
    }
}
