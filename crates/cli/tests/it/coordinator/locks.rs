//! Mutexes and semaphores between workflows, and where their sizes come from.

use anyhow::Result;
use serde_json::{Value, json};
use tiphys_loadtest::kubelet::Script;

use super::{fan_out, wait_for_message};
use crate::rig::{builder, wait_for_running_pods};

fn limited(name: &str, pods: usize, semaphore: Value) -> Value {
    let mut object = fan_out(name, pods);
    object["spec"]["templates"][1]["synchronization"] = json!({"semaphores": [semaphore]});
    object
}

#[test]
fn a_workflow_waits_for_the_mutex_and_names_its_holder() -> Result<()> {
    let Some(stack) = builder().script(|_| Script::hold()).start() else { return Ok(()) };
    for name in ["holder", "waiter"] {
        let mut object = fan_out(name, 1);
        object["spec"]["synchronization"] = json!({"mutexes": [{"name": "m"}]});
        stack.create(object)?;
        wait_for_running_pods(&stack, 1)?;
    }
    wait_for_message(&stack, "waiter", "/Mutex/m lock. Lock status: 0/1")?;
    let status = stack.workflow("waiter")?.status;
    assert_eq!(status.phase, "Pending");
    assert_eq!(
        status.synchronization["mutex"]["waiting"][0]["holder"],
        format!("{}/holder", stack.namespace())
    );

    stack.kubelet().set_script(|_| Script::default());
    stack.kubelet().release_all();
    stack.wait_for_phase("waiter", "Succeeded")?;
    stack.check().map(drop)
}

#[test]
fn a_semaphore_without_its_config_map_is_an_error() -> Result<()> {
    let Some(stack) = builder().start() else { return Ok(()) };
    stack.create(limited("denied", 1, json!({"configMapKeyRef": {"name": "absent", "key": "k"}})))?;
    stack.wait_for_phase("denied", "Failed")?;
    let nodes = stack.workflow("denied")?.status.nodes;
    let pod = nodes.values().find(|node| node.kind == "Pod").map(|pod| (&*pod.phase, &*pod.message));
    assert_eq!(pod, Some(("Error", r#"configmaps "absent" not found"#)));
    stack.check().map(drop)
}

#[test]
fn semaphores_follow_their_config_map_and_the_database() -> Result<()> {
    let Some(stack) = builder().shard_size(2).script(|_| Script::hold()).start() else { return Ok(()) };
    let namespace = stack.namespace();
    stack.create(
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "sizes"}, "data": {"k": "1"}}),
    )?;
    stack.create(limited("mapped", 6, json!({"configMapKeyRef": {"name": "sizes", "key": "k"}})))?;
    wait_for_running_pods(&stack, 1)?;
    stack
        .api()
        .patch(&format!("/api/v1/namespaces/{namespace}/configmaps/sizes"), &json!({"data": {"k": "3"}}))?;
    wait_for_running_pods(&stack, 3)?;

    stack.sql(&format!("INSERT INTO semaphores VALUES ('{namespace}', 'd', 2)"))?;
    stack.create(limited("stored", 6, json!({"database": {"key": "d"}})))?;
    wait_for_running_pods(&stack, 5)?;

    assert_eq!(stack.pods()?.len(), 5);

    stack.kubelet().set_script(|_| Script::default());
    stack.kubelet().release_all();
    for name in ["mapped", "stored"] {
        stack.wait_for_phase(name, "Succeeded")?;
    }
    stack.check().map(drop)
}
