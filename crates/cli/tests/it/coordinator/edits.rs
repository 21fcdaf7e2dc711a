//! What the argo CLI writes into the object itself, and the commands that stand in for it.

use anyhow::Result;
use serde_json::json;
use tiphys_loadtest::kubelet::Script;
use tiphys_loadtest::objects::Workflow;
use tiphys_loadtest::stack::{Mode, Stack};
use tiphys_loadtest::tools;

use super::{fan_out, workflow};
use crate::rig::{argo, builder, wait_for_running_pods};

fn wait_for_node(stack: &Stack, name: &str, node: &str, phase: &str) -> Result<Workflow> {
    let is_so = |workflow: &Workflow| workflow.node(node).is_some_and(|node| node.phase == phase);
    stack.wait_for_workflow(name, &format!("has {node} {phase}"), is_so)
}

#[test]
fn suspend_nodes_are_set_resumed_and_stopped_and_no_edit_is_lost_without_a_leader() -> Result<()> {
    let Some(stack) = tools::require("argo").and_then(|_| builder().start()) else { return Ok(()) };
    let gate = |name| json!([{"name": name, "template": "gate"}]);
    let after =
        json!([{"name": "after", "template": "pod", "when": "{{steps.a.outputs.parameters.answer}} == go"}]);
    stack.create(workflow("gated", json!([gate("a"), after, gate("b"), gate("c")])))?;

    wait_for_node(&stack, "gated", "a", "Running")?;
    argo(&stack, "node set gated --node-field-selector displayName=a -p answer=go")?;
    argo(&stack, "resume gated")?;
    assert_eq!(wait_for_node(&stack, "gated", "b", "Running")?.node("after").unwrap().phase, "Succeeded");

    stack.coordinator(0).terminate()?;
    argo(&stack, "resume gated --node-field-selector displayName=b")?;
    stack.coordinator(0).restart()?;
    wait_for_node(&stack, "gated", "c", "Running")?;

    argo(&stack, "stop gated --node-field-selector displayName=c --message enough")?;
    assert_eq!(stack.wait_for_phase("gated", "Failed")?.node("c").unwrap().message, "enough");

    argo(&stack, "retry gated")?;
    wait_for_node(&stack, "gated", "c", "Running")?;
    argo(&stack, "resume gated")?;
    stack.wait_for_phase("gated", "Succeeded")?;
    assert_eq!(stack.check()?.pods_ran, 1);
    Ok(())
}

#[test]
fn a_retry_runs_what_failed_with_new_parameters_and_then_what_is_selected() -> Result<()> {
    let builder = builder().shard_size(4).script(|pod| {
        let is_old = pod.spec.containers[0].command.contains(&"old".into());
        Script::exit((is_old && pod.step().ends_with("(7:7)")).into())
    });
    let Some(stack) = tools::require("argo").and_then(|_| builder.start()) else { return Ok(()) };
    stack.create(fan_out("again", 10))?;
    stack.wait_for_phase("again", "Failed")?;

    argo(&stack, "retry again")?;
    stack.wait_for_phase("again", "Failed")?;
    assert_eq!(stack.check()?.pods_ran, 11);

    argo(&stack, "retry again -p word=new")?;
    stack.wait_for_phase("again", "Succeeded")?;
    assert_eq!(stack.check()?.pods_ran, 12);

    argo(&stack, "retry again --restart-successful --node-field-selector displayName=item(2:2)")?;
    stack.wait_for_phase("again", "Succeeded")?;
    assert_eq!(stack.check()?.pods_ran, 13);
    Ok(())
}

#[test]
fn a_stopped_run_is_retried_by_a_command_and_again_from_the_archive() -> Result<()> {
    let builder = builder()
        .script(|pod| if pod.step().ends_with("(0:0)") { Script::hold() } else { Script::default() });
    let Some(stack) = tools::require("argo").and_then(|_| builder.start()) else { return Ok(()) };
    stack.create(fan_out("twice", 2))?;
    let stop = || {
        wait_for_node(&stack, "twice", "item(1:1)", "Succeeded")?;
        wait_for_running_pods(&stack, 1)?;
        argo(&stack, "stop twice")?;
        stack.wait_for_phase("twice", "Failed")
    };
    stop()?;
    stack.argo(Mode::Http1, &["retry", "twice"])?;
    let uid = stop()?.metadata.uid;

    stack.api().delete(&stack.workflow_path("twice"))?;
    stack.kubelet().set_script(|_| Script::default());
    stack.argo(Mode::Http1, &["archive", "retry", &uid])?;
    assert_ne!(stack.wait_for_phase("twice", "Succeeded")?.metadata.uid, uid);
    assert_eq!(stack.sql("SELECT generation FROM runs")?.trim(), "2");
    assert_eq!(stack.check()?.pods_ran, 4);
    Ok(())
}

#[test]
fn a_suspended_workflow_starts_nothing_until_it_is_resumed() -> Result<()> {
    let Some(stack) = tools::require("argo").and_then(|_| builder().start()) else { return Ok(()) };
    let mut paused = fan_out("paused", 2);
    paused["spec"]["suspend"] = true.into();
    stack.create(paused)?;
    stack.wait_for_phase("paused", "Running")?;
    stack.wait_for_phase(&stack.create(fan_out("later", 1))?, "Succeeded")?;
    assert_eq!(stack.pods()?.len(), 1);
    argo(&stack, "resume paused")?;
    stack.wait_for_phase("paused", "Succeeded")?;
    stack.check().map(drop)
}
