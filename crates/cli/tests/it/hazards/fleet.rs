//! Workers that are paused, cut off, late to join, or unable to read their shards.

use anyhow::Result;
use tiphys_loadtest::checker::History;
use tiphys_loadtest::kubelet::Script;
use tiphys_loadtest::proxy::Condition;
use tiphys_loadtest::stack::{Link, Stack};

use super::{ends_tidy, wait_for_metric};
use crate::rig::{argo, builder, fan_out, wait_for_running_pods, wait_for_started_pods, why};

/// Worker 0 alone has started the first 8 of the 16 pods of `wf`, and they run until told.
fn half_way() -> Result<Option<Stack>> {
    let builder = builder().proxies().shard_size(2).lease_seconds(3).script(|_| Script::hold());
    let Some(stack) = builder.start() else { return Ok(None) };
    stack.submit(&fan_out("wf", 16, "parallelism: 8"))?;
    wait_for_running_pods(&stack, 8)?;
    Ok(Some(stack))
}

fn wait_for_owners(stack: &Stack, count: usize) -> Result<()> {
    let owners = "SELECT count(DISTINCT owner) FROM slots";
    stack.wait_for(&format!("{count} workers own slots"), || {
        Ok((stack.sql(owners)? == count.to_string()).then_some(()))
    })
}

#[test]
fn sigstop_past_the_lease_inside_an_open_transaction() -> Result<()> {
    let Some(mut stack) = half_way()? else { return Ok(()) };
    stack.worker(0).set_link(Link::Database, Condition::Holding("COMMIT"))?;
    stack.kubelet().release_all();
    let writers = "SELECT pid FROM pg_stat_activity JOIN pg_locks USING (pid)
        WHERE datname = current_database() AND state = 'idle in transaction'
          AND relation = 'nodes'::regclass AND mode = 'RowExclusiveLock'";
    stack.wait_for("results are written and not committed", || {
        Ok((!stack.sql(writers)?.is_empty()).then_some(()))
    })?;
    stack.worker(0).pause();

    stack.add_worker()?;
    stack.wait_for_phase("wf", "Succeeded")?;

    // Its COMMIT arrives at last, and it wakes up believing that it owns everything.
    stack.worker(0).set_link(Link::Database, Condition::Healthy)?;
    stack.worker(0).resume();
    wait_for_owners(&stack, 2)?;
    assert_eq!(stack.workflow("wf")?.status.progress, "16/16");
    ends_tidy(&stack, 16)
}

#[test]
fn sigstop_past_the_lease_between_deciding_on_a_create_and_sending_it() -> Result<()> {
    let Some(mut stack) = builder().proxies().lease_seconds(3).start() else { return Ok(()) };
    // This leaves open connections, so that a create is on the wire when the link holds it.
    stack.submit(&fan_out("warm", 4, "podGC: {strategy: OnPodCompletion}"))?;
    stack.wait_for_phase("warm", "Succeeded")?;
    let no_pods =
        |stack: &Stack| stack.wait_for("no pod is left", || Ok(stack.pods()?.is_empty().then_some(())));
    no_pods(&stack)?;

    stack.worker(0).set_link(Link::Kubernetes, Condition::Stalled)?;
    stack.submit(&fan_out("wf", 4, "podGC: {strategy: OnPodCompletion}"))?;
    why(&stack, "wf", "Creating")?;
    wait_for_metric(&stack, stack.worker(0), "tiphys_pod_requests_in_flight", &[])?;
    stack.worker(0).pause();

    stack.add_worker()?;
    stack.wait_for_phase("wf", "Succeeded")?;
    no_pods(&stack)?;

    // The names are free again, so nothing in Kubernetes stops the late creates.
    let made = stack.checker().history(History::verdict)?.pods_created;
    stack.worker(0).set_link(Link::Kubernetes, Condition::Healthy)?;
    stack.wait_until("a late create has landed", || stack.checker().progress().pods_created > made)?;
    stack.worker(0).resume();
    wait_for_owners(&stack, 2)?;
    stack.check()?;
    no_pods(&stack)?;
    ends_tidy(&stack, 8)
}

#[test]
fn a_paused_workers_late_delete_spares_the_pod_of_a_retry() -> Result<()> {
    let builder = builder().proxies().lease_seconds(3).script(|_| Script::hold());
    let Some(mut stack) = builder.start() else { return Ok(()) };
    stack.submit(&fan_out("wf", 1, ""))?;
    wait_for_running_pods(&stack, 1)?;
    let first = stack.pods()?.remove(0);

    // Every request so far has been answered, so the one that is then in flight is the delete.
    let in_flight = "tiphys_pod_requests_in_flight";
    stack.wait_for("the worker is idle", || {
        Ok(stack.worker(0).metrics()?.sum(in_flight, &[]).filter(|sum| *sum == 0.0))
    })?;
    stack.worker(0).set_link(Link::Kubernetes, Condition::Stalled)?;
    argo(&stack, "stop wf")?;
    wait_for_metric(&stack, stack.worker(0), in_flight, &[])?;
    stack.worker(0).pause();

    stack.add_worker()?;
    stack.wait_for_phase("wf", "Failed")?;
    argo(&stack, "retry wf")?;
    wait_for_started_pods(&stack, 2)?;

    stack.worker(0).set_link(Link::Kubernetes, Condition::Healthy)?;
    stack.worker(0).resume();
    wait_for_metric(&stack, stack.worker(0), "tiphys_kubernetes_requests_total", &[("verb", "delete")])?;
    let second = stack.pods()?;
    assert_eq!(second.iter().map(|pod| pod.name()).collect::<Vec<_>>(), [first.name()]);
    assert!(second[0].metadata.deletion_timestamp.is_none(), "the late delete took the retry's pod");
    stack.kubelet().release_all();
    stack.wait_for_phase("wf", "Succeeded")?;
    ends_tidy(&stack, 2)
}

#[test]
fn a_worker_cut_off_from_the_coordinator_only() -> Result<()> {
    let Some(mut stack) = half_way()? else { return Ok(()) };
    stack.add_worker()?;
    wait_for_owners(&stack, 2)?;

    // It still reaches the database and the pods, so only the epoch stops it.
    stack.coordinator(0).set_link(Link::Workers, Condition::CutButNewest)?;
    stack.kubelet().release(|_| true);
    wait_for_owners(&stack, 1)?;
    assert_eq!(stack.worker(0).metrics()?.sum("tiphys_worker_connected", &[]), Some(0.0));
    stack.kubelet().release_all();
    stack.wait_for_phase("wf", "Succeeded")?;

    stack.coordinator(0).set_link(Link::Workers, Condition::Healthy)?;
    wait_for_owners(&stack, 2)?;
    ends_tidy(&stack, 16)
}

#[test]
fn a_worker_cut_off_from_the_database_only() -> Result<()> {
    let Some(mut stack) = half_way()? else { return Ok(()) };
    stack.worker(0).set_link(Link::Database, Condition::Cut)?;
    stack.kubelet().release_all();
    stack.add_worker()?;

    // Its stream to the leader is alive all the while, and must not keep its slots for it.
    stack.wait_for_phase("wf", "Succeeded")?;
    stack.wait_until("it is unready", || !stack.worker(0).is_ready())?;
    assert_eq!(stack.worker(0).pods_started(), 8);

    stack.worker(0).set_link(Link::Database, Condition::Healthy)?;
    wait_for_owners(&stack, 2)?;
    ends_tidy(&stack, 16)
}

#[test]
fn a_worker_that_joins_mid_run_takes_work_under_way_without_waiting_for_a_lease() -> Result<()> {
    let builder = builder().shard_size(2).lease_seconds(3600).script(|_| Script::hold());
    let Some(mut stack) = builder.start() else { return Ok(()) };
    stack.submit(&fan_out("wf", 16, ""))?;
    wait_for_running_pods(&stack, 16)?;

    stack.add_worker()?;
    wait_for_metric(&stack, stack.worker(1), "tiphys_worker_pods", &[])?;
    stack.kubelet().release_all();
    stack.wait_for_phase("wf", "Succeeded")?;
    wait_for_metric(&stack, stack.worker(1), "tiphys_pods_ended_total", &[])?;
    assert_eq!(stack.worker(1).pods_started(), 0);
    ends_tidy(&stack, 16)
}

#[test]
fn a_shard_that_cannot_be_loaded_is_named_by_why_and_goes_on_once_it_is_mended_or_ends_when_terminated()
-> Result<()> {
    let Some(stack) = builder().script(|_| Script::hold()).start() else { return Ok(()) };
    let (head, spec) = (("head", "shards", "run"), ("spec", "runs", "id"));
    let damage = |change: &str| -> Result<()> {
        stack.worker(0).terminate()?;
        for (column, table, run) in [head, spec] {
            let change = change.replace("COLUMN", column);
            let of_run = format!("{run} = (SELECT id FROM runs WHERE name = '{column}')");
            stack.sql(&format!("UPDATE {table} SET {column} = {change} WHERE {of_run}"))?;
        }
        stack.worker(0).restart()
    };
    for name in ["head", "spec", "sound", "lost"] {
        stack.submit(&fan_out(name, 1, ""))?;
    }
    wait_for_running_pods(&stack, 4)?;
    stack.sql("UPDATE shards SET head = '!' WHERE run = (SELECT id FROM runs WHERE name = 'lost')")?;

    damage("'!'::bytea || COLUMN")?;
    stack.coordinator(0).terminate()?;
    stack.coordinator(0).restart()?;
    for name in ["head", "spec"] {
        let reason = why(&stack, name, "Unreadable")?;
        assert!(reason.contains("1 shard cannot be loaded") && reason.contains("Shard "), "{reason}");
    }
    stack.kubelet().release(|pod| pod.workflow() == Some("sound"));
    stack.wait_for_phase("sound", "Succeeded")?;
    stack.tiphys(&["terminate", "lost"])?;
    assert!(stack.wait_for_phase("lost", "Error")?.status.message.contains("unreadable"));

    damage("substring(COLUMN FROM 2)")?;
    stack.wait_for("why says so no more", || {
        Ok((!stack.tiphys(&["why", "head"])?.contains("cannot be loaded")).then_some(()))
    })?;
    stack.kubelet().release_all();
    for name in ["head", "spec"] {
        stack.wait_for_phase(name, "Succeeded")?;
    }
    wait_for_started_pods(&stack, 4)?;
    ends_tidy(&stack, 4)
}
