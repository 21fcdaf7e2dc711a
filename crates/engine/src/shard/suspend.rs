//! Suspend nodes, which wait for their duration or for a user.

use tiphys_lang::plan::Body;
use tiphys_model::mail::Edit;
use tiphys_model::{Node, Parameter, Path, Phase, Stage, State, Time, Values, Wait};

use super::limits::Hold;
use super::vars::Vars;
use super::{Flow, Shard, Step};

/// An output that waits to be supplied. Without a default it takes that of the input of its name.
fn awaited(output: &Parameter, inputs: &Values, vars: &Vars) -> Result<Parameter, String> {
    let name = vars.render(&output.name)?;
    let mut value_from = output.value_from.clone().map(|from| vars.render_json(&name, from)).transpose()?;
    if let Some(from) = value_from.as_mut().and_then(|from| from.as_object_mut())
        && let Some(default) = inputs.parameter(&name).and_then(|input| input.default.clone())
    {
        from.entry("default").or_insert(default.into());
    }
    Ok(Parameter { name, value_from, ..Parameter::default() })
}

impl Shard {
    pub(super) fn step_suspend(&mut self, path: &Path, until: Option<Time>) -> Step {
        // Argo does not count it against the template's `parallelism`.
        self.release(path, Hold::Slot);
        let program = self.program.clone();
        let node = &self.tree[path];
        if let Some(halt) = node.halt {
            return self.conclude_halted(path, halt);
        }
        let template = program.template_of(node);
        if node.data.outputs.parameters.is_empty() && !template.outputs.parameters.is_empty() {
            let vars = self.vars(path).before_steps();
            let unsupplied = template.outputs.parameters.iter().filter(|output| output.value.is_none());
            let parameters = unsupplied.map(|output| awaited(output, &node.data.inputs, &vars));
            let parameters = parameters.collect::<Result<_, _>>()?;
            self.set_outputs(path, Values { parameters, ..Values::default() })?;
        }
        if let (None, Body::Suspend { duration }) = (until, &template.body)
            && let Some(duration) = self.vars(path).duration("suspend.duration", duration)?
        {
            self.tree
                .update(path, |node| node.state = State::Suspend { until: Some(node.started_at + duration) });
            return Ok(Flow::Moved);
        }
        if until.is_some_and(|until| self.has_come(path, until)) {
            self.resume(path, String::new());
            return Ok(Flow::Moved);
        }
        self.block(path, Wait::Suspended)
    }

    pub(super) fn on_edit(&mut self, edit: Edit) {
        let path = &edit.path;
        let waits = |node: &Node| node.stage == Stage::Body && matches!(node.state, State::Suspend { .. });
        if !self.tree.get(path).is_some_and(waits) {
            return;
        }
        if !edit.outputs.is_empty() {
            self.tree.update_data(path, |data| {
                for output in &mut data.outputs.parameters {
                    if let Some(value) = edit.outputs.get(&output.name) {
                        (output.value, output.value_from) = (Some(value.into()), None);
                    }
                }
            });
            self.export_globals(path);
        }
        let message = edit.message.unwrap_or_else(|| self.tree[path].message.clone());
        match edit.phase {
            Some(phase) if phase.is_failure() => self.conclude(path, phase, message),
            Some(phase) if phase.is_terminal() => self.resume(path, message),
            _ => self.set_message(path, &message),
        }
    }

    /// An output that nobody supplied takes its default, or the value of the input of the same name.
    fn resume(&mut self, path: &Path, message: String) {
        let (vars, data) = (self.vars(path).before_steps(), &self.tree[path].data);
        let fill = |output: &Parameter| {
            let default = output.value_from.as_ref().and_then(|from| from["default"].as_str());
            let input = || data.inputs.parameter(&output.name).and_then(|input| input.value.clone());
            let value = output
                .value
                .clone()
                .or(default.map(|text| vars.render_value(text, text)).transpose()?)
                .or_else(input);
            let missing =
                || format!("output parameter '{}' has not been set and has no default", output.name);
            Ok(Parameter { value: Some(value.ok_or_else(missing)?), value_from: None, ..output.clone() })
        };
        match data.outputs.parameters.iter().map(fill).collect::<Result<Vec<_>, String>>() {
            Ok(parameters) => {
                self.tree.update_data(path, |data| data.outputs.parameters = parameters);
                self.conclude(path, Phase::Succeeded, message);
            }
            Err(cause) => self.conclude(path, Phase::Error, cause),
        }
    }
}
