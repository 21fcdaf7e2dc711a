//! From a site's arguments to a template's inputs.

use serde_json::{Map, Value};
use tiphys_lang::expr::Expr;
use tiphys_lang::plan::{self, Declared, Template};
use tiphys_lang::tags::{self, Unresolved};
use tiphys_lang::{Lookup, Scope};
use tiphys_model::{Answer, Artifact, Parameter, Path, Query, Role, Values};

use super::vars::Vars;
use super::{Shard, refusal};

impl Shard {
    /// Whether the node's inputs all have their values. Some may have to come from ConfigMaps.
    pub(super) fn resolve_inputs(&mut self, path: &Path, template: &Template) -> Result<bool, String> {
        if self.tree[path].data.inputs.is_empty() {
            self.bind(path, &template.inputs)?;
        }
        while let Some(index) = self.tree[path].data.inputs.parameters.iter().position(|p| p.value.is_none())
        {
            if !self.read_config_map(path, index)? {
                return Ok(false);
            }
        }
        if let Some(name) = &template.display_name {
            let name = self.vars(path).render(name)?;
            self.tree.update_data(path, |data| data.display_name = Some(name));
        }
        Ok(true)
    }

    /// For a node that is reopened. What came from a ConfigMap keeps its `old` value.
    pub(super) fn bind_again(&mut self, path: &Path, old: &Values) {
        let program = self.program.clone();
        let bound = self.bind(path, &program.template_of(&self.tree[path]).inputs);
        self.tree.update_data(path, |data| match bound {
            // Its pipeline will try again, and report the error.
            Err(_) => data.inputs = Values::default(),
            Ok(()) => {
                for input in data.inputs.parameters.iter_mut().filter(|input| input.value.is_none()) {
                    let same = old.parameter(&input.name).filter(|old| old.value_from == input.value_from);
                    input.value = same.and_then(|old| old.value.clone());
                }
            }
        });
    }

    /// An input takes its argument, else its own `value`, else its `default`.
    fn bind(&mut self, path: &Path, declared: &Declared) -> Result<(), String> {
        let program = self.program.clone();
        let node = &self.tree[path];
        if declared.parameters.is_empty() && declared.artifacts.is_empty() {
            return Ok(());
        }
        if let Some(retry) = path.parent().filter(|_| node.role == Role::Attempt) {
            let inputs = self.tree[&retry].data.inputs.clone();
            self.tree.update_data(path, |data| data.inputs = inputs);
            return Ok(());
        }
        let arguments = &program.site_of(node).arguments;
        let item = self.item_of(node);
        let caller = self.caller_vars(node).with_item(item.as_ref());
        let mut inputs = Values::default();
        // The template's own text is rendered afterwards, since it may refer to the other inputs.
        let (mut own_parameters, mut own_artifacts) = (Vec::new(), Vec::new());
        for (index, input) in declared.parameters.iter().enumerate() {
            let argument = arguments.parameters.iter().find(|argument| argument.name == input.name);
            let given =
                argument.map(|argument| argument_value(argument, input, &caller)).transpose()?.flatten();
            if given.is_none() {
                own_parameters.push(index);
            }
            inputs.parameters.push(given.map_or_else(|| own_value(input), Ok)?);
        }
        for (index, input) in declared.artifacts.iter().enumerate() {
            let argument = arguments.artifacts.iter().find(|argument| argument.name == input.name);
            inputs.artifacts.push(bind_artifact(input, argument, &caller)?);
            own_artifacts.push((index, argument.is_none()));
        }
        self.tree.update_data(path, |data| data.inputs = inputs);

        for index in own_parameters {
            let (vars, mut input) = (self.vars(path), self.tree[path].data.inputs.parameters[index].clone());
            input.value = input.value.map(|value| vars.render(&value)).transpose()?;
            input.value_from = input.value_from.map(|from| rendered(from, &vars)).transpose()?;
            self.tree.update_data(path, |data| data.inputs.parameters[index] = input);
        }
        for (index, wholly) in own_artifacts {
            let (vars, mut input) = (self.vars(path), self.tree[path].data.inputs.artifacts[index].clone());
            for (_, value) in input.fields.iter_mut().filter(|(field, _)| wholly || *field == "path") {
                *value = rendered(value.take(), &vars)?;
            }
            self.tree.update_data(path, |data| data.inputs.artifacts[index] = input);
        }
        Ok(())
    }

    fn read_config_map(&mut self, path: &Path, index: usize) -> Result<bool, String> {
        let input = self.tree[path].data.inputs.parameters[index].clone();
        let from = input.value_from.unwrap_or_default();
        let field = |field| from["configMapKeyRef"][field].as_str().unwrap_or_default().to_owned();
        let (namespace, name, key) = (self.program.namespace().to_owned(), field("name"), field("key"));
        let place = format!("inputs.parameters.{}", input.name);
        let value = match self.ask(path, || Query::Parameter { namespace, name, key }) {
            None => return Ok(false),
            Some(Answer::Parameter(value)) => value.or_else(|| from["default"].as_str().map(str::to_owned)),
            Some(other) => return Err(format!("{place}: {}", refusal(other))),
        };
        let missing = || {
            format!("{place}: ConfigMap '{}' does not exist or has no key '{}'", field("name"), field("key"))
        };
        let value = value.ok_or_else(missing)?;
        self.tree.update_data(path, |data| data.inputs.parameters[index].value = Some(value));
        Ok(true)
    }
}

pub(super) fn rendered(mut value: Value, vars: &Vars) -> Result<Value, String> {
    tags::render_json(&mut value, vars, Unresolved::Fail).map_err(|error| error.to_string())?;
    Ok(value)
}

fn from_config_map(parameter: &plan::Parameter) -> Option<&Value> {
    parameter.value_from.as_ref().filter(|from| from["configMapKeyRef"].is_object())
}

/// `None` if the argument leaves the input to its own value.
fn argument_value(
    argument: &plan::Parameter,
    input: &plan::Parameter,
    caller: &Vars,
) -> Result<Option<Parameter>, String> {
    let name = input.name.clone();
    if let Some(value) = argument.value.as_ref().or(argument.default.as_ref()) {
        let is_absent = tags::sole_tag(value).is_some_and(|tag| caller.get(tag) == Lookup::Absent);
        if is_absent && own_value(input).is_ok() {
            return Ok(None);
        }
        let value = caller.render(value).map_err(|cause| format!("arguments.parameters.{name}: {cause}"))?;
        return Ok(Some(Parameter::new(name, value)));
    }
    let from = from_config_map(argument).map(|from| rendered(from.clone(), caller)).transpose()?;
    Ok(from.map(|from| Parameter { name, value_from: Some(from), ..Parameter::default() }))
}

fn own_value(input: &plan::Parameter) -> Result<Parameter, String> {
    let name = input.name.clone();
    match (&input.value, from_config_map(input), &input.default) {
        (Some(value), ..) | (None, None, Some(value)) => Ok(Parameter::new(name, value)),
        (None, Some(from), _) => {
            Ok(Parameter { name, value_from: Some(from.clone()), ..Parameter::default() })
        }
        (None, None, None) => Err(format!("inputs.parameters.{name} was not supplied")),
    }
}

/// The argument says where the artifact is, and the input where it goes.
fn bind_artifact(input: &Artifact, argument: Option<&Artifact>, caller: &Vars) -> Result<Artifact, String> {
    let place = |cause| format!("inputs.artifacts.{}: {cause}", input.name);
    let source =
        argument.map(|argument| resolve_artifact(argument, caller)).transpose().map_err(place)?.flatten();
    let Some(Artifact { mut fields, .. }) = source else {
        let optional = input.is_optional() || argument.is_some_and(Artifact::is_optional);
        if !optional && !input.has_location() {
            return Err(format!("inputs.artifacts.{} was not supplied", input.name));
        }
        let mut input = input.clone();
        input.fields.extend(optional.then(|| ("optional".to_owned(), true.into())));
        return Ok(input);
    };
    for field in ["path", "mode", "recurseMode"] {
        fields.remove(field);
        fields.extend(input.fields.get_key_value(field).map(|(field, value)| (field.clone(), value.clone())));
    }
    if input.is_optional() || argument.is_some_and(Artifact::is_optional) {
        fields.insert("optional".into(), true.into());
    }
    Ok(Artifact { name: input.name.clone(), fields })
}

/// The artifact that an argument or a template's output names. `None` if its node never made it.
pub(super) fn resolve_artifact(artifact: &Artifact, vars: &Vars) -> Result<Option<Artifact>, String> {
    let found = if let Some(from) = artifact.text("from") {
        let inner = from.trim().strip_prefix("{{").and_then(|from| from.strip_suffix("}}")).unwrap_or(from);
        match vars.get(vars.render(inner)?.trim()) {
            Lookup::Json(found) => found,
            Lookup::Absent => Value::Null,
            Lookup::Unknown if artifact.is_optional() => Value::Null,
            Lookup::Unknown | Lookup::Text(_) => return Err(format!("{from} is not an artifact")),
        }
    } else if let Some(expression) = artifact.text("fromExpression") {
        Expr::parse(expression)
            .and_then(|expr| expr.eval(vars))
            .map_err(|error| format!("fromExpression: {error}"))?
    } else {
        let literal = rendered(serde_json::json!(artifact), vars)?;
        return Ok(serde_json::from_value(literal).ok().filter(Artifact::has_location));
    };
    let found: Option<Artifact> =
        serde_json::from_value(found).map_err(|_| "its source is not an artifact")?;
    let Some(mut found) = found else { return Ok(None) };
    found.name.clone_from(&artifact.name);
    found.fields.remove("globalName");
    if let Some(sub_path) = artifact.text("subPath") {
        append_to_key(&mut found.fields, &vars.render(sub_path)?)?;
    }
    Ok(Some(found))
}

fn append_to_key(fields: &mut Map<String, Value>, sub_path: &str) -> Result<(), String> {
    for (location, key) in [("s3", "key"), ("gcs", "key"), ("azure", "blob"), ("http", "url")] {
        if let Some(Value::String(key)) = fields.get_mut(location).and_then(|location| location.get_mut(key))
        {
            *key = format!("{}/{}", key.trim_end_matches('/'), sub_path.trim_start_matches('/'));
            return Ok(());
        }
    }
    Err("subPath needs an artifact that has a key".into())
}
