//! What every kind of template must meet: one body, its inputs and its outputs.

use tiphys_model::labels;

use super::values::{Naming, literal};
use super::variables::{Frame, Place};
use super::{Checker, Purpose};
use crate::calls::Definition;
use crate::compile::{self, parts};
use crate::diagnostic::quoted;
use crate::field::At;
use crate::world::BODIES;

const SOURCES: [&str; 6] = ["path", "jqFilter", "jsonPath", "parameter", "expression", "supplied"];

/// Whether this kind of template has files: all but steps, DAGs and suspends.
pub(super) fn is_pod(body: &str) -> bool {
    !matches!(body, "steps" | "dag" | "suspend")
}

impl<'w> Checker<'w> {
    /// `outer` is the step in which an inline template is written.
    pub(super) fn template(&mut self, definition: &Definition<'w>, outer: Option<&Place<'_>>) {
        let at = &definition.at;
        self.out.extend(definition.problems.iter().cloned());
        let Some(body) = BODIES.into_iter().find(|body| at.has(body)) else {
            if at.value.is_object() && !at.has("plugin") {
                self.error(&at.field, format!("a template needs one of {}", BODIES.join(", ")));
            }
            return;
        };
        self.at_most_one(at, &BODIES);
        if self.graph.world.spec.get("templateDefaults").is_some()
            && let Err(cause) = self.graph.world.with_defaults(at.value)
        {
            self.error(&at.field, format!("cannot merge templateDefaults: {cause}"));
        }
        self.misplaced_fields(at, body);
        self.inputs(&at.get("inputs"), body);
        self.outputs(&at.get("outputs"), body);
        self.policies(at);
        self.annotations(at);
        self.budget(at, body);
        self.require(&at.get("archiveLocation").get("git"), &["repo"]);
        if matches!(body, "steps" | "dag") {
            self.composite(definition, body, outer);
        } else {
            self.leaf(at, body);
            let frame = Frame::new(at, body, Vec::new(), outer);
            let place = Place::of(&frame);
            for (key, member) in at.entries() {
                // An argument may replace an input's own value, which is then never read.
                if key == "inputs" {
                    self.leniently(|checker| _ = checker.variables(&member, &place));
                } else {
                    self.variables(&member, &place);
                }
            }
        }
    }

    fn misplaced_fields(&mut self, template: &At<'_>, body: &str) {
        let composite = matches!(body, "steps" | "dag");
        let fields = [
            ("timeout", is_pod(body)),
            ("pendingTimeout", is_pod(body)),
            ("activeDeadlineSeconds", !composite),
            ("parallelism", composite),
            ("resourceClaims", is_pod(body) && body != "http"),
            ("podResources", body != "http"),
        ];
        for (key, _) in fields.into_iter().filter(|(key, allowed)| !allowed && template.has(key)) {
            self.error(&template.field.key(key), format!("is not valid in {body} templates"));
        }
    }

    fn inputs(&mut self, inputs: &At<'w>, body: &str) {
        self.names(inputs.get("parameters").items(), Naming::Value);
        self.names(inputs.get("artifacts").items(), Naming::Value);
        for parameter in inputs.get("parameters").items() {
            self.need(&parameter.get("valueFrom").get("configMapKeyRef"), &["name", "key"]);
        }
        for artifact in inputs.get("artifacts").items() {
            self.artifact_path(&artifact, body);
            self.require(&artifact.get("git"), &["repo"]);
            if let Some(from) = artifact.find("from") {
                self.error(
                    &from.field,
                    "is not valid in inputs: pass the artifact in the caller's arguments",
                );
            }
        }
    }

    fn outputs(&mut self, outputs: &At<'w>, body: &str) {
        for kind in ["parameters", "artifacts"] {
            self.names(outputs.get(kind).items(), Naming::Value);
            for name in outputs.get(kind).items().map(|output| output.get("globalName")) {
                if let Some(objection) = literal(&name).and_then(|name| Naming::Value.objection(&name)) {
                    self.error(&name.field, objection);
                }
            }
        }
        for artifact in outputs.get("artifacts").items() {
            self.artifact_path(&artifact, body);
            self.artifact_gc(&artifact.get("artifactGC"));
            self.expression(&artifact.get("fromExpression"));
        }
        for parameter in outputs.get("parameters").items().filter(|parameter| parameter.value.is_object()) {
            self.at_most_one(&parameter, &["value", "valueFrom"]);
            match parameter.find("valueFrom") {
                Some(from) => self.output_source(&from, body),
                None if parameter.has("value") => {}
                None => self.error(&parameter.field, "an output parameter needs value or valueFrom"),
            }
        }
    }

    fn output_source(&mut self, from: &At<'_>, body: &str) {
        self.at_most_one(from, &SOURCES);
        // The default stands in for an expression that fails.
        let expression = from.get("expression");
        if from.has("default") {
            self.leniently(|checker| checker.expression(&expression))
        } else {
            self.expression(&expression)
        }
        let usable: &[_] = match body {
            "container" | "containerSet" | "script" => &["path"],
            "resource" => &["jsonPath", "jqFilter"],
            "steps" | "dag" => &["parameter", "expression"],
            _ => &SOURCES,
        };
        if !usable.iter().any(|source| from.has(source)) {
            self.error(&from.field, format!("needs {} in {body} templates", usable.join(" or ")));
        }
    }

    fn artifact_path(&mut self, artifact: &At<'_>, body: &str) {
        let field = artifact.field.key("path");
        if !is_pod(body) {
            if artifact.has("path") {
                self.error(&field, format!("is not valid in {body} templates, which have no files"));
            }
        } else if climbs_out(artifact.text("path")) {
            self.error(&field, "may not use .. to leave the directory before it");
        } else {
            self.require(artifact, &["path"]);
        }
    }

    /// A misspelt annotation of ours would otherwise be ignored.
    fn annotations(&mut self, template: &At<'_>) {
        let annotations = template.get("annotations").entries();
        for (name, at) in annotations.chain(template.get("metadata").get("annotations").entries()) {
            let known = || labels::SIMULATED.into_iter().chain([labels::FAILURE_BUDGET]);
            if name.starts_with("tiphys.io/") && known().all(|known| name != known) {
                self.error(&at.field, format!("unknown annotation{}", self.suggest(name, known())));
            }
        }
    }

    fn budget(&mut self, template: &At<'_>, body: &str) {
        let Some(at) = compile::failure_budget(template) else { return };
        let text = self.graph.fill(at.value.as_str().unwrap_or_default());
        let given_later = self.purpose != Purpose::Run && text.contains("{{workflow.parameters.");
        if !matches!(body, "steps" | "dag") {
            self.error(&at.field, "a failure budget belongs on the steps or dag template that has the loop");
        } else if parts::budget(&text).is_none() && !given_later {
            let expected = "expected a count, such as 25, or a share of at most 100%, such as 0.5%";
            self.error(&at.field, format!("{expected}, found {}", quoted(&text)));
        }
    }
}

/// Argo's rule: a path must end up inside the directory that it names before its first `..`.
fn climbs_out(path: &str) -> bool {
    let parts: Vec<_> = path.split('/').filter(|part| !part.is_empty() && *part != ".").collect();
    let Some(first) = parts.iter().position(|part| *part == "..").filter(|first| *first > 0) else {
        return false;
    };
    let mut cleaned = Vec::new();
    for part in &parts {
        if *part == ".." {
            cleaned.pop();
        } else {
            cleaned.push(*part);
        }
    }
    cleaned.len() <= first || !cleaned.starts_with(&parts[..first])
}
