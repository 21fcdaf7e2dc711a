//! What all the shards of a run share and none changes: its plan and its global variables.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};
use tiphys_lang::plan::{Body, Plan, Template};
use tiphys_lang::tags::{self, Unresolved};
use tiphys_lang::{Diagnostic, MapScope, gofmt};
use tiphys_model::{Path, RunId, RunSpec, TemplateId, Time, labels};

use crate::gc::PodGc;

#[derive(Debug)]
pub struct Program {
    pub run: RunId,
    pub spec: RunSpec,
    pub plan: Plan,
    /// The `workflow.*` variables that never change, by flat name.
    pub(crate) globals: BTreeMap<String, String>,
    pub(crate) created_at: Time,
    pub(crate) pod_gc: Option<PodGc>,
    /// For each Steps template, the group and position of each step by name.
    steps: Vec<BTreeMap<String, (u32, u32)>>,
}

impl Program {
    pub fn new(run: RunId, spec: RunSpec) -> Result<Self, Vec<Diagnostic>> {
        let plan = tiphys_lang::compile(&spec.source)?;
        let created_at = gofmt::parse_rfc3339(spec.source.metadata("creationTimestamp")).unwrap_or_default();
        Ok(Self {
            run,
            globals: globals(&spec, &plan, created_at),
            created_at,
            pod_gc: PodGc::read(&plan.spec["podGC"]),
            steps: plan.templates.iter().map(|template| index_steps(&plan, template)).collect(),
            spec,
            plan,
        })
    }

    pub fn name(&self) -> &str {
        self.spec.source.metadata("name")
    }

    pub fn namespace(&self) -> &str {
        self.spec.source.metadata("namespace")
    }

    /// A scope of the `workflow.*` variables that are known at admission.
    pub fn global_scope(&self) -> MapScope {
        scope_of(&self.globals, self.created_at)
    }

    /// When `activeDeadlineSeconds` passes for a run that began at `started_at`.
    pub(crate) fn deadline(&self, started_at: Time) -> Option<Time> {
        let seconds = u64::try_from(self.plan.active_deadline_seconds?).unwrap_or(0);
        Some(started_at + Duration::from_secs(seconds))
    }

    /// Where the step or task `name` is, in the call of `template` at `boundary`.
    pub(crate) fn sibling(&self, boundary: &Path, template: TemplateId, name: &str) -> Option<Path> {
        match &self.plan[template].body {
            Body::Dag(dag) => dag.by_name.get(name).map(|&task| boundary.child(task)),
            _ => self.steps[template.0 as usize]
                .get(name)
                .map(|&(group, step)| boundary.child(group).child(step)),
        }
    }

    pub(crate) fn sibling_names(&self, template: TemplateId) -> Vec<&str> {
        match &self.plan[template].body {
            Body::Dag(dag) => dag.by_name.keys().map(String::as_str).collect(),
            _ => self.steps[template.0 as usize].keys().map(String::as_str).collect(),
        }
    }
}

fn index_steps(plan: &Plan, template: &Template) -> BTreeMap<String, (u32, u32)> {
    let Body::Steps(groups) = &template.body else { return BTreeMap::new() };
    let positions =
        (0..).zip(groups).flat_map(|(group, steps)| (0..).zip(steps).map(move |(i, s)| (*s, (group, i))));
    positions.map(|(site, position)| (plan[site].name.clone(), position)).collect()
}

fn scope_of(vars: &BTreeMap<String, String>, now: Time) -> MapScope {
    MapScope { now, ..vars.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect() }
}

fn globals(spec: &RunSpec, plan: &Plan, created_at: Time) -> BTreeMap<String, String> {
    let mut vars = BTreeMap::new();
    let mut set = |name: &str, value: &str| vars.insert(format!("workflow.{name}"), value.to_owned());
    for field in ["name", "namespace", "uid"] {
        set(field, spec.source.metadata(field));
    }
    set("serviceAccountName", plan.spec["serviceAccountName"].as_str().unwrap_or_default());
    set("mainEntrypoint", plan.spec["entrypoint"].as_str().unwrap_or_default());
    if let Some(priority) = plan.spec["priority"].as_i64() {
        set("priority", &priority.to_string());
    }
    if let Some(scheduled) = plan.annotations.get(labels::SCHEDULED_TIME) {
        set("scheduledTime", scheduled);
    }
    let created = gofmt::rfc3339(created_at);
    set("creationTimestamp", &created);
    set("creationTimestamp.RFC3339", &created);
    for letter in ('a'..='z').chain('A'..='Z') {
        if let Some(text) = gofmt::strftime(letter, created_at) {
            set(&format!("creationTimestamp.{letter}"), &text);
        }
    }
    for (prefix, map) in [("labels", &plan.labels), ("annotations", &plan.annotations)] {
        let whole = gofmt::to_json(&json!(map));
        set(prefix, &whole);
        set(&format!("{prefix}.json"), &whole);
        for (key, value) in map {
            set(&format!("{prefix}.{key}"), value);
        }
    }
    for (name, value) in &plan.parameters {
        set(&format!("parameters.{name}"), value);
    }

    // Once, so that every shard sees the same value of a parameter that holds a date or a random word.
    let raw = scope_of(&vars, created_at);
    let mut list = Vec::new();
    for (name, value) in &plan.parameters {
        let value = tags::render(value, &raw, Unresolved::Keep).map_or_else(|_| value.clone(), String::from);
        list.push(json!({"name": name, "value": value}));
        vars.insert(format!("workflow.parameters.{name}"), value);
    }
    let list = gofmt::to_json(&Value::Array(list));
    vars.insert("workflow.parameters.json".into(), list.clone());
    vars.insert("workflow.parameters".into(), list);
    vars
}
