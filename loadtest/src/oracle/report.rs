//! The verdict on each case, and their sums.

use std::collections::{BTreeMap, BTreeSet};

use super::case::{Case, Run};
use super::facts::{Difference, Facts};
use super::known;
use crate::corpus::nodes;

/// What follows a difference is mostly its consequence.
const LINES_SHOWN: usize = 12;

/// The differences between two runs of a case.
pub struct Verdict {
    /// The reasons for those that are meant.
    pub listed: BTreeSet<&'static str>,
    pub others: Vec<Difference>,
}

#[derive(Default)]
pub struct Report {
    equal: usize,
    listed: usize,
    different: usize,
    pods: usize,
    /// Cases by how they ended under Argo, by the reasons that they have, and by their kinds of difference.
    phases: BTreeMap<String, usize>,
    reasons: BTreeMap<&'static str, usize>,
    kinds: BTreeMap<String, Vec<String>>,
}

impl Verdict {
    pub fn of(case: &Case, argo: &Facts, tiphys: &Facts) -> Self {
        let differences = Facts::differences(argo, tiphys);
        let reasons = known::Sides { case, argo, tiphys }.reasons(&differences);
        let others = differences.into_iter().zip(&reasons).filter(|(_, reason)| reason.is_none());
        Self {
            others: others.map(|(difference, _)| difference).collect(),
            listed: reasons.into_iter().flatten().collect(),
        }
    }
}

impl Report {
    /// Prints the case if it differs. Returns the differences that are not meant.
    pub fn add(&mut self, case: &Case, [argo, tiphys]: [&Run; 2], verdict: Verdict) -> Vec<Difference> {
        let Verdict { listed, others } = verdict;
        self.pods += argo.pods.len();
        *self.phases.entry(ending(argo).into()).or_default() += 1;
        listed.iter().for_each(|reason| *self.reasons.entry(reason).or_default() += 1);
        for kind in others.iter().map(Difference::kind).collect::<BTreeSet<_>>() {
            self.kinds.entry(kind).or_default().push(case.name().into());
        }
        if others.is_empty() && !listed.is_empty() {
            println!("listed     {}: {}", case.title(), Vec::from_iter(listed.iter().copied()).join("; "));
        }
        if others.is_empty() {
            *if listed.is_empty() { &mut self.equal } else { &mut self.listed } += 1;
            return others;
        }
        self.different += 1;
        println!("DIFFERENT  {}", case.title());
        for (side, run) in [("Argo", argo), ("Tiphys", tiphys)] {
            let errors = nodes(&run.workflow).filter(|node| node["phase"] == "Error");
            let said = errors.chain([&run.workflow["status"]]).find_map(|it| it["message"].as_str());
            println!("    {side}: {} {}", ending(run), said.unwrap_or_default().replace('\n', " "));
        }
        others.iter().take(LINES_SHOWN).for_each(|difference| println!("    {difference}"));
        if others.len() > LINES_SHOWN {
            println!("    and {} more", others.len() - LINES_SHOWN);
        }
        others
    }

    /// Prints the sums, and returns whether every difference is a listed one.
    pub fn finish(&self) -> bool {
        let Self { equal, listed, different, pods, .. } = self;
        for (kind, cases) in &self.kinds {
            println!("{:6} differ in: {kind}, as {}", cases.len(), cases[..cases.len().min(3)].join(" "));
        }
        self.reasons.iter().for_each(|(reason, count)| println!("{count:6} listed: {reason}"));
        let phases: Vec<_> = self.phases.iter().map(|(phase, count)| format!("{count} {phase}")).collect();
        println!("Under Argo: {pods} pods; {}", phases.join(", "));
        let all = equal + listed + different;
        println!("{all} cases: {equal} equal, {listed} differ for listed reasons, {different} differ");
        *different == 0
    }
}

fn ending(run: &Run) -> &str {
    let status = &run.workflow["status"];
    match status["phase"].as_str() {
        _ if status["message"].as_str().is_some_and(|it| it.starts_with("invalid spec")) => "refused",
        Some("Running" | "Pending") | None => "stuck",
        Some(phase) => phase,
    }
}
