//! Puts our gate, finalizer and labels on a pod as it is written out, which saves a copy of it.

use std::sync::LazyLock;

use serde::ser::{Error as _, Serialize, SerializeMap, Serializer};
use serde_json::{Value, json};
use tiphys_model::json::list;
use tiphys_model::{Slot, labels};

use crate::{Error, Result};

static FINALIZER: LazyLock<Value> = LazyLock::new(|| json!(labels::FINALIZER));
static GATE: LazyLock<Value> = LazyLock::new(|| json!({"name": labels::GATE}));

/// The pod's JSON, with our marks beside any that it has. This comes after the user's patches, so that
/// none can take them off.
pub fn tracked(pod: &Value, slot: Slot, database: &str) -> Result<Vec<u8>> {
    with_marks(pod, slot, database, |marked| {
        let mut json = Vec::with_capacity(2048);
        serde_json::to_writer(&mut json, &marked).map(|()| json)
    })
}

/// Like [`tracked`], for a runtime that goes on to change the pod.
pub fn tracked_value(pod: &Value, slot: Slot, database: &str) -> Result<Value> {
    with_marks(pod, slot, database, |marked| serde_json::to_value(marked))
}

fn with_marks<T>(
    pod: &Value,
    slot: Slot,
    database: &str,
    write: impl FnOnce(Marked<'_>) -> serde_json::Result<T>,
) -> Result<T> {
    use Mark::{Item, Text, Within};
    let slot = slot.to_string();
    let ours = [(labels::SLOT, Text(&slot)), (labels::DATABASE, Text(database))];
    let metadata = [("finalizers", Item(&FINALIZER)), ("labels", Within(&ours))];
    let spec = [("schedulingGates", Item(&GATE))];
    let mark = Within(&[("metadata", Within(&metadata)), ("spec", Within(&spec))]);
    write(Marked { name: "manifest", value: pod, mark }).map_err(|error| Error::Rejected(error.to_string()))
}

#[derive(Clone, Copy)]
enum Mark<'a> {
    /// For these members of an object.
    Within(&'a [(&'a str, Mark<'a>)]),
    /// Added to a list that lacks it.
    Item(&'a Value),
    /// In place of whatever is there.
    Text(&'a str),
}

struct Marked<'a> {
    name: &'a str,
    value: &'a Value,
    mark: Mark<'a>,
}

impl Serialize for Marked<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match (self.mark, self.value) {
            (Mark::Text(text), _) => serializer.serialize_str(text),
            (Mark::Item(item), Value::Null | Value::Array(_)) => {
                let list = list(self.value);
                serializer.collect_seq(list.iter().chain((!list.contains(item)).then_some(item)))
            }
            (Mark::Within(marks), Value::Null | Value::Object(_)) => {
                let mut object = serializer.serialize_map(None)?;
                for (name, value) in self.value.as_object().into_iter().flatten() {
                    if marks.iter().all(|(marked, _)| marked != name) {
                        object.serialize_entry(name, value)?;
                    }
                }
                for &(name, mark) in marks {
                    object.serialize_entry(name, &Marked { name, value: &self.value[name], mark })?;
                }
                object.end()
            }
            _ => Err(S::Error::custom(format!("the pod's {} has the wrong type", self.name))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tracking_keeps_other_gates_and_overrides_a_forged_slot() {
        let pod = json!({
            "metadata": {"name": "a", "labels": {labels::SLOT: "9", "own": "x"}, "finalizers": null},
            "spec": {"schedulingGates": [{"name": "kueue"}, {"name": labels::GATE}]},
        });
        let json = String::from_utf8(tracked(&pod, Slot(3), "db").unwrap()).unwrap();
        assert_eq!(json.matches(labels::SLOT).count(), 1);
        let expected = json!({
            "metadata": {
                "name": "a",
                "labels": {labels::SLOT: "3", labels::DATABASE: "db", "own": "x"},
                "finalizers": [labels::FINALIZER],
            },
            "spec": pod["spec"],
        });
        assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), expected);
        assert_eq!(tracked_value(&pod, Slot(3), "db").unwrap(), expected);
    }

    #[test]
    fn a_patch_that_left_the_wrong_type_is_rejected() {
        let refusal = tracked(&json!({"spec": {"schedulingGates": "none"}}), Slot(0), "db").unwrap_err();
        let expected = "the pod's schedulingGates has the wrong type";
        assert!(matches!(&refusal, Error::Rejected(cause) if cause == expected), "{refusal:?}");
    }
}
