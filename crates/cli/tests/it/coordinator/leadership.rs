//! Runs outlive leaders, workers and the database.

use anyhow::Result;
use tiphys_loadtest::kubelet::Script;

use super::fan_out;
use crate::rig::{builder, leader, wait_for_running_pods, wait_for_started_pods};

#[test]
fn a_limit_holds_through_a_paused_leader_a_dead_one_a_dead_worker_and_an_outage() -> Result<()> {
    let builder = builder().coordinators(2).workers(2).shard_size(4).lease_seconds(2).own_database();
    let Some(stack) = builder.script(|_| Script::hold()).start() else { return Ok(()) };
    let mut object = fan_out("hardy", 20);
    object["spec"]["parallelism"] = 4.into();
    stack.create(object)?;
    let next_four = |seen| {
        wait_for_started_pods(&stack, seen)?;
        wait_for_running_pods(&stack, 4)
    };
    let release = || stack.kubelet().release(|_| true);

    next_four(4)?;
    let paused = leader(&stack)?;
    paused.pause();
    release();
    next_four(8)?;
    paused.resume();
    stack.wait_until("the old leader steps down", || !paused.leads())?;

    leader(&stack)?.kill();
    release();
    next_four(12)?;

    stack.worker(0).kill();
    release();
    next_four(16)?;

    stack.restart_database(2 * stack.lease())?;
    release();
    next_four(20)?;
    release();
    stack.wait_for_phase("hardy", "Succeeded")?;
    assert_eq!(stack.check()?.pods_ran, 20);
    Ok(())
}

#[test]
fn sigterm_hands_over_without_waiting_for_a_lease() -> Result<()> {
    let builder = builder().coordinators(2).workers(2).shard_size(2).lease_seconds(3600);
    let Some(stack) = builder.script(|_| Script::hold()).start() else { return Ok(()) };
    stack.create(fan_out("handed", 8))?;
    wait_for_running_pods(&stack, 8)?;
    assert!(stack.worker(0).terminate()?.success());
    assert!(leader(&stack)?.terminate()?.success());
    stack.kubelet().release_all();
    stack.wait_for_phase("handed", "Succeeded")?;
    assert_eq!(stack.check()?.pods_ran, 8);
    Ok(())
}
