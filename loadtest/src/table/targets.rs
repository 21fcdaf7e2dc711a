//! What Tiphys is meant to reach, judged on the medians.

use super::trials::{
    ALL_AT_ONCE, FAN_OUTS, Results, SIMULATED, Trial, chain, dag, fan_out, simulated, terminated,
};
use super::{CONTENDER, grouped};
use crate::bench::Figures;

#[derive(Clone, Copy, Debug)]
pub enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

impl Bound {
    pub fn admits(self, value: f64) -> bool {
        match self {
            Self::AtMost(most) => value <= most,
            Self::AtLeast(least) => value >= least,
        }
    }
}

#[derive(Debug)]
pub struct Target {
    pub measure: String,
    pub bound: Bound,
    pub unit: &'static str,
    /// `None` if a trial is missing.
    pub value: Option<f64>,
}

impl Target {
    pub fn is_met(&self) -> Option<bool> {
        self.value.map(|value| self.bound.admits(value))
    }
}

type Value = fn(&Figures) -> Option<f64>;

/// A rival that was cut off counts with the time that it was given, which flatters it.
const TIME: Value = |run| Some(run.seconds);
const RATE: Value = |run| Some(run.rate());
const CPU: Value = |run| run.cpu(&CONTENDER);
const MEMORY: Value = |run| run.mebibytes(&CONTENDER);
const COORDINATOR_SHARE: Value = |run| Some(100.0 * run.cpu(&["coordinator"])? / CPU(run)?);
const LAST_START: Value = |run| Some(run.drain?.last_start_seconds);
/// For each pod, since no two runs have quite the same number when the order comes.
const DRAIN: Value = |run| run.drain.map(|drain| drain.seconds / drain.live_pods as f64);

pub fn judge(results: &Results) -> Vec<Target> {
    use Bound::{AtLeast, AtMost};
    let ratio = |measure: &str, value: Value, ours: Trial, theirs: Trial, bound| Target {
        measure: measure.to_owned(),
        bound,
        unit: "×",
        value: results
            .median(ours, value)
            .zip(results.median(theirs, value))
            .map(|(ours, theirs)| ours / theirs),
    };
    let at_most = |measure: &str, value: Value, trial: Trial, most: f64, unit| Target {
        measure: measure.to_owned(),
        bound: AtMost(most),
        unit,
        value: results.median(trial, value),
    };
    let ([_, middle, large], [_, many, most]) = (FAN_OUTS, SIMULATED);
    let ours = |pods| fan_out("tiphys", pods);
    let (job, argo) = (fan_out("job", middle), fan_out("tuned-argo", middle));

    let mut targets = Vec::from([middle, large].map(|pods| {
        let measure = format!("Time for {} pods, against the floor", grouped(pods));
        ratio(&measure, TIME, ours(pods), fan_out("floor", pods), AtMost(1.05))
    }));
    targets.extend([
        ratio("Time for 20,000 pods, against the Job controller", TIME, ours(middle), job, AtMost(1.0)),
        ratio("Time for 20,000 pods, against tuned Argo", TIME, ours(middle), argo, AtMost(0.333)),
        ratio(
            "CPU a pod without PostgreSQL's, against the Job controller",
            CPU,
            ours(middle),
            job,
            AtMost(0.6),
        ),
        ratio("The same, against tuned Argo", CPU, ours(middle), argo, AtMost(0.1)),
        at_most("The coordinator's share of that CPU", COORDINATOR_SHARE, ours(middle), 10.0, "%"),
        at_most("Memory for 150,000 pods, `parallelism: 5000`", MEMORY, ours(large), 256.0, " MiB"),
        at_most("Memory for 150,000 pods, all running at once", MEMORY, ALL_AT_ONCE, 600.0, " MiB"),
        ratio("A chain of 200 steps, against the floor", TIME, chain("tiphys"), chain("floor"), AtMost(1.5)),
        ratio("The same, against tuned Argo", TIME, chain("tiphys"), chain("tuned-argo"), AtMost(0.1)),
        ratio(
            "The rate of Tiphys alone, against the floor's",
            RATE,
            simulated("flat", many),
            fan_out("floor", large),
            AtLeast(50.0),
        ),
    ]);
    for shape in ["flat", "nested"] {
        let (before, after) = (simulated(shape, many), simulated(shape, most));
        targets.extend([
            ratio(
                &format!("From 150,000 to 1,500,000 pods, {shape}: time"),
                TIME,
                after,
                before,
                AtMost(11.0),
            ),
            ratio("The same: memory", MEMORY, after, before, AtMost(1.5)),
        ]);
    }
    targets.extend([
        ratio("A DAG of 10,000 tasks, against one of 1,000", TIME, dag(10_000), dag(1_000), AtMost(12.0)),
        at_most(
            "Terminating 20,000 live pods: the last gate is lifted after",
            LAST_START,
            terminated("tiphys"),
            2.0,
            " s",
        ),
        ratio(
            "The same: time to drain, against the floor",
            DRAIN,
            terminated("tiphys"),
            terminated("floor"),
            AtMost(1.3),
        ),
    ]);
    targets
}

#[cfg(test)]
mod tests {
    use super::super::trials;
    use super::*;
    use crate::bench::{Cost, Drain};

    fn run(seconds: f64) -> Figures {
        let costs = vec![Cost { name: "coordinator-0".into(), cpu_seconds: 1.0, peak_bytes: 1 << 20 }];
        let drain = Some(Drain { live_pods: 1, seconds, ..Drain::default() });
        Figures { seconds, finished: true, pods: 1, costs, drain, ..Figures::default() }
    }

    #[test]
    fn the_trials_are_enough_for_every_target() {
        let mut results = Results::default();
        assert!(judge(&results).iter().all(|target| target.is_met().is_none()));
        trials::all().into_iter().for_each(|trial| results.add(trial, run(1.0)));
        assert!(judge(&results).iter().all(|target| target.is_met().is_some()));
    }

    #[test]
    fn a_target_is_judged_on_the_medians() {
        let mut results = Results::default();
        results.add(fan_out("floor", 20_000), run(100.0));
        let mut add = |seconds| {
            results.add(fan_out("tiphys", 20_000), run(seconds));
            judge(&results).remove(0)
        };
        assert_eq!(add(104.0).is_met(), Some(true));
        assert_eq!(add(500.0).is_met(), Some(false));
        assert_eq!(add(100.0).value, Some(1.04));
    }
}
