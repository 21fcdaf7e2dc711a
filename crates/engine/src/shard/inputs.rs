//! From a site's arguments to a template's inputs.

use tiphys_lang::plan::{Declared, Template};
use tiphys_lang::tags;
use tiphys_model::{Answer, ConfigMapKey, Parameter, Path, Query, Role, Text, ValueFrom, Values};

use super::context::{Context, Step, refusal};
use super::vars::{Absence, Vars};
use super::{artifacts, start};
use crate::Error;
use crate::error::{InField, Result};

/// Until the node's inputs all have their values. Some may have to come from ConfigMaps.
pub fn resolve(cx: &mut Context, path: &Path, template: &Template) -> Step {
    if cx.tree[path].data.inputs.is_empty() {
        bind(cx, path, &template.inputs)?;
    }
    while let Some(index) = cx.tree[path].data.inputs.parameters.iter().position(|p| p.value.is_none()) {
        read_config_map(cx, path, index)?;
    }
    if let Some(name) = &template.display_name {
        let name = cx.vars(path).before_steps().render(name)?;
        cx.tree.update_data(path, |data| data.display_name = Some(name));
    }
    Ok(())
}

/// For a node that is reopened. What came from a ConfigMap keeps its `old` value.
pub fn bind_again(cx: &mut Context, path: &Path, old: &Values) {
    let program = cx.program.clone();
    let bound = bind(cx, path, &program.template_of(&cx.tree[path]).inputs);
    cx.tree.update_data(path, |data| match bound {
        // Its pipeline will try again, and report the error.
        Err(_) => data.inputs = Values::default(),
        Ok(()) => {
            for input in data.inputs.parameters.iter_mut().filter(|input| input.value.is_none()) {
                let same = old.parameter(&input.name).filter(|old| old.value_from == input.value_from);
                input.value = same.and_then(|old| old.value.clone());
            }
        }
    });
    substitute_own_tags(cx, path);
}

/// An input takes its argument, else its own `value`, else its `default`.
fn bind(cx: &mut Context, path: &Path, declared: &Declared) -> Result<()> {
    let program = cx.program.clone();
    let node = &cx.tree[path];
    if declared.parameters.is_empty() && declared.artifacts.is_empty() {
        return Ok(());
    }
    let inputs = match cx.tree.parent(path) {
        Some(retry) if node.role == Role::Attempt => retry.data.inputs.clone(),
        _ => {
            let item = start::item_of(&cx.tree, node);
            let caller = cx.caller_vars(node).with_item(item.as_ref());
            from_arguments(declared, &program.site_of(node).arguments, &caller)?
        }
    };
    cx.agenda.spend(0, inputs.texts().filter(|text| !text.is_stored()).map(Text::size).sum());
    cx.tree.update_data(path, |data| data.inputs = inputs);
    substitute_own_tags(cx, path);
    Ok(())
}

fn read_config_map(cx: &mut Context, path: &Path, index: usize) -> Step {
    let input = cx.tree[path].data.inputs.parameters[index].clone();
    let ConfigMapKey { name, key, .. } = input.config_map_key().cloned().unwrap_or_default();
    let query =
        Query::Parameter { namespace: cx.program.namespace().into(), name: name.clone(), key: key.clone() };
    let missing = || Error::NotFound(format!("ConfigMap '{name}' does not exist or has no key '{key}'"));
    let value = match cx.wait_for_answer(path, || query)? {
        Answer::Parameter(value) => value.or(input.fallback().map(str::to_owned)).ok_or_else(missing),
        other => Err(refusal(other)),
    };
    let place = format!("inputs.parameters.{}", input.name);
    let value = value.in_field(place)?;
    cx.tree.update_data(path, |data| data.inputs.parameters[index].value = Some(value.into()));
    substitute_own_tags(cx, path);
    Ok(())
}

fn from_arguments(declared: &Declared, arguments: &Declared, caller: &Vars) -> Result<Values> {
    let is_for = |argument: &str, input: &str| {
        argument == input
            || argument.contains("{{") && caller.render(argument).is_ok_and(|name| name == input)
    };
    let mut inputs = Values::default();
    for input in &declared.parameters {
        let argument = arguments.parameters.iter().find(|argument| is_for(&argument.name, &input.name));
        let given = argument.map(|argument| argument_value(argument, input, caller)).transpose()?.flatten();
        let missing = || Error::NotSupplied(format!("inputs.parameters.{}", input.name));
        let (value, value_from) = given.or_else(|| own_value(input)).ok_or_else(missing)?;
        inputs.parameters.push(Parameter { value, value_from, ..input.clone() });
    }
    for input in &declared.artifacts {
        let argument = arguments.artifacts.iter().find(|argument| is_for(&argument.name, &input.name));
        inputs.artifacts.push(artifacts::bind(input, argument, caller)?);
    }
    Ok(inputs)
}

/// A `value`, or the `valueFrom` that names its ConfigMap.
type Source = (Option<Text>, Option<Box<ValueFrom>>);

fn from_config_map(parameter: &Parameter) -> Option<Box<ValueFrom>> {
    parameter.value_from.clone().filter(|from| from.config_map_key_ref.is_some())
}

/// `None` if the argument leaves the input to its own value.
fn argument_value(argument: &Parameter, input: &Parameter, caller: &Vars) -> Result<Option<Source>> {
    let place = format!("arguments.parameters.{}", input.name);
    if let Some(value) = argument.value.as_deref().or(argument.default.as_deref()) {
        let absence = tags::sole_tag(value).and_then(|tag| caller.absence(tag));
        if absence.is_some_and(|absence| absence != Absence::NoItems) && own_value(input).is_some() {
            return Ok(None);
        }
        // Only a workflow's parameter has both: its ConfigMap was read when the run was admitted.
        let is_global = tags::sole_tag(value).is_some_and(|tag| tag.starts_with("workflow.parameters."));
        let from = if is_global { from_config_map(argument) } else { None };
        return Ok(Some((Some(caller.render_value(&place, value).in_field(&place)?), from)));
    }
    let from = from_config_map(argument).map(|from| caller.render_record(&place, &from));
    Ok(from.transpose().in_field(&place)?.map(|from| (None, Some(from))))
}

fn own_value(input: &Parameter) -> Option<Source> {
    match from_config_map(input) {
        Some(from) => Some((None, Some(from))),
        None => Some((
            Some(input.value.clone().or_else(|| input.default.as_ref().map(Text::from))?),
            input.value_from.clone(),
        )),
    }
}

/// Inputs are part of their template's text, so they may read the workflow, `pod.name`, `retries` and
/// each other, even through an argument. What cannot be worked out stays as written: it may be data
/// that only looks like a tag, or nothing may need it.
fn substitute_own_tags(cx: &mut Context, path: &Path) {
    for index in reading_order(&cx.tree[path].data.inputs.parameters) {
        let old = &cx.tree[path].data.inputs.parameters[index];
        let new =
            cx.vars(path).before_steps().render_record(&format!("inputs.parameters.{}", old.name), old).ok();
        if let Some(mut new) = new.filter(|new| new != old) {
            // Or a random default would be drawn twice.
            if old.value.is_some() && old.value.as_deref() == old.default.as_deref() {
                new.default = new.value.as_deref().map(str::to_owned);
            }
            cx.tree.update_data(path, |data| data.inputs.parameters[index] = new);
        }
    }
    if cx.tree[path].data.inputs.parameters.iter().any(|input| input.value.is_none()) {
        return;
    }
    for index in 0..cx.tree[path].data.inputs.artifacts.len() {
        let old = &cx.tree[path].data.inputs.artifacts[index];
        let new =
            cx.vars(path).before_steps().render_record(&format!("inputs.artifacts.{}", old.name), old).ok();
        if let Some(new) = new.filter(|new| new != old) {
            cx.tree.update_data(path, |data| data.inputs.artifacts[index] = new);
        }
    }
}

/// The indices of the inputs that hold tags, each after those that it reads. Left out are those that
/// read an input whose ConfigMap has not been read yet.
fn reading_order(inputs: &[Parameter]) -> Vec<usize> {
    let reads = |input: &Parameter| {
        let from = input.config_map_key().into_iter().flat_map(|from| [&*from.name, &*from.key]);
        let value = input.value.as_ref().filter(|value| value.has_tags()).map(Text::as_str);
        let plain = [value, input.default.as_deref(), input.description.as_deref()].into_iter().flatten();
        let texts: Vec<_> = plain.chain(from).filter(|text| text.contains("{{")).collect();
        let references = texts.iter().flat_map(|text| tags::references(text).unwrap_or_default());
        let index = |name: &str| inputs.iter().position(|input| input.name == name);
        let read =
            references.filter_map(|reference| index(reference.name.strip_prefix("inputs.parameters.")?));
        (!texts.is_empty()).then(|| read.collect::<Vec<_>>())
    };
    let mut pending: Vec<_> = inputs.iter().map(reads).collect();
    let mut waits: Vec<_> = inputs.iter().map(|input| input.value.is_none()).collect();
    let mut order = Vec::new();
    for first in 0..inputs.len() {
        let mut stack = Vec::from_iter(pending[first].take().map(|reads| (first, reads, 0)));
        while let Some((index, reads, visited)) = stack.last_mut() {
            if let Some(&next) = reads.get(*visited) {
                *visited += 1;
                stack.extend(pending[next].take().map(|reads| (next, reads, 0)));
                continue;
            }
            let is_early = reads.iter().any(|read| read != index && waits[*read]);
            waits[*index] |= is_early;
            order.extend((!is_early).then_some(*index));
            stack.pop();
        }
    }
    order
}
