//! An API server that restarts, fails, throttles or refuses.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use tiphys_loadtest::api::pods_path;
use tiphys_loadtest::faults::Storm;
use tiphys_loadtest::kubelet::Script;
use tiphys_loadtest::proxy::Condition;
use tiphys_loadtest::stack::{Link, Stack};
use tiphys_loadtest::tools;

use super::{ends_tidy, storm_of_errors, wait_for_metric};
use crate::rig::{builder, fan_out, node, wait_for_running_pods, wait_for_started_pods, why};

fn requests(stack: &Stack, labels: &[(&str, &str)]) -> Result<f64> {
    Ok(stack.worker(0).metrics()?.sum("tiphys_kubernetes_requests_total", labels).unwrap_or_default())
}

fn namespace_path(stack: &Stack) -> String {
    format!("/api/v1/namespaces/{}", stack.namespace())
}

#[test]
fn an_api_server_restart_and_an_expired_watch() -> Result<()> {
    let builder = builder().own_control_plane().proxies().shard_size(2).script(|_| Script::hold());
    let Some(stack) = builder.start() else { return Ok(()) };
    stack.submit(&fan_out("wf", 8, "parallelism: 4"))?;
    wait_for_running_pods(&stack, 4)?;
    let lists = requests(&stack, &[("verb", "list"), ("outcome", "ok")])?;

    // The new API server has no history of these ends, so only a list can show them.
    stack.servers().try_for_each(|server| server.set_link(Link::Kubernetes, Condition::Cut))?;
    stack.kubelet().release(|_| true);
    wait_for_running_pods(&stack, 0)?;
    stack.submit(&fan_out("unseen", 1, ""))?;
    stack.restart_api_server(Duration::ZERO)?;
    stack.kubelet().release_all();
    stack.servers().try_for_each(|server| server.set_link(Link::Kubernetes, Condition::Healthy))?;

    for name in ["wf", "unseen"] {
        stack.wait_for_phase(name, "Succeeded")?;
    }
    assert!(requests(&stack, &[("verb", "list"), ("outcome", "ok")])? > lists, "the watch did not expire");
    ends_tidy(&stack, 9)
}

#[test]
fn a_storm_of_5xx_delays_and_why_says_so() -> Result<()> {
    let Some(stack) = builder().script(|_| Script::hold()).start() else { return Ok(()) };
    stack.submit(&fan_out("wf", 8, "parallelism: 4"))?;
    wait_for_running_pods(&stack, 4)?;

    let storm = storm_of_errors(&stack)?;
    stack.kubelet().release_all();
    assert!(why(&stack, "wf", "ApiServer")?.contains("failed calling webhook"));
    wait_for_started_pods(&stack, 4)?;
    drop(storm);

    assert_eq!(stack.wait_for_phase("wf", "Succeeded")?.status.progress, "8/8");
    ends_tidy(&stack, 8)
}

#[test]
fn a_storm_of_429_delays() -> Result<()> {
    let Some(stack) = builder().start() else { return Ok(()) };
    let storm = Storm::of_throttling(&stack)?;
    // Only requests that overlap are turned away, so work is added until some have been.
    let mut names = Vec::new();
    while requests(&stack, &[("resource", "pods"), ("outcome", "unavailable")])? == 0.0 {
        assert!(names.len() < 30, "no request was throttled");
        names.push(stack.submit(&fan_out(&format!("wf-{}", names.len()), 12, ""))?);
        stack.wait_until("it has a pod", || {
            stack.checker().progress().pods_created > 12 * (names.len() - 1)
        })?;
    }
    drop(storm);

    for name in &names {
        stack.wait_for_phase(name, "Succeeded")?;
    }
    ends_tidy(&stack, 12 * names.len())
}

#[test]
fn a_denied_pod_is_an_error_of_its_step_with_the_reason() -> Result<()> {
    let Some(stack) = builder().start() else { return Ok(()) };
    let policy = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    stack.api().patch(&namespace_path(&stack), &policy)?;
    let pod = json!({"metadata": {"name": "a"}, "spec": {"containers": [{"name": "a", "image": "a"}]}});
    let rehearsal = format!("{}?dryRun=All", pods_path(stack.namespace()));
    stack.wait_until("the policy holds", || stack.api().create(&rehearsal, &pod).is_err())?;

    stack.submit(&fan_out("wf", 1, ""))?;
    let workflow = stack.wait_for_workflow("wf", "has ended", |it| it.is_finished())?;
    let denied = node(&workflow, "item(0:0)")?;
    assert!(denied.phase == "Error" && denied.message.contains("violates PodSecurity"), "{denied:?}");
    assert_eq!(workflow.status.phase, "Failed");
    ends_tidy(&stack, 0)
}

/// One test, since each part needs a control plane with Kubernetes' controllers or all of its namespaces.
#[test]
fn a_full_quota_then_the_namespaces_parallelism_label_then_the_namespace_deleted() -> Result<()> {
    let builder = builder().all_namespaces().shard_size(2).script(|_| Script::hold());
    let Some(stack) = tools::require("kube-controller-manager").and_then(|_| builder.start()) else {
        return Ok(());
    };
    let _controllers = stack.control_plane().start_controllers(&["resourcequota", "namespace"])?;
    let limit = json!({"metadata": {"labels": {"workflows.argoproj.io/parallelism-limit": "1"}}});
    stack.api().patch(&namespace_path(&stack), &limit)?;
    stack.submit("{apiVersion: v1, kind: ResourceQuota, metadata: {name: two}, spec: {hard: {pods: 2}}}")?;
    let quota = format!("{}/resourcequotas/two", namespace_path(&stack));
    stack.wait_for("the quota holds", || Ok(stack.api().get(&quota)?["status"].get("used").map(drop)))?;

    stack.submit(&fan_out("first", 4, ""))?;
    wait_for_running_pods(&stack, 2)?;
    wait_for_metric(&stack, stack.worker(0), "tiphys_kubernetes_requests_total", &[("outcome", "quota")])?;
    let reason = why(&stack, "first", "Quota")?;
    assert!(reason.contains("ResourceQuota") && reason.contains("exceeded quota: two"), "{reason}");

    stack.submit(&fan_out("second", 4, ""))?;
    stack.wait_for_workflow("second", "is postponed", |it| it.status.message.contains("postponed"))?;
    stack.wait_for("the first has ended", || {
        stack.kubelet().release(|pod| pod.workflow() == Some("first"));
        Ok(stack.workflow("first")?.is_finished().then_some(()))
    })?;
    stack.wait_for_phase("first", "Succeeded")?;

    // One run has pods that run and pods that wait for the quota, and another is queued.
    wait_for_started_pods(&stack, 6)?;
    wait_for_running_pods(&stack, 2)?;
    stack.submit(&fan_out("third", 1, "suspend: true"))?;
    stack.wait_for_workflow("third", "is postponed", |it| it.status.message.contains("postponed"))?;
    stack.api().delete(&namespace_path(&stack))?;
    stack.wait_for("the namespace is gone", || {
        let namespaces = stack.api().get("/api/v1/namespaces")?;
        let mut names =
            namespaces["items"].as_array().into_iter().flatten().map(|it| &it["metadata"]["name"]);
        Ok(names.all(|name| name != stack.namespace()).then_some(()))
    })?;
    stack.wait_for("every run is archived", || {
        Ok((stack.sql("SELECT count(*) FROM runs WHERE settled AND NOT object_exists")? == "3").then_some(()))
    })?;
    assert_eq!(stack.sql("SELECT count(*) FROM runs WHERE phase = 'Succeeded'")?, "1");
    let verdict = stack.check()?;
    assert_eq!((verdict.peak_pods, verdict.leftovers.pods), (2, 0));
    Ok(())
}
