//! People and controllers that delete, strip and replace our objects, and the two ways out by force.

use std::process::Command;

use anyhow::{Context, Result};
use serde_json::json;
use tiphys_loadtest::kubelet::{Lasts, Script};
use tiphys_loadtest::stack::{Server, Stack};
use tiphys_loadtest::tools;

use super::ends_tidy;
use crate::local::TIPHYS;
use crate::rig::{builder, fan_out, node, wait_for_drain, wait_for_running_pods, wait_for_started_pods};

fn slow_to_die() -> Script {
    Script { dying: Lasts::UntilTold, ..Script::hold() }
}

fn strip(stack: &Stack, path: &str) -> Result<()> {
    stack.api().patch(path, &json!({"metadata": {"finalizers": null}})).map(drop)
}

fn force_delete(stack: &Stack, path: &str) -> Result<()> {
    stack.api().delete(&format!("{path}?gracePeriodSeconds=0")).map(drop)
}

#[test]
fn force_deleted_pods_and_stripped_finalizers() -> Result<()> {
    let Some(stack) = builder().script(|_| Script::hold()).start() else { return Ok(()) };
    stack.submit(&fan_out("wf", 5, ""))?;
    wait_for_running_pods(&stack, 5)?;
    let pods = stack.pods()?;
    let item = |index: usize| -> Result<String> {
        let pod = pods.iter().find(|pod| pod.step().ends_with(&format!("({index}:{index})")));
        Ok(stack.pod_path(pod.context("an item has no pod")?.name()))
    };

    force_delete(&stack, &item(0)?)?;
    strip(&stack, &item(1)?)?;
    force_delete(&stack, &item(1)?)?;
    strip(&stack, &item(2)?)?;
    strip(&stack, &stack.workflow_path("wf"))?;
    stack.wait_for_workflow("wf", "has its finalizer again", |it| !it.metadata.finalizers.is_empty())?;

    // With no worker to see it, one pod vanishes, and another is force-deleted after it has succeeded.
    stack.worker(0).terminate()?;
    strip(&stack, &item(3)?)?;
    force_delete(&stack, &item(3)?)?;
    stack.kubelet().release_all();
    wait_for_running_pods(&stack, 0)?;
    force_delete(&stack, &item(4)?)?;
    stack.worker(0).restart()?;

    let workflow = stack.wait_for_phase("wf", "Failed")?;
    let end = |index: usize| node(&workflow, &format!("item({index}:{index})"));
    assert!(matches!(end(0)?.phase.as_str(), "Failed" | "Error"), "{:?}", end(0)?);
    for vanished in [end(1)?, end(3)?] {
        assert_eq!((vanished.phase.as_str(), vanished.message.as_str()), ("Error", "pod deleted"));
    }
    assert_eq!([&end(2)?.phase, &end(4)?.phase], ["Succeeded"; 2]);
    assert_eq!(stack.check()?.pods_created, 5);
    ends_tidy(&stack, 5)
}

#[test]
fn a_workflow_recreated_under_the_same_name_while_its_old_pods_still_run() -> Result<()> {
    let Some(stack) = builder().shard_size(2).script(|_| slow_to_die()).start() else { return Ok(()) };
    let path = stack.workflow_path(&stack.submit(&fan_out("same", 4, ""))?);
    wait_for_running_pods(&stack, 4)?;
    stack.api().delete(&path)?;
    strip(&stack, &path)?;

    // The old pods have the very names that the new run wants, and their ends must not count for it.
    stack.kubelet().set_script(|_| Script::hold());
    stack.submit(&fan_out("same", 4, ""))?;
    wait_for_started_pods(&stack, 8)?;
    let phases = "SELECT string_agg(phase, ' ' ORDER BY id) FROM runs";
    stack.wait_for("the old run has ended", || {
        stack.kubelet().release(|pod| pod.is_deleted());
        Ok((stack.sql(phases)? == "Failed Running").then_some(()))
    })?;
    wait_for_running_pods(&stack, 4)?;

    stack.kubelet().release_all();
    assert_eq!(stack.wait_for_phase("same", "Succeeded")?.status.progress, "4/4");
    ends_tidy(&stack, 8)
}

/// A root seals after its children. Should it ever not, only the barrier's own check holds the run.
#[test]
fn a_root_that_is_sealed_too_early_does_not_pass_the_barrier() -> Result<()> {
    let Some(stack) = builder().shard_size(1).script(|_| slow_to_die()).start() else { return Ok(()) };
    stack.submit(&fan_out("wf", 2, ""))?;
    wait_for_running_pods(&stack, 2)?;
    stack.sql(
        r#"WITH root AS (UPDATE shards SET sealed = TRUE, version = version + 1 WHERE parent IS NULL RETURNING *)
           INSERT INTO coordinator_mail (run, shard, letter) SELECT run, id, '"Sealed"' FROM root"#,
    )?;

    stack.wait_for("the pods are being killed", || {
        Ok(stack.pods()?.iter().all(|pod| pod.metadata.deletion_timestamp.is_some()).then_some(()))
    })?;
    assert_eq!(stack.sql("SELECT phase FROM runs")?, "Running");
    stack.kubelet().release_all();
    stack.wait_for_workflow("wf", "has ended", |workflow| workflow.is_finished()).map(drop)
}

#[test]
fn terminate_force_gives_up_on_a_pod_that_never_ends_and_its_node_says_so() -> Result<()> {
    let Some(stack) = builder().shard_size(1).script(|_| slow_to_die()).start() else { return Ok(()) };
    stack.submit(&fan_out("wf", 2, "podSpecPatch: 'terminationGracePeriodSeconds: 1'"))?;
    wait_for_running_pods(&stack, 2)?;
    stack.tiphys(&["terminate", "wf"])?;
    wait_for_drain(&stack, "wf", 2)?;

    stack.tiphys(&["terminate", "wf", "--force"])?;
    let workflow = stack.wait_for_phase("wf", "Failed")?;
    let message = &node(&workflow, "item(1:1)")?.message;
    assert!(message.contains("abandoned by terminate --force"), "{message}");
    assert!(stack.pods()?.is_empty());
    ends_tidy(&stack, 2)
}

#[test]
fn release_frees_a_cluster_of_our_finalizers_with_no_database() -> Result<()> {
    let Some(stack) = builder().own_database().script(|_| Script::hold()).start() else { return Ok(()) };
    let path = stack.workflow_path(&stack.submit(&fan_out("wf", 3, ""))?);
    wait_for_running_pods(&stack, 3)?;
    stack.servers().for_each(Server::kill);
    stack.postgres().kill();
    let theirs = stack.pod_path(stack.pods()?[0].name());
    stack
        .api()
        .patch(&theirs, &json!({"metadata": {"finalizers": ["tiphys.io/tracking", "example.com/keep"]}}))?;
    stack.api().delete(&path)?;

    let kubeconfig = stack.kubeconfig().display().to_string();
    let release = |flags: &[&str]| {
        let mut command = Command::new(TIPHYS);
        tools::output(
            command.args(["release", "--kubeconfig", &kubeconfig, "-n", stack.namespace()]).args(flags),
        )
    };
    assert_eq!(release(&["--dry-run"])?.trim(), "would release 3 pods and 1 workflow");
    assert_eq!(release(&[])?.trim(), "released 3 pods and 1 workflow");

    assert!(stack.workflows()?.is_empty());
    assert_eq!(stack.api().get(&theirs)?["metadata"]["finalizers"], json!(["example.com/keep"]));
    assert_eq!(stack.kubelet().running(), 3);
    ends_tidy(&stack, 3)
}
