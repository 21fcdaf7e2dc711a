//! The steps of a pod's life.

use std::collections::BTreeSet;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use serde_json::Value;
use tiphys_model::pod::{PodId, PodRef, PodView};
use tiphys_model::{Slot, labels};

use crate::{Entrypoint, Result, Selection, Watch};

/// Each call makes one attempt, with a timeout and no rate limit. Retrying and pacing are the caller's.
#[async_trait]
pub trait Pods: Send + Sync + 'static {
    /// Creates the pod as [`tracked`](crate::tracked) gives it, so it cannot run yet.
    async fn create(&self, namespace: &str, pod: &Value, slot: Slot, database: &str) -> Result<NewPod>;

    /// A consistent read, of released pods and other people's too.
    async fn get(&self, namespace: &str, name: &str) -> Result<PodView>;

    /// Lifts our gate and no other. Safe to repeat. A pod with another UID is a `Conflict`.
    async fn start(&self, namespace: &str, pod: &PodRef) -> Result<()>;

    /// Has the kubelet stop the pod's containers, by cutting its deadline to [`PodView::EXPIRED`]. Unlike a
    /// delete it keeps the pod and its logs, and does nothing to a pod that has no node. Safe to repeat.
    async fn expire(&self, namespace: &str, pod: &PodRef) -> Result<()>;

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

/// What the answer to a create tells. Admission may have changed the name, or taken our marks off.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NewPod {
    pub name: String,
    pub uid: String,
    pub id: Option<PodId>,
    pub database: Option<String>,
}

impl From<PodView> for NewPod {
    fn from(PodView { name, uid, id, database, .. }: PodView) -> Self {
        Self { name, uid, id, database }
    }
}

/// For a caller that takes a pod which it has made as it takes one which it has found.
impl From<NewPod> for PodView {
    fn from(NewPod { name, uid, id, database }: NewPod) -> Self {
        // Gated as it was sent. Were it taken for lifted, nobody would lift it.
        Self { name, uid, id, database, gated: true, ..Self::default() }
    }
}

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
    /// The same, as a list or a watch takes it.
    pub fn selection(self) -> Selection {
        let slots = self.slots.iter().map(Slot::to_string).collect::<Vec<_>>().join(",");
        Selection {
            namespace: self.namespace,
            labels: format!("{}={},{} in ({slots})", labels::DATABASE, self.database, labels::SLOT),
            fields: String::new(),
        }
    }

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
