//! Which objects get a run, when, and what their deletion does.

use anyhow::Result;
use serde_json::json;
use tiphys_loadtest::kubelet::{Lasts, Script};

use super::{fan_out, wait_for_message};
use crate::rig::{builder, wait_for_running_pods};

#[test]
fn what_cannot_run_fails_alone_and_what_is_not_ours_is_left_alone() -> Result<()> {
    let Some(stack) = builder().start() else { return Ok(()) };
    for (name, field, value) in [
        ("started-elsewhere", "status", json!({"phase": "Running"})),
        ("memoized", "status", json!({"nodes": {"memoized": {"id": "memoized"}}})),
        ("invalid", "spec", json!({"entrypoint": "absent"})),
    ] {
        let mut object = fan_out(name, 1);
        object[field] = value;
        stack.create(object)?;
    }
    let mut valid = fan_out("valid", 1);
    valid["spec"]["workflowMetadata"] =
        json!({"labelsFrom": {"word": {"expression": "workflow.parameters.word"}}});
    stack.create(valid)?;

    assert!(stack.wait_for_phase("invalid", "Failed")?.status.message.starts_with("invalid spec: "));
    assert!(stack.wait_for_phase("memoized", "Failed")?.status.message.contains("resubmit --memoized"));
    let valid = stack.wait_for_phase("valid", "Succeeded")?;
    assert_eq!((valid.metadata.labels["word"].as_str(), valid.metadata.finalizers.len()), ("old", 0));
    assert_eq!(stack.sql("SELECT count(*) FROM runs WHERE name = 'started-elsewhere'")?.trim(), "0");
    assert_eq!(stack.pods()?.len(), 1);
    Ok(())
}

#[test]
fn queued_workflows_start_by_priority_and_a_terminated_one_never_does() -> Result<()> {
    let builder = builder().coordinator_flags(["--parallelism", "1"]).script(|_| Script::hold());
    let Some(stack) = builder.start() else { return Ok(()) };
    stack.create(fan_out("first", 1))?;
    wait_for_running_pods(&stack, 1)?;
    for (name, priority) in [("low", 0), ("high", 1), ("never", 2)] {
        let mut object = fan_out(name, 1);
        object["spec"]["priority"] = priority.into();
        stack.create(object)?;
        wait_for_message(&stack, name, "postponed")?;
    }
    stack.api().patch(&stack.workflow_path("never"), &json!({"spec": {"shutdown": "Terminate"}}))?;
    stack.wait_for_phase("never", "Failed")?;
    for name in ["first", "high", "low"] {
        stack.wait_until(&format!("{name} runs"), || {
            stack.kubelet().release(|pod| pod.workflow() == Some(name)) > 0
        })?;
        stack.wait_for_phase(name, "Succeeded")?;
    }
    assert_eq!(stack.check()?.pods_ran, 3);
    Ok(())
}

#[test]
fn a_deleted_workflow_stays_until_its_pods_have_ended() -> Result<()> {
    let builder = builder().shard_size(2).script(|_| Script { dying: Lasts::UntilTold, ..Script::hold() });
    let Some(stack) = builder.start() else { return Ok(()) };
    let name = stack.create(fan_out("doomed", 4))?;
    wait_for_running_pods(&stack, 4)?;
    stack.api().delete(&stack.workflow_path(&name))?;
    wait_for_message(&stack, &name, "Terminating: waiting for 4 pods")?;
    // A pod that is let go before it is killed succeeds.
    stack.wait_until("all are killed", || stack.kubelet().pods().iter().all(|pod| pod.is_deleted()))?;
    stack.wait_until("it is gone", || {
        stack.kubelet().release_all();
        stack.workflows().is_ok_and(|workflows| workflows.is_empty())
    })?;
    let archived = "SELECT phase FROM runs WHERE settled AND NOT object_exists";
    stack.wait_for("it is archived", || Ok((stack.sql(archived)?.trim() == "Failed").then_some(())))?;
    stack.check().map(drop)
}

#[test]
fn a_workflow_that_was_replaced_while_nobody_led_is_terminated() -> Result<()> {
    let Some(stack) = builder().script(|_| Script::hold()).start() else { return Ok(()) };
    let path = stack.workflow_path(&stack.create(fan_out("same", 2))?);
    wait_for_running_pods(&stack, 2)?;
    stack.coordinator(0).terminate()?;
    stack.api().patch(&path, &json!({"metadata": {"finalizers": null}}))?;
    stack.api().delete(&path)?;
    stack.create(fan_out("same", 1))?;
    stack.kubelet().set_script(|_| Script::default());
    stack.coordinator(0).restart()?;

    stack.wait_for_phase("same", "Succeeded")?;
    let phases = "SELECT string_agg(phase, ' ' ORDER BY id) FROM runs WHERE settled";
    stack.wait_for("both are settled", || {
        Ok((stack.sql(phases)?.trim() == "Failed Succeeded").then_some(()))
    })?;
    wait_for_running_pods(&stack, 0)
}

#[test]
fn a_templates_workflows_are_counted_and_one_that_cannot_start_says_so_in_argos_words() -> Result<()> {
    let Some(stack) = builder().start() else { return Ok(()) };
    stack.submit(
        "apiVersion: argoproj.io/v1alpha1\nkind: WorkflowTemplate\nmetadata: {name: t}\nspec:
  templates:
  - {name: good, container: {image: 'busybox:local', command: ['true']}}
  - {name: bad, container: {image: 'busybox:local', command: ['true'], volumeMounts: [{name: absent, mountPath: /a}]}}",
    )?;
    for (name, fields, phase, message) in [
        ("plain", "entrypoint: good", "Succeeded", ""),
        ("entry", "entrypoint: bad", "Error", "error in entry template execution: "),
        ("exit", "entrypoint: good, onExit: bad", "Error", "error in exit template execution : "),
    ] {
        let head = format!("apiVersion: argoproj.io/v1alpha1, kind: Workflow, metadata: {{name: {name}}}");
        stack.submit(&format!("{{{head}, spec: {{workflowTemplateRef: {{name: t}}, {fields}}}}}"))?;
        let said = stack.wait_for_phase(name, phase)?.status.message;
        assert!(said.starts_with(message), "{said}");
    }
    stack.wait_for("all are counted", || {
        let metrics = stack.coordinator(0).metrics()?;
        let counts = ["New", "Running", "Succeeded", "Error"].map(|phase| {
            metrics.sum("argo_workflows_workflowtemplate_triggered_total", &[("name", "t"), ("phase", phase)])
        });
        let timed = metrics.sum("argo_workflows_workflowtemplate_runtime_bucket", &[("le", "10000")]);
        anyhow::ensure!(
            (counts, timed) == ([3.0, 3.0, 1.0, 2.0].map(Some), Some(3.0)),
            "{counts:?} {timed:?}"
        );
        Ok(Some(()))
    })
}
