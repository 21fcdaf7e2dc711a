//! [`Pods`] on files. It only writes them: the [`crate::Node`] runs those that are started.

use std::fs;

use async_trait::async_trait;
use futures::StreamExt;
use serde_json::{Value, json};
use tiphys_cluster::{
    DeletePod, Error, Kind, LogOptions, Logs, NewPod, Objects, PodFilter, Pods, Preconditions, Result, Watch,
};
use tiphys_model::exec::Direction;
use tiphys_model::pod::{PodId, PodRef, PodView};
use tiphys_model::{Slot, exec, labels};
use tiphys_store::Store;

use crate::files::{Key, blocking, making_folders, trouble, valid_name};
use crate::{Files, StateDir, list, logs, text};

pub struct ProcessPods {
    state: StateDir,
    files: Files,
    store: Store,
}

impl ProcessPods {
    pub fn new(state: &StateDir, store: Store) -> Self {
        Self { state: state.clone(), files: Files::new(state), store }
    }

    async fn update(&self, namespace: &str, pod: &PodRef, change: fn(&mut Value)) -> Result<()> {
        let (files, key) = (self.files.clone(), Key::new(Kind::Pod, namespace, &pod.name)?);
        let only_if = Preconditions::uid(&pod.uid);
        blocking(move || files.update(&key, |pod| key.check(pod, &only_if).map(|()| change(pod))).map(drop))
            .await
    }
}

#[async_trait]
impl Pods for ProcessPods {
    async fn create(&self, namespace: &str, pod: &Value, slot: Slot, database: &str) -> Result<NewPod> {
        let mut pod = tiphys_cluster::tracked_value(pod, slot, database)?;
        validate(&pod)?;
        pod["status"] = json!({"phase": "Pending"});
        // With its task on disk a pod needs no API, so it can finish while `tiphys run` is down.
        let download = download(&self.store, &pod).await?;
        let (state, files, namespace) = (self.state.clone(), self.files.clone(), namespace.to_owned());
        blocking(move || {
            if let Some(task) = download {
                let name = valid_name("name", text(&pod["metadata"]["name"]))?;
                let path = state.logs(valid_name("namespace", &namespace)?, name).join(exec::TASK_FILE);
                making_folders(&path, || fs::write(&path, &task)).map_err(|cause| trouble(&path, cause))?;
            }
            view(&files.insert(Kind::Pod, &namespace, pod, false)?).map(NewPod::from)
        })
        .await
    }

    async fn get(&self, namespace: &str, name: &str) -> Result<PodView> {
        view(&self.files.get(Kind::Pod, namespace, name).await?)
    }

    async fn start(&self, namespace: &str, pod: &PodRef) -> Result<()> {
        self.update(namespace, pod, |pod| {
            if let Some(gates) = pod["spec"]["schedulingGates"].as_array_mut() {
                gates.retain(|gate| gate["name"] != labels::GATE);
            }
        })
        .await
    }

    async fn expire(&self, namespace: &str, pod: &PodRef) -> Result<()> {
        self.update(namespace, pod, |pod| pod["spec"]["activeDeadlineSeconds"] = PodView::EXPIRED.into())
            .await
    }

    async fn release(&self, namespace: &str, pod: &PodRef) -> Result<()> {
        self.update(namespace, pod, |pod| {
            if let Some(finalizers) = pod["metadata"]["finalizers"].as_array_mut() {
                finalizers.retain(|finalizer| finalizer != labels::FINALIZER);
            }
            if let Some(pod_labels) = pod["metadata"]["labels"].as_object_mut() {
                pod_labels.remove(labels::SLOT);
                pod_labels.insert(labels::COMPLETED.into(), "true".into());
            }
        })
        .await
    }

    async fn delete(&self, namespace: &str, pod: &PodRef, options: DeletePod) -> Result<()> {
        let (files, key) = (self.files.clone(), Key::new(Kind::Pod, namespace, &pod.name)?);
        let only_if =
            Preconditions { uid: Some(pod.uid.clone()), resource_version: options.resource_version };
        blocking(move || files.remove(&key, &only_if, options.grace_seconds)).await
    }

    fn watch(&self, filter: PodFilter) -> Watch<PodView> {
        let events = self.files.watch(Kind::Pod, filter.selection());
        events.map(|event| event.map(|pod| view(&pod).unwrap_or_default())).boxed()
    }

    async fn logs(&self, namespace: &str, name: &str, options: LogOptions) -> Result<Logs> {
        logs::stream(&self.state, namespace, name, options).await
    }
}

pub(crate) fn view(pod: &Value) -> Result<PodView> {
    tiphys_cluster::pod_view_of(pod).map_err(|cause| Error::Rejected(format!("invalid pod: {cause}")))
}

/// Those of Kubernetes' checks that the runtime relies on: these names become file names.
fn validate(pod: &Value) -> Result<()> {
    view(pod)?;
    if list(&pod["spec"]["containers"]).is_empty() {
        return Err(Error::Rejected("the pod has no container".into()));
    }
    for (field, what) in [("initContainers", "container"), ("containers", "container"), ("volumes", "volume")]
    {
        for item in list(&pod["spec"][field]) {
            valid_name(&format!("{what} name"), text(&item["name"]))?;
        }
    }
    Ok(())
}

pub(crate) fn pod_id(pod: &Value) -> Option<PodId> {
    pod["metadata"]["annotations"][labels::ATTEMPT].as_str()?.parse().ok()
}

/// The pod's task, if it has an executor and the task was too large to go in the pod.
pub(crate) async fn download(store: &Store, pod: &Value) -> Result<Option<Vec<u8>>> {
    let containers =
        || ["initContainers", "containers"].into_iter().flat_map(|field| list(&pod["spec"][field]));
    let has_executor = containers().any(|container| container["command"][0] == exec::IMAGE_PROGRAM);
    let has_task =
        || containers().flat_map(|each| list(&each["env"])).any(|var| var["name"] == exec::TASK_VAR);
    if !has_executor || has_task() {
        return Ok(None);
    }
    let Some(pod_id) = pod_id(pod) else { return Ok(None) };
    store
        .parcels()
        .get(&pod_id, Direction::Download)
        .await
        .map_err(|cause| Error::Unavailable(cause.to_string()))
}
