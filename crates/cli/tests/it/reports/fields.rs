//! Fields that the reporters' manifests use.

use anyhow::Result;
use serde_json::json;
use tiphys_loadtest::kubelet::Script;
use tiphys_loadtest::objects::Workflow;

use crate::rig::{builder, fan_out, wait_for_running_pods, workflow};

#[test]
fn the_singular_mutex_and_semaphore_hold_and_show_in_argos_status() -> Result<()> {
    let Some(stack) = builder().script(|_| Script::hold()).start() else { return Ok(()) };
    let namespace = stack.namespace();
    let (mutex, semaphore) = (format!("{namespace}/Mutex/m"), format!("{namespace}/ConfigMap/sizes/k"));
    let spec = "
  synchronization: {mutex: {name: m}}
  templates:
  - {name: main, steps: [[{name: item, template: limited, withItems: [a, b]}]]}
  - name: limited
    synchronization: {semaphore: {configMapKeyRef: {name: sizes, key: k}}}
    container: {image: busybox, command: [work]}";
    stack.submit("{apiVersion: v1, kind: ConfigMap, metadata: {name: sizes}, data: {k: '1'}}")?;
    stack.submit(&workflow("holder", spec))?;
    wait_for_running_pods(&stack, 1)?;
    stack.submit(&workflow("waiter", spec))?;

    let waits = |kind| move |it: &Workflow| it.status.synchronization[kind]["waiting"][0].is_object();
    let is_shown =
        |it: &Workflow| waits("semaphore")(it) && it.node("item(0:a)").is_some_and(|a| a.phase == "Running");
    let holder = stack.wait_for_workflow("holder", "runs one item", is_shown)?.status;
    let id =
        holder.nodes.iter().find(|(_, node)| node.display_name == "item(0:a)").map(|(id, _)| id).unwrap();
    // As in Argo, `waiting` names those who hold the lock.
    let of_mutex = json!([{"mutex": mutex, "holder": format!("{namespace}/holder")}]);
    let of_semaphore = json!([{"semaphore": semaphore, "holders": [format!("{namespace}/holder/{id}")]}]);
    assert_eq!(
        holder.synchronization,
        json!({"mutex": {"holding": of_mutex}, "semaphore": {"holding": of_semaphore, "waiting": of_semaphore}})
    );
    let second = holder.nodes.values().find(|node| node.display_name == "item(1:b)").unwrap();
    assert_eq!(second.phase, "Pending");
    assert_eq!(second.message, format!("Waiting for {semaphore} lock. Lock status: 0/1"));
    let waiter = stack.wait_for_workflow("waiter", "waits", waits("mutex"))?.status;
    assert_eq!(waiter.synchronization, json!({"mutex": {"waiting": of_mutex}}));
    assert_eq!(waiter.phase, "Pending");

    stack.kubelet().release_all();
    for name in ["holder", "waiter"] {
        stack.wait_for_phase(name, "Succeeded")?;
    }
    let verdict = stack.check()?;
    assert_eq!((verdict.pods_ran, verdict.peak_pods), (4, 1));
    Ok(())
}

#[test]
fn workflow_metadata_of_a_template_reaches_the_workflow() -> Result<()> {
    let Some(stack) = builder().start() else { return Ok(()) };
    let name = stack.submit(
        "
apiVersion: argoproj.io/v1alpha1
kind: WorkflowTemplate
metadata: {name: labelled}
spec:
  entrypoint: main
  arguments: {parameters: [{name: region, value: north}]}
  workflowMetadata:
    labels: {team: maps}
    annotations: {note: 'any text, even this'}
    labelsFrom: {region: {expression: workflow.parameters.region}}
  templates: [{name: main, container: {image: busybox, command: [work]}}]
---
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: labelled, labels: {own: kept}}
spec:
  workflowTemplateRef: {name: labelled}
  arguments: {parameters: [{name: region, value: south}]}",
    )?;
    let metadata = stack.wait_for_phase(&name, "Succeeded")?.metadata;
    let labels = ["team", "region", "own"].map(|key| metadata.labels.get(key).map(String::as_str));
    assert_eq!(labels, [Some("maps"), Some("south"), Some("kept")]);
    assert_eq!(metadata.annotations["note"], "any text, even this");
    stack.check().map(drop)
}

#[test]
fn pod_gc_deletes_what_its_strategy_names_and_loses_no_result() -> Result<()> {
    // The workflow, its strategy and its phase. Then how many of its four pods stay.
    let cases = [
        ("bad-a", "OnWorkflowSuccess", "Failed", 4),
        ("bad-b", "OnPodCompletion, labelSelector: {matchLabels: {absent: label}}", "Failed", 4),
        ("bad-c", "OnPodSuccess", "Failed", 1),
        ("bad-d", "OnPodCompletion", "Failed", 0),
        ("bad-e", "OnWorkflowCompletion", "Failed", 0),
        ("good", "OnWorkflowSuccess", "Succeeded", 0),
    ];
    let builder = builder()
        .shard_size(2)
        .script(|pod| Script::exit((pod.step().starts_with("bad") && pod.step().ends_with("(3:3)")).into()));
    let Some(stack) = builder.start() else { return Ok(()) };
    // One after the other, so that a wrong deletion of the first ones' pods has had time to show.
    for (name, strategy, phase, _) in cases {
        stack.submit(&fan_out(
            name,
            4,
            &format!("podGC: {{deleteDelayDuration: 0s, strategy: {strategy}}}"),
        ))?;
        let progress = if phase == "Failed" { "3/4" } else { "4/4" };
        assert_eq!(stack.wait_for_phase(name, phase)?.status.progress, progress, "{name}");
    }
    stack.wait_for("only the pods that should stay are left", || {
        let pods = stack.pods()?;
        let left = cases.map(|(name, ..)| pods.iter().filter(|pod| pod.workflow() == Some(name)).count());
        anyhow::ensure!(left == cases.map(|(.., stay)| stay), "{left:?} are left");
        Ok(Some(()))
    })?;
    let verdict = stack.check()?;
    assert_eq!((verdict.pods_ran, verdict.leftovers.pod_finalizers), (24, 0));
    Ok(())
}

#[test]
fn pod_gc_sees_a_label_that_somebody_else_has_put_on() -> Result<()> {
    let Some(stack) = builder().script(|_| Script::hold()).start() else { return Ok(()) };
    let selector = "{matchExpressions: [{key: keep, operator: DoesNotExist}]}";
    let gc = format!(
        "podGC: {{deleteDelayDuration: 0s, strategy: OnWorkflowCompletion, labelSelector: {selector}}}"
    );
    let name = stack.submit(&fan_out("labelled", 3, &gc))?;
    crate::rig::wait_for_running_pods(&stack, 3)?;
    let kept = stack.pods()?[0].name().to_owned();
    stack.kubectl(&["label", "pod", &kept, "keep=yes"])?;
    stack.kubelet().release_all();

    stack.wait_for_phase(&name, "Succeeded")?;
    stack.wait_for("no deletion is owed", || {
        Ok((stack.sql("SELECT count(*) FROM discards")?.trim() == "0").then_some(()))
    })?;
    assert_eq!(stack.pods()?.iter().map(|pod| pod.name()).collect::<Vec<_>>(), [kept]);
    stack.check().map(drop)
}
