//! What the tests on a real API server share: a stack, manifests and waits.

use anyhow::{Context, Result, anyhow};
use serde_json::Value;
use tiphys_loadtest::objects::{Node, Workflow};
use tiphys_loadtest::stack::{Builder, Mode, Server, Stack};

use crate::local::TIPHYS;

pub fn builder() -> Builder {
    Stack::builder(TIPHYS)
}

/// A Workflow whose entrypoint is `main`. `spec` ends with its templates, to which `work` is added.
pub fn workflow(name: &str, spec: &str) -> String {
    format!(
        "apiVersion: argoproj.io/v1alpha1\nkind: Workflow\nmetadata: {{name: {name}}}\nspec:\n  entrypoint: main{spec}
  - {{name: work, container: {{image: 'busybox:local', command: ['true']}}}}\n"
    )
}

/// A Workflow of `pods` pods side by side, with these further lines in its spec.
pub fn fan_out(name: &str, pods: usize, fields: &str) -> String {
    let main = format!("[[{{name: item, template: work, withSequence: {{count: '{pods}'}}}}]]");
    workflow(name, &format!("\n  {fields}\n  templates:\n  - {{name: main, steps: {main}}}"))
}

/// Runs the argo CLI against the API server. It gives up if a status write comes between its read and
/// its own write, so it is then run again, as a person would.
pub fn argo(stack: &Stack, line: &str) -> Result<String> {
    let arguments: Vec<_> = line.split(' ').collect();
    stack.wait_for(line, || match stack.argo(Mode::Kubernetes, &arguments) {
        Err(error) if format!("{error:#}").contains("has been modified") => Ok(None),
        result => Ok(Some(result)),
    })?
}

pub fn node<'a>(workflow: &'a Workflow, display_name: &str) -> Result<&'a Node> {
    workflow.node(display_name).with_context(|| format!("no node {display_name} in {:#?}", workflow.status))
}

pub fn wait_for_running_pods(stack: &Stack, count: usize) -> Result<()> {
    stack.wait_until(&format!("{count} pods run"), || stack.kubelet().running() == count)
}

pub fn wait_for_started_pods(stack: &Stack, count: usize) -> Result<()> {
    stack.wait_until(&format!("{count} pods have started"), || {
        stack.checker().progress().pods_started == count
    })
}

/// Waits until `tiphys why` gives this cause, and returns that reason as JSON.
pub fn why(stack: &Stack, name: &str, cause: &str) -> Result<String> {
    stack.wait_for(&format!("{name} waits for {cause}"), || {
        let why: Value = serde_json::from_str(&stack.tiphys(&["why", name, "-o", "json"])?)?;
        let reason = why["reasons"].as_array().into_iter().flatten().find(|reason| reason["cause"] == cause);
        reason.map(|reason| Some(reason.to_string())).ok_or_else(|| anyhow!("{why}"))
    })
}

/// Waits until a halted workflow says that `pods` pods hold it up, and fails unless it is still Running.
pub fn wait_for_drain(stack: &Stack, name: &str, pods: usize) -> Result<()> {
    let text = format!("waiting for {pods} pod");
    let says_so = |it: &Workflow| it.status.message.contains(&text) || it.is_finished();
    let status = stack.wait_for_workflow(name, &format!("is {text}s"), says_so)?.status;
    assert_eq!(status.phase, "Running", "{}", status.message);
    Ok(())
}

pub fn shards(stack: &Stack) -> Result<usize> {
    Ok(stack.sql("SELECT count(*) FROM shards")?.trim().parse()?)
}

/// How many pods were started for the nodes whose names contain `step`.
pub fn pods_started(stack: &Stack, step: &str) -> Result<usize> {
    stack
        .checker()
        .history(|it| it.pods().filter(|pod| pod.started.is_some() && pod.step.contains(step)).count())
}

pub fn leader(stack: &Stack) -> Result<&Server> {
    stack.wait_for("one leads", || Ok(stack.coordinators().iter().find(|it| it.is_up() && it.leads())))
}
