//! A database that answers, and is read-only or no longer the same. `node::deploy` fills a real disk.

use std::fs;

use anyhow::{Result, ensure};
use tiphys_loadtest::kubelet::Script;
use tiphys_loadtest::stack::{Server, Stack};

use super::{ends_tidy, wait_for_metric};
use crate::rig::{builder, fan_out, leader, wait_for_running_pods, why};

const REFUSING: &str = "tiphys_database_refusing_writes";

fn wait_for_gauge(stack: &Stack, server: &Server, name: &str, value: f64) -> Result<()> {
    stack.wait_for(&format!("{name} of {} is {value}", server.name()), || {
        Ok((server.metrics()?.sum(name, &[]) == Some(value)).then_some(()))
    })
}

fn wait_for_log(stack: &Stack, server: &Server, words: &str) -> Result<()> {
    stack.wait_for(&format!("{} warns that {words}", server.name()), || {
        let log = fs::read_to_string(server.log())?;
        Ok(log.lines().any(|line| line.contains("WARN") && line.contains(words)).then_some(()))
    })
}

#[test]
fn a_read_only_database_is_named_by_every_server_and_only_delays_the_run() -> Result<()> {
    let builder = builder().own_database().coordinators(2).lease_seconds(3).script(|_| Script::hold());
    let Some(stack) = builder.start() else { return Ok(()) };
    let set_read_only = |value: &str| {
        stack.sql(&format!("ALTER SYSTEM SET default_transaction_read_only = {value}"))?;
        stack.sql("SELECT pg_reload_conf()")
    };
    stack.submit(&fan_out("wf", 2, ""))?;
    wait_for_running_pods(&stack, 2)?;

    set_read_only("on")?;
    assert!(why(&stack, "wf", "Database")?.contains("The database is read-only"));
    stack.kubelet().release_all();
    for server in stack.servers() {
        wait_for_metric(&stack, server, REFUSING, &[("reason", "read_only")])?;
        wait_for_gauge(&stack, server, "tiphys_database_reachable", 0.0)?;
        wait_for_log(&stack, server, "the database is read-only")?;
    }
    stack.wait_until("nobody claims to lead", || !stack.coordinators().iter().any(|it| it.leads()))?;

    // One that starts now must get far enough to say so, and stay in its Service.
    stack.coordinator(0).restart()?;
    assert!(why(&stack, "wf", "Database")?.contains("The database is read-only"));
    stack.wait_until_ready()?;

    set_read_only("off")?;
    stack.wait_for_phase("wf", "Succeeded")?;
    leader(&stack)?;
    for server in stack.servers() {
        wait_for_gauge(&stack, server, REFUSING, 0.0)?;
        wait_for_gauge(&stack, server, "tiphys_database_reachable", 1.0)?;
    }
    ends_tidy(&stack, 2)
}

#[test]
fn servers_start_again_on_a_recreated_database_and_say_which_runs_it_does_not_know() -> Result<()> {
    let builder = builder().coordinators(2).lease_seconds(3);
    let builder =
        builder.script(|pod| if pod.workflow() == Some("old") { Script::hold() } else { Script::exit(0) });
    let Some(stack) = builder.start() else { return Ok(()) };
    stack.submit(&fan_out("old", 1, ""))?;
    wait_for_running_pods(&stack, 1)?;
    stack.wait_for_phase("old", "Running")?;
    stack.wait_until_ready()?;

    let (postgres, name) = (stack.postgres(), stack.sql("SELECT current_database()")?);
    postgres.sql(&postgres.url(), &format!("DROP DATABASE {name} WITH (FORCE)"))?;
    postgres.sql(&postgres.url(), &format!("CREATE DATABASE {name}"))?;
    for server in stack.servers() {
        wait_for_log(&stack, server, "the database has been replaced")?;
    }

    stack.submit(&fan_out("new", 2, ""))?;
    stack.wait_for_phase("new", "Succeeded")?;
    let database = stack.sql("SELECT database_id FROM meta")?;
    for pod in stack.pods()?.iter().filter(|pod| pod.workflow() == Some("new")) {
        let labels = stack.api().get(&stack.pod_path(pod.name()))?["metadata"]["labels"].take();
        ensure!(labels[tiphys_model::labels::DATABASE] == database, "{labels}");
    }
    assert!(why(&stack, "old", "Admission")?.contains("does not know this run"));
    assert_eq!(stack.check()?.pods_ran, 3);
    Ok(())
}
