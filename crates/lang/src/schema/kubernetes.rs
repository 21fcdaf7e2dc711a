//! Cleans the maps that go to Kubernetes, such as volumes. Nothing in them is refused: the API server
//! judges them, and may know fields that `kubernetes.txt` does not.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::Value;

use super::{spelling, table};
use crate::diagnostic::{Diagnostic, suggestion};
use crate::field::Field;

/// For each record, its fields and the record that each holds, if any.
pub(super) static RECORDS: LazyLock<BTreeMap<&str, BTreeMap<&str, Option<&str>>>> = LazyLock::new(|| {
    let member =
        |word: &'static str| word.split_once(':').map_or((word, None), |(name, inner)| (name, Some(inner)));
    let records = table::words(include_str!("kubernetes.txt")).into_iter();
    records.map(|(name, words)| (name, words.into_iter().map(member).collect())).collect()
});

/// A copy without nulls, in which every known field is spelt as Kubernetes spells it.
pub(super) fn clean(value: &Value, record: &str, field: &Field, out: &mut Vec<Diagnostic>) -> Value {
    let known = &RECORDS[record];
    match value {
        Value::Array(items) => items
            .iter()
            .enumerate()
            .map(|(index, item)| clean(item, record, &field.index(index), out))
            .collect(),
        Value::Object(members) => {
            let set = members.iter().filter(|(_, member)| !member.is_null());
            set.map(|(key, member)| match spelling(known, key, field, out) {
                Some((name, Some(inner))) => (name, clean(member, inner, &field.key(key.clone()), out)),
                Some((name, None)) => (name, member.clone()),
                None => {
                    let hint = suggestion(key, known.keys());
                    let message = format!("unknown field, which goes to Kubernetes as written{hint}");
                    out.push(Diagnostic::warning(&field.key(key.clone()), message));
                    (key.as_str(), member.clone())
                }
            })
            .collect()
        }
        _ => value.clone(),
    }
}
