//! Reads a pod's JSON into a [`PodView`], skipping all that Tiphys does not need.
//!
//! It is lenient on purpose: one pod that failed to decode would fail its whole page of a list.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};
use tiphys_model::pod::{Condition, Container, ContainerState, Deletion, History, PodPhase, PodView};
use tiphys_model::{Slot, Time, labels};

const CONDITIONS: [&str; 4] = ["PodScheduled", "Ready", "PodReadyToStartContainers", "DisruptionTarget"];

pub fn pod_view(json: &[u8]) -> Result<PodView, serde_json::Error> {
    serde_json::from_slice::<SlimPod>(json).map(PodView::from)
}

/// Like [`pod_view`], for a pod that is already parsed.
pub fn pod_view_of(pod: &serde_json::Value) -> Result<PodView, serde_json::Error> {
    SlimPod::deserialize(pod).map(PodView::from)
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct SlimPod {
    #[serde(deserialize_with = "nullable")]
    metadata: Metadata,
    #[serde(deserialize_with = "nullable")]
    spec: Spec,
    #[serde(deserialize_with = "nullable")]
    status: Status,
}

impl SlimPod {
    pub(crate) fn version(&self) -> Option<&str> {
        self.metadata.resource_version.as_deref()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Metadata {
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub uid: Option<String>,
    pub resource_version: Option<String>,
    pub deletion_timestamp: Option<Stamp>,
    pub deletion_grace_period_seconds: Option<i64>,
    #[serde(deserialize_with = "nullable")]
    pub finalizers: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    pub labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "nullable")]
    pub annotations: Annotations,
}

// Serde takes only literals. A test below ties them to `labels`.
#[derive(Default, Deserialize)]
pub(crate) struct Annotations {
    #[serde(rename = "tiphys.io/attempt")]
    attempt: Option<String>,
    #[serde(rename = "workflows.argoproj.io/progress")]
    progress: Option<String>,
    #[serde(rename = "tiphys.io/waiting")]
    waiting: Option<String>,
}

impl From<BTreeMap<String, String>> for Annotations {
    fn from(mut all: BTreeMap<String, String>) -> Self {
        Self {
            attempt: all.remove(labels::ATTEMPT),
            progress: all.remove(labels::PROGRESS),
            waiting: all.remove(labels::WAITING),
        }
    }
}

impl From<Metadata> for SlimPod {
    fn from(metadata: Metadata) -> Self {
        Self { metadata, ..Self::default() }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: Option<String>,
    active_deadline_seconds: Option<i64>,
    #[serde(deserialize_with = "nullable")]
    scheduling_gates: Vec<Gate>,
}

#[derive(Deserialize)]
struct Gate {
    name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: Option<String>,
    reason: Option<String>,
    message: Option<String>,
    #[serde(rename = "podIP")]
    pod_ip: Option<String>,
    start_time: Option<Stamp>,
    #[serde(deserialize_with = "nullable")]
    conditions: Vec<PodCondition>,
    #[serde(deserialize_with = "nullable")]
    init_container_statuses: Vec<ContainerStatus>,
    #[serde(deserialize_with = "nullable")]
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Deserialize)]
struct PodCondition {
    #[serde(rename = "type")]
    kind: Option<String>,
    status: Option<String>,
    reason: Option<String>,
    message: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    name: Option<String>,
    ready: Option<bool>,
    restart_count: Option<i64>,
    #[serde(rename = "containerID")]
    container_id: Option<String>,
    #[serde(deserialize_with = "nullable")]
    state: States,
    #[serde(deserialize_with = "nullable")]
    last_state: States,
}

#[derive(Default, Deserialize)]
struct States {
    waiting: Option<StateDetails>,
    running: Option<StateDetails>,
    terminated: Option<StateDetails>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StateDetails {
    exit_code: Option<i32>,
    reason: Option<String>,
    message: Option<String>,
    started_at: Option<Stamp>,
    finished_at: Option<Stamp>,
}

/// `None` for a time that cannot be read, and for the epoch, which a runtime reports for "never".
pub(crate) struct Stamp(Option<Time>);

impl<'de> Deserialize<'de> for Stamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let time = Cow::<str>::deserialize(deserializer)?.parse::<jiff::Timestamp>().ok();
        Ok(Self(time.map(|time| Time(time.as_millisecond())).filter(|time| time.0 > 0)))
    }
}

fn time(stamp: Option<Stamp>) -> Option<Time> {
    stamp?.0
}

fn text(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.is_empty())
}

pub(crate) fn nullable<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Default + Deserialize<'de>,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

impl From<SlimPod> for PodView {
    fn from(SlimPod { metadata, spec, status }: SlimPod) -> Self {
        let view = Self {
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            resource_version: metadata.resource_version.unwrap_or_default(),
            id: metadata.annotations.attempt.and_then(|id| id.parse().ok()),
            slot: metadata.labels.get(labels::SLOT).and_then(|slot| slot.parse().ok()).map(Slot),
            database: metadata.labels.get(labels::DATABASE).cloned(),
            labels: BTreeMap::new(),
            gated: spec.scheduling_gates.iter().any(|gate| gate.name.as_deref() == Some(labels::GATE)),
            other_gate: spec
                .scheduling_gates
                .into_iter()
                .filter_map(|gate| gate.name)
                .find(|name| name != labels::GATE),
            tracked: metadata.finalizers.iter().any(|finalizer| finalizer == labels::FINALIZER),
            deletion: metadata.deletion_timestamp.map(|at| Deletion {
                at: at.0.unwrap_or_default(),
                grace_seconds: metadata.deletion_grace_period_seconds.unwrap_or_default(),
            }),
            node_name: text(spec.node_name),
            phase: match status.phase.as_deref().unwrap_or_default() {
                "" | "Pending" => PodPhase::Pending,
                "Running" => PodPhase::Running,
                "Succeeded" => PodPhase::Succeeded,
                "Failed" => PodPhase::Failed,
                _ => PodPhase::Unknown,
            },
            reason: text(status.reason),
            message: text(status.message),
            ip: text(status.pod_ip),
            start_time: time(status.start_time),
            deadline_seconds: spec.active_deadline_seconds,
            conditions: collect_exactly(status.conditions.into_iter().filter_map(condition)),
            init_containers: collect_exactly(status.init_container_statuses.into_iter().map(container)),
            containers: collect_exactly(status.container_statuses.into_iter().map(container)),
            progress: metadata.annotations.progress,
            waiting: text(metadata.annotations.waiting),
            earlier: History::default(),
        };
        if view.has_ended() { Self { labels: metadata.labels, ..view } } else { view }
    }
}

/// `collect` would keep the decoder's far larger allocation for as long as the pod is cached.
fn collect_exactly<T>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::with_capacity(items.size_hint().1.unwrap_or(0));
    kept.extend(items);
    kept.shrink_to_fit();
    kept
}

fn condition(condition: PodCondition) -> Option<Condition> {
    Some(Condition {
        kind: condition.kind.filter(|kind| CONDITIONS.contains(&kind.as_str()))?,
        status: condition.status.as_deref() == Some("True"),
        reason: text(condition.reason),
        message: text(condition.message),
    })
}

fn container(status: ContainerStatus) -> Container {
    let States { waiting, running, terminated } = status.state;
    let last = status.last_state;
    Container {
        name: status.name.unwrap_or_default(),
        ready: status.ready.unwrap_or_default(),
        restart_count: status.restart_count.and_then(|count| count.try_into().ok()).unwrap_or_default(),
        known_to_runtime: text(status.container_id).is_some()
            || last.running.is_some()
            || last.terminated.is_some(),
        state: if let Some(state) = terminated {
            ContainerState::Terminated {
                exit_code: state.exit_code.unwrap_or_default(),
                reason: text(state.reason),
                message: text(state.message),
                started_at: time(state.started_at),
                finished_at: time(state.finished_at),
            }
        } else if let Some(state) = running {
            ContainerState::Running { started_at: time(state.started_at) }
        } else {
            let state = waiting.unwrap_or_default();
            ContainerState::Waiting { reason: text(state.reason), message: text(state.message) }
        },
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn our_marks_are_read() {
        let mut pod =
            json!({"metadata": {"annotations": {labels::PROGRESS: "1/2", labels::WAITING: "for S3"}}});
        let id = tiphys_model::pod::PodId::default();
        pod["metadata"]["annotations"][labels::ATTEMPT] = id.to_string().into();
        let view = pod_view(&crate::tracked(&pod, Slot(7), "db").unwrap()).unwrap();
        assert!(view.gated && view.tracked);
        assert_eq!((&view.other_gate, view.waiting.as_deref()), (&None, Some("for S3")));
        assert_eq!((view.slot, view.database.as_deref()), (Some(Slot(7)), Some("db")));
        assert_eq!((view.id, view.progress.as_deref()), (Some(id), Some("1/2")));
    }

    #[test]
    fn nulls_and_unknown_values_do_not_fail_a_pod() {
        let pod = json!({
            "metadata": {"labels": {labels::SLOT: "many"}, "finalizers": null, "deletionTimestamp": "soon"},
            "spec": null,
            "status": {"phase": "Hibernating", "containerStatuses": [
                {"state": {"terminated": {"exitCode": 128, "startedAt": "1970-01-01T00:00:00Z"}}},
            ]},
        });
        let view = pod_view(pod.to_string().as_bytes()).unwrap();
        assert_eq!((view.slot, view.phase), (None, PodPhase::Unknown));
        assert!(view.deletion.is_some());
        let state = &view.containers[0].state;
        assert!(matches!(state, ContainerState::Terminated { exit_code: 128, started_at: None, .. }));
    }
}
