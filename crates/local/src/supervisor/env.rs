//! A container's variables, by Kubernetes' rules.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;
use tiphys_cluster::Kind;

use super::Pod;
use crate::{list, text};

pub type Data = BTreeMap<String, Vec<u8>>;

pub fn of_container(pod: &Pod, spec: &Value) -> Result<BTreeMap<String, String>, String> {
    let lossy = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let mut env = BTreeMap::new();
    for source in list(&spec["envFrom"]) {
        for (kind, field) in [(Kind::ConfigMap, "configMapRef"), (Kind::Secret, "secretRef")] {
            let Some(reference) = source.get(field) else { continue };
            let data = referenced(pod, kind, text(&reference["name"]), reference)?;
            let prefix = text(&source["prefix"]);
            env.extend(data.iter().map(|(key, value)| (format!("{prefix}{key}"), lossy(value))));
        }
    }
    for variable in list(&spec["env"]) {
        let from = &variable["valueFrom"];
        let value = if let Some(reference) = from.get("configMapKeyRef") {
            key(pod, Kind::ConfigMap, reference)?.as_deref().map(lossy)
        } else if let Some(reference) = from.get("secretKeyRef") {
            key(pod, Kind::Secret, reference)?.as_deref().map(lossy)
        } else if let Some(reference) = from.get("fieldRef") {
            Some(field(&pod.object, text(&reference["fieldPath"])))
        } else if from.get("resourceFieldRef").is_some() {
            return Err(format!("variable {}: a local pod has no resources to refer to", variable["name"]));
        } else {
            Some(expand(text(&variable["value"]), &env))
        };
        env.extend(value.map(|value| (text(&variable["name"]).to_owned(), value)));
    }
    Ok(env)
}

/// The data of the object that `reference` names. An optional one that is missing has none.
pub fn referenced(pod: &Pod, kind: Kind, name: &str, reference: &Value) -> Result<Data, String> {
    let data = pod.data(kind, name)?.or_else(|| (reference["optional"] == true).then(Data::new));
    data.ok_or_else(|| format!("{kind} {name:?} not found: give its file to `tiphys run` too"))
}

fn key(pod: &Pod, kind: Kind, reference: &Value) -> Result<Option<Vec<u8>>, String> {
    let (name, key) = (text(&reference["name"]), text(&reference["key"]));
    match referenced(pod, kind, name, reference)?.remove(key) {
        None if reference["optional"] != true => Err(format!("{kind} {name:?} has no key {key:?}")),
        value => Ok(value),
    }
}

pub fn data(kind: Kind, object: &Value) -> Result<Data, String> {
    let (encoded, plain) = if kind == Kind::Secret { ("data", "stringData") } else { ("binaryData", "data") };
    let entries = |field| object[field].as_object().into_iter().flatten();
    let mut data = Data::new();
    for (key, value) in entries(encoded) {
        let invalid = |_| format!("{kind} {}: {encoded}.{key} is not base64", object["metadata"]["name"]);
        data.insert(key.clone(), BASE64_STANDARD.decode(text(value)).map_err(invalid)?);
    }
    data.extend(entries(plain).map(|(key, value)| (key.clone(), text(value).into())));
    Ok(data)
}

/// The downward API, as in `metadata.name` and `metadata.labels['app']`.
pub fn field(pod: &Value, path: &str) -> String {
    let subscript = path.strip_suffix("']").and_then(|path| path.split_once("['"));
    let (path, key) = subscript.map_or((path, None), |(path, key)| (path, Some(key)));
    match path.split('.').chain(key).fold(pod, |value, key| &value[key]) {
        Value::Object(all) => all.iter().map(|(key, value)| format!("{key}={value}\n")).collect(),
        value => text(value).into(),
    }
}

/// `$(NAME)` becomes the variable's value if there is one, and `$$` becomes `$`.
pub fn expand(input: &str, env: &BTreeMap<String, String>) -> String {
    let (mut output, mut rest) = (String::with_capacity(input.len()), input);
    while let Some((before, after)) = rest.split_once('$') {
        output.push_str(before);
        if let Some((name, following)) = after.strip_prefix('(').and_then(|inner| inner.split_once(')')) {
            match env.get(name) {
                Some(value) => output.push_str(value),
                None => output.extend(["$(", name, ")"]),
            }
            rest = following;
        } else {
            output.push('$');
            rest = after.strip_prefix('$').unwrap_or(after);
        }
    }
    output + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_expand_as_in_kubernetes() {
        let env = BTreeMap::from([("A".to_owned(), "$(A)!".to_owned())]);
        for (input, expected) in [
            ("x$(A)y", "x$(A)!y"),
            ("$$(A)", "$(A)"),
            ("$$$(A)", "$$(A)!"),
            ("$(date) $A ${A} $", "$(date) $A ${A} $"),
            ("$(A", "$(A"),
        ] {
            assert_eq!(expand(input, &env), expected, "{input}");
        }
    }
}
