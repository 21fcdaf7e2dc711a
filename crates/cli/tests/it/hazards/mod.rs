//! A small run of each fault, on real processes with a scripted kubelet. Each ends with the checker's verdict.

mod api_server;
mod database;
mod fleet;
mod meddling;
mod secrets;
mod tenants;

use anyhow::Result;
use serde_json::json;
use tiphys_loadtest::checker::History;
use tiphys_loadtest::control_plane::CONTENDER;
use tiphys_loadtest::faults::Storm;
use tiphys_loadtest::stack::{Server, Stack};

/// Waits until the series with these labels add up to more than nothing.
fn wait_for_metric(stack: &Stack, server: &Server, name: &str, labels: &[(&str, &str)]) -> Result<()> {
    stack.wait_for(&format!("{} has some {name} {labels:?}", server.name()), || {
        Ok(server.metrics()?.sum(name, labels).filter(|sum| *sum > 0.0).map(drop))
    })
}

/// Returns once the API server fails writes, as a rehearsed one to the workflow `wf` shows.
fn storm_of_errors(stack: &Stack) -> Result<Storm<'_>> {
    let (storm, struck) = (Storm::of_errors(stack)?, stack.control_plane().api(CONTENDER)?);
    let rehearsal = format!("{}?dryRun=All", stack.workflow_path("wf"));
    stack.wait_until("the storm has begun", || struck.patch(&rehearsal, &json!({})).is_err())?;
    Ok(storm)
}

/// The verdict: every promise was kept, `pods` pods ran, and nothing is left gated or held by a finalizer.
fn ends_tidy(stack: &Stack, pods: usize) -> Result<()> {
    stack.wait_for("nothing is left behind", || {
        let left = stack.checker().history(History::leftovers)?;
        anyhow::ensure!(left.gated_pods + left.pod_finalizers + left.workflow_finalizers == 0, "{left:?}");
        Ok(Some(()))
    })?;
    assert_eq!(stack.check()?.pods_ran, pods);
    Ok(())
}
