//! Suspend nodes, which wait for their duration or for a user.

use tiphys_lang::plan::Body;
use tiphys_model::mail::Edit;
use tiphys_model::{Node, Parameter, Path, Phase, Stage, State, Time, Values, Wait};

use crate::Error;
use crate::error::Result;
use crate::shard::context::{Context, Step};
use crate::shard::parts::limits::Hold;
use crate::shard::vars::Vars;
use crate::shard::{end, outputs};

/// An output that waits to be supplied. Without a default it takes that of the input of its name.
fn awaited(output: &Parameter, inputs: &Values, vars: &Vars) -> Result<Parameter> {
    let name = vars.render(&output.name)?;
    let mut value_from =
        output.value_from.as_ref().map(|from| vars.render_record(&name, from)).transpose()?;
    if let Some(from) = &mut value_from
        && from.default.is_none()
    {
        from.default = inputs.parameter(&name).and_then(|input| input.default.clone());
    }
    Ok(Parameter { name, value_from, ..Parameter::default() })
}

pub fn step(cx: &mut Context, path: &Path, until: Option<Time>) -> Step {
    // Argo does not count it against the template's `parallelism`.
    cx.release(path, Hold::Template);
    let program = cx.program.clone();
    let node = &cx.tree[path];
    if let Some(halt) = node.halt {
        end::conclude_halted(cx, path, halt);
        return Ok(());
    }
    let template = program.template_of(node);
    if node.data.outputs.parameters.is_empty() && !template.outputs.parameters.is_empty() {
        let vars = cx.vars(path).before_steps();
        let unsupplied = template.outputs.parameters.iter().filter(|output| output.value.is_none());
        let parameters = unsupplied.map(|output| awaited(output, &node.data.inputs, &vars));
        let parameters = parameters.collect::<Result<_>>()?;
        outputs::set(cx, path, Values { parameters, ..Values::default() })?;
    }
    if let (None, Body::Suspend { duration }) = (until, &template.body)
        && let Some(duration) = cx.vars(path).duration("suspend.duration", duration)?
    {
        cx.tree.update(path, |node| node.state = State::Suspend { until: Some(node.started_at + duration) });
        return Ok(());
    }
    match until {
        Some(until) if until <= cx.now => {
            resume(cx, path, String::new());
            return Ok(());
        }
        Some(until) => cx.agenda.wake_at(path, until),
        None => {}
    }
    Err(cx.block(path, Wait::Suspended))
}

pub fn handle_edit(cx: &mut Context, edit: Edit) {
    let path = &edit.path;
    let waits = |node: &Node| node.stage == Stage::Body && matches!(node.state, State::Suspend { .. });
    if !cx.tree.get(path).is_some_and(waits) {
        return;
    }
    if !edit.outputs.is_empty() {
        cx.tree.update_data(path, |data| {
            for output in &mut data.outputs.parameters {
                if let Some(value) = edit.outputs.get(&output.name) {
                    (output.value, output.value_from) = (Some(value.into()), None);
                }
            }
        });
        outputs::export_globals(cx, path);
    }
    let message = edit.message.unwrap_or_else(|| cx.tree[path].message.clone());
    match edit.phase {
        Some(phase) if phase.is_failure() => end::conclude(cx, path, phase, message),
        Some(phase) if phase.is_terminal() => resume(cx, path, message),
        _ => cx.set_message(path, &message),
    }
}

/// An output that nobody supplied takes its default, or the value of the input of the same name.
fn resume(cx: &mut Context, path: &Path, message: String) {
    let (vars, data) = (cx.vars(path).before_steps(), &cx.tree[path].data);
    let fill = |output: &Parameter| {
        let default = output.fallback();
        let input = || data.inputs.parameter(&output.name).and_then(|input| input.value.clone());
        let value = output
            .value
            .clone()
            .or(default.map(|text| vars.render_value(text, text)).transpose()?)
            .or_else(input);
        let missing = || {
            Error::NotFound(format!("output parameter '{}' has not been set and has no default", output.name))
        };
        Ok(Parameter { value: Some(value.ok_or_else(missing)?), value_from: None, ..output.clone() })
    };
    match data.outputs.parameters.iter().map(fill).collect::<Result<Vec<_>>>() {
        Ok(parameters) => {
            cx.tree.update_data(path, |data| data.outputs.parameters = parameters);
            end::conclude(cx, path, Phase::Succeeded, message);
        }
        Err(error) => end::conclude(cx, path, Phase::Error, error.to_string()),
    }
}
