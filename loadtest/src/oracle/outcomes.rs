//! What the pods do. That depends only on a pod's annotations and its node's name, so a controller that
//! builds the same pod sees the same outcome.

use serde_json::{Value, json};

use crate::corpus::{edit_objects, is_container};
use crate::kubelet::{PREFIX, Script};
use crate::objects::Pod;

/// Begins an annotation whose value the pod gives as the output that the rest names, or as its `result`.
pub const GIVES: &str = "gives/";
/// The annotation with the pod's exit code.
pub const EXITS: &str = "exits";
/// The exit code of a pod that writes no output parameters.
pub const FAILS_EARLY: i32 = 2;

/// For Argo's examples, which have no such annotations: a part of a node's name, an output, and its value.
/// The first match counts, and any other output is `1`.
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

/// `None` if the pod leaves this output unwritten.
pub fn output(pod: &Pod, name: &str) -> Option<String> {
    let annotations = &pod.metadata.annotations;
    if exit_code(pod) == FAILS_EARLY && name != "result" {
        return None;
    }
    let is_annotated = annotations.keys().any(|key| key.starts_with(GIVES));
    let given = if is_annotated {
        annotations.get(&format!("{GIVES}{name}"))?.clone()
    } else {
        value(pod.step(), name)
    };
    Some(given)
}

fn exit_code(pod: &Pod) -> i32 {
    pod.metadata.annotations.get(EXITS).map_or(0, |code| code.parse::<u8>().unwrap_or(u8::MAX).into())
}

/// Whether this node is an attempt of `victim` that fails. That is a node's name, after the workflow's
/// and without attempts.
pub fn fails(victim: Option<&str>, workflow: &str, node: &str) -> bool {
    let (step, attempts) = without_attempts(node.strip_prefix(workflow).unwrap_or(node));
    attempts < FAILED_ATTEMPTS && victim == Some(&step)
}

/// A pod's life, before what an executor adds.
pub fn script(pod: &Pod, victim: Option<&str>) -> Script {
    let is_victim = fails(victim, pod.workflow().unwrap_or_default(), pod.step());
    Script::exit(if is_victim { 1 } else { exit_code(pod) })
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
    let parameter = |wanted: &Value| {
        let name = wanted["name"].as_str()?;
        let value = output(pod, name).or_else(|| Some(wanted["default"].as_str()?.to_owned()))?;
        Some(json!({"name": name, "value": value}))
    };
    let parameters: Vec<_> =
        task["parameters"].as_array().into_iter().flatten().filter_map(parameter).collect();
    let artifacts: Vec<_> =
        task["artifacts"].as_array().into_iter().flatten().chain(task.get("logs")).collect();
    let mut outputs = json!({"parameters": parameters, "artifacts": artifacts});
    if task["result"] == true {
        outputs["result"] = output(pod, "result").unwrap_or_default().into();
    }
    Script { message: Some(format!("tiphys/1 {}", json!({"outputs": outputs}))), ..script }
}

/// Makes a manifest fit for scripted pods, in the same way for both controllers.
pub fn prepare(object: &mut Value) {
    // Argo's tests read a file straight into its type, so some leave this out.
    if object["kind"].is_string() && object["apiVersion"].is_null() {
        object["apiVersion"] = "argoproj.io/v1alpha1".into();
    }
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
        let names =
            ["w[0].a(1:x)", "w(1)[0].a(1:x)(1)", "w[0].a(1:x)(3)", "w[0].a(0:x)", "w[0].a(1:x).onExit"];
        assert_eq!(names.map(|name| fails(Some("[0].a(1:x)"), "w", name)), [true, true, false, false, false]);
    }
}
