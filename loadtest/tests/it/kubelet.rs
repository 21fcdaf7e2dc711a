use anyhow::Result;
use serde_json::{Value, json};
use tiphys_loadtest::kubelet::{PREFIX, Script};
use tiphys_loadtest::objects::{FINALIZER, GATE, NODE_NAME_ANNOTATION};
use tiphys_loadtest::stack::Stack;

use crate::without_tiphys;

fn pod(name: &str, script: &[(&str, &str)]) -> Value {
    let annotations: Value = script.iter().map(|(key, value)| (format!("{PREFIX}{key}"), *value)).collect();
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": annotations, "finalizers": [FINALIZER]},
        "spec": {"restartPolicy": "Never", "containers": [{"name": "main", "image": "busybox"}]},
    })
}

fn get(stack: &Stack, name: &str) -> Value {
    stack.api().get(&stack.pod_path(name)).unwrap()
}

fn wait_for_phase(stack: &Stack, name: &str, phase: &str) -> Result<Value> {
    stack.wait_for(&format!("{name} is {phase}"), || {
        Ok(Some(get(stack, name)).filter(|it| it["status"]["phase"] == phase))
    })
}

/// Passes a later pod through, so that the kubelet has seen all that came before.
fn settle(stack: &Stack, name: &str) -> Result<()> {
    wait_for_phase(stack, &stack.create(pod(name, &[]))?, "Succeeded").map(drop)
}

fn end(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]["state"]["terminated"]
}

#[test]
fn a_gated_pod_is_untouched_and_then_ends_without_a_node() -> Result<()> {
    let Some(stack) = without_tiphys().start() else { return Ok(()) };
    let mut gated = pod("gated", &[("exit-code", "3"), ("message", "bye")]);
    gated["spec"]["schedulingGates"] = json!([{"name": GATE}]);
    stack.create(gated)?;
    let before = get(&stack, "gated");
    settle(&stack, "later")?;
    assert_eq!(get(&stack, "gated"), before);
    assert_eq!(before["status"]["phase"], "Pending");

    stack.api().patch(&stack.pod_path("gated"), &json!({"spec": {"schedulingGates": null}}))?;
    let ended = wait_for_phase(&stack, "gated", "Failed")?;
    assert_eq!((&end(&ended)["exitCode"], &end(&ended)["message"]), (&json!(3), &json!("bye")));
    assert_eq!(ended["spec"]["nodeName"], Value::Null);
    Ok(())
}

#[test]
fn a_held_pod_passes_one_stage_for_each_release() -> Result<()> {
    let Some(stack) = without_tiphys().script(|_| Script::hold()).start() else { return Ok(()) };
    stack.create(pod("held", &[("unscheduled", "hold")]))?;
    stack.wait_until("the kubelet sees it", || stack.kubelet().pods().len() == 1)?;
    assert_eq!(get(&stack, "held")["spec"]["nodeName"], Value::Null);

    assert_eq!(stack.kubelet().release(|pod| pod.name() == "held"), 1);
    assert_eq!(wait_for_phase(&stack, "held", "Running")?["spec"]["nodeName"], "scripted");
    stack.kubelet().release_all();
    wait_for_phase(&stack, "held", "Succeeded").map(drop)
}

#[test]
fn a_deleted_pod_runs_until_it_has_died_and_is_then_deleted_for_good() -> Result<()> {
    let Some(stack) = without_tiphys().start() else { return Ok(()) };
    stack.create(pod("slow", &[("running", "hold"), ("dying", "hold")]))?;
    stack.create(pod("unscheduled", &[("unscheduled", "hold")]))?;
    wait_for_phase(&stack, "slow", "Running")?;
    stack.api().delete(&stack.pod_path("slow"))?;
    stack.api().delete(&stack.pod_path("unscheduled"))?;
    settle(&stack, "later")?;
    assert_eq!(get(&stack, "slow")["status"]["phase"], "Running");

    stack.kubelet().release_all();
    assert_eq!(end(&wait_for_phase(&stack, "slow", "Failed")?)["exitCode"], 143);
    stack.api().patch(&stack.pod_path("slow"), &json!({"metadata": {"finalizers": null}}))?;
    stack.wait_until("it is gone", || stack.api().get(&stack.pod_path("slow")).is_err())?;
    assert_eq!(get(&stack, "unscheduled")["status"]["phase"], "Pending");
    Ok(())
}

#[test]
fn a_pod_fails_at_its_deadline() -> Result<()> {
    let Some(stack) = without_tiphys().start() else { return Ok(()) };
    let mut late = pod("late", &[("running", "600")]);
    late["spec"]["activeDeadlineSeconds"] = 1.into();
    stack.create(late)?;
    assert_eq!(wait_for_phase(&stack, "late", "Failed")?["status"]["reason"], "DeadlineExceeded");
    Ok(())
}

#[test]
fn the_api_server_takes_every_recorded_status() -> Result<()> {
    let Some(stack) = without_tiphys().start() else { return Ok(()) };
    let mut recordings = Vec::new();
    for name in Script::recordings()? {
        let recording = Script::recorded(&name)?.recording.unwrap();
        let mut replay = pod(&name, &[("status", &name)]);
        replay["spec"]["initContainers"] = recording["spec"]["initContainers"].clone();
        replay["spec"]["containers"] = recording["spec"]["containers"].clone();
        for list in ["containers", "initContainers"] {
            for container in replay["spec"][list].as_array_mut().into_iter().flatten() {
                container["volumeMounts"] = Value::Null;
            }
        }
        stack.create(replay)?;
        recordings.push((name, recording));
    }
    assert!(recordings.len() > 50);

    let gist = |pod: &Value| {
        let (status, deleted) = (&pod["status"], pod["metadata"]["deletionTimestamp"].is_string());
        let waiting = &status["containerStatuses"][0]["state"]["waiting"];
        json!([status["phase"], status["reason"], end(pod)["exitCode"], waiting, deleted])
    };
    for (name, recording) in recordings {
        stack.wait_until(&format!("{name} is replayed"), || gist(&get(&stack, &name)) == gist(&recording))?;
    }
    stack.health()
}

#[test]
fn annotations_can_apply_to_the_first_attempts_only() -> Result<()> {
    let Some(stack) = without_tiphys().start() else { return Ok(()) };
    for (attempt, phase) in ["Failed", "Failed", "Succeeded"].into_iter().enumerate() {
        let mut flaky = pod(&format!("flaky-{attempt}"), &[("exit-code", "1"), ("times", "2")]);
        flaky["metadata"]["annotations"][NODE_NAME_ANNOTATION] = format!("wf[0].a({attempt})").into();
        wait_for_phase(&stack, &stack.create(flaky)?, phase)?;
    }
    Ok(())
}

#[test]
fn a_bad_annotation_fails_the_wait_at_once() -> Result<()> {
    let Some(stack) = without_tiphys().start() else { return Ok(()) };
    stack.create(pod("typo", &[("runing", "1")]))?;
    let message = wait_for_phase(&stack, "typo", "Succeeded").unwrap_err().to_string();
    assert!(message.contains("runing") && message.contains("Pod typo: Pending"), "{message}");
    Ok(())
}
