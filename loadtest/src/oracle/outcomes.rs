//! What the examples' pods do. It depends only on a pod's node name, so both controllers see the same.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::corpus::{edit_objects, is_container};
use crate::kubelet::{PREFIX, Script};
use crate::objects::Pod;
use crate::runtime::lock;

/// A part of a node's name, an output, and its value. The first match counts, and any other output is `1`.
const VALUES: [(&str, &str, &str); 17] = [
    (".safe-to-retry", "result", "true"),
    (".tails[0].flip-coin", "result", "heads"),
    ("conditional-", "result", "heads"),
    ("].flip-", "result", "tails"),
    (".flip-coin", "result", "tails"),
    (".generate", "result", "[20, 21, 22]"),
    (".split", "result", r#"["0", "1"]"#),
    (".list-log-files", "result", r#"["a/main.log", "b/main.log"]"#),
    (".continue[0].iterate-counter", "result", "10"),
    ("odd-or-even(0", "result", r#"{"num": 1, "evenness": "odd"}"#),
    ("odd-or-even(", "result", r#"{"num": 2, "evenness": "even"}"#),
    ("odd-or-even(0", "evenness", "odd"),
    ("odd-or-even(", "evenness", "even"),
    (".hello-", "result", "2"),
    (".get-items", "count", "2"),
    (".generate", "resources", r#"{"memory": "10Gi", "cpu": "2000m"}"#),
    ("pod-spec-from-previous-step", "resources", r#"{"memory": "10Gi", "cpu": "2000m"}"#),
];

/// A failing step fails this many attempts. That exhausts a small `limit`, and ends an endless retry.
const FAILED_ATTEMPTS: u32 = 3;

/// Long enough for either controller to see a step Running, on a busy machine.
const HOOKED_SECONDS: &str = "15";

pub fn value(step: &str, output: &str) -> String {
    let found = VALUES.iter().find(|(part, name, _)| step.contains(part) && *name == output);
    found.map_or("1", |(.., value)| value).to_owned()
}

/// By workflow, the step that fails: its node's name, after the workflow's and without attempts.
#[derive(Clone, Default)]
pub struct Victims(Arc<Mutex<HashMap<String, String>>>);

impl Victims {
    pub fn choose(&self, workflow: &str, step: &str) {
        lock(&self.0).insert(workflow.to_owned(), step.to_owned());
    }

    pub fn fails(&self, workflow: &str, node: &str) -> bool {
        let (step, attempts) = without_attempts(node.strip_prefix(workflow).unwrap_or(node));
        attempts < FAILED_ATTEMPTS && lock(&self.0).get(workflow) == Some(&step)
    }

    pub fn script(&self, pod: &Pod) -> Script {
        Script::exit(self.fails(pod.workflow().unwrap_or_default(), pod.step()).into())
    }
}

/// A node's name without its `(N)`s, and their sum. An item is `(N:TEXT)`, and stays.
pub fn without_attempts(name: &str) -> (String, u32) {
    let mut parts = name.split('(');
    let (mut plain, mut attempts) = (parts.next().unwrap_or_default().to_owned(), 0);
    for part in parts {
        match part.split_once(')').and_then(|(number, rest)| Some((number.parse::<u32>().ok()?, rest))) {
            Some((attempt, rest)) => {
                attempts += attempt;
                plain += rest;
            }
            None => plain += &format!("({part}"),
        }
    }
    (plain, attempts)
}

/// Adds what our executor would report to the script of one of our pods.
pub fn with_executor(pod: &Pod, script: Script) -> Script {
    let task = pod.instruction("TIPHYS_TASK").and_then(|text| serde_json::from_str::<Value>(text).ok());
    let Some(task) = task else { return script };
    let names = task["parameters"].as_array().into_iter().flatten().filter_map(|it| it["name"].as_str());
    let parameters: Vec<_> =
        names.map(|name| json!({"name": name, "value": value(pod.step(), name)})).collect();
    let artifacts = task["artifacts"].as_array().cloned().unwrap_or_default();
    let mut outputs = json!({"parameters": parameters, "artifacts": artifacts});
    if task["result"] == true {
        outputs["result"] = value(pod.step(), "result").into();
    }
    Script { message: Some(format!("tiphys/1 {}", json!({"outputs": outputs}))), ..script }
}

/// Makes a manifest fit for scripted pods, in the same way for both controllers.
pub fn prepare(object: &mut Value) {
    let text = object.to_string();
    let watches_running = text.contains(r#""hooks""#) && text.contains("Running");
    edit_objects(object, "", &mut |field, object| {
        // There is no registry to ask for an entrypoint.
        if is_container(field, object) && object["command"].is_null() {
            object["command"] = json!(["entrypoint"]);
        }
        let running = if object["daemon"] == true {
            "hold"
        } else if watches_running && object["container"].is_object() {
            HOOKED_SECONDS
        } else if text.contains(".hostNodeName")
            && ["container", "script"].iter().any(|it| object[it].is_object())
        {
            // An instant pod gets no node.
            "1"
        } else {
            return;
        };
        object["metadata"]["annotations"][format!("{PREFIX}running")] = running.into();
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_victim_fails_its_first_attempts_and_nothing_else_does() {
        let victims = Victims::default();
        victims.choose("w", "[0].a(1:x)");
        let names =
            ["w[0].a(1:x)", "w(1)[0].a(1:x)(1)", "w[0].a(1:x)(3)", "w[0].a(0:x)", "w[0].a(1:x).onExit"];
        assert_eq!(names.map(|name| victims.fails("w", name)), [true, true, false, false, false]);
    }
}
