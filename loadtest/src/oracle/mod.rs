//! `loadtest compare`: runs examples under Argo's controller and under Tiphys, and compares the node trees.
//!
//! The two share an API server, and each has a namespace, so a workflow has the same name in both. An
//! example first runs with pods that succeed. It then runs again with one of those steps failing.

mod known;
mod outcomes;
mod tree;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use self::outcomes::Victims;
use crate::api::workflows_path;
use crate::argo::{self, Controller};
use crate::control_plane::ControlPlane;
use crate::corpus::{self, Example, has_ended, nodes};
use crate::kubelet::Kubelet;
use crate::postgres::Postgres;
use crate::stack::Stack;
use crate::tools;

/// Argo waits a second between steps, so many cases must be under way to keep a core busy.
const AT_ONCE: usize = 24;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Argo's `workflow-controller` program.
    #[arg(value_name = "CONTROLLER")]
    pub controller: PathBuf,
    /// A folder of Argo manifests.
    #[arg(value_name = "EXAMPLES")]
    pub examples: PathBuf,
    /// Only the examples whose names contain this. May be repeated.
    #[arg(long, value_name = "TEXT")]
    pub only: Vec<String>,
    /// How many steps of each example to fail, each in a run of its own.
    #[arg(long, value_name = "N", default_value_t = 2)]
    pub failures: usize,
    /// The binary under test [default: `tiphys` beside this program].
    #[arg(long, value_name = "FILE")]
    pub tiphys: Option<PathBuf>,
    #[arg(long)]
    pub shard_size: Option<usize>,
    /// Keep the logs, and both Workflows of each case, in this folder.
    #[arg(long, value_name = "DIR")]
    pub logs: Option<PathBuf>,
    /// Compare a case as it stands after this long.
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    pub patience: u64,
}

/// One run of an example under both controllers.
struct Case<'a> {
    example: &'a Example,
    workflow: Value,
    /// The step that fails, as [`Victims`] names it.
    victim: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Equal,
    Meant,
    Different,
}

struct Rig {
    controller: Controller,
    kubelet: Kubelet,
    /// Argo's.
    namespace: String,
    victims: Victims,
    stack: Stack,
}

/// Prints a verdict for each case, and returns whether every difference is a listed one.
pub fn run(options: &Options) -> Result<bool> {
    ensure!(options.controller.is_file(), "{} is not a file", options.controller.display());
    argo::leave_the_network()?;
    let tiphys = tools::tiphys(options.tiphys.as_deref())?;
    let mut examples = corpus::read(&options.examples, &tiphys)?;
    examples.iter_mut().flat_map(|example| &mut example.objects).for_each(outcomes::prepare);
    let mut waiting = select(&examples, &options.only);
    ensure!(!waiting.is_empty(), "no example is left to compare");
    let mut rig = Rig::start(options, tiphys, &examples)?;

    let mut running = VecDeque::new();
    let mut verdicts: BTreeMap<&str, Vec<Verdict>> = BTreeMap::new();
    while !waiting.is_empty() || !running.is_empty() {
        while running.len() < AT_ONCE
            && let Some(case) = waiting.pop_front()
        {
            rig.submit(&case)?;
            running.push_back((case, Instant::now()));
        }
        std::thread::sleep(Duration::from_secs(1));
        rig.health()?;
        for (case, started) in std::mem::take(&mut running) {
            let [argo, ours] = rig.attend(&case)?;
            let ended = has_ended(&argo) && has_ended(&ours);
            if !ended && started.elapsed().as_secs() < options.patience {
                running.push_back((case, started));
                continue;
            }
            for (side, workflow) in [("argo", &argo), ("tiphys", &ours)] {
                let file = rig.stack.logs().join(format!("{}.{side}.json", case.name()));
                fs::write(file, format!("{workflow:#}\n"))?;
            }
            verdicts.entry(&case.example.name).or_default().push(case.judge(&argo, &ours));
            if case.victim.is_none() {
                waiting.extend(case.with_failures(&argo, options.failures));
            }
        }
    }
    rig.stack.check()?;

    let worst = verdicts.values().filter_map(|cases| cases.iter().max());
    summarize("examples", &worst.copied().collect::<Vec<_>>());
    let all: Vec<_> = verdicts.into_values().flatten().collect();
    summarize("cases", &all);
    Ok(!all.contains(&Verdict::Different))
}

fn summarize(what: &str, verdicts: &[Verdict]) {
    let [equal, meant, different] = [Verdict::Equal, Verdict::Meant, Verdict::Different]
        .map(|kind| verdicts.iter().filter(|verdict| **verdict == kind).count());
    println!(
        "{} {what}: {equal} equal, {meant} differ for a listed reason, {different} differ",
        verdicts.len()
    );
}

fn select<'a>(examples: &'a [Example], only: &[String]) -> VecDeque<Case<'a>> {
    let chosen = |example: &&Example| only.is_empty() || only.iter().any(|part| example.name.contains(part));
    let mut cases = VecDeque::new();
    for example in examples.iter().filter(chosen) {
        let Some(workflow) = example.workflow("") else { continue };
        let listed = known::LEFT_OUT.iter().find(|(name, _)| example.name.starts_with(name));
        match example.refusal.as_deref().or(listed.map(|(_, reason)| *reason)) {
            Some(reason) => println!("left out   {}: {reason}", example.name),
            None => cases.push_back(Case { example, workflow, victim: None }),
        }
    }
    cases
}

impl Case<'_> {
    fn name(&self) -> &str {
        self.workflow["metadata"]["name"].as_str().unwrap_or_default()
    }

    fn judge(&self, argo: &Value, ours: &Value) -> Verdict {
        let mut differences = tree::differences(argo, ours);
        if !has_ended(ours) {
            differences.push("it has not ended in Tiphys".into());
        }
        let victim = self.victim.as_ref().map(|step| format!(", failing {}{step}", self.name()));
        let title = format!("{}{}", self.name(), victim.unwrap_or_default());
        if differences.is_empty() {
            println!("equal      {title}: {} nodes, {}", nodes(ours).count(), ours["status"]["phase"]);
            Verdict::Equal
        } else if let Some(reason) = known::reason(self.name(), &differences) {
            println!("listed     {title}: {reason}");
            Verdict::Meant
        } else {
            println!("DIFFERENT  {title}\n    {}", differences.join("\n    "));
            Verdict::Different
        }
    }

    /// Cases that each fail one of the steps that ran in `workflow`: the first by name, the last, and so on.
    fn with_failures(&self, workflow: &Value, count: usize) -> Vec<Self> {
        let ran = nodes(workflow).filter(|node| node["type"] == "Pod" || node["type"] == "HTTP");
        let steps = ran.filter_map(|node| node["name"].as_str()?.strip_prefix(self.name()));
        let steps =
            Vec::from_iter(steps.map(|step| outcomes::without_attempts(step).0).collect::<BTreeSet<_>>());
        let count = count.min(steps.len());
        let case = |index: usize| {
            let victim = steps[index * (steps.len() - 1) / (count - 1).max(1)].clone();
            let workflow = self.example.workflow(&format!("-f{}", index + 1))?;
            Some(Self { example: self.example, workflow, victim: Some(victim) })
        };
        (0..count).filter_map(case).collect()
    }
}

impl Rig {
    fn start(options: &Options, tiphys: PathBuf, examples: &[Example]) -> Result<Self> {
        let victims = Victims::default();
        let (ours, theirs) = (victims.clone(), victims.clone());
        let mut builder = Stack::builder(tiphys)
            .lease_seconds(60)
            .coordinator_flags(["--event-qps", "0"])
            .script(move |pod| outcomes::with_executor(pod, ours.script(pod)));
        if let Some(size) = options.shard_size {
            builder = builder.shard_size(size);
        }
        if let Some(logs) = &options.logs {
            builder = builder.logs(logs.clone());
        }
        let stack = builder.start_on(ControlPlane::start()?, Postgres::start()?)?;

        let namespace = stack.control_plane().create_namespace()?;
        let repository = json!({"s3": {"endpoint": "127.0.0.1:1", "bucket": "unused", "insecure": true}});
        for namespace in [stack.namespace(), &namespace] {
            corpus::furnish(&stack, namespace, examples, &repository)?;
        }
        let kubelet = Kubelet::start(stack.api().clone(), &namespace, move |pod| {
            argo::with_sidecar(pod, theirs.script(pod), |output| outcomes::value(pod.step(), output))
        });
        let tuning = argo::Options {
            requeue: Duration::from_secs(1),
            qps: 1000,
            node_events: false,
            ..Default::default()
        };
        let controller =
            Controller::start(&options.controller, stack.control_plane(), &namespace, stack.logs(), &tuning)?;
        stack.wait_until_ready()?;
        Ok(Self { controller, kubelet, namespace, victims, stack })
    }

    fn submit(&self, case: &Case) -> Result<()> {
        if let Some(step) = &case.victim {
            self.victims.choose(case.name(), step);
        }
        for namespace in [&self.namespace, self.stack.namespace()] {
            self.stack.create_in(namespace, case.workflow.clone()).with_context(|| case.name().to_owned())?;
        }
        Ok(())
    }

    /// Reads Argo's Workflow and ours, and gives them what they wait for from outside.
    fn attend(&self, case: &Case) -> Result<[Value; 2]> {
        let read = |namespace: &str| {
            let workflow = self.stack.api().get(&format!("{}/{}", workflows_path(namespace), case.name()))?;
            corpus::approve(&self.stack, namespace, &workflow)?;
            anyhow::Ok(workflow)
        };
        let (argo, ours) = (read(&self.namespace)?, read(self.stack.namespace())?);
        if !has_ended(&argo) && nodes(&argo).any(|node| node["type"] == "HTTP") {
            self.controller.answer_requests(case.name(), |id| {
                let step = argo["status"]["nodes"][id]["name"].as_str()?;
                let phase = if self.victims.fails(case.name(), step) { "Failed" } else { "Succeeded" };
                Some(json!({"phase": phase, "outputs": {"result": outcomes::value(step, "result")}}))
            })?;
        }
        Ok([argo, ours])
    }

    fn health(&mut self) -> Result<()> {
        let problems = self.kubelet.problems();
        ensure!(problems.is_empty(), "the kubelet of Argo's pods reports: {}", problems.join("; "));
        self.controller.health()?;
        self.stack.health()
    }
}
