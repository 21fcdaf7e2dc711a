//! `loadtest compare`: runs workflows under Argo's controller and under Tiphys, and compares what they give.
//!
//! Argo runs each [`Case`] once, and its [`Run`] is recorded. Tiphys runs it on a cluster too, or in the
//! simulation. The [`facts`] of the two must be equal, but for what [`known`] lists.

mod case;
mod cluster;
mod facts;
mod generate;
mod known;
mod outcomes;
mod pods;
mod report;
pub mod saved;
mod shrink;
mod simulation;

use std::collections::BTreeSet;
use std::fs;
use std::ops::Range;
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use self::case::{Case, Run};
use self::cluster::Cluster;
use self::facts::{Difference, Facts, without_brackets};
use self::report::{Report, Verdict};
use self::simulation::Simulation;
use crate::{argo, corpus, tools};

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Argo's `workflow-controller` program.
    #[arg(value_name = "CONTROLLER")]
    pub controller: PathBuf,
    /// A folder of Argo manifests.
    #[arg(value_name = "EXAMPLES", required_unless_present = "seeds")]
    pub examples: Option<PathBuf>,
    /// Generated workflows, such as `0..5000`, or one seed. May be repeated.
    #[arg(long, value_name = "RANGE", value_parser = seeds, conflicts_with = "examples")]
    pub seeds: Vec<Range<u64>>,
    /// Only the examples whose names contain this. May be repeated.
    #[arg(long, value_name = "TEXT")]
    pub only: Vec<String>,
    /// How many steps of each example to fail, each in a run of its own.
    #[arg(long, value_name = "N", default_value_t = 2)]
    pub failures: usize,
    /// Keep Argo's runs in this folder, and do not repeat those that are there.
    #[arg(long, value_name = "DIR")]
    pub recorded: Option<PathBuf>,
    /// Run only Argo, to fill `--recorded`.
    #[arg(long, requires = "recorded")]
    pub record_only: bool,
    /// The binary under test [default: `tiphys` beside this program].
    #[arg(long, value_name = "FILE")]
    pub tiphys: Option<PathBuf>,
    /// Run Tiphys' side in this `tiphys-sim`, which takes a small part of the time.
    #[arg(long, value_name = "FILE", conflicts_with = "tiphys")]
    pub simulation: Option<PathBuf>,
    #[arg(long, default_value_t = 500)]
    pub shard_size: usize,
    /// Write each case to this folder, with Argo's values beside it.
    #[arg(long, value_name = "DIR")]
    pub save: Option<PathBuf>,
    /// Save only a case for each kind of difference, made as small as will still show it.
    #[arg(long, requires_all = ["save", "simulation"])]
    pub shrink: bool,
    /// Keep the logs, and both runs of each case that differs, in this folder.
    #[arg(long, value_name = "DIR")]
    pub logs: Option<PathBuf>,
    /// Take a workflow for stuck once it has not changed for this long, while another ran.
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    pub patience: u64,
}

fn seeds(text: &str) -> Result<Range<u64>> {
    let range = match text.split_once("..") {
        Some((first, end)) => first.parse()?..end.parse()?,
        None => text.parse().map(|seed: u64| seed..seed.saturating_add(1))?,
    };
    ensure!(!range.is_empty(), "the range is empty");
    Ok(range)
}

/// Argo's runs. Its cluster starts when one is not recorded.
struct Argo<'a> {
    options: &'a Options,
    folder: &'a Path,
    cluster: Option<Cluster>,
}

enum Tiphys {
    Cluster(Box<Cluster>),
    Simulation(Simulation),
}

/// Prints each case that differs, and returns whether every difference is a listed one.
pub fn run(options: &Options) -> Result<bool> {
    ensure!(options.controller.is_file(), "{} is not a file", options.controller.display());
    argo::leave_the_network()?;
    let scratch = tempfile::tempdir()?;
    let mut argo =
        Argo { options, folder: options.recorded.as_deref().unwrap_or(scratch.path()), cluster: None };
    for folder in options.recorded.iter().chain(&options.logs) {
        fs::create_dir_all(folder).with_context(|| format!("making {}", folder.display()))?;
    }
    let cases = match &options.examples {
        Some(folder) => examples(folder, &mut argo)?,
        None => options
            .seeds
            .iter()
            .cloned()
            .flatten()
            .collect::<BTreeSet<_>>()
            .into_iter()
            .map(Case::generated)
            .collect(),
    };
    argo.record(&cases)?;
    if options.record_only {
        return Ok(true);
    }

    let mut tiphys = Tiphys::start(options)?;
    let (mut report, mut kinds, mut to_shrink) = (Report::default(), BTreeSet::new(), Vec::new());
    tiphys.run(&cases, |case, ours| {
        let theirs = case.recording(argo.folder)?;
        let facts = [&theirs, &ours].map(Facts::of);
        let differences = report.add(case, [&theirs, &ours], Verdict::of(case, &facts[0], &facts[1]));
        if let Some(logs) = &options.logs
            && let all = Facts::differences(&facts[0], &facts[1])
            && !all.is_empty()
        {
            let both =
                serde_json::json!({"differences": differences, "all": all, "argo": theirs, "tiphys": ours});
            fs::write(logs.join(format!("{}.json", case.name())), both.to_string())?;
        }
        if options.shrink {
            // The workflow's own difference is a consequence, if a node or a pod has one.
            let first = differences.into_iter().next().filter(|first| kinds.insert(first.kind()));
            to_shrink.extend(first.map(|difference| (case.clone(), difference)));
        } else if let Some(folder) = &options.save {
            saved::save(folder, case, &theirs)?;
        }
        Ok(())
    })?;
    if let (Tiphys::Simulation(simulation), Some(folder)) = (&mut tiphys, &options.save) {
        for (case, difference) in to_shrink {
            let small =
                Shrinker { case: &case, difference, argo: &mut argo, simulation, tries: 0 }.shrink()?;
            saved::save(folder, &small, &small.recording(argo.folder)?)?;
            println!(
                "shrunk     {} to {}",
                case.name(),
                folder.join(format!("{}.yaml", small.name())).display()
            );
        }
    }
    Ok(report.finish())
}

/// Each example as it is, and then with some of its steps failing.
fn examples(folder: &Path, argo: &mut Argo) -> Result<Vec<Case>> {
    let Options { only, failures, .. } = argo.options;
    let mut examples = corpus::parse_except(folder, &known::NOT_YAML)?;
    examples.iter_mut().flat_map(|example| &mut example.objects).for_each(outcomes::prepare);
    let semaphores = corpus::semaphores();
    let definitions: Vec<_> = corpus::definitions(&examples).chain([&semaphores]).collect();
    let mut cases = Vec::new();
    for example in
        examples.iter().filter(|it| only.is_empty() || only.iter().any(|part| it.name.contains(part)))
    {
        match known::LEFT_OUT.iter().find(|(name, _)| example.name.starts_with(name)) {
            Some((_, reason)) => println!("left out   {}: {reason}", example.name),
            None => cases.extend(Case::of_example(example, &definitions)),
        }
    }
    ensure!(!cases.is_empty(), "no example is left to compare");
    argo.record(&cases)?;
    for case in cases.clone() {
        cases.extend(case.with_failures(&case.recording(argo.folder)?, *failures));
    }
    Ok(cases)
}

impl Argo<'_> {
    fn record(&mut self, cases: &[Case]) -> Result<()> {
        let new: Vec<_> = cases.iter().filter(|case| !case.is_recorded(self.folder)).collect();
        if new.is_empty() {
            return Ok(());
        }
        let Options { controller, logs, patience, .. } = self.options;
        let cluster = match &mut self.cluster {
            Some(cluster) => cluster,
            none => none.insert(Cluster::of_argo(
                &path::absolute(controller)?,
                logs.clone(),
                Duration::from_secs(*patience),
            )?),
        };
        cluster.run(&new, |case, run| case.record(self.folder, &run))
    }
}

impl Tiphys {
    fn start(options: &Options) -> Result<Self> {
        if let Some(program) = &options.simulation {
            return Ok(Self::Simulation(Simulation::new(program, options.shard_size)));
        }
        let (program, patience) =
            (tools::tiphys(options.tiphys.as_deref())?, Duration::from_secs(options.patience));
        let cluster = Cluster::of_tiphys(program, options.shard_size, options.logs.clone(), patience)?;
        Ok(Self::Cluster(Box::new(cluster)))
    }

    fn run(&mut self, cases: &[Case], mut ended: impl FnMut(&Case, Run) -> Result<()>) -> Result<()> {
        match self {
            Self::Cluster(cluster) => cluster.run(&Vec::from_iter(cases), ended),
            Self::Simulation(simulation) => {
                cases.iter().try_for_each(|case| ended(case, simulation.run(case)?))
            }
        }
    }
}

/// Shrinks the spec of one case.
struct Shrinker<'a, 'b> {
    case: &'a Case,
    difference: Difference,
    argo: &'a mut Argo<'b>,
    simulation: &'a mut Simulation,
    tries: usize,
}

impl Shrinker<'_, '_> {
    fn shrink(mut self) -> Result<Case> {
        let spec = shrink::shrink(self.case.workflow["spec"].clone(), &mut self)?;
        let small = self.with_spec(&spec).renamed("-small");
        self.argo.record(std::slice::from_ref(&small))?;
        Ok(small)
    }

    fn with_spec(&self, spec: &Value) -> Case {
        let mut case = self.case.clone();
        case.workflow["spec"] = spec.clone();
        case
    }
}

impl shrink::Judge for Shrinker<'_, '_> {
    fn is_plausible(&mut self, spec: &Value) -> Result<bool> {
        let facts = Facts::of(&self.simulation.run(&self.with_spec(spec))?);
        let Difference { subject, field, tiphys, .. } = &self.difference;
        // A step moves to another group when one before it is cut.
        let wanted = without_brackets(subject);
        let mut same = facts.subjects().filter(|it| without_brackets(it) == wanted);
        Ok(match (field.is_empty(), tiphys.is_null()) {
            (true, true) => same.next().is_none() && facts.subjects().count() > 1,
            (true, false) => same.next().is_some(),
            (false, _) => same.any(|subject| facts.get(subject, field) == tiphys),
        })
    }

    fn confirm(&mut self, specs: &[&Value]) -> Result<Vec<bool>> {
        let named =
            specs.iter().zip(self.tries..).map(|(spec, n)| self.with_spec(spec).renamed(&format!("-{n}")));
        let cases: Vec<_> = named.collect();
        self.tries += cases.len();
        self.argo.record(&cases)?;
        let shows = |case: &Case| {
            let (argo, tiphys) = (case.recording(self.argo.folder)?, self.simulation.run(case)?);
            let verdict = Verdict::of(case, &Facts::of(&argo), &Facts::of(&tiphys));
            let both_ran = !argo.pods.is_empty() || self.difference.subject == facts::WORKFLOW;
            Ok(both_ran && verdict.others.iter().any(|it| it.kind() == self.difference.kind()))
        };
        cases.iter().map(shows).collect()
    }
}
