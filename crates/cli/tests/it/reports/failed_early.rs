//! A run was Failed while its pods still ran, and kept its semaphore (argo-workflows#13579).

use anyhow::Result;
use tiphys_loadtest::kubelet::{Lasts, Script};
use tiphys_loadtest::tools;

use crate::rig::{
    argo, builder, fan_out, node, pods_started, shards, wait_for_drain, wait_for_running_pods, workflow,
};

#[test]
fn postgres_killed_at_90_percent_for_longer_than_every_lease_fails_nothing() -> Result<()> {
    let mut pods = 0;
    let builder = builder().workers(2).shard_size(20).lease_seconds(3).own_database().script(move |_| {
        pods += 1;
        if pods > 90 { Script::hold() } else { Script::default() }
    });
    let Some(stack) = builder.start() else { return Ok(()) };
    let name = stack.submit(&fan_out("outage", 100, "parallelism: 6"))?;
    wait_for_running_pods(&stack, 6)?;
    assert!(shards(&stack)? > 2);

    // Three pods end during the outage, three run through it, and four have yet to be made.
    stack.postgres().kill();
    let mut chosen = 0;
    stack.kubelet().release(|_| {
        chosen += 1;
        chosen <= 3
    });
    std::thread::sleep(3 * stack.lease());
    wait_for_running_pods(&stack, 3)?;
    assert_eq!(stack.workflow(&name)?.status.phase, "Running");
    stack.postgres().restart()?;
    wait_for_running_pods(&stack, 6)?;
    stack.kubelet().release_all();

    assert_eq!(stack.wait_for_phase(&name, "Succeeded")?.status.progress, "100/100");
    let verdict = stack.check()?;
    assert_eq!((verdict.pods_ran, verdict.steps_ran), (100, 100));
    Ok(())
}

const SIZES: &str =
    "{apiVersion: v1, kind: ConfigMap, metadata: {name: sizes}, data: {runs: '1', pods: '4'}}";

/// One such workflow runs at a time, and four of their items.
fn limited(name: &str, items: usize) -> String {
    let spec = "
  synchronization: {semaphores: [{configMapKeyRef: {name: sizes, key: runs}}]}
  templates:
  - name: main
    steps:
    - [{name: item, template: limited, withSequence: {count: 'ITEMS'}}]
    - [{name: last, template: work}]
  - name: limited
    metadata: {annotations: {loadtest.tiphys.io/limit: pods=4}}
    synchronization: {semaphores: [{configMapKeyRef: {name: sizes, key: pods}}]}
    container: {image: busybox, command: [work]}";
    workflow(name, &spec.replace("ITEMS", &items.to_string()))
}

#[test]
fn argo_stop_waits_for_its_pods_and_frees_the_semaphore_and_argo_retry_runs_only_the_rest() -> Result<()> {
    // Of eight items, two succeed, two run, two find no node and two wait for the semaphore.
    let mut pods = 0;
    let builder = builder().workers(2).shard_size(2).script(move |_| {
        pods += 1;
        match pods {
            1 | 2 => Script::default(),
            3 | 4 => Script { dying: Lasts::UntilTold, ..Script::hold() },
            5 | 6 => Script::unscheduled(),
            _ => Script::hold(),
        }
    });
    let Some(stack) = tools::require("argo").and_then(|_| builder.start()) else { return Ok(()) };
    stack.submit(SIZES)?;
    stack.submit(&limited("stopped", 8))?;
    stack.wait_until("six pods have started", || stack.checker().progress().pods_started == 6)?;
    stack.wait_until("four are left", || stack.kubelet().pods().len() == 4)?;
    wait_for_running_pods(&stack, 2)?;
    stack.submit(&limited("next", 4))?;
    stack.wait_for_workflow("next", "waits", |it| it.status.message.contains("sizes/runs lock"))?;

    argo(&stack, "stop stopped")?;
    wait_for_drain(&stack, "stopped", 2)?;
    assert_eq!(
        (stack.workflow("next")?.status.phase.as_str(), pods_started(&stack, "next")?),
        ("Pending", 0)
    );
    stack.kubelet().release(|pod| pod.workflow() == Some("stopped"));
    let stopped = stack.wait_for_phase("stopped", "Failed")?;
    assert_eq!(stopped.status.message, "Stopped with strategy 'Stop'");
    let items = || stopped.status.nodes.values().filter(|node| node.kind == "Pod");
    assert!(items().all(|node| node.phase == "Succeeded" || node.phase == "Failed"), "{stopped:#?}");
    let succeeded: Vec<_> = items().filter(|node| node.phase == "Succeeded").collect();
    assert_eq!((succeeded.len(), pods_started(&stack, "stopped")?), (2, 6));

    // Four at once shows that every share of the template's semaphore came back too.
    wait_for_running_pods(&stack, 4)?;
    stack.kubelet().release_all();
    stack.wait_for_phase("next", "Succeeded")?;

    argo(&stack, "retry stopped")?;
    let retried = stack.wait_for_phase("stopped", "Succeeded")?;
    assert_eq!(
        (retried.status.progress.as_str(), node(&retried, "last")?.phase.as_str()),
        ("9/9", "Succeeded")
    );
    for item in succeeded {
        assert_eq!(pods_started(&stack, &item.name)?, 1, "{} ran again", item.name);
    }
    assert_eq!(pods_started(&stack, "stopped")?, 6 + 7);
    stack.check().map(drop)
}

#[test]
fn a_workflow_deleted_mid_run_keeps_its_mutex_until_its_pods_have_ended() -> Result<()> {
    let builder = builder().shard_size(2).script(|_| Script { dying: Lasts::UntilTold, ..Script::hold() });
    let Some(stack) = tools::require("argo").and_then(|_| builder.start()) else { return Ok(()) };
    let locked = "synchronization: {mutexes: [{name: m}]}\n  parallelism: 3";
    stack.submit(&fan_out("deleted", 8, locked))?;
    wait_for_running_pods(&stack, 3)?;
    stack.submit(&fan_out("next", 1, locked))?;
    stack.wait_for_workflow("next", "waits", |it| it.status.message.contains("Mutex/m lock"))?;

    argo(&stack, "delete deleted")?;
    wait_for_drain(&stack, "deleted", 3)?;
    stack.kubelet().release_all();
    stack.wait_for_phase("next", "Succeeded")?;
    stack.wait_for("it is gone", || Ok((stack.workflows()?.len() == 1).then_some(())))?;

    assert_eq!(stack.checker().history(|history| history.peak_workflows(|_| true))?, 1);
    let verdict = stack.check()?;
    assert_eq!((verdict.pods_ran, verdict.leftovers.pod_finalizers), (4, 0));
    Ok(())
}

#[test]
fn a_run_past_active_deadline_seconds_drains_and_then_runs_its_exit_handler() -> Result<()> {
    let builder = builder().shard_size(2).script(|pod| match pod.step().ends_with(".onExit") {
        true => Script::default(),
        false => Script { dying: Lasts::UntilTold, ..Script::hold() },
    });
    let Some(stack) = builder.start() else { return Ok(()) };
    stack.wait_until_ready()?;
    let fields = "activeDeadlineSeconds: 10\n  parallelism: 3\n  onExit: work";
    let name = stack.submit(&fan_out("late", 8, fields))?;

    // A busy machine may start fewer than three pods in time, or none.
    stack.wait_for("the deadline has passed", || {
        let pods = stack.kubelet().pods();
        let is_draining = !pods.is_empty() && pods.iter().all(|pod| pod.is_deleted());
        Ok((is_draining || stack.workflow(&name)?.is_finished()).then_some(()))
    })?;
    stack.kubelet().release_all();

    let late = stack.wait_for_phase(&name, "Failed")?;
    assert_eq!(node(&late, "late.onExit")?.phase, "Succeeded");
    for item in late.status.nodes.values().filter(|node| node.display_name.starts_with("item")) {
        assert!(item.phase == "Failed" && item.message.contains("deadline"), "{item:?}");
    }
    assert!(pods_started(&stack, ".item")? <= 3);
    assert!(stack.checker().history(|history| history.peak_pods(|_| true))? <= 3);
    stack.check().map(drop)
}
