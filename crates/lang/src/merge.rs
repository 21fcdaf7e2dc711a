//! Kubernetes' strategic merge patch, over JSON, for pod specs and for Argo's own objects.
//!
//! Kubernetes finds a list's merge key in its Go types. Here the field's name decides, which comes to
//! the same for these objects but for the few cases in [`Dialect::merge_key`].

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use crate::field::list;

/// Applies `patch` to a pod, a pod's spec or any part of one. `base` is unchanged if the patch is bad.
pub fn strategic(base: &mut Value, patch: &Value) -> Result<(), String> {
    Dialect::Pod.apply(base, patch)
}

/// Lays a workflow's spec or a template over its defaults.
pub(crate) fn over_defaults(defaults: &mut Value, written: &Value) -> Result<(), String> {
    Dialect::Argo.apply(defaults, written)
}

#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    Pod,
    Argo,
}

impl Dialect {
    /// The field that identifies the items of a list that is merged. Other lists are replaced.
    fn merge_key(self, list: &str) -> Option<&'static str> {
        Some(match (self, list) {
            (Self::Pod, "containers" | "schedulingGates" | "resourceClaims") => "name",
            (_, "initContainers" | "ephemeralContainers" | "env" | "volumes" | "imagePullSecrets") => "name",
            (_, "volumeMounts") => "mountPath",
            (_, "volumeDevices") => "devicePath",
            (_, "ports") => "containerPort",
            (_, "hostAliases") => "ip",
            (_, "topologySpreadConstraints") => "topologyKey",
            (_, "ownerReferences") => "uid",
            (Self::Argo, "templates" | "sidecars" | "parameters" | "artifacts" | "tasks") => "name",
            (Self::Argo, "tolerations") => "key",
            _ => return None,
        })
    }

    fn apply(self, base: &mut Value, patch: &Value) -> Result<(), String> {
        match patch {
            Value::Null => {}
            Value::Object(patch) => *base = self.map(base.clone(), patch)?,
            _ => return Err("a patch must be a map of fields".to_owned()),
        }
        Ok(())
    }

    fn map(self, base: Value, patch: &Map<String, Value>) -> Result<Value, String> {
        let mut merged = if let Value::Object(base) = base { base } else { Map::new() };
        match directive(patch.get("$patch"))? {
            Directive::Merge => {}
            Directive::Replace => merged.clear(),
            Directive::Delete => return Ok(Map::new().into()),
        }
        if let Some(retained) = patch.get("$retainKeys") {
            merged.retain(|key, _| list(retained).iter().any(|retained| retained == key));
        }
        for (key, value) in patch {
            if let Some(name) = key.strip_prefix("$deleteFromPrimitiveList/") {
                if let Some(Value::Array(items)) = merged.get_mut(name) {
                    items.retain(|item| !list(value).contains(item));
                }
            } else if key != "$patch" && key != "$retainKeys" && !key.starts_with("$setElementOrder/") {
                let old = merged.remove(key).unwrap_or_default();
                let new = match (value, self.merge_key(key)) {
                    (Value::Null, _) => continue,
                    (Value::Object(patch), _) => self.map(old, patch),
                    (Value::Array(patch), Some(merge_key)) => self.list(old, patch, merge_key),
                    (Value::Array(patch), None) if key == "finalizers" => Ok(union(patch, list(&old))),
                    _ => Ok(value.clone()),
                };
                merged.insert(key.clone(), new.map_err(|cause| format!("{key}: {cause}"))?);
            }
        }
        for (key, order) in patch {
            if let Some(name) = key.strip_prefix("$setElementOrder/")
                && let (Some(Value::Array(items)), Some(key)) = (merged.get_mut(name), self.merge_key(name))
            {
                let places = places(list(order), key);
                items.sort_by_cached_key(|item| {
                    places.get(&item[key].to_string()).copied().unwrap_or(usize::MAX)
                });
            }
        }
        Ok(merged.into())
    }

    fn list(self, base: Value, patch: &[Value], key: &str) -> Result<Value, String> {
        let base = if let Value::Array(base) = base { base } else { Vec::new() };
        let replaced = patch.iter().any(|item| item["$patch"] == "replace");
        let base = if replaced { Vec::new() } else { base };
        let places = places(&base, key);
        let mut base: Vec<Option<Value>> = base.into_iter().map(Some).collect();
        let mut patched: Vec<(Option<usize>, Value)> = Vec::new();
        let mut seen: HashMap<String, usize> = HashMap::new();
        for item in patch {
            let fields = item.as_object().ok_or("each item must be a map")?;
            let directive = directive(fields.get("$patch"))?;
            if directive == Directive::Replace {
                continue;
            }
            // A list that merges with nothing is taken as written: a toleration need have no key.
            if base.is_empty() && directive == Directive::Merge {
                patched.push((None, self.map(Value::Null, fields)?));
                continue;
            }
            if item[key].is_null() && self == Self::Pod {
                return Err(format!("an item has no {key:?}, which says what it patches"));
            }
            let id = item[key].to_string();
            let place = places.get(&id).copied();
            let old = place.and_then(|place| base[place].take());
            match (directive, seen.get(&id)) {
                (Directive::Delete, _) => {}
                (_, Some(&earlier)) if self == Self::Pod => {
                    patched[earlier].1 = self.map(patched[earlier].1.take(), fields)?;
                }
                _ => {
                    seen.insert(id, patched.len());
                    patched.push((place, self.map(old.unwrap_or_default(), fields)?));
                }
            }
        }
        Ok(interleave(base, patched).into())
    }
}

/// Kubernetes' order: the patch's items keep theirs, and an untouched item goes ahead of a patched one
/// only if it did so before. So a new `env` entry comes first, which matters to `$(VAR)`.
fn interleave(base: Vec<Option<Value>>, patched: Vec<(Option<usize>, Value)>) -> Vec<Value> {
    let mut untouched = base.into_iter().enumerate().filter_map(|(at, item)| Some((at, item?))).peekable();
    let mut merged = Vec::new();
    for (place, item) in patched {
        while let Some((_, earlier)) = untouched.next_if(|(at, _)| place.is_some_and(|place| *at < place)) {
            merged.push(earlier);
        }
        merged.push(item);
    }
    merged.extend(untouched.map(|(_, item)| item));
    merged
}

/// Where each value of the merge key first stands.
fn places(items: &[Value], key: &str) -> HashMap<String, usize> {
    items.iter().enumerate().rev().map(|(place, item)| (item[key].to_string(), place)).collect()
}

fn union(patch: &[Value], base: &[Value]) -> Value {
    let mut seen = HashSet::new();
    patch.iter().chain(base).filter(|item| seen.insert(item.to_string())).cloned().collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Directive {
    Merge,
    Replace,
    Delete,
}

fn directive(written: Option<&Value>) -> Result<Directive, String> {
    match written.map(Value::as_str) {
        None | Some(Some("merge")) => Ok(Directive::Merge),
        Some(Some("replace")) => Ok(Directive::Replace),
        Some(Some("delete")) => Ok(Directive::Delete),
        Some(_) => Err("$patch must be merge, replace or delete".to_owned()),
    }
}
