//! A folder of Argo's examples: what they hold, what they take for granted, and what `tiphys lint` says.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::api::Failure;
use crate::stack::{Stack, parse_manifest};

/// The kinds that other examples refer to.
const DEFINITIONS: [&str; 4] =
    ["ConfigMap", "PersistentVolumeClaim", "WorkflowTemplate", "ClusterWorkflowTemplate"];

pub struct Example {
    /// Its path within the folder, without `.yaml`.
    pub name: String,
    pub objects: Vec<Value>,
    /// The first error of `tiphys lint`.
    pub refusal: Option<String>,
}

impl Example {
    /// Its Workflow, named after the file.
    pub fn workflow(&self, suffix: &str) -> Option<Value> {
        let mut workflow = self.objects.iter().find(|object| object["kind"] == "Workflow")?.clone();
        let mut name = self.name.replace("workflow-template", "wt").replace(['/', '_'], "-").to_lowercase();
        // Long names differ at their ends.
        name.drain(..name.ceil_char_boundary(name.len().saturating_sub(56)));
        let metadata = workflow["metadata"].as_object_mut()?;
        metadata.remove("generateName");
        metadata.insert("name".into(), format!("{}{suffix}", name.trim_matches('-')).into());
        // It must stay until it has been read.
        workflow["spec"].as_object_mut()?.remove("ttlStrategy");
        Some(workflow)
    }
}

/// Reads and lints every `.yaml` file under a folder.
pub fn read(folder: &Path, tiphys: &Path) -> Result<Vec<Example>> {
    let (mut examples, mut refusals) = (parse(folder)?, lint(folder, tiphys)?);
    for example in &mut examples {
        example.refusal = refusals.remove(&format!("{}.yaml", example.name));
    }
    Ok(examples)
}

/// Reads every `.yaml` file under a folder.
pub fn parse(folder: &Path) -> Result<Vec<Example>> {
    parse_except(folder, &[])
}

/// Passes over the files that have these paths within the folder.
pub fn parse_except(folder: &Path, unreadable: &[&str]) -> Result<Vec<Example>> {
    let mut examples = Vec::new();
    for file in files(folder)? {
        let relative = file.strip_prefix(folder)?.to_string_lossy();
        if unreadable.contains(&&*relative) {
            continue;
        }
        let text = fs::read_to_string(&file)?;
        let objects = parse_manifest(&text).with_context(|| relative.to_string())?;
        let name = relative.trim_end_matches(".yaml").to_owned();
        examples.push(Example { refusal: None, name, objects });
    }
    ensure!(!examples.is_empty(), "{} holds no .yaml file", folder.display());
    examples.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(examples)
}

fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in folder.read_dir().with_context(|| format!("reading {}", folder.display()))? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(files(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "yaml") {
            found.push(path);
        }
    }
    Ok(found)
}

/// The first error in each file that has one.
fn lint(folder: &Path, tiphys: &Path) -> Result<BTreeMap<String, String>> {
    let output = Command::new(tiphys).arg("lint").arg(folder).output();
    let output = output.with_context(|| format!("running {}", tiphys.display()))?;
    let text = String::from_utf8_lossy(&output.stderr);
    let mut errors = BTreeMap::new();
    for (place, cause) in text.lines().filter_map(|line| line.split_once(": error: ")) {
        let file = Path::new(place.split(':').next().unwrap_or_default());
        let file = file.strip_prefix(folder).with_context(|| format!("tiphys lint: {place}: {cause}"))?;
        errors.entry(file.to_string_lossy().into_owned()).or_insert_with(|| cause.to_owned());
    }
    ensure!(output.status.success() || !errors.is_empty(), "tiphys lint failed: {text}");
    Ok(errors)
}

/// The examples' templates and ConfigMaps.
pub fn definitions(examples: &[Example]) -> impl Iterator<Item = &Value> {
    let objects = examples.iter().flat_map(|example| &example.objects);
    objects.filter(|object| DEFINITIONS.iter().any(|kind| object["kind"] == *kind))
}

/// Creates the examples' definitions, and those that their comments ask for. `repository` becomes the
/// default artifact repository.
pub fn furnish(stack: &Stack, namespace: &str, examples: &[Example], repository: &Value) -> Result<()> {
    let default = json!({"workflows.argoproj.io/default-artifact-repository": "my-key"});
    let metadata = json!({"name": "artifact-repositories", "annotations": default});
    let implied = [semaphores(), config_map(metadata, json!({"my-key": repository.to_string()}))];
    definitions(examples).chain(&implied).try_for_each(|object| define(stack, namespace, object))
}

/// The ConfigMap that the examples' semaphores take for granted.
pub fn semaphores() -> Value {
    config_map(json!({"name": "my-config"}), json!({"workflow": "1", "template": "2"}))
}

fn config_map(metadata: Value, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
}

/// Creates an object, unless one has its name.
pub fn define(stack: &Stack, namespace: &str, object: &Value) -> Result<()> {
    match stack.create_in(namespace, object.clone()) {
        Err(error) if error.downcast_ref::<Failure>().is_none_or(|it| it.code != Some(409)) => Err(error),
        _ => Ok(()),
    }
}

/// Calls `edit` with every object inside a value, and the name of the field that holds it.
pub fn edit_objects(value: &mut Value, field: &str, edit: &mut impl FnMut(&str, &mut Value)) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| edit_objects(item, field, edit)),
        Value::Object(fields) => {
            fields.iter_mut().for_each(|(field, inner)| edit_objects(inner, field, edit));
            edit(field, value);
        }
        _ => {}
    }
}

pub fn is_container(field: &str, object: &Value) -> bool {
    ["container", "script", "containers", "sidecars", "initContainers"].contains(&field)
        && object["image"].is_string()
}

/// The nodes in a Workflow's status.
pub fn nodes(workflow: &Value) -> impl Iterator<Item = &Value> {
    workflow["status"]["nodes"].as_object().into_iter().flat_map(|nodes| nodes.values())
}

pub fn has_ended(workflow: &Value) -> bool {
    matches!(workflow["status"]["phase"].as_str(), Some("Succeeded" | "Failed" | "Error"))
}

/// Does what a person would for a workflow that waits in a `suspend` step: supplies its outputs, and resumes it.
pub fn approve(stack: &Stack, namespace: &str, workflow: &Value) -> Result<()> {
    let waits = |node: &&Value| node["type"] == "Suspend" && node["phase"] == "Running";
    let (Some(node), Some(name)) = (nodes(workflow).find(waits), workflow["metadata"]["name"].as_str())
    else {
        return Ok(());
    };
    let argo = |arguments: &[&str]| {
        let mut command = stack.argo_command(crate::stack::Mode::Kubernetes)?;
        command.args(["--namespace", namespace]);
        // It loses if the step has ended meanwhile. A step that stays shows as a time-out.
        stack.run(command, arguments).map(drop)
    };
    let selector = format!("id={}", node["id"].as_str().unwrap_or_default());
    let outputs = node["outputs"]["parameters"].as_array().into_iter().flatten();
    for output in outputs.filter(|it| it["value"].is_null()).filter_map(|it| it["name"].as_str()) {
        argo(&["node", "set", name, "--node-field-selector", &selector, "-p", &format!("{output}=YES")])?;
    }
    argo(&["resume", name])
}
