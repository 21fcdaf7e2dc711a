//! What the modules `faults`, `reports` and `node` share: a stack, manifests and waits.

use anyhow::{Context, Result};
use tiphys_loadtest::objects::{Node, Workflow};
use tiphys_loadtest::stack::{Builder, Mode, Stack};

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
