//! The runs behind the table, and their results.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::bench::Figures;

/// One way to run `loadtest`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trial {
    pub contender: &'static str,
    pub shape: &'static str,
    pub pods: usize,
    pub flags: &'static str,
}

pub const FAN_OUTS: [usize; 3] = [2_000, 20_000, 150_000];
pub const SIMULATED: [usize; 3] = [15_000, 150_000, 1_500_000];

/// The rivals that have no limit of their own get the same.
const LIMITED: &str = "--parallelism 5000";

pub const ALL_AT_ONCE: Trial = Trial { flags: "--all-at-once", ..fan_out("tiphys", 150_000) };

pub const fn fan_out(contender: &'static str, pods: usize) -> Trial {
    Trial { contender, shape: "flat", pods, flags: LIMITED }
}

pub fn simulated(shape: &'static str, pods: usize) -> Trial {
    Trial { shape, ..fan_out("simulated", pods) }
}

/// Argo waits for its requeue time at every step, and is quickest with next to none.
pub fn chain(contender: &'static str) -> Trial {
    let flags = if contender == "tuned-argo" { "--argo-requeue 1" } else { "" };
    Trial { contender, shape: "chain", pods: 200, flags }
}

pub fn dag(pods: usize) -> Trial {
    Trial { contender: "tiphys", shape: "dag", pods, flags: "" }
}

/// More pods than can have started when the order comes, so that gates are still being lifted.
pub fn terminated(contender: &'static str) -> Trial {
    Trial { contender, shape: "flat", pods: 30_000, flags: "--terminate-at 20000" }
}

/// Those that are compared stand side by side, so that they run one after the other.
pub fn all() -> Vec<Trial> {
    let [small, middle, large] = FAN_OUTS;
    let mut trials = Vec::new();
    for pods in [small, middle] {
        trials.extend(["floor", "tiphys", "job", "tuned-argo", "argo"].map(|who| fan_out(who, pods)));
    }
    trials.extend([fan_out("floor", large), fan_out("tiphys", large), ALL_AT_ONCE]);
    trials.extend(["floor", "tiphys", "tuned-argo"].map(chain));
    trials.extend([1_000, 10_000].map(dag));
    trials.extend(["floor", "tiphys"].map(terminated));
    for shape in ["flat", "nested"] {
        trials.extend(SIMULATED.map(|pods| simulated(shape, pods)));
    }
    trials
}

impl Trial {
    pub fn arguments(self) -> String {
        let Self { contender, shape, pods, flags } = self;
        format!("--contender {contender} --shape {shape} --pods {pods} {flags}").trim_end().to_owned()
    }

    pub fn is_ours(self) -> bool {
        matches!(self.contender, "tiphys" | "simulated")
    }

    pub fn is_argo(self) -> bool {
        self.contender.ends_with("argo")
    }

    pub fn who(self) -> &'static str {
        match self.contender {
            "floor" => "The floor",
            "job" => "Job controller",
            "argo" => "Argo, defaults",
            "tuned-argo" => "Argo, tuned",
            "simulated" => "Tiphys alone",
            _ => "Tiphys",
        }
    }

    pub fn work(self) -> &'static str {
        match self.shape {
            _ if self == ALL_AT_ONCE => "All at once",
            _ if self == terminated(self.contender) => "Terminated",
            "flat" => "One loop",
            "nested" => "Three loops",
            "chain" => "Chain",
            _ => "DAG",
        }
    }
}

/// By the trial's arguments.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Results(BTreeMap<String, Vec<Figures>>);

impl Results {
    pub fn add(&mut self, trial: Trial, figures: Figures) {
        self.0.entry(trial.arguments()).or_default().push(figures);
    }

    pub fn runs(&self, trial: Trial) -> &[Figures] {
        self.0.get(&trial.arguments()).map_or(&[], Vec::as_slice)
    }

    pub fn median(&self, trial: Trial, value: impl Fn(&Figures) -> Option<f64>) -> Option<f64> {
        let mut values: Vec<_> = self.runs(trial).iter().filter_map(value).collect();
        values.sort_by(f64::total_cmp);
        let upper = values.get(values.len() / 2)?;
        Some(upper.midpoint(values[(values.len() - 1) / 2]))
    }

    pub fn was_cut_off(&self, trial: Trial) -> bool {
        self.runs(trial).iter().any(|run| !run.finished)
    }
}
