//! The statuses that the scripted kubelet writes, in the shapes that a real one does.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::objects::{Container, Pod};

/// Kubernetes keeps whole seconds.
pub fn now() -> Timestamp {
    Timestamp::from_second(Timestamp::now().as_second()).expect("the clock is in range")
}

pub fn running(pod: &Pod, started: Timestamp) -> Value {
    let state = json!({"running": {"startedAt": started}});
    let mut status = pod_status(pod, "Running", started, |_| state.clone());
    status["podIP"] = super::POD_IP.into();
    status
}

/// The exit code and the message are those of `main`, or of every container if none has that name.
pub fn exited(pod: &Pod, started: Timestamp, finished: Timestamp, code: i32, message: Option<&str>) -> Value {
    let has_main = pod.spec.containers.iter().any(|container| container.name == "main");
    pod_status(pod, if code == 0 { "Succeeded" } else { "Failed" }, started, |container| {
        if has_main && container.name != "main" {
            terminated(started, finished, 0, None)
        } else {
            terminated(started, finished, code, message)
        }
    })
}

/// For a pod that is stopped on its node before any container has started.
pub fn never_started(pod: &Pod) -> Value {
    let state = json!({"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown"}});
    let containers: Vec<_> =
        pod.spec.containers.iter().map(|it| container_status(it, state.clone())).collect();
    json!({"phase": "Failed", "containerStatuses": containers})
}

pub fn past_deadline(mut status: Value) -> Value {
    status["phase"] = "Failed".into();
    status["reason"] = "DeadlineExceeded".into();
    status["message"] = "Pod was active on the node longer than the specified deadline".into();
    status
}

/// A recorded pod's status, as if all of it had happened to another pod just now.
pub fn replayed(recording: &Value, now: Timestamp) -> Value {
    let mut status = recording["status"].clone();
    rewrite(&mut status, now);
    status
}

fn rewrite(value: &mut Value, now: Timestamp) {
    // These describe the recorded pod's spec and network, and the API server checks them.
    const NOT_OURS: [&str; 5] = ["qosClass", "observedGeneration", "volumeMounts", "podIP", "podIPs"];
    match value {
        Value::Object(fields) => {
            fields.retain(|key, _| !NOT_OURS.contains(&key.as_str()));
            fields.values_mut().for_each(|field| rewrite(field, now));
        }
        Value::Array(items) => items.iter_mut().for_each(|item| rewrite(item, now)),
        // A start in 1970 is how a real kubelet says that there was none.
        Value::String(text) if text.parse::<Timestamp>().is_ok_and(|time| time.as_second() > 0) => {
            *text = now.to_string();
        }
        _ => {}
    }
}

fn pod_status(pod: &Pod, phase: &str, started: Timestamp, state: impl Fn(&Container) -> Value) -> Value {
    let containers: Vec<_> = pod.spec.containers.iter().map(|it| container_status(it, state(it))).collect();
    let mut status = json!({"phase": phase, "startTime": started, "containerStatuses": containers});
    if !pod.spec.init_containers.is_empty() {
        let done = |container| container_status(container, terminated(started, started, 0, None));
        status["initContainerStatuses"] = pod.spec.init_containers.iter().map(done).collect();
    }
    status
}

fn container_status(container: &Container, state: Value) -> Value {
    let running = state["running"].is_object();
    json!({
        "name": container.name, "image": container.image, "imageID": "", "restartCount": 0,
        "ready": running, "started": running, "state": state,
    })
}

fn terminated(started: Timestamp, finished: Timestamp, code: i32, message: Option<&str>) -> Value {
    let reason = if code == 0 { "Completed" } else { "Error" };
    let mut end = json!({"exitCode": code, "reason": reason, "startedAt": started, "finishedAt": finished});
    if let Some(message) = message {
        end["message"] = message.into();
    }
    json!({"terminated": end})
}
