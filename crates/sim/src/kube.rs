//! The API server: pods with their gates, finalizers and UIDs, and the log that watches read.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;
use tiphys_cluster::{DeletePod, Error};
use tiphys_model::pod::{Attempt, Deletion, PodView};
use tiphys_model::{Slot, Time};
use tiphys_worker::decide::{Call, Reply, Request};

use crate::kubelet::Script;
use crate::sim::{DATABASE, Sabotage, Sim};

const GRACE_SECONDS: i64 = 30;

pub struct Pod {
    pub view: PodView,
    pub manifest: Value,
    pub script: Script,
}

#[derive(Default)]
pub struct Kube {
    pub pods: BTreeMap<String, Pod>,
    /// Each change to a pod in a slot, and whether the pod is still in that slot's watch after it.
    pub log: Vec<(Slot, PodView, bool)>,
    pub writes: u64,
    /// A service mesh adds a container to every pod.
    pub has_mesh: bool,
    created: u64,
}

impl Sim {
    pub(crate) fn serve(&mut self, request: &Request) -> Reply {
        let name = &request.name;
        self.kube.writes += u64::from(request.call != Call::Get);
        match &request.call {
            Call::Get => Ok(self.kube.pods.get(name).map(|pod| pod.view.clone())),
            Call::Create(attempt, manifest) => self.create(request, attempt, &manifest.pod).map(Some),
            Call::Start { uid } => {
                // A start that crosses a user's deletion would be that user's doing, and no fault of ours.
                if matches!(self.named(name, uid)?, PodView { gated: true, deletion: None, .. }) {
                    self.change_pod(name, |pod| pod.gated = false);
                    self.schedule_pod(name);
                }
                Ok(None)
            }
            Call::Expire { uid } => {
                let pod = self.named(name, uid)?;
                if pod.deadline_seconds.is_none() {
                    // A deadline of one second has passed only once the pod has run for that long.
                    let due = pod.start_time.expect("a deadline does nothing to a pod that has not started");
                    let delay = (due + Duration::from_secs(1)).since(self.now);
                    self.change_pod(name, |pod| pod.deadline_seconds = Some(PodView::EXPIRED));
                    self.kill_pod(name, delay);
                }
                Ok(None)
            }
            Call::Release { uid } => {
                self.named(name, uid)?;
                self.change_pod(name, |pod| (pod.tracked, pod.slot) = (false, None));
                Ok(None)
            }
            Call::Delete { uid, options } => {
                let version = &self.named(name, uid)?.resource_version;
                if options.resource_version.as_ref().is_some_and(|expected| expected != version) {
                    return Err(Error::Conflict("the pod has changed".into()));
                }
                self.delete_pod(name, options);
                Ok(None)
            }
        }
    }

    fn named(&self, name: &str, uid: &str) -> Result<&PodView, Error> {
        match self.kube.pods.get(name) {
            Some(pod) if pod.view.uid == uid || self.options.sabotage == Some(Sabotage::Uid) => Ok(&pod.view),
            Some(_) => Err(Error::Conflict("the pod has another UID".into())),
            None => Err(Error::NotFound("no such pod".into())),
        }
    }

    fn create(&mut self, request: &Request, attempt: &Attempt, manifest: &Value) -> Result<PodView, Error> {
        let (name, mut script) = (&request.name, Script::of(manifest, attempt));
        script.has_proxy |= self.kube.has_mesh;
        if script.denied {
            return Err(Error::Rejected("denied by a policy".into()));
        }
        if self.kube.pods.contains_key(name) {
            return Err(Error::AlreadyExists("the name is taken".into()));
        }
        self.kube.created += 1;
        let gated = self.options.sabotage != Some(Sabotage::Gate);
        let view = PodView {
            namespace: request.owner.namespace.to_string(),
            name: name.clone(),
            uid: format!("uid-{}", self.kube.created),
            attempt: Some(attempt.clone()),
            slot: Some(request.owner.slot),
            database: Some(DATABASE.into()),
            labels: serde_json::from_value(manifest["metadata"]["labels"].clone()).unwrap_or_default(),
            gated,
            tracked: true,
            ..PodView::default()
        };
        self.kube.pods.insert(name.clone(), Pod { view, manifest: manifest.clone(), script });
        self.change_pod(name, |_| {});
        let created = self.kube.pods[name].view.clone();
        if !gated {
            self.schedule_pod(name);
        }
        Ok(created)
    }

    pub(crate) fn delete_pod(&mut self, name: &str, options: &DeletePod) {
        let Some(pod) = self.kube.pods.get(name).map(|pod| &pod.view) else { return };
        let at_once = pod.node_name.is_none() || pod.has_ended() || options.grace_seconds == Some(0);
        if pod.deletion.is_some() && !at_once {
            return;
        }
        let grace_seconds = if at_once { 0 } else { GRACE_SECONDS };
        let at = Time::from_secs(self.now.as_secs() + grace_seconds);
        self.change_pod(name, |pod| pod.deletion = Some(Deletion { at, grace_seconds }));
        self.kill_pod(name, Duration::ZERO);
    }

    /// Writes a pod, and removes it once it is deleted and nothing holds it.
    pub(crate) fn change_pod(&mut self, name: &str, change: impl FnOnce(&mut PodView)) {
        let Some(Pod { view, .. }) = self.kube.pods.get_mut(name) else { return };
        let slot = view.slot;
        change(view);
        view.resource_version = self.kube.log.len().to_string();
        let gone = !view.tracked
            && view.deletion.is_some_and(|deletion| deletion.grace_seconds == 0 || view.has_ended());
        let view = view.clone();
        self.checker.saw_pod(&self.kube.pods[name], gone);
        if gone {
            self.kube.pods.remove(name);
        }
        if let Some(slot) = slot {
            let watched = view.slot.is_some() && !gone;
            self.kube.log.push((slot, view, watched));
            self.notify_watchers();
        }
    }
}
