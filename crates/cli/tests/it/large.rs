//! P7 and P9 on real servers and PostgreSQL: small forms of the rows of `loadtest neighbours` that are about
//! large values, and shards and letters that kill their readers.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use tiphys_loadtest::kubelet::Script;
use tiphys_loadtest::neighbours::{Simulation, workloads};
use tiphys_loadtest::process::poll;
use tiphys_loadtest::stack::{PATIENCE, Stack};
use tiphys_loadtest::tools;

use crate::rig::{builder, fan_out};

/// Of all that runs have stored but their parcels.
const STORED_BYTES: &str = "SELECT (SELECT COALESCE(SUM(length(body)), 0) FROM texts)
    + (SELECT SUM(length(head) + length(data)) FROM shards) + (SELECT SUM(length(node) + length(data)) FROM nodes)";
const LONGEST_ROW: &str =
    "SELECT GREATEST((SELECT MAX(length(data)) FROM shards), (SELECT MAX(length(data)) FROM nodes))";

fn simulation(flags: &[&str]) -> Result<Option<Simulation>> {
    tools::require("initdb")
        .map(|_| Simulation::start(Path::new(env!("CARGO_BIN_EXE_tiphys")), 512, flags))
        .transpose()
}

#[track_caller]
fn assert_ended(simulation: &Simulation, summary: &Value, phase: &str) {
    assert_eq!(summary["run"]["phase"], phase, "{summary:#}");
    for record in [simulation.coordinator(), simulation.workers()] {
        assert_eq!((record.kills, record.crashes), (0, 0), "{}", simulation.log());
    }
}

#[test]
fn a_list_that_every_item_reads_or_loops_over_is_not_copied_into_its_shards() -> Result<()> {
    const ITEMS: usize = 1000;
    let Some(simulation) = simulation(&["--shard-size=10"])? else { return Ok(()) };
    for workflow in [workloads::picking("pick", ITEMS), workloads::long_list("param", ITEMS)] {
        let before = simulation.count(STORED_BYTES)?;
        let summary = simulation.run(&workflow)?;
        assert_ended(&simulation, &summary, "Succeeded");
        assert_eq!(summary["pods"]["succeeded"], ITEMS + 1);
        // A copy of the list in each shard would add 4,000 an item.
        assert!(simulation.count(STORED_BYTES)? - before < ITEMS * 1000);
        assert!(simulation.count(LONGEST_ROW)? < 1000);
    }
    Ok(())
}

#[test]
fn gathered_results_are_stored_once_and_reach_their_reader_whole() -> Result<()> {
    let Some(simulation) = simulation(&["--shard-size=50"])? else { return Ok(()) };
    assert_ended(&simulation, &simulation.run(&workloads::gathered_records("wf", 200, 500))?, "Succeeded");
    // The items' results are all alike, and the loop and its reader share the list.
    assert!(simulation.count(STORED_BYTES)? < 200 * 500 * 46 + 300_000);
    assert!(simulation.count("SELECT MAX(length(body)) FROM texts")? <= 1 << 20);
    Ok(())
}

#[test]
fn gathering_past_the_limit_is_an_error_however_it_is_read() -> Result<()> {
    let Some(simulation) = simulation(&[])? else { return Ok(()) };
    let workflows =
        [workloads::gathered_texts("read", 2, 1), workloads::gathered_or_default("defaulted", 2, 1)];
    for (mut workflow, site) in workflows.into_iter().zip(["read", "defaulted"]) {
        // The items pass one text on and run nothing, so that only the gathering is large.
        let templates = &mut workflow["spec"]["templates"];
        templates[0]["steps"][0][0]["withSequence"]["count"] = "520".into();
        templates[1] = json!({"name": "give", "steps": [[{"name": "none", "template": "check", "when": "false",
            "arguments": {"parameters": [{"name": "value", "value": ""}]}}]],
            "outputs": {"parameters": [{"name": "text", "valueFrom": {"parameter": "{{workflow.parameters.text}}"}}]}});
        workflow["spec"]["arguments"] =
            json!({"parameters": [{"name": "text", "value": "x".repeat(256 << 10)}]});
        let workflow =
            serde_json::from_str(&workflow.to_string().replace("outputs.result", "outputs.parameters.text"))?;
        let summary = simulation.run(&workflow)?;
        assert!(summary.to_string().contains("limit of 128 MiB"), "{site}: {summary:#}");
        assert_ne!(summary["run"]["phase"], "Succeeded");
        assert_eq!(summary["pods"]["succeeded"], 0);
    }
    Ok(())
}

#[test]
fn a_handler_that_loops_over_the_failures_stores_them_once() -> Result<()> {
    const ITEMS: usize = 500;
    let Some(simulation) = simulation(&["--shard-size=10"])? else { return Ok(()) };
    let summary = simulation.run(&workloads::reported_failures("wf", ITEMS))?;
    assert_ended(&simulation, &summary, "Failed");
    assert_eq!(summary["pods"]["succeeded"], ITEMS + 2, "the items, their group and their template");
    assert!(simulation.count(STORED_BYTES)? < ITEMS * 3000);
    Ok(())
}

#[test]
fn a_retry_that_makes_no_pod_is_paced_and_can_be_terminated() -> Result<()> {
    let Some(simulation) = simulation(&[])? else { return Ok(()) };
    let rest = simulation.rest()?;
    rest.submit(&workloads::endless_retry("wf"))?;
    poll("it waits", PATIENCE, || {
        Ok(rest.summary("wf")?["why"].to_string().contains("Backoff").then_some(()))
    })?;
    rest.terminate("wf")?;
    poll("it has ended", PATIENCE, || rest.final_phase("wf"))?;
    assert!(simulation.count("SELECT COUNT(*) FROM nodes")? < 100);
    Ok(())
}

#[test]
fn a_simulated_container_set_keeps_the_log_of_each_member() -> Result<()> {
    let Some(simulation) = simulation(&[])? else { return Ok(()) };
    let members =
        ["first", "second"].map(|name| json!({"name": name, "image": "busybox", "command": ["true"]}));
    let mut workflow = workloads::one_pod("wf");
    workflow["spec"] = json!({"entrypoint": "main", "archiveLogs": true,
        "templates": [{"name": "main", "containerSet": {"containers": members}}]});
    assert_ended(&simulation, &simulation.run(&workflow)?, "Succeeded");
    let rest = simulation.rest()?;
    let node = &rest.get(&format!("{}/wf", rest.workflows()))?["status"]["nodes"]["wf"];
    assert_eq!((node["type"].as_str(), node["message"].as_str()), (Some("Pod"), None), "{node:#}");
    Ok(())
}

#[test]
fn recursion_without_end_stops_at_the_limit_on_depth() -> Result<()> {
    let Some(simulation) = simulation(&[])? else { return Ok(()) };
    let summary = simulation.run(&workloads::forking_recursion("wf"))?;
    assert_ended(&simulation, &summary, "Error");
    assert!(summary["run"]["message"].to_string().contains("may nest 100 deep"), "{summary:#}");
    assert!(simulation.count("SELECT COUNT(*) FROM nodes")? < 5000);
    Ok(())
}

#[test]
fn a_run_whose_shards_together_pass_the_limit_on_nodes_ends_in_error() -> Result<()> {
    let builder = builder().shard_size(5).coordinator_flags(["--max-nodes=20"]).script(|_| Script::hold());
    let Some(stack) = builder.start() else { return Ok(()) };
    stack.submit(&fan_out("wf", 30, ""))?;
    let workflow = stack.wait_for_phase("wf", "Error")?;
    assert_eq!(workflow.status.message, "the run has passed the limit of 20 nodes");
    stack.check().map(drop)
}

#[test]
fn a_memoized_loop_keeps_a_small_configmap_and_the_rest_in_the_database() -> Result<()> {
    const ITEMS: usize = 400;
    let Some(stack) = builder().start() else { return Ok(()) };
    let run = |name| {
        stack.wait_for_phase(&stack.create(workloads::memoized_loop(name, ITEMS, "cache"))?, "Succeeded")?;
        anyhow::Ok(stack.check()?.pods_ran)
    };
    assert_eq!((run("miss")?, run("hit")?), (ITEMS, ITEMS));
    let map: Value = serde_json::from_str(&stack.kubectl(&["get", "configmap", "cache", "-o", "json"])?)?;
    let near = map["data"].as_object().map_or(0, |entries| entries.len());
    assert!(near < 150 && stack.sql("SELECT COUNT(*) FROM memos")? == (ITEMS - near).to_string(), "{near}");

    stack.kubectl(&["delete", "configmap", "cache"])?;
    stack.coordinator(0).restart()?;
    stack.wait_for("the entries are gone", || {
        Ok((stack.sql("SELECT COUNT(*) FROM memos")? == "0").then_some(()))
    })
}

#[test]
fn a_manifest_that_refers_to_more_than_16_mib_is_refused_by_the_api_and_at_admission() -> Result<()> {
    const REFUSAL: &str = "refers to pass the limit of 16 MiB";
    let Some(stack) = builder().start() else { return Ok(()) };
    let mut parameters = Vec::new();
    for name in (0..17).map(|index| format!("map-{index}")) {
        let metadata = json!({"name": name, "labels": {"workflows.argoproj.io/configmap-type": "Parameter"}});
        let data = json!({"key": "value", "padding": "x".repeat(1_000_000)});
        stack.create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}))?;
        parameters
            .push(json!({"name": name, "valueFrom": {"configMapKeyRef": {"name": name, "key": "key"}}}));
    }
    let referring_to = |count: usize| {
        let mut workflow = workloads::one_pod(&format!("of-{count}"));
        workflow["spec"]["arguments"] = json!({"parameters": parameters[..count]});
        workflow
    };
    stack.wait_until_ready()?;
    let refusal = stack.rest()?.submit(&referring_to(17)).unwrap_err().to_string();
    assert!(refusal.contains("400") && refusal.contains(REFUSAL), "{refusal}");
    let message = stack.wait_for_phase(&stack.create(referring_to(17))?, "Failed")?.status.message;
    assert!(message.contains(REFUSAL), "{message}");

    stack.wait_for_phase(&stack.rest()?.submit(&referring_to(16))?, "Succeeded")?;
    assert_eq!(stack.check()?.pods_ran, 1);
    Ok(())
}

/// Eight megabytes of JSON that take most of a gigabyte once they are parsed.
const DEADLY_DATA: &str = r#"'{"vars":{"x":[' || repeat('{"a":0},', 1000000) || '0]}}'"#;

/// Damages one of two runs with `statement`, in which `SHARD` is a child shard of the first.
fn only_its_run_ends(statement: &str, cause: &str, deaths: impl Fn(&Stack) -> u32) -> Result<()> {
    let builder =
        builder().workers(1).shard_size(2).lease_seconds(2).memory_cap(200).script(|_| Script::hold());
    let Some(stack) = builder.start() else { return Ok(()) };
    stack.submit(&fan_out("damaged", 4, ""))?;
    stack.submit(&fan_out("other", 4, ""))?;
    stack.wait_until("all pods run", || stack.kubelet().running() == 8)?;
    let shard = "(SELECT MAX(id) FROM shards WHERE run = (SELECT id FROM runs WHERE name = 'damaged'))";
    stack.sql(&statement.replace("SHARD", shard))?;

    stack.wait_until("the damaged shard's pods are killed", || stack.kubelet().running() == 6)?;
    stack.kubelet().release_all();
    stack.wait_for_phase("other", "Succeeded")?;
    let message = stack.wait_for_phase("damaged", "Error")?.status.message;
    assert!(message.contains(cause), "{message}");
    assert_eq!(deaths(&stack), 4);
    stack.check()?;
    stack.kubectl(&["delete", "workflow", "damaged"]).map(drop)
}

#[test]
fn a_shard_that_kills_its_worker_ends_only_its_own_run() -> Result<()> {
    let damage = format!(
        "UPDATE shards SET data = convert_to({DEADLY_DATA}, 'UTF8'), version = version + 1 WHERE id = SHARD;
         INSERT INTO shard_mail (shard, letter) VALUES (SHARD, '\"Start\"')"
    );
    only_its_run_ends(&damage, "handled a shard of this run", |stack| stack.worker(0).record().kills)
}

#[test]
fn a_letter_that_kills_the_leader_ends_only_its_own_run() -> Result<()> {
    let damage = format!(
        r#"INSERT INTO coordinator_mail (run, shard, letter)
           SELECT run, id, convert_to('{{"Offer":{{"data":' || {DEADLY_DATA} || '}}}}', 'UTF8') FROM shards WHERE id = SHARD"#
    );
    only_its_run_ends(&damage, "handled a letter of this run", |stack| stack.coordinator(0).record().kills)
}
