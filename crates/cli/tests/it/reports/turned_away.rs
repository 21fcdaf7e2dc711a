//! A pod that its node rejected failed its step, and one that ended with exit code 255 was never retried
//! (argo-workflows#12572). The statuses were recorded from a real kubelet.

use anyhow::Result;
use tiphys_loadtest::stack::Stack;

use crate::rig::{builder, node, pods_started, workflow};

/// Submits a workflow of the one step `step`, whose first `times` pods end with a recorded status.
fn submit(stack: &Stack, name: &str, status: &str, times: usize, fields: &str) -> Result<String> {
    let spec = format!(
        "{fields}
  templates:
  - {{name: main, steps: [[{{name: step, template: unlucky}}]]}}
  - name: unlucky
    metadata: {{annotations: {{loadtest.tiphys.io/status: {status}, loadtest.tiphys.io/times: '{times}'}}}}
    container: {{image: busybox, command: [work]}}"
    );
    stack.submit(&workflow(name, &spec))
}

#[test]
fn a_rejected_pod_is_replaced_three_times_at_most_and_one_evicted_while_running_never() -> Result<()> {
    // The workflow, its pods' status and how many get it. Then its phase, its pods and its step's message.
    let cases = [
        ("once", "rejected-disk-pressure", 1, "Succeeded", 2, ""),
        ("thrice", "rejected-out-of-cpu", 3, "Succeeded", 4, ""),
        ("always", "rejected-disk-pressure", 99, "Failed", 4, "Pod was rejected: The node had condition"),
        ("evicted", "evicted-disk-pressure", 1, "Failed", 1, "The node was low on resource"),
        ("drained", "evicted-api", 1, "Failed", 1, "pod deleted: EvictionByEvictionAPI"),
    ];
    let Some(stack) = builder().start() else { return Ok(()) };
    for (name, status, times, ..) in cases {
        submit(&stack, name, status, times, "")?;
    }
    for (name, _, _, phase, pods, message) in cases {
        let ended = stack.wait_for_phase(name, phase)?;
        let step = node(&ended, "step")?;
        assert!(step.kind == "Pod" && step.message.starts_with(message), "{step:?}");
        assert_eq!(pods_started(&stack, &step.name)?, pods, "{name}");
    }
    assert_eq!(stack.check()?.pods_ran, 4);
    Ok(())
}

/// The reporter's strategy, where the reporter set it.
const DEFAULTS: &str = r#"
  templateDefaults:
    retryStrategy:
      limit: 2
      retryPolicy: Always
      expression: 'lastRetry.status == "Error" or (lastRetry.status == "Failed" and asInt(lastRetry.exitCode) in [255,137,143])'"#;

#[test]
fn exit_255_is_retried_under_the_reporters_expression_and_exit_1_is_not() -> Result<()> {
    let Some(stack) = builder().start() else { return Ok(()) };
    submit(&stack, "lost", "runtime-restarted", 1, DEFAULTS)?;
    submit(&stack, "wrong", "exit-1", 1, DEFAULTS)?;

    let lost = stack.wait_for_phase("lost", "Succeeded")?;
    let first = node(&lost, "step(0)")?;
    assert!(first.message.contains("Unknown (exit code 255)"), "{first:?}");
    assert_eq!(first.outputs["exitCode"], "255");
    assert_eq!((node(&lost, "step(1)")?.phase.as_str(), pods_started(&stack, "lost")?), ("Succeeded", 2));

    let wrong = stack.wait_for_phase("wrong", "Failed")?;
    assert_eq!(node(&wrong, "step(0)")?.outputs["exitCode"], "1");
    assert_eq!(pods_started(&stack, "wrong")?, 1);
    stack.check().map(drop)
}
