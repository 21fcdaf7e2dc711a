//! The variables under `workflow.`.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Purpose;
use crate::calls::Graph;
use crate::field::list;

pub(super) struct Globals {
    names: BTreeSet<String>,
    /// Any name that starts with one of these is taken on trust.
    open: BTreeSet<&'static str>,
}

impl Globals {
    pub fn new(graph: &Graph<'_>, purpose: Purpose) -> Self {
        let world = graph.world;
        let spec = &world.spec;
        let fixed =
            ["name", "namespace", "uid", "serviceAccountName", "mainEntrypoint", "status", "duration"];
        let mut names: BTreeSet<_> =
            fixed.into_iter().chain(["creationTimestamp", "scheduledTime"]).map(String::from).collect();
        let mut open = BTreeSet::from(["creationTimestamp.", "scheduledTime."]);
        for map in ["parameters", "labels", "annotations"] {
            names.extend([map.to_owned(), format!("{map}.json")]);
        }
        names.extend(names_in(&spec["arguments"]["parameters"]).map(|name| format!("parameters.{name}")));
        let added =
            |key: &str| spec["workflowMetadata"][key].as_object().into_iter().flat_map(|map| map.keys());
        let labels = world.labels.keys().chain(added("labels")).chain(added("labelsFrom"));
        names.extend(labels.map(|key| format!("labels.{key}")));
        names.extend(
            world.annotations.keys().chain(added("annotations")).map(|key| format!("annotations.{key}")),
        );
        names.extend(spec.get("priority").map(|_| "priority".to_owned()));
        if purpose == Purpose::LintTemplate || spec.get("onExit").or(spec.get("hooks")).is_some() {
            names.insert("failures".to_owned());
        }
        for (kind, prefix) in [("parameters", "outputs.parameters."), ("artifacts", "outputs.artifacts.")] {
            let outputs =
                graph.templates.iter().flat_map(|template| list(&template.at.value["outputs"][kind]));
            for name in outputs.filter_map(|output| output["globalName"].as_str()) {
                open.extend(name.contains("{{").then_some(prefix));
                names.insert(format!("{prefix}{name}"));
            }
        }
        if purpose != Purpose::Run {
            // Clients and the controller add these later.
            open.extend(["labels.workflows.argoproj.io/", "annotations.workflows.argoproj.io/"]);
            open.extend((!graph.wanted.is_empty()).then_some("outputs."));
        }
        open.extend((purpose == Purpose::LintTemplate).then_some("parameters."));
        Self { names, open }
    }

    /// In full, as a tag has them.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.names.iter().map(|name| format!("workflow.{name}"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.contains(name) || self.open.iter().any(|prefix| name.starts_with(prefix))
    }
}

pub(super) fn names_in(declared: &Value) -> impl Iterator<Item = &str> {
    list(declared).iter().filter_map(|one| one["name"].as_str())
}
