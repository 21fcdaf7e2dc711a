//! Outputs that no pod gives: a template's own, a loop's aggregates, and the workflow's globals.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tiphys_lang::{expr, gofmt, plan};
use tiphys_model::{Node, Parameter, Path, Phase, Role, Values};

use super::Shard;
use super::inputs::resolve_artifact;
use super::vars::{ALL_PARAMETERS, Vars};

/// Twice what one step may give, and well inside what both databases store in one value.
const MAX_AGGREGATE_BYTES: usize = 128 << 20;

impl Shard {
    /// Works out the outputs of a Steps or DAG node that has succeeded.
    pub(super) fn resolve_outputs(&mut self, path: &Path) -> Result<(), String> {
        let declared = &self.program.template_of(&self.tree[path]).outputs;
        let vars = self.vars(path);
        let mut outputs = Values::default();
        for output in &declared.parameters {
            let value = output_value(output, &vars)
                .map_err(|cause| format!("outputs.parameters.{}: {cause}", output.name))?;
            outputs.parameters.push(Parameter::new(&output.name, value));
        }
        for output in &declared.artifacts {
            let place = |cause| format!("outputs.artifacts.{}: {cause}", output.name);
            match resolve_artifact(output, &vars).map_err(place)? {
                Some(artifact) => outputs.artifacts.push(artifact),
                None if output.is_optional() => {}
                None => return Err(place("the node that should give it has not".into())),
            }
        }
        self.set_outputs(path, outputs)
    }

    /// Stores a node's outputs with what its template adds: `globalName`s, and constant values.
    pub(super) fn set_outputs(&mut self, path: &Path, mut outputs: Values) -> Result<(), String> {
        let declared = &self.program.template_of(&self.tree[path]).outputs;
        let vars = self.vars(path);
        let global = |name: Option<&str>| name.map(|name| vars.render(name)).transpose();
        for output in &declared.parameters {
            if let (None, Some(value)) = (outputs.parameter(&output.name), &output.value) {
                outputs.parameters.push(Parameter::new(&output.name, vars.render(value)?));
            }
            if let Some(given) = outputs.parameters.iter_mut().find(|given| given.name == output.name) {
                given.global_name = global(output.global_name.as_deref())?;
            }
        }
        for output in &declared.artifacts {
            if let Some(given) = outputs.artifacts.iter_mut().find(|given| given.name == output.name) {
                given.fields.extend(
                    global(output.text("globalName"))?.map(|name| ("globalName".into(), name.into())),
                );
            }
        }
        if outputs != self.tree[path].data.outputs {
            self.tree.update_data(path, |data| data.outputs = outputs);
        }
        Ok(())
    }

    /// Copies a node's `globalName` outputs to the root. Such nodes never leave the root shard.
    pub(super) fn export_globals(&mut self, path: &Path) {
        let outputs = &self.tree[path].data.outputs;
        let parameters: Vec<_> = (outputs.parameters.iter())
            .filter_map(|output| Some(Parameter::new(output.global_name.clone()?, output.value.clone()?)))
            .collect();
        let mut artifacts = outputs.artifacts.clone();
        artifacts.retain_mut(|artifact| match artifact.fields.remove("globalName") {
            Some(Value::String(name)) => {
                artifact.fields.remove("path");
                artifact.name = name;
                true
            }
            _ => false,
        });
        if self.tree.top().role != Role::Root || parameters.is_empty() && artifacts.is_empty() {
            return;
        }
        self.tree.update_data(&Path::root(), |root| {
            let globals = &mut root.outputs;
            globals.parameters.retain(|old| parameters.iter().all(|new| new.name != old.name));
            globals.parameters.extend(parameters);
            globals.artifacts.retain(|old| artifacts.iter().all(|new| new.name != old.name));
            globals.artifacts.extend(artifacts);
        });
        // The workflow's hooks may be waiting for them.
        self.wake(&Path::root());
    }

    /// Gathers the outputs of a loop's Succeeded items, in their order.
    pub(super) fn aggregate(&mut self, path: &Path, items: &[Node]) -> Result<(), String> {
        let (mut results, mut maps) = (Vec::new(), Vec::new());
        let mut by_name = BTreeMap::<&str, Vec<&str>>::new();
        for outputs in
            items.iter().filter(|item| item.phase == Phase::Succeeded).map(|item| &item.data.outputs)
        {
            // Argo fails on a result that is not JSON. A string loses nothing.
            results.extend(
                outputs
                    .result
                    .as_deref()
                    .map(|text| serde_json::from_str(text).unwrap_or_else(|_| json!(text))),
            );
            let values =
                outputs.parameters.iter().map(|p| (p.name.as_str(), p.value.as_deref().unwrap_or_default()));
            values.clone().for_each(|(name, value)| by_name.entry(name).or_default().push(value));
            maps.extend((!outputs.parameters.is_empty()).then(|| values.collect::<Value>()));
        }
        let outputs = Values {
            parameters: by_name
                .into_iter()
                .map(|(name, values)| Parameter::new(name, gather(&values)))
                .collect(),
            result: Some(gofmt::to_json(&results.into())),
            ..Values::default()
        };
        let all = gofmt::to_json(&maps.into());
        let size = all.len().max(outputs.result.as_ref().map_or(0, String::len));
        if size > MAX_AGGREGATE_BYTES {
            let (size, limit) = (size >> 20, MAX_AGGREGATE_BYTES >> 20);
            return Err(format!(
                "the items' outputs add up to {size} MiB, past the limit of {limit}: use artifacts"
            ));
        }
        self.tree.update_data(path, |data| {
            data.outputs = outputs;
            data.vars.insert(ALL_PARAMETERS.into(), all.into());
        });
        Ok(())
    }
}

/// A JSON list of the values: as they are if all are JSON objects or lists, and else as strings.
fn gather(values: &[&str]) -> String {
    let embedded =
        |text: &&str| serde_json::from_str(text).ok().filter(|v: &Value| v.is_object() || v.is_array());
    gofmt::to_json(&values.iter().map(embedded).collect::<Option<Value>>().unwrap_or_else(|| json!(values)))
}

fn output_value(output: &plan::Parameter, vars: &Vars) -> Result<String, String> {
    let field = |field| output.value_from.as_ref().and_then(|from| from[field].as_str());
    let value = match (field("expression"), field("parameter").or(output.value.as_deref())) {
        (Some(expression), _) => vars
            .render(expression)
            .and_then(|text| expr::eval_text(&text, vars).map_err(|error| error.to_string())),
        (None, Some(text)) => vars.render(text),
        (None, None) => Err("it has neither valueFrom.parameter nor valueFrom.expression".into()),
    };
    value.or_else(|cause| field("default").map_or(Err(cause), |default| vars.render(default)))
}
