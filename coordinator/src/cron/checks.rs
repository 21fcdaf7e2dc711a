//! What the rest of the coordinator must ask before it starts or deletes a cron's Workflow.

use serde_json::Value;
use tiphys_cluster::{Kind, Objects, found};
use tiphys_engine::Program;
use tiphys_model::{Epoch, Run, labels};
use tiphys_store::Store;

use super::child::Child;
use super::decide::{is_ours, is_recorded};
use crate::objects::text;
use crate::trouble::Result;

/// Whether a cron has yet to record this finished Workflow. Were it deleted now, its tick could fire
/// again, or its outcome go uncounted.
pub(crate) async fn still_needs(
    objects: &dyn Objects,
    instance_id: Option<&str>,
    workflow: &Value,
) -> Result<bool> {
    let Some(child) = Child::listed(workflow) else { return Ok(false) };
    let cron =
        objects.get(Kind::CronWorkflow, text(&workflow["metadata"]["namespace"]), &child.cron_name).await;
    Ok(found(cron)?.is_some_and(|cron| is_ours(&cron, instance_id) && !is_recorded(&cron, &child)))
}

/// Kubernetes cannot fence a create, so a leader that was paused just before one may make a tick's
/// Workflow after its successor's has come and gone. The archive tells, and that one never starts.
pub(crate) async fn repeats_a_tick(
    store: &Store,
    leader: Epoch,
    run: &Run,
    program: &Program,
) -> Result<Option<String>> {
    let workflow = &program.spec.source.workflow;
    let epoch =
        workflow["metadata"]["annotations"][labels::FIRED_BY].as_str().and_then(|text| text.parse().ok());
    let is_deposed = run.generation == 0 && epoch.is_some_and(|epoch: i64| epoch < leader.0);
    let (true, Some(tick)) = (is_deposed, Child::of(workflow).and_then(|child| child.tick)) else {
        return Ok(None);
    };
    let message = || {
        format!(
            "this tick of the CronWorkflow has run before. To run it again, leave out the annotation {}",
            labels::FIRED_BY
        )
    };
    Ok(store.chores().had_namesake(run, tick).await?.then(message))
}
