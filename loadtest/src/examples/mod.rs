//! `loadtest examples`: lints the examples that cannot run as local processes, and runs them in containers.

mod setting;

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::corpus::{self, Example, has_ended, nodes};
use crate::s3::S3;
use crate::stack::Stack;
use crate::tools;

/// Most of a real pod's time is spent waiting for the kubelet.
const AT_ONCE: usize = 10;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// A folder of Argo manifests.
    #[arg(value_name = "EXAMPLES")]
    pub examples: PathBuf,
    /// Their outcomes, in tab-separated columns: `file`, `local`, `expected` and `pods`.
    #[arg(value_name = "TABLE")]
    pub table: PathBuf,
    /// Only the examples whose names contain this. May be repeated.
    #[arg(long, value_name = "TEXT")]
    pub only: Vec<String>,
    /// The binary under test [default: `tiphys` beside this program].
    #[arg(long, value_name = "FILE")]
    pub tiphys: Option<PathBuf>,
    /// Keep the logs, and each Workflow, in this folder.
    #[arg(long, value_name = "DIR")]
    pub logs: Option<PathBuf>,
    /// Fail an example that has not ended after this long.
    #[arg(long, value_name = "SECONDS", default_value_t = 900)]
    pub patience: u64,
}

/// One line of the table, by column.
type Row = BTreeMap<String, String>;

/// Prints a verdict for each example, and returns whether all that ran ended as expected.
pub fn run(options: &Options) -> Result<bool> {
    let tiphys = tools::tiphys(options.tiphys.as_deref())?;
    let table = read_table(&options.table)?;
    let mut examples = corpus::read(&options.examples, &tiphys)?;
    let is_chosen = |example: &&Example| {
        table.get(&example.name).is_some_and(|row| row["local"] != "yes")
            && (options.only.is_empty() || options.only.iter().any(|part| example.name.contains(part)))
    };
    let (refused, accepted): (Vec<_>, Vec<_>) =
        examples.iter().filter(is_chosen).partition(|example| example.refusal.is_some());
    for example in &refused {
        println!("refused    {}: {}", example.name, example.refusal.as_deref().unwrap_or_default());
    }
    println!("lint: {} accepted, {} refused", accepted.len(), refused.len());

    let address = tools::real_node().context("running the examples takes scripts/real-node")?;
    let s3 = S3::start(address)?;
    examples.iter_mut().flat_map(|example| &mut example.objects).for_each(|it| setting::prepare(it, &s3));
    let mut builder = Stack::builder(tiphys).lease_seconds(60);
    if let Some(logs) = &options.logs {
        builder = builder.logs(logs.clone());
    }
    let stack = builder.start_on_real_node().context("PostgreSQL is not installed")?;
    stack.wait_until_ready()?;
    setting::provide(&stack, &s3)?;
    corpus::furnish(&stack, stack.namespace(), &examples, &json!({"s3": s3.location()}))?;

    let (mut waiting, mut left_out) = (VecDeque::new(), 0);
    for example in examples.iter().filter(is_chosen).filter(|example| example.refusal.is_none()) {
        match (example.workflow(""), setting::left_out(&example.name)) {
            (Some(workflow), None) => waiting.push_back((workflow, &table[&example.name])),
            (workflow, reason) => {
                left_out += 1;
                println!(
                    "left out   {}: {}",
                    example.name,
                    workflow.and(reason).unwrap_or("it has no Workflow")
                );
            }
        }
    }
    // The long ones go first, so that they overlap with the rest.
    waiting.make_contiguous().sort_by_key(|(_, row)| row["local"] != "no:duration");
    let total = waiting.len();
    let failed = run_all(&stack, waiting, Duration::from_secs(options.patience))?;
    println!("{total} ran: {} as expected, {failed} not. {left_out} left out", total - failed);
    stack.check()?;
    Ok(failed == 0)
}

/// Returns how many did not end as expected.
fn run_all(stack: &Stack, mut waiting: VecDeque<(Value, &Row)>, patience: Duration) -> Result<usize> {
    let (mut running, mut failed) = (Vec::new(), 0);
    while !waiting.is_empty() || !running.is_empty() {
        while running.len() < AT_ONCE
            && let Some((workflow, row)) = waiting.pop_front()
        {
            running.push((stack.create(workflow)?, row, Instant::now()));
        }
        std::thread::sleep(Duration::from_secs(2));
        stack.health()?;
        for (name, row, started) in std::mem::take(&mut running) {
            let workflow = stack.api().get(&stack.workflow_path(&name))?;
            if !has_ended(&workflow) && started.elapsed() < patience {
                corpus::approve(stack, stack.namespace(), &workflow)?;
                running.push((name, row, started));
                continue;
            }
            fs::write(stack.logs().join(format!("{name}.json")), format!("{workflow:#}\n"))?;
            match surprise(&workflow, row) {
                None => println!("passed     {name}: {}", workflow["status"]["phase"]),
                Some(surprise) => {
                    failed += 1;
                    println!("FAILED     {name}: {surprise}\n{}", explain(stack, &name, &workflow));
                }
            }
        }
    }
    Ok(failed)
}

/// How a workflow differs from its row. An `unknown` outcome has to be a success.
fn surprise(workflow: &Value, row: &Row) -> Option<String> {
    let phase = workflow["status"]["phase"].as_str().unwrap_or_default();
    let expected = match row["expected"].as_str() {
        "unknown" => "Succeeded",
        "random" if phase == "Failed" => phase,
        "random" => "Succeeded",
        expected => expected,
    };
    let pods = nodes(workflow).filter(|node| node["type"] == "Pod").count();
    if phase != expected {
        return Some(format!("it is {phase}, not {expected}"));
    }
    let expected = row["pods"].parse::<usize>().ok().filter(|expected| *expected != pods)?;
    Some(format!("it has {pods} pods, not {expected}"))
}

/// The nodes that have a message, and the ends of the pods' logs.
fn explain(stack: &Stack, name: &str, workflow: &Value) -> String {
    let troubled = nodes(workflow).filter(|node| node["message"].is_string());
    let lines = troubled.map(|node| format!("    {} {} {}\n", node["name"], node["phase"], node["message"]));
    let selector = format!("--selector={}={name}", crate::objects::WORKFLOW_LABEL);
    let logs =
        stack.kubectl(&["logs", &selector, "--all-containers", "--prefix", "--tail=5", "--ignore-errors"]);
    lines.chain(logs.unwrap_or_default().lines().map(|line| format!("    {line}\n"))).collect()
}

/// By the example's name.
fn read_table(file: &Path) -> Result<BTreeMap<String, Row>> {
    let text = fs::read_to_string(file).with_context(|| format!("reading {}", file.display()))?;
    let mut lines = text.lines().map(|line| line.split('\t').map(String::from));
    let columns: Vec<_> = lines.next().into_iter().flatten().collect();
    let row = |(index, line): (usize, _)| {
        let row: Row = columns.iter().cloned().zip(line).collect();
        for column in ["file", "local", "expected", "pods"] {
            ensure!(row.contains_key(column), "{}:{}: it has no `{column}`", file.display(), index + 2);
        }
        Ok((row["file"].trim_end_matches(".yaml").to_owned(), row))
    };
    lines.enumerate().map(row).collect()
}
