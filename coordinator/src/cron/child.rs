//! The Workflows of a CronWorkflow: making one, and what a cron needs to know of one.

use serde_json::{Map, Value, json};
use tiphys_cluster::Kind;
use tiphys_lang::gofmt;
use tiphys_model::{Phase, Time, labels};

use crate::objects::{awaits_archiving, controller, owned_by, text, time};

const INHERITED: [&str; 4] = [
    "workflows.argoproj.io/creator",
    "workflows.argoproj.io/creator-email",
    "workflows.argoproj.io/creator-preferred-username",
    labels::INSTANCE_ID,
];

/// The Workflow of one tick. Its name makes a second create fail.
pub fn workflow(cron: &Value, tick: Time) -> Value {
    let (metadata, extra) = (&cron["metadata"], &cron["spec"]["workflowMetadata"]);
    let name = text(&metadata["name"]);
    let map = |value: &Value| value.as_object().cloned().unwrap_or_default();
    let mut own_labels: Map<_, _> = map(&metadata["labels"]);
    own_labels.retain(|key, _| INHERITED.contains(&key.as_str()));
    own_labels.extend(map(&extra["labels"]));
    own_labels.insert(labels::CRON_WORKFLOW.into(), name.into());
    let mut annotations = map(&extra["annotations"]);
    annotations.insert(labels::SCHEDULED_TIME.into(), gofmt::rfc3339(tick).into());
    json!({
        "apiVersion": Kind::Workflow.api_version(),
        "kind": Kind::Workflow.as_str(),
        "metadata": {
            "name": format!("{name}-{}", tick.as_secs()),
            "namespace": metadata["namespace"],
            "labels": own_labels,
            "annotations": annotations,
            "finalizers": extra["finalizers"].as_array().cloned().unwrap_or_default(),
            "ownerReferences": owned_by(Kind::CronWorkflow, name, text(&metadata["uid"])),
        },
        "spec": cron["spec"]["workflowSpec"],
    })
}

#[derive(Clone, Debug, PartialEq)]
pub struct Child {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub cron_name: String,
    pub cron_uid: String,
    /// `None` for one that was submitted by hand, with `--from`.
    pub tick: Option<Time>,
    /// `None` until it has finished.
    pub outcome: Option<Phase>,
    pub finished_at: Option<Time>,
    /// It is being deleted or terminated already.
    pub leaving: bool,
    pub awaits_archiving: bool,
}

impl Child {
    /// A cron knows of a Workflow that it owns and that has its name as a label.
    pub fn listed(workflow: &Value) -> Option<Self> {
        Self::of(workflow)
            .filter(|child| workflow["metadata"]["labels"][labels::CRON_WORKFLOW] == child.cron_name)
    }

    /// `None` if no CronWorkflow owns it.
    pub fn of(workflow: &Value) -> Option<Self> {
        let (metadata, status) = (&workflow["metadata"], &workflow["status"]);
        let (name, owner) = (text(&metadata["name"]), controller(workflow, Kind::CronWorkflow)?);
        let outcome = Phase::parse(text(&status["phase"])).filter(|phase| phase.is_terminal());
        let tick = time(&metadata["annotations"][labels::SCHEDULED_TIME]);
        Some(Self {
            name: name.into(),
            uid: text(&metadata["uid"]).into(),
            resource_version: text(&metadata["resourceVersion"]).into(),
            cron_name: text(&owner["name"]).into(),
            cron_uid: text(&owner["uid"]).into(),
            tick: tick.filter(|tick| name == format!("{}-{}", text(&owner["name"]), tick.as_secs())),
            outcome,
            finished_at: time(&status["finishedAt"]),
            leaving: !metadata["deletionTimestamp"].is_null()
                || outcome.is_none() && workflow["spec"]["shutdown"] == "Terminate",
            awaits_archiving: awaits_archiving(workflow),
        })
    }
}
