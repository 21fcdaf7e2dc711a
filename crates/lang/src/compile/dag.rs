//! Turns a DAG's names into indices, and its bare dependencies into results.

use std::collections::BTreeMap;

use serde_json::Value;
use tiphys_model::{Phase, SiteId};

use super::parts::text;
use crate::calls::Graph;
use crate::depends;
use crate::field::scalar;
use crate::plan::{Dag, Depends, Task, TaskResult};

/// `sites` are those of the `written` tasks. `dag` has the other fields, with their defaults.
pub(super) fn compile(written: &[Value], sites: Vec<SiteId>, dag: &Value, graph: &Graph<'_>) -> Dag {
    let by_name: BTreeMap<_, _> =
        written.iter().map(|task| graph.fill(&text(&task["name"]))).zip(0..).collect();
    let mut tasks: Vec<_> =
        written.iter().zip(sites).map(|(one, site)| task(one, site, written, &by_name, graph)).collect();
    for index in 0..tasks.len() {
        for need in tasks[index].needs.clone() {
            tasks[need as usize].needed_by.push(index as u32);
        }
    }
    Dag { tasks, by_name, target: scalar(&dag["target"]), fail_fast: dag["failFast"] != false }
}

fn task(
    task: &Value,
    site: SiteId,
    all: &[Value],
    by_name: &BTreeMap<String, u32>,
    graph: &Graph<'_>,
) -> Task {
    let mut needs = BTreeMap::new();
    let mut operand = |name: &str, result: Option<TaskResult>| {
        let Some((name, &index)) = by_name.get_key_value(name) else { return Depends::Any(Vec::new()) };
        needs.insert(name, index);
        result.map_or_else(
            || bare(index, &all[index as usize]["continueOn"]),
            |result| Depends::Result(index, result),
        )
    };
    let depends = match (task["depends"].as_str(), task["dependencies"].as_array()) {
        (Some(text), _) => depends::parse(&graph.fill(text), operand).ok(),
        (None, Some(names)) => Some(Depends::All(
            names.iter().filter_map(Value::as_str).map(|name| operand(&graph.fill(name), None)).collect(),
        )),
        (None, None) => None,
    };
    Task { site, depends, needs: needs.into_values().collect(), needed_by: Vec::new() }
}

fn bare(task: u32, continue_on: &Value) -> Depends {
    let mut results =
        vec![TaskResult::Is(Phase::Succeeded), TaskResult::Is(Phase::Skipped), TaskResult::Daemoned];
    results.extend((continue_on["error"] == true).then_some(TaskResult::Is(Phase::Error)));
    results.extend((continue_on["failed"] == true).then_some(TaskResult::Is(Phase::Failed)));
    Depends::Any(results.into_iter().map(|result| Depends::Result(task, result)).collect())
}
