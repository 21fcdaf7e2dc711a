//! A pod's life on Kubernetes.
//!
//! The patches are strategic merges: they remove a list's entry by its value, so they need no read
//! first, cannot race with another controller's entries, and are safe to repeat. A UID is immutable,
//! so naming it in the patch fences the write.

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tiphys_model::pod::{PodRef, PodView};
use tiphys_model::{Slot, labels};

use super::request::{Request, STRATEGIC_PATCH, Verb};
use super::watcher::{self, Member};
use super::{Kubernetes, classify, protobuf};
use crate::view::SlimPod;
use crate::{
    DeletePod, Entrypoint, Kind, LogOptions, Logs, NewPod, PodFilter, Pods, Result, Watch, Watched, tracked,
};

impl Member for SlimPod {
    fn resource_version(&self) -> Option<&str> {
        self.version()
    }
}

async fn patch_pod(cluster: &Kubernetes, namespace: &str, name: &str, patch: &Value) -> Result<()> {
    let request = Request::object(Verb::Patch, Kind::Pod, namespace, name)?;
    // Checking the fields of our own patch would make the server decode it twice.
    let request = request.query("fieldValidation", "Ignore").patch(STRATEGIC_PATCH, patch);
    cluster.bytes(request.metadata_only()).await.map(drop)
}

#[async_trait]
impl Pods for Kubernetes {
    async fn create(&self, namespace: &str, pod: &Value, slot: Slot, database: &str) -> Result<NewPod> {
        let request = Request::collection(Verb::Create, Kind::Pod, namespace)?;
        // The default only adds warnings, which nobody would read.
        let request = request.query("fieldValidation", "Ignore").encoded_body(tracked(pod, slot, database)?);
        let answer = self.bytes(request.metadata_only()).await?;
        protobuf::new_pod(&answer)
            .ok_or_else(|| Verb::Create.lost("the API server's answer is unreadable".into()))
    }

    async fn get(&self, namespace: &str, name: &str) -> Result<PodView> {
        self.json::<SlimPod>(Request::object(Verb::Get, Kind::Pod, namespace, name)?).await.map(PodView::from)
    }

    async fn start(&self, namespace: &str, pod: &PodRef) -> Result<()> {
        // Clearing `managedFields` stops the server from tracking who wrote which field, in this write
        // and all later ones, and takes that record out of every copy that it stores and sends.
        let patch = json!({
            "metadata": {"uid": pod.uid, "managedFields": [{}]},
            "spec": {"schedulingGates": [{"name": labels::GATE, "$patch": "delete"}]},
        });
        patch_pod(self, namespace, &pod.name, &patch).await
    }

    async fn expire(&self, namespace: &str, pod: &PodRef) -> Result<()> {
        let patch =
            json!({"metadata": {"uid": pod.uid}, "spec": {"activeDeadlineSeconds": PodView::EXPIRED}});
        patch_pod(self, namespace, &pod.name, &patch).await
    }

    async fn release(&self, namespace: &str, pod: &PodRef) -> Result<()> {
        let patch = json!({"metadata": {
            "uid": pod.uid,
            "$deleteFromPrimitiveList/finalizers": [labels::FINALIZER],
            "labels": {labels::SLOT: null, labels::COMPLETED: "true"},
        }});
        patch_pod(self, namespace, &pod.name, &patch).await
    }

    async fn delete(&self, namespace: &str, pod: &PodRef, options: DeletePod) -> Result<()> {
        let options = json!({
            "preconditions": {"uid": pod.uid, "resourceVersion": options.resource_version},
            "gracePeriodSeconds": options.grace_seconds,
        });
        let request = Request::object(Verb::Delete, Kind::Pod, namespace, &pod.name)?;
        self.bytes(request.body(&options).metadata_only()).await.map(drop)
    }

    fn watch(&self, filter: PodFilter) -> Watch<PodView> {
        if filter.slots.is_empty() {
            return stream::iter([Watched::ListStarted, Watched::ListEnded]).chain(stream::pending()).boxed();
        }
        watcher::watch::<SlimPod>(self, Kind::Pod, filter.selection())
            .map(|event| event.map(PodView::from))
            .boxed()
    }

    async fn entrypoint(&self, namespace: &str, spec: &Value, image: &str) -> Result<Entrypoint> {
        self.images.entrypoint(self, namespace, spec, image).await
    }

    async fn logs(&self, namespace: &str, name: &str, options: LogOptions) -> Result<Logs> {
        let request = Request::object(Verb::Get, Kind::Pod, namespace, name)?
            .below("log")
            .query("container", options.container.as_deref().unwrap_or("main"))
            .query("follow", options.follow)
            .query("previous", options.previous)
            .query("timestamps", options.timestamps)
            .query_if("sinceSeconds", options.since_seconds)
            .query_if("sinceTime", options.since_time)
            .query_if("tailLines", options.tail_lines)
            .query_if("limitBytes", options.limit_bytes);
        let body = self.stream(request.accept_anything()).await?;
        Ok(body.into_data_stream().map_err(|error| classify::transport(Verb::Get, &error)).boxed())
    }
}
