//! The steps of a pod's life.

use std::collections::BTreeSet;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use serde_json::{Value, json};
use tiphys_model::pod::{PodRef, PodView};
use tiphys_model::{Slot, labels};

use crate::{Entrypoint, Error, Result, Watch};

/// Each call makes one attempt, with a timeout and no rate limit. Retrying and pacing are the caller's.
#[async_trait]
pub trait Pods: Send + Sync + 'static {
    /// Creates the pod as [`track`] leaves it, so it cannot run yet.
    async fn create(&self, namespace: &str, pod: Value, slot: Slot, database: &str) -> Result<PodView>;

    /// A consistent read, of released pods and other people's too.
    async fn get(&self, namespace: &str, name: &str) -> Result<PodView>;

    /// Lifts our gate and no other. Safe to repeat. A pod with another UID is a `Conflict`.
    async fn start(&self, namespace: &str, pod: &PodRef) -> Result<()>;

    /// Drops our finalizer and the slot label, and labels the pod completed. Safe to repeat. After
    /// `NotFound` or `Conflict` this UID is gone, which is as good as released.
    async fn release(&self, namespace: &str, pod: &PodRef) -> Result<()>;

    /// A pod with another UID or `resourceVersion` is a `Conflict`.
    async fn delete(&self, namespace: &str, pod: &PodRef, options: DeletePod) -> Result<()>;

    /// The unreleased pods that the filter selects. A filter with no slots yields an empty list.
    fn watch(&self, filter: PodFilter) -> Watch<PodView>;

    /// A container's output, in chunks that need not end at a line's end.
    async fn logs(&self, namespace: &str, name: &str, options: LogOptions) -> Result<Logs>;

    /// What an image runs when the pod with this `spec` gives no command. Where no images are run, nothing.
    async fn entrypoint(&self, _namespace: &str, _spec: &Value, _image: &str) -> Result<Entrypoint> {
        Ok(Entrypoint::default())
    }
}

pub type Logs = BoxStream<'static, Result<Bytes>>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeletePod {
    /// Only if the pod is unchanged since this sighting.
    pub resource_version: Option<String>,
    /// `None` takes the pod's own.
    pub grace_seconds: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodFilter {
    /// `None` for all.
    pub namespace: Option<String>,
    pub database: String,
    pub slots: BTreeSet<Slot>,
}

impl PodFilter {
    pub fn matches(&self, pod: &PodView) -> bool {
        pod.slot.is_some_and(|slot| self.slots.contains(&slot))
            && pod.database.as_ref() == Some(&self.database)
            && self.namespace.as_ref().is_none_or(|namespace| *namespace == pod.namespace)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogOptions {
    /// `None` for `main`.
    pub container: Option<String>,
    pub follow: bool,
    pub previous: bool,
    pub timestamps: bool,
    pub since_seconds: Option<i64>,
    /// RFC 3339.
    pub since_time: Option<String>,
    pub tail_lines: Option<i64>,
    pub limit_bytes: Option<i64>,
}

/// Puts on our gate, finalizer and labels, beside any that the pod has. It comes after the user's
/// patches, so that none can take them off.
pub fn track(pod: &mut Value, slot: Slot, database: &str) -> Result<()> {
    let metadata = field(pod, "metadata", json!({}))?;
    add(field(metadata, "finalizers", json!([]))?, json!(labels::FINALIZER));
    let pod_labels = field(metadata, "labels", json!({}))?;
    pod_labels[labels::SLOT] = slot.to_string().into();
    pod_labels[labels::DATABASE] = database.into();
    let spec = field(pod, "spec", json!({}))?;
    add(field(spec, "schedulingGates", json!([]))?, json!({"name": labels::GATE}));
    Ok(())
}

/// The member `name`, which is `empty` if it was absent, and of the same type as `empty` in any case.
fn field<'a>(parent: &'a mut Value, name: &str, empty: Value) -> Result<&'a mut Value> {
    let wrong_type = || Error::Rejected(format!("the pod's {name} has the wrong type"));
    let member = parent.as_object_mut().ok_or_else(wrong_type)?.entry(name).or_insert(Value::Null);
    if member.is_null() {
        *member = empty;
    } else if std::mem::discriminant(member) != std::mem::discriminant(&empty) {
        return Err(wrong_type());
    }
    Ok(member)
}

fn add(list: &mut Value, item: Value) {
    if let Some(list) = list.as_array_mut().filter(|list| !list.contains(&item)) {
        list.push(item);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tracking_keeps_other_gates_and_overrides_a_forged_slot() {
        let mut pod = json!({
            "metadata": {"labels": {labels::SLOT: "9"}, "finalizers": null},
            "spec": {"schedulingGates": [{"name": "kueue"}, {"name": labels::GATE}]},
        });
        track(&mut pod, Slot(3), "db").unwrap();
        assert_eq!(pod["metadata"]["labels"], json!({labels::SLOT: "3", labels::DATABASE: "db"}));
        assert_eq!(pod["metadata"]["finalizers"], json!([labels::FINALIZER]));
        assert_eq!(pod["spec"]["schedulingGates"], json!([{"name": "kueue"}, {"name": labels::GATE}]));
    }

    #[test]
    fn a_patch_that_left_the_wrong_type_is_rejected() {
        let mut pod = json!({"spec": {"schedulingGates": "none"}});
        assert!(matches!(track(&mut pod, Slot(0), "db"), Err(Error::Rejected(_))));
    }
}
