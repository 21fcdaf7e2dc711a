//! CronWorkflows on a real API server and PostgreSQL, with a scripted kubelet.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};
use tiphys_loadtest::kubelet::Script;
use tiphys_loadtest::proxy::Condition;
use tiphys_loadtest::stack::{Link, Stack};
use tiphys_model::labels;

use crate::cleanup::workflow;
use crate::rig::{builder, leader};

fn cron(name: &str, mut spec: Value, workflow_spec: Value) -> Value {
    spec["workflowSpec"] = workflow("", workflow_spec)["spec"].take();
    json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "CronWorkflow", "metadata": {"name": name}, "spec": spec})
}

fn path(stack: &Stack, name: &str) -> String {
    format!("/apis/argoproj.io/v1alpha1/namespaces/{}/cronworkflows/{name}", stack.namespace())
}

fn wait_for_status(stack: &Stack, name: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Result<Value> {
    stack.wait_for(what, || Ok(Some(stack.api().get(&path(stack, name))?["status"].take()).filter(&holds)))
}

/// The query is held for `HOLD_SECONDS` after the pod has started, or else just long enough to see that it is.
#[test]
fn cron_run_starts_on_time_while_its_estimate_is_held() -> Result<()> {
    let Some(stack) = builder().proxies().script(|_| Script::hold()).start() else { return Ok(()) };
    let first_pod = |name: &str| {
        let seen = Instant::now();
        let is_its = |pod: &_| tiphys_loadtest::objects::Pod::workflow(pod) == Some(name);
        stack.wait_until("its pod starts", || stack.kubelet().pods().iter().any(|pod| is_its(pod)))?;
        anyhow::Ok(seen.elapsed())
    };
    // The second is the measure, since the first waits for the servers. It is labelled late so that it
    // asks for no estimate: a statement's text crosses a connection only once.
    first_pod(&stack.create(workflow("first", json!({})))?)?;
    let ordinary = first_pod(&stack.create(workflow("earlier", json!({})))?)?;
    let label = json!({"metadata": {"labels": {labels::CRON_WORKFLOW: "nightly"}}});
    stack.api().patch(&stack.workflow_path("earlier"), &label)?;
    stack.kubelet().release(|_| true);
    stack.wait_for("both are settled", || {
        Ok((stack.sql("SELECT COUNT(*) FROM runs WHERE settled")?.trim() == "2").then_some(()))
    })?;

    stack.coordinator(0).set_link(Link::Database, Condition::Holding("duration_estimate"))?;
    stack.create(cron(
        "nightly",
        json!({"schedule": "@every 2s", "concurrencyPolicy": "Forbid"}),
        json!({}),
    ))?;
    let child = stack.wait_for("the cron fires", || {
        Ok(stack
            .workflows()?
            .into_iter()
            .map(|it| it.metadata.name)
            .find(|name| name.starts_with("nightly-")))
    })?;
    eprintln!(
        "first pod: {:?} for the cron's workflow, {ordinary:?} for an ordinary one",
        first_pod(&child)?
    );
    let estimate =
        || anyhow::Ok(stack.api().get(&stack.workflow_path(&child))?["status"]["estimatedDuration"].as_i64());
    let hold = std::env::var("HOLD_SECONDS").map_or(Ok(3), |seconds| seconds.parse())?;
    std::thread::sleep(Duration::from_secs(hold));
    assert_eq!(estimate()?, None);

    stack.coordinator(0).set_link(Link::Database, Condition::Healthy)?;
    let took = stack.sql("SELECT finished_at / 1000 - started_at / 1000 FROM runs WHERE name = 'earlier'")?;
    assert_eq!(stack.wait_for("the estimate appears", estimate)?, took.trim().parse::<i64>()?.max(1));
    assert_eq!(stack.workflows()?.len(), 3, "Forbid has passed over the ticks meanwhile");
    stack.check().map(drop)
}

#[test]
fn each_tick_fires_once_across_a_killed_leader_though_its_child_is_deleted() -> Result<()> {
    let Some(stack) = builder().coordinators(2).lease_seconds(3).start() else { return Ok(()) };
    let spec = json!({"schedules": ["@every 2s"], "successfulJobsHistoryLimit": 0});
    stack.wait_until_ready()?;
    stack.create(cron("beat", spec, json!({"ttlStrategy": {"secondsAfterCompletion": 0}})))?;
    let succeeded = |status: &Value| status["succeeded"].as_u64().unwrap_or(0);
    let before = succeeded(&wait_for_status(&stack, "beat", "one has succeeded", |it| succeeded(it) >= 1)?);

    // The gap is most of a lease, and so holds a tick.
    leader(&stack)?.kill();
    wait_for_status(&stack, "beat", "four more have succeeded", |it| succeeded(it) >= before + 4)?;
    stack.api().patch(&path(&stack, "beat"), &json!({"spec": {"suspend": true}}))?;
    let status = stack.wait_for("all are counted and deleted", || {
        let is_empty = stack.workflows()?.is_empty();
        let status = stack.api().get(&path(&stack, "beat"))?["status"].take();
        Ok(Some(status).filter(|status| is_empty && status["active"] == json!([])))
    })?;

    let names = stack.sql("SELECT name FROM runs ORDER BY name")?;
    let ticks: Vec<u64> =
        names.lines().map(|name| name["beat-".len()..].parse()).collect::<Result<_, _>>()?;
    assert!(ticks.windows(2).all(|pair| pair[1] == pair[0] + 2), "{ticks:?}");
    assert_eq!(succeeded(&status), ticks.len() as u64);
    assert_eq!(stack.check()?.pods_ran, ticks.len());
    Ok(())
}

#[test]
fn invalid_crons_get_a_condition_and_a_valid_one_replaces_and_stops() -> Result<()> {
    let Some(stack) = builder().script(|_| Script::hold()).start() else { return Ok(()) };
    stack.create(cron("minute", json!({"schedule": "61 * * * *"}), json!({})))?;
    stack.create(cron("entry", json!({"schedule": "@every 1s"}), json!({"entrypoint": "absent"})))?;
    let spec = json!({
        "schedule": "@every 3s",
        "concurrencyPolicy": "Replace",
        "stray": true,
        "stopStrategy": {"expression": "cronworkflow.failed >= 1"},
        "workflowMetadata": {"labels": {"team": "blue"}},
    });
    stack.create(cron("good", spec, json!({})))?;
    for (name, cause) in [("minute", "the minute must be"), ("entry", "absent")] {
        let status =
            wait_for_status(&stack, name, "it is invalid", |it| it["conditions"][0]["type"] == "SpecError")?;
        assert!(status["conditions"][0]["message"].as_str().unwrap().contains(cause), "{status}");
    }
    let status = wait_for_status(&stack, "good", "it has stopped", |it| it["phase"] == "Stopped")?;
    let warning = json!({"type": "SpecWarning", "status": "True", "message": "spec.stray: unknown field"});
    assert_eq!(status["conditions"], json!([warning]));
    let children = stack.workflows()?;
    assert!(
        children
            .iter()
            .all(|it| it.metadata.name.starts_with("good-") && it.metadata.labels["team"] == "blue")
    );
    assert!(children.iter().any(|it| it.status.message.contains("Terminate")), "{children:?}");
    stack.check().map(drop)
}
