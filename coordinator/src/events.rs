//! Argo's Kubernetes events, from the difference between two statuses of a Workflow.
//!
//! They are best effort: each is tried once, within a budget, and those of workflows go before those of nodes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use serde_json::{Value, json};
use tiphys_cluster::{Kind, Objects};
use tiphys_engine::{Program, names, view};
use tiphys_lang::configuration::WantedEvents;
use tiphys_lang::gofmt;
use tiphys_model::pod::PodRef;
use tiphys_model::{Node, Phase, Picture, Run, Time, labels};
use tokio::sync::Notify;
use tokio::time::MissedTickBehavior;

use crate::metrics::background as metrics;
use crate::mutex::lock;
use crate::objects::{text, time};

/// For each queue. It holds the node events of a few of the largest runs that have any.
const BACKLOG: usize = 2000;
const IN_FLIGHT: usize = 8;
/// Kubernetes' own limit for the newer events API.
const MESSAGE_BYTES: usize = 1024;

#[derive(Default)]
pub(crate) struct Events {
    /// Those of workflows, and those of nodes.
    queues: Mutex<[VecDeque<Value>; 2]>,
    added: Notify,
}

#[derive(Debug, PartialEq)]
struct Event {
    reason: String,
    message: String,
    is_warning: bool,
    /// Only a node's event has any.
    annotations: Value,
}

impl Events {
    /// The status `old` has been replaced by `new`, which shows `picture`.
    pub fn observe(
        &self,
        wanted: WantedEvents,
        program: Option<&Program>,
        picture: &Picture,
        entered: &[Phase],
        old: &Value,
        new: &Value,
    ) {
        let Picture { run, summary, .. } = picture;
        let is_small = summary.nodes as usize + summary.pods.unstarted as usize <= view::STATUS_ROWS;
        let phases = entered.iter().filter(|_| wanted.of_workflows);
        let of_phase = phases.filter_map(|phase| of_workflow(*phase, new));
        of_spec(old, new).into_iter().chain(of_phase).for_each(|event| self.add(run, None, event));
        if !(is_small && wanted.of_nodes) {
            return;
        }
        let pods = program.filter(|_| wanted.as_pods).map(|it| pods_by_node(it, picture)).unwrap_or_default();
        for event in of_nodes(&old["nodes"], &new["nodes"]) {
            self.add(run, pods.get(text(&event.annotations[labels::NODE_ID])), event);
        }
    }

    pub fn warn(&self, run: &Run, reason: &str, message: String) {
        self.add(
            run,
            None,
            Event { reason: reason.into(), message, is_warning: true, annotations: Value::Null },
        );
    }

    /// It is the Workflow's, unless there is a `pod`.
    fn add(&self, run: &Run, pod: Option<&PodRef>, event: Event) {
        let Event { reason, message, is_warning, mut annotations } = event;
        let queue = &mut lock(&self.queues)[usize::from(!annotations.is_null())];
        if queue.len() == BACKLOG {
            return metrics::event("dropped");
        }
        let now = gofmt::rfc3339(Time::now());
        let (kind, name, uid) = match pod {
            Some(PodRef { name, uid }) => {
                annotations["workflows.argoproj.io/workflow-name"] = run.name.as_str().into();
                annotations["workflows.argoproj.io/workflow-uid"] = run.uid.as_str().into();
                (Kind::Pod, name, uid)
            }
            None => (Kind::Workflow, &run.name, &run.uid),
        };
        let (api_version, kind) = (kind.api_version(), kind.as_str());
        queue.push_back(json!({
            "metadata": {"name": format!("{}.{}", run.name, uuid::Uuid::new_v4().simple()), "annotations": annotations},
            "involvedObject": {"apiVersion": api_version, "kind": kind, "namespace": run.namespace, "name": name, "uid": uid},
            "reason": reason,
            "message": message[..message.floor_char_boundary(MESSAGE_BYTES)],
            "type": if is_warning { "Warning" } else { "Normal" },
            // Argo's name, which event routers filter on.
            "source": {"component": "workflow-controller"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }));
        self.added.notify_one();
    }

    async fn next(&self) -> Value {
        loop {
            if let Some(event) = lock(&self.queues).iter_mut().find_map(VecDeque::pop_front) {
                return event;
            }
            self.added.notified().await;
        }
    }
}

pub(crate) async fn send(events: Arc<Events>, objects: Arc<dyn Objects>, a_second: u32) {
    let Some(pause) = Duration::from_secs(1).checked_div(a_second) else { return };
    let mut pace = tokio::time::interval(pause.max(Duration::from_micros(1)));
    pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (events, objects) = (&events, &objects);
    let events = futures::stream::unfold(pace, |mut pace| async move {
        pace.tick().await;
        Some((events.next().await, pace))
    });
    let send = |event: Value| async move {
        let sent = objects.create(Kind::Event, text(&event["involvedObject"]["namespace"]), &event).await;
        metrics::event(if sent.is_ok() { "sent" } else { "failed" });
        if let Err(error) = sent {
            tracing::debug!(%error, "an event is lost");
        }
    };
    events.for_each_concurrent(IN_FLIGHT, send).await;
}

fn pods_by_node(program: &Program, picture: &Picture) -> BTreeMap<String, PodRef> {
    let pod = |row: &Node| {
        let pod = PodRef { uid: row.pod()?.uid.clone()?, name: names::pod_name(program, row)? };
        Some((names::node_id(&picture.run.name, row), pod))
    };
    picture.rows.iter().filter_map(pod).collect()
}

/// The fields that were passed over, when their condition first shows.
fn of_spec(old: &Value, new: &Value) -> Option<Event> {
    let warning = |status: &Value| {
        let condition = status["conditions"].as_array()?.iter().find(|it| it["type"] == "SpecWarning")?;
        Some(text(&condition["message"]).to_owned())
    };
    let (None, Some(message)) = (warning(old), warning(new)) else { return None };
    Some(Event { reason: "WorkflowSpecWarning".into(), message, is_warning: true, annotations: Value::Null })
}

fn of_workflow(phase: Phase, new: &Value) -> Option<Event> {
    let (reason, message) = match phase {
        Phase::Running => ("WorkflowRunning", "Workflow Running"),
        Phase::Succeeded => ("WorkflowSucceeded", "Workflow completed"),
        Phase::Failed | Phase::Error => ("WorkflowFailed", text(&new["message"])),
        _ => return None,
    };
    let is_warning = reason == "WorkflowFailed";
    Some(Event { reason: reason.into(), message: message.into(), is_warning, annotations: Value::Null })
}

/// As in Argo, a node that ended before it was seen to run gets a Running event all the same.
fn of_nodes(old: &Value, new: &Value) -> Vec<Event> {
    let mut events = Vec::new();
    for (id, node) in new.as_object().into_iter().flatten() {
        let before = Phase::parse(text(&old[id]["phase"]));
        let Some(phase) = Phase::parse(text(&node["phase"])).filter(|phase| Some(*phase) != before) else {
            continue;
        };
        let has_run = matches!(phase, Phase::Succeeded | Phase::Failed | Phase::Error);
        if has_run && before.is_none_or(|before| before == Phase::Pending) {
            events.push(of_node(node, Phase::Running));
        }
        if has_run || phase == Phase::Running || before.is_some() {
            events.push(of_node(node, phase));
        }
    }
    events
}

fn of_node(node: &Value, phase: Phase) -> Event {
    let mut message = format!("{phase} node {}", text(&node["name"]));
    if let Some(cause) =
        node["message"].as_str().filter(|cause| !cause.is_empty() && node["phase"] == phase.as_str())
    {
        message = format!("{message}: {cause}");
    }
    let nanoseconds = i128::from(time(&node["startedAt"]).unwrap_or_default().0) * 1_000_000;
    Event {
        reason: format!("WorkflowNode{phase}"),
        message,
        is_warning: !matches!(phase, Phase::Running | Phase::Succeeded),
        annotations: json!({
            labels::NODE_ID: node["id"],
            labels::NODE_NAME: node["name"],
            "workflows.argoproj.io/node-type": node["type"],
            "workflows.argoproj.io/node-start-time": nanoseconds.to_string(),
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queued(nodes: u32, old: &Value, new: &Value) -> Vec<String> {
        let (events, mut picture) = (Events::default(), Picture::default());
        picture.summary.nodes = nodes;
        let entered =
            Vec::from_iter(Phase::parse(text(&new["phase"])).filter(|_| new["phase"] != old["phase"]));
        events.observe(WantedEvents::default(), None, &picture, &entered, old, new);
        let line = |event: &Value| ["type", "reason", "message"].map(|field| text(&event[field])).join(" ");
        lock(&events.queues).iter().flatten().map(line).collect()
    }

    #[test]
    fn only_a_small_run_has_node_events() {
        let node = |name: &str, phase: &str| json!({"name": name, "phase": phase, "message": "why"});
        let old =
            json!({"phase": "Running", "nodes": {"a": node("a", "Pending"), "b": node("b", "Succeeded")}});
        let new = json!({"phase": "Error", "message": "no", "nodes": {
            "a": node("a", "Failed"), "b": node("b", "Succeeded"), "c": node("c", "Skipped"), "d": node("d", "Pending"),
        }});
        let all = [
            "Warning WorkflowFailed no",
            "Normal WorkflowNodeRunning Running node a",
            "Warning WorkflowNodeFailed Failed node a: why",
        ];
        assert_eq!(queued(4, &old, &new), all);
        assert_eq!(queued(301, &old, &new), all[..1]);
        assert!(queued(4, &new, &new).is_empty());
    }

    #[test]
    fn an_ignored_field_is_told_once() {
        let warned = json!({"conditions": [{"type": "SpecWarning", "message": "spec.x: unknown field"}]});
        assert_eq!(queued(1, &json!({}), &warned), ["Warning WorkflowSpecWarning spec.x: unknown field"]);
        assert!(queued(1, &warned, &warned).is_empty());
    }

    #[tokio::test]
    async fn flood_of_node_events_is_bounded_and_holds_up_no_workflows() {
        let (events, run) = (Events::default(), Run::default());
        (0..BACKLOG * 2).for_each(|_| events.add(&run, None, of_node(&json!({}), Phase::Running)));
        events.warn(&run, "WorkflowFailed", "é".repeat(5000));
        let first = events.next().await;
        assert_eq!(
            (text(&first["reason"]), text(&first["message"]).len()),
            ("WorkflowFailed", MESSAGE_BYTES)
        );
        assert_eq!(lock(&events.queues)[1].len(), BACKLOG);
    }
}
