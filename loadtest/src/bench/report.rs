//! What a run measured, whether it passed, and how that is printed.

use std::collections::BTreeMap;
use std::fmt;

use super::Figures;
use crate::checker::{Leftovers, Verdict};
use crate::stack::Writes;

#[derive(Debug)]
pub struct Report {
    pub title: String,
    pub figures: Figures,
    /// How many workflows ended in each phase.
    pub phases: BTreeMap<String, usize>,
    /// Unknown for a manifest, and for a run that is terminated.
    pub expected_pods: Option<usize>,
    pub pod_gc: bool,
    pub writes: Writes,
    pub pods_by_worker: Vec<u64>,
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
        if !self.figures.finished {
            failures.push("it did not end within the time limit".to_owned());
            return failures;
        }
        let expected = if self.figures.drain.is_some() { "Failed" } else { "Succeeded" };
        if self.phases.keys().any(|phase| phase != expected) {
            failures.push(format!("not every workflow {expected}"));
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
        let pods = verdict.pods_ran.max(1) as f64;
        let phases: Vec<_> = self.phases.iter().map(|(phase, count)| format!("{count} {phase}")).collect();
        let Leftovers { pods: pods_left, gated_pods, pod_finalizers, workflow_finalizers } =
            verdict.leftovers;

        writeln!(f, "{}\n", self.title)?;
        writeln!(f, "Workflows         {}", phases.join(", "))?;
        let Verdict { pods_ran, steps_ran, pods_created, peak_pods, .. } = verdict;
        writeln!(
            f,
            "Pods              {pods_ran} ran for {steps_ran} steps, {pods_created} made, at most {peak_pods} at once"
        )?;
        write!(f, "API writes a pod  {:.3}", writes.total() as f64 / pods)?;
        writeln!(
            f,
            " ({} of pods, {} of Workflows, {} of task results, {} of events)",
            writes.pods, writes.workflows, writes.task_results, writes.events
        )?;
        writeln!(f, "Largest Workflow  {:.1} KiB", verdict.largest_workflow_bytes as f64 / 1024.0)?;
        write!(f, "Left behind       {pods_left} pods ({gated_pods} gated),")?;
        writeln!(f, " {pod_finalizers} finalizers on pods, {workflow_finalizers} on Workflows")?;
        writeln!(
            f,
            "Faults            {} injected, {} of the checker's watches expired",
            self.faults, verdict.gaps
        )?;

        if !self.pods_by_worker.is_empty() {
            let shares =
                self.pods_by_worker.iter().map(|&started| format!("{:.1}%", 100.0 * started as f64 / pods));
            writeln!(f, "Workers' shares   {}", shares.collect::<Vec<_>>().join(", "))?;
        }
        writeln!(f, "{}\n{verdict}", self.figures)?;
        match self.failures().as_slice() {
            [] => writeln!(f, "PASSED"),
            failures => writeln!(f, "FAILED: {}", failures.join("; ")),
        }
    }
}
