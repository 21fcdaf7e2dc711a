//! Shows a scope's flat names to an expression as the nested maps that Argo builds from them.

use std::collections::BTreeMap;

use jiff::tz::TimeZone;

use super::context::Context;
use super::value::{Fields, Value};
use super::{ExprError, Result};
use crate::gofmt::{excerpt, layout};
use crate::scope::{Lookup, Scope};

/// More keys than any flat name has.
pub(super) const MAX_KEYS: usize = 16;

/// What asking the scope for a namespace is taken to cost, even an empty one.
const LISTING_BYTES: usize = 4096;

/// What a path of keys leads to.
#[derive(Clone)]
pub(super) struct Resolved {
    pub value: Value,
    /// How many of the keys that took. The others reach into the value.
    pub keys: usize,
    /// False for the nil of a name that its namespace lacks.
    pub known: bool,
}

pub(super) fn resolve(cx: &mut Context<'_>, keys: &[&str]) -> Result<Resolved> {
    let found = |value, keys| Ok(Resolved { value, keys, known: true });
    let scope = cx.scope;
    let (stored, value) = match longest_stored(scope, keys) {
        Some((stored, value)) if stored == keys.len() && !is_group(keys) => {
            return found(cx.keep(value)?, stored);
        }
        Some((stored, value @ (Value::Map(_) | Value::List(_)))) => return found(cx.keep(value)?, stored),
        other => other.unwrap_or_default(),
    };
    for length in (stored.max(1)..=keys.len()).rev() {
        let prefix = keys[..length].join(".");
        let names = scope.names(&prefix);
        cx.spend(LISTING_BYTES + names.iter().map(String::len).sum::<usize>())?;
        if !names.is_empty() && length == keys.len() {
            return found(namespace(cx, &prefix, &names)?, length);
        }
        if !names.is_empty() || (length == stored && length < keys.len() && is_group(&keys[..length])) {
            return Ok(Resolved { value: Value::Nil, keys: length + 1, known: false });
        }
    }
    if stored == 0 {
        Err(ExprError::UnknownVariable(excerpt(&keys.join("."))))
    } else {
        found(cx.keep(value)?, stored)
    }
}

pub(crate) fn exists(scope: &dyn Scope, keys: &[&str]) -> bool {
    let inside = |(stored, value): (usize, Value)| {
        let field = |value: Value, key: &&str| {
            if let Value::Map(map) = value { map.field(key) } else { None }
        };
        keys[stored..].iter().try_fold(value, field).is_some()
    };
    let name = keys.join(".");
    scope.get(&name) != Lookup::Unknown
        || longest_stored(scope, keys).is_some_and(inside)
        || !scope.names(&name).is_empty()
}

/// Names like `inputs.parameters` are text in a simple tag, but maps in an expression if there are names
/// under them.
fn is_group(keys: &[&str]) -> bool {
    matches!(
        keys,
        [
            ..,
            "inputs" | "outputs" | "workflow" | "cronworkflow",
            "parameters" | "artifacts" | "labels" | "annotations"
        ] | ["item"]
            | ["workflow", "creationTimestamp"]
    )
}

/// The value of the longest prefix of `keys` that is a variable, and that prefix's length.
fn longest_stored(scope: &dyn Scope, keys: &[&str]) -> Option<(usize, Value)> {
    (1..=keys.len().min(MAX_KEYS))
        .rev()
        .find_map(|length| Some((length, stored(scope, &keys[..length].join("."))?)))
}

fn stored(scope: &dyn Scope, name: &str) -> Option<Value> {
    Some(match scope.get(name) {
        // The one variable that Argo hands over as a time.
        Lookup::Text(text) if name == "cronworkflow.lastScheduledTime" => {
            layout::parse(&text, layout::RFC3339, &TimeZone::UTC).into()
        }
        Lookup::Text(text) => (*text).into(),
        Lookup::Shared(text) => Value::Text(text.clone()),
        Lookup::Json(json) if name.contains(".artifacts.") => {
            Value::from_json(json, false).into_record("Artifact")
        }
        Lookup::Json(json) => Value::from_json(json, false),
        Lookup::Absent => Value::Nil,
        Lookup::Unknown => return None,
    })
}

fn namespace(cx: &mut Context<'_>, prefix: &str, names: &[String]) -> Result<Value> {
    let mut root = Branch::default();
    for name in names {
        if let (Some(path), Some(value)) = (name.get(prefix.len() + 1..), stored(cx.scope, name)) {
            let leaf = path
                .splitn(MAX_KEYS, '.')
                .fold(&mut root, |branch, key| branch.children.entry(key).or_default());
            leaf.value = cx.keep(value)?;
        }
    }
    Ok(root.into_value())
}

#[derive(Default)]
struct Branch<'n> {
    value: Value,
    children: BTreeMap<&'n str, Branch<'n>>,
}

impl Branch<'_> {
    /// Of `a` and `a.b`, the longer name wins.
    fn into_value(self) -> Value {
        if self.children.is_empty() {
            return self.value;
        }
        self.children
            .into_iter()
            .map(|(key, child)| (key.into(), child.into_value()))
            .collect::<Fields>()
            .into()
    }
}
