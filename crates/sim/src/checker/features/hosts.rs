//! `retryStrategy.affinity.nodeAntiAffinity`. As in Argo, it steers the pod that is retried, or the pods
//! that a retried Steps or DAG calls itself.

use std::collections::BTreeSet;

use serde_json::Value;
use tiphys_model::json::list;
use tiphys_model::{Node, Role};

use super::record::Record;
use super::{Feature, Seen};
use crate::cluster::Pod;

/// Where pods have failed in the attempts before this one, if it is an attempt that avoids them.
fn failed_before<'a>(record: &'a Record, attempt: &'a Node) -> BTreeSet<&'a str> {
    let avoids =
        record.template(attempt).and_then(|it| it.retry.as_ref()).is_some_and(|retry| retry.avoid_hosts);
    let (Some(retry), true) = (record.parent(attempt), avoids && attempt.role == Role::Attempt) else {
        return BTreeSet::new();
    };
    let earlier = record.under(&retry.path).take_while(|node| node.path < attempt.path);
    earlier.filter(|node| node.phase.is_failure()).filter_map(|node| node.pod()?.host.as_deref()).collect()
}

fn avoided(manifest: &Value) -> BTreeSet<&str> {
    let required =
        &manifest["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let hosts = &required["nodeSelectorTerms"][0]["matchExpressions"][0]["values"];
    list(hosts).iter().filter_map(Value::as_str).collect()
}

pub fn check(record: &Record, node: &Node, pod: &Pod, seen: &mut Seen) {
    let own = failed_before(record, node);
    let around = record.boundary(node).map(|template| failed_before(record, template)).unwrap_or_default();
    seen.extend((!own.is_empty()).then_some(Feature::PodAvoidsHost));
    seen.extend(
        (!around.is_empty() && record.is_sharded_item(node)).then_some(Feature::ShardedItemAvoidsHost),
    );

    let (expected, avoided) = (&own | &around, avoided(&pod.manifest));
    // A manual retry removes failed nodes, whose hosts may still be avoided.
    let is_retried = pod.view.id.as_ref().is_some_and(|id| id.generation > 0);
    let is_right = if is_retried { avoided.is_superset(&expected) } else { avoided == expected };
    assert!(is_right, "P6: {} avoids {avoided:?}, and earlier attempts failed on {expected:?}", node.name);
}
