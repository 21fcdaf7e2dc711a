//! The inside stays inside: TLS on the workers' stream, and no secret in anything that is shown.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;
use tiphys_loadtest::kubelet::Script;
use tiphys_loadtest::stack::{DATABASE_PASSWORD, Stack};
use tiphys_loadtest::tools;
use tiphys_model::exec::{LINK_VAR, Link};

use super::{ends_tidy, storm_of_errors, wait_for_metric};
use crate::rig::{builder, fan_out, wait_for_running_pods, why, workflow};
use tiphys_loadtest::tools::write_certificate;

#[test]
fn the_grpc_stream_runs_over_tls_and_only_to_a_certificate_that_the_worker_trusts() -> Result<()> {
    let Some(_) = tools::require("openssl") else { return Ok(()) };
    let folder = tempfile::tempdir()?;
    let [certificate, key, trusted, unused] =
        ["tls.crt", "tls.key", "ca.crt", "ca.key"].map(|name| folder.path().join(name).display().to_string());
    write_certificate(&certificate, &key)?;
    write_certificate(&trusted, &unused)?;
    let builder = builder().coordinator_flags(["--grpc-certificate", &certificate, "--grpc-key", &key]);
    let Some(stack) = builder.worker_flags(["--grpc-ca", &trusted]).start() else { return Ok(()) };
    stack.submit(&fan_out("wf", 2, ""))?;

    stack.wait_for("the worker has refused the certificate", || {
        Ok(fs::read_to_string(stack.worker(0).log())?.contains("invalid peer certificate").then_some(()))
    })?;
    why(&stack, "wf", "UnownedSlots")?;
    assert!(stack.sql("SELECT url FROM leader")?.starts_with("https://"));

    fs::copy(&certificate, &trusted)?;
    stack.worker(0).restart()?;
    stack.wait_for_phase("wf", "Succeeded")?;
    ends_tidy(&stack, 2)
}

/// All that a user or an operator can see just now, but for the logs and the pods' own specs.
fn shown(stack: &Stack) -> Result<String> {
    let mut text = stack.api().get(&stack.workflow_path("wf"))?.to_string();
    text += &stack.api().get(&format!("/api/v1/namespaces/{}/events", stack.namespace()))?.to_string();
    for command in ["why", "get"] {
        text += &stack.tiphys(&[command, "wf", "-o", "json"])?;
    }
    for server in stack.servers() {
        text += &server.metrics()?.text;
        text += &server.get("/readyz").unwrap_or_else(|error| error.to_string());
    }
    Ok(text)
}

#[test]
fn no_secret_is_in_a_log_a_metrics_page_or_a_status_after_a_run_with_faults() -> Result<()> {
    let builder = builder().own_database().lease_seconds(3).env("TIPHYS_LOG_LEVEL", "debug");
    let builder = builder.coordinator_flags(["--api-url", "http://127.0.0.1:1"]).script(|_| Script::hold());
    let Some(mut stack) = builder.start() else { return Ok(()) };
    let url = stack.database_url().replacen('@', &format!(":{DATABASE_PASSWORD}@"), 1);
    stack.worker_mut(0).set_flag("--database-url", &format!("{url}?sslpassword={DATABASE_PASSWORD}"));
    let templates = "
  templates:
  - {name: main, steps: [[{name: first, template: script}], [{name: second, template: script}]]}
  - {name: script, script: {image: busybox, command: [sh], source: SOURCE}}";
    // Too large for a pod's spec, so that the pod needs its token.
    stack.submit(&workflow("wf", &templates.replace("SOURCE", &"x".repeat(200_000))))?;
    wait_for_running_pods(&stack, 1)?;

    let storm = storm_of_errors(&stack)?;
    stack.kubelet().release_all();
    why(&stack, "wf", "ApiServer")?;
    let mut text = shown(&stack)?;

    stack.postgres().kill();
    // A server that starts now has the most reason to name its database.
    stack.worker(0).restart()?;
    wait_for_metric(&stack, stack.worker(0), "tiphys_database_errors_total", &[])?;
    text += &shown(&stack)?;
    drop(storm);
    stack.restart_database(Duration::ZERO)?;
    stack.wait_for_phase("wf", "Succeeded")?;
    text += &shown(&stack)?;
    for server in stack.servers() {
        text += &String::from_utf8_lossy(&fs::read(server.log())?);
    }

    let spec: Value = serde_json::from_str(&stack.sql("SELECT convert_from(spec, 'UTF8') FROM runs")?)?;
    let mut secrets = vec![
        ("the database's password", DATABASE_PASSWORD.to_owned()),
        ("the stream's secret", stack.sql("SELECT secret FROM meta")?),
        (
            "the run's secret",
            spec["settings"]["secret"].as_str().context("the run has no secret")?.to_owned(),
        ),
        ("the caller's token", stack.token()?),
    ];
    for server in stack.servers() {
        let kubeconfig = fs::read(stack.logs().join(format!("{}.kubeconfig", server.name())))?;
        let user = serde_json::from_slice::<Value>(&kubeconfig)?["users"][0]["user"].take();
        secrets.push(("a server's token", user["token"].as_str().context("it has no token")?.to_owned()));
    }
    for pod in stack.pods()? {
        let pod = stack.api().get(&stack.pod_path(pod.name()))?;
        let mut variables = pod["spec"]["initContainers"][0]["env"].as_array().into_iter().flatten();
        let link = variables.find(|it| it["name"] == LINK_VAR).and_then(|it| it["value"].as_str());
        let Link { token, .. } = serde_json::from_str(link.context("the pod has no link")?)?;
        secrets.push(("an attempt's token", token.rsplit('~').next().unwrap_or_default().to_owned()));
    }
    assert!(text.contains("DEBUG") && text.contains("sslpassword") && secrets.len() == 8);
    for (what, secret) in secrets {
        assert!(secret.len() >= 16, "{what} is too short to search for");
        assert_eq!(text.lines().find(|line| line.contains(&secret)), None, "{what} is shown");
    }
    ends_tidy(&stack, 2)
}
