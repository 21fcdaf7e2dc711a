//! Cases that are kept with Argo's values, so that they are checked without Argo.
//!
//! `NAME.yaml` has the Workflow and what it refers to, and `NAME.json` the [`Facts`] of its run under Argo.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::case::{Case, Run};
use super::facts::Facts;
use super::report::Verdict;
use super::simulation::Simulation;
use crate::corpus;

pub fn save(folder: &Path, case: &Case, argo: &Run) -> Result<()> {
    fs::create_dir_all(folder)?;
    let (manifest, values) =
        (folder.join(format!("{}.yaml", case.name())), folder.join(format!("{}.json", case.name())));
    // A manifest that is there was read from there, and has its comments.
    if !manifest.exists() {
        let spec = case.workflow["spec"].to_string();
        let used = case.definitions.iter().filter(|it| spec.contains(&it["metadata"]["name"].to_string()));
        let documents = [&case.workflow].into_iter().chain(used).map(serde_saphyr::to_string);
        fs::write(manifest, documents.collect::<Result<Vec<_>, _>>()?.join("---\n"))?;
    }
    // A line for each node and pod.
    let facts = serde_json::to_value(Facts::of(argo))?;
    let lines = facts.as_object().into_iter().flatten();
    let lines: Vec<_> =
        lines.map(|(subject, fields)| format!("{}: {fields}", serde_json::json!(subject))).collect();
    Ok(fs::write(values, format!("{{\n{}\n}}\n", lines.join(",\n")))?)
}

/// Runs the cases of a folder in the simulation, and returns a line for each difference that is not listed.
pub fn check(folder: &Path, simulation: &Path, shard_size: usize) -> Result<Vec<String>> {
    let (mut simulation, mut lines) = (Simulation::new(simulation, shard_size), Vec::new());
    for example in corpus::parse(folder)? {
        let definitions: Vec<_> = corpus::definitions(std::slice::from_ref(&example)).collect();
        let case = Case::of_example(&example, &definitions)
            .with_context(|| format!("{} has no Workflow", example.name))?;
        let file = folder.join(format!("{}.json", example.name));
        let text = fs::read(&file).with_context(|| format!("reading {}", file.display()))?;
        let verdict =
            Verdict::of(&case, &serde_json::from_slice(&text)?, &Facts::of(&simulation.run(&case)?));
        lines.extend(verdict.others.iter().map(|difference| format!("{}: {difference}", example.name)));
    }
    Ok(lines)
}

/// Runs generated workflows whole, and with a shard for every pod. Returns a line for each difference.
pub fn check_shards(seeds: std::ops::Range<u64>, simulation: &Path) -> Result<Vec<String>> {
    let (mut whole, mut cut) =
        (Simulation::new(simulation, usize::from(u16::MAX)), Simulation::new(simulation, 1));
    let mut lines = Vec::new();
    for case in seeds.map(Case::generated) {
        let (left, right) = (Facts::of(&whole.run(&case)?), Facts::of(&cut.run(&case)?));
        lines.extend(Facts::differences(&left, &right).iter().map(|it| {
            format!(
                "{}: {}: {} is {} whole, {} in shards",
                case.name(),
                it.subject,
                it.field,
                it.argo,
                it.tiphys
            )
        }));
    }
    Ok(lines)
}
