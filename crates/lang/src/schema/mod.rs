//! Checks an object against the table of all fields, and brings it into one form.
//!
//! Afterwards there are no nulls, no empty strings or lists where they mean "not set", no singular
//! `mutex`, `semaphore` or `schedule`, no unknown fields, no names in another case of letters, and
//! parameter values are text.

mod kubernetes;
mod refused;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use self::table::{RECORDS, Record, Type};
use crate::diagnostic::{Diagnostic, quoted, suggestion};
use crate::field::{Field, scalar};
use crate::gofmt::float_plain;

pub(crate) use refused::refusal;

/// Older manifests write the first of each pair.
const SINGULARS: [(&str, &str); 3] =
    [("mutex", "mutexes"), ("semaphore", "semaphores"), ("schedule", "schedules")];

/// A cleaned copy of `value`, which should be a `record` of `fields.txt`. What is reported is left out.
pub(crate) fn clean(value: &Value, record: &'static str, field: &Field, out: &mut Vec<Diagnostic>) -> Value {
    typed(value, &Type::Record(record), field, out).unwrap_or_else(|| Map::new().into())
}

/// As much of a field's type as says what Go holds when it is not set.
pub(crate) enum Shape {
    Text,
    Bool,
    Record(&'static str),
    Other,
}

/// The field of `record` that Go calls `name`, such as `SubPath`.
pub(crate) fn go_field(record: &str, name: &str) -> Option<(&'static str, Shape)> {
    let (name, member) = RECORDS[record].iter().find(|(known, _)| known.eq_ignore_ascii_case(name))?;
    let shape = match member.expected {
        Type::Text | Type::Value => Shape::Text,
        Type::Bool => Shape::Bool,
        Type::Record(inner) => Shape::Record(inner),
        _ => Shape::Other,
    };
    Some((name, shape))
}

fn typed(value: &Value, expected: &Type, field: &Field, out: &mut Vec<Diagnostic>) -> Option<Value> {
    let whole = value.is_i64();
    match (expected, value) {
        (Type::Any, _)
        | (Type::Text | Type::Mixed | Type::Quantity, Value::String(_))
        | (Type::Number | Type::Quantity, Value::Number(_))
        | (Type::Bool, Value::Bool(_))
        | (Type::Opaque, Value::Object(_)) => Some(value.clone()),
        (Type::Int | Type::Mixed, _) if whole => Some(value.clone()),
        (Type::Kubernetes(name), Value::Object(_)) => Some(kubernetes::clean(value, name, field, out)),
        (Type::Value, Value::String(_) | Value::Bool(_)) => scalar(value).map(Value::from),
        // Argo reads the number as a float, and writes that without an exponent.
        (Type::Value, Value::Number(number)) => {
            let text = float_plain(number.as_f64()?);
            if !number.is_f64() && text != number.to_string() {
                out.push(Diagnostic::warning(field, format!("this number becomes {text}: put it in quotes")));
            }
            Some(text.into())
        }
        // Go reads a null in a list or map of strings as an empty one.
        (Type::Text | Type::Value, Value::Null) => Some("".into()),
        (Type::List(inner), Value::Array(_)) if **inner == Type::Any => Some(value.clone()),
        (Type::List(inner), Value::Array(items)) => {
            // A bad item stays as a null, so that the paths of those after it are right.
            let clean = |(index, item)| typed(item, inner, &field.index(index), out).unwrap_or_default();
            Some(items.iter().enumerate().map(clean).collect())
        }
        (Type::Map(inner), Value::Object(members)) => {
            let clean = |(key, member): (&String, _)| {
                Some((key.clone(), typed(member, inner, &field.key(key.clone()), out)?))
            };
            let is_set = |(_, member): &(_, &Value)| !member.is_null() || **inner == Type::Text;
            Some(members.iter().filter(is_set).filter_map(clean).collect())
        }
        (Type::Record(name), Value::Object(members)) => {
            Some(record(members, &RECORDS[name], field, out).into())
        }
        _ => {
            out.push(Diagnostic::error(field, mismatch(expected, value)));
            None
        }
    }
}

fn record(
    members: &Map<String, Value>,
    record: &Record,
    field: &Field,
    out: &mut Vec<Diagnostic>,
) -> Map<String, Value> {
    let mut cleaned = Map::new();
    // Generated clients write every field of their version of Kubernetes, so a null may be under any name.
    for (key, value) in members.iter().filter(|(_, value)| !value.is_null()) {
        let Some((name, member)) = spelling(record, key, field, out) else {
            let message = format!("unknown field{}", suggestion(key, record.keys()));
            out.push(Diagnostic {
                is_unknown_field: true,
                ..Diagnostic::error(&field.key(key.clone()), message)
            });
            continue;
        };
        let unset = match value {
            Value::String(text) => text.is_empty() && matches!(member.expected, Type::Text | Type::Mixed),
            Value::Array(items) => items.is_empty() && matches!(member.expected, Type::List(_)),
            _ => false,
        };
        if unset {
            continue;
        }
        let field = field.key(name);
        if let Some(feature) = member.refused {
            out.push(Diagnostic::error(&field, refusal(feature)));
        }
        if let Some(reason) = member.no_effect {
            out.push(Diagnostic::warning(&field, format!("has no effect: {reason}")));
        }
        cleaned.extend(typed(value, &member.expected, &field, out).map(|value| (name.to_owned(), value)));
    }
    for (singular, plural) in SINGULARS {
        if let Some(one) = cleaned.remove(singular)
            && let Value::Array(all) = cleaned.entry(plural).or_insert_with(|| Value::Array(Vec::new()))
            && !all.contains(&one)
        {
            all.push(one);
        }
    }
    cleaned
}

/// The field of `record` that `key` means. Go matches a name in any case of letters.
fn spelling<'r, T>(
    record: &'r BTreeMap<&'static str, T>,
    key: &str,
    field: &Field,
    out: &mut Vec<Diagnostic>,
) -> Option<(&'static str, &'r T)> {
    let (name, member) = record
        .get_key_value(key)
        .or_else(|| record.iter().find(|(name, _)| name.eq_ignore_ascii_case(key)))?;
    if *name != key {
        let message = format!("is read as {name:?}, but a strict CRD or another tool may drop it");
        out.push(Diagnostic::warning(&field.key(key.to_owned()), message));
    }
    Some((name, member))
}

fn mismatch(expected: &Type, value: &Value) -> String {
    let wanted = match expected {
        Type::Text | Type::Value => "text",
        Type::Mixed => "text or a whole number",
        Type::Quantity => "a quantity",
        Type::Int => "a whole number",
        Type::Number => "a number",
        Type::Bool => "true or false",
        Type::List(_) => "a list",
        Type::Any | Type::Opaque | Type::Kubernetes(_) | Type::Map(_) | Type::Record(_) => "a map",
    };
    let found = match value {
        Value::Null => "nothing".to_owned(),
        Value::Bool(_) => format!("the boolean {value}"),
        Value::Number(_) => format!("the number {value}"),
        Value::String(text) => format!("the text {}", quoted(text)),
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "a map".to_owned(),
    };
    let advice = match (expected, value) {
        (Type::Text, Value::Bool(_)) => {
            ": put it in quotes (YAML also reads yes, no, on, off, y and n as booleans)"
        }
        (Type::Text | Type::Value, _) if !value.is_null() => ": put it in quotes",
        (Type::Int | Type::Bool, Value::String(text)) if text.contains("{{") => {
            ": this field cannot hold a tag"
        }
        (Type::List(inner), Value::Object(_)) if **inner == Type::Record("Step") => {
            ": steps is a list of lists, so a group's first step starts with \"- -\""
        }
        _ => "",
    };
    format!("expected {wanted}, found {found}{advice}")
}
