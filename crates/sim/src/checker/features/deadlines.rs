//! Time limits and Suspend nodes: nothing ends before its time, or lasts long past it.

use std::collections::BTreeMap;
use std::time::Duration;

use tiphys_lang::duration;
use tiphys_lang::plan::Body;
use tiphys_model::{Halt, Node, Path, Phase, State, Time};

use super::record::{Moment, NodeChange, Record};
use super::{Feature, Seen};
use crate::cluster::Pod;

#[derive(Default)]
pub struct Deadlines {
    /// When each node's pod was ordered. Until then it may wait for permits, whatever its `timeout`.
    ordered_at: BTreeMap<Path, Time>,
}

fn parse(text: &Option<String>) -> Option<Duration> {
    text.as_deref().map(|text| duration::parse_argo(text).expect("generated durations have no tags"))
}

/// The workflow's `activeDeadlineSeconds`, which spares exit handlers.
fn workflow_limit(record: &Record, node: &Node) -> Option<Duration> {
    let limit = Duration::from_secs(record.plan().active_deadline_seconds? as u64);
    (!node.lineage.on_exit).then_some(limit)
}

/// The kubelet must be able to end the pod while Tiphys is down.
pub fn check_manifest(record: &Record, node: &Node, pod: &Pod) {
    let Some(template) = record.template(node) else { return };
    let own = template.raw["activeDeadlineSeconds"].as_u64().map(Duration::from_secs);
    let least = [own, parse(&template.timeout), workflow_limit(record, node)].into_iter().flatten().min();
    let given = pod.manifest["spec"]["activeDeadlineSeconds"].as_u64().map(Duration::from_secs);
    assert!(
        given.is_some() == least.is_some() && given <= least,
        "{} has the deadline {given:?}, not {least:?}",
        node.name
    );
}

impl Deadlines {
    pub fn check(&mut self, record: &Record, change: &NodeChange, moment: Moment, seen: &mut Seen) {
        let (node, now) = (change.node, moment.now);
        let began = record.node(&Path::root()).expect("the root commits first").started_at;
        let deadline = workflow_limit(record, node).map(|limit| began + limit);
        if change.has_ordered_pod() {
            self.ordered_at.insert(node.path.clone(), now);
        }
        if change.became(|node| node.halt == Some(Halt::Deadline)) {
            assert!(
                deadline.is_some_and(|due| now >= due),
                "P3: {} is halted before its deadline",
                node.name
            );
        }
        let (Some(template), true) = (record.template(node), change.has_ended()) else { return };
        let mut limits = Vec::from_iter(deadline);
        match (&node.state, &template.body) {
            (State::Suspend { .. }, Body::Suspend { duration }) => {
                let until = parse(duration).map(|duration| node.started_at + duration);
                limits.extend(until);
                if node.phase == Phase::Succeeded {
                    let is_due = until.map_or(record.was_resumed(&node.path), |until| now >= until);
                    assert!(is_due, "{} has resumed by itself", node.name);
                    seen.insert(if until.is_some() {
                        Feature::SuspendTimed
                    } else {
                        Feature::SuspendResumed
                    });
                }
            }
            (State::Attempt(attempt), _) => {
                let Some(&ordered_at) = self.ordered_at.get(&node.path) else { return };
                let [timeout, pending] = [&template.timeout, &template.pending_timeout]
                    .map(|limit| parse(limit).map(|limit| node.started_at + limit));
                let has_passed = |limit: Option<Time>| limit.is_some_and(|limit| now >= limit);
                if node.message == "timeout" {
                    assert!(
                        has_passed(timeout) || has_passed(pending),
                        "P3: {} has timed out early",
                        node.name
                    );
                    seen.extend(has_passed(pending).then_some(Feature::PendingTimeoutPassed));
                }
                if node.message.contains("longer than the specified deadline") {
                    let is_own = !template.raw["activeDeadlineSeconds"].is_null();
                    let is_due = is_own || has_passed(timeout) || has_passed(deadline);
                    assert!(is_due, "P3: the kubelet has ended {} early", node.name);
                    seen.extend(is_own.then_some(Feature::PodDeadlinePassed));
                    seen.extend(has_passed(timeout).then_some(Feature::TimeoutPassed));
                }
                if node.halt == Some(Halt::Deadline) && node.phase.is_failure() {
                    seen.insert(Feature::WorkflowDeadlinePassed);
                }
                let pending = if attempt.pod.host.is_none() { pending } else { None };
                limits.extend(timeout.into_iter().chain(pending).map(|limit| limit.max(ordered_at)));
            }
            _ => return,
        }
        let is_late = limits.into_iter().any(|limit| moment.is_long_after(limit));
        assert!(!is_late, "{} has lasted long past its time limit: {}", node.name, node.message);
    }
}
