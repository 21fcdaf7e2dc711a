//! Kubernetes: pods with their gates, finalizers and UIDs, the log that watches read, and the kubelet's
//! timers. It knows nothing of workers or the database.

pub mod kubelet;
mod script;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use serde_json::Value;
use tiphys_cluster::{DeletePod, Error};
use tiphys_model::pod::{Deletion, PodId, PodRef, PodView};
use tiphys_model::{Slot, Time};
use tiphys_worker::decide::{Call, Reply, Request};

use self::kubelet::Transition;
pub use self::script::Script;
use crate::clock::Timers;
use crate::options::{Options, Sabotage};
use crate::rng::Rng;

const GRACE_SECONDS: i64 = 30;

#[derive(Clone)]
pub struct Pod {
    pub view: PodView,
    pub manifest: Rc<Value>,
    pub script: Rc<Script>,
}

/// An entry of the log.
#[derive(Clone)]
pub struct PodWrite {
    pub pod: Pod,
    /// Whose watch had the pod.
    pub slot_before: Option<Slot>,
    pub is_gone: bool,
}

pub struct Cluster {
    pods: BTreeMap<String, Pod>,
    log: Vec<PodWrite>,
    /// By UID: the termination messages that processes have written so far.
    messages: BTreeMap<String, String>,
    /// Values by name and key.
    config_maps: BTreeMap<(String, String), String>,
    transitions: Timers<(PodRef, Transition)>,
    rng: Rng,
    has_mesh: bool,
    sabotage: Option<Sabotage>,
    created: u64,
    writes: u64,
}

impl Cluster {
    pub fn new(rng: Rng, options: &Options) -> Self {
        Self {
            pods: BTreeMap::new(),
            log: Vec::new(),
            messages: BTreeMap::new(),
            config_maps: BTreeMap::new(),
            transitions: Timers::default(),
            rng,
            has_mesh: options.mesh,
            sabotage: options.sabotage,
            created: 0,
            writes: 0,
        }
    }

    pub fn pod(&self, name: &str) -> Option<&Pod> {
        self.pods.get(name)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values()
    }

    pub fn log(&self) -> &[PodWrite] {
        &self.log
    }

    /// How many writes workers have asked for.
    pub fn writes(&self) -> u64 {
        self.writes
    }

    pub fn created(&self) -> u64 {
        self.created
    }

    pub fn config_map(&self, name: &str, key: &str) -> Option<String> {
        self.config_maps.get(&(name.into(), key.into())).cloned()
    }

    pub fn set_config_map(&mut self, name: &str, key: &str, value: &str) {
        self.config_maps.insert((name.into(), key.into()), value.into());
    }

    pub fn serve(&mut self, now: Time, request: &Request) -> Reply {
        let name = &request.name;
        self.writes += u64::from(request.call != Call::Get);
        match &request.call {
            Call::Get => return Ok(self.pods.get(name).map(|pod| pod.view.clone())),
            Call::Create(pod_id, manifest) => {
                return self.create(now, request, pod_id, &manifest.pod).map(Some);
            }
            Call::Start { uid } => {
                // A start that crosses a user's deletion would be that user's doing, and no fault of ours.
                if matches!(self.named(name, uid)?, PodView { gated: true, deletion: None, .. }) {
                    self.change(name, |pod| pod.gated = false);
                    self.plan(name, now, Transition::Start);
                }
            }
            Call::Expire { uid } => {
                let pod = self.named(name, uid)?;
                if pod.deadline_seconds != Some(PodView::EXPIRED) {
                    // A deadline of one second has passed only once the pod has run for that long.
                    let started =
                        pod.start_time.expect("a deadline does nothing to a pod that has not started");
                    self.change(name, |pod| pod.deadline_seconds = Some(PodView::EXPIRED));
                    self.plan_death(name, now.max(started + Duration::from_secs(1)), Transition::Expire);
                }
            }
            Call::Release { uid } => {
                self.named(name, uid)?;
                self.change(name, |pod| (pod.tracked, pod.slot) = (false, None));
            }
            Call::Delete { uid, options } => {
                let version = &self.named(name, uid)?.resource_version;
                if options.resource_version.as_ref().is_some_and(|expected| expected != version) {
                    return Err(Error::Conflict("the pod has changed".into()));
                }
                self.delete(now, name, options);
            }
        }
        Ok(None)
    }

    pub fn delete_pods(&mut self, now: Time, is_chosen: impl Fn(&Pod) -> bool) {
        let chosen: Vec<_> =
            self.pods().filter(|pod| is_chosen(pod)).map(|pod| pod.view.name.clone()).collect();
        chosen.iter().for_each(|name| self.delete(now, name, &DeletePod::default()));
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.transitions.next_time()
    }

    /// Makes the kubelet's transitions that are due, but for those of pods that have ended or gone.
    pub fn handle_time(&mut self, now: Time) {
        while let Some((PodRef { name, uid }, transition)) = self.transitions.pop_due(now) {
            let pod = self.pods.get(&name).filter(|pod| pod.view.uid == uid && !pod.view.has_ended());
            let Some(Pod { script, manifest, .. }) = pod else { continue };
            if script.pends && matches!(transition, Transition::Start) {
                continue;
            }
            // Each pod has a host of its own, so that a host in an affinity names the pod that ran there.
            let (script, manifest, host) =
                (script.clone(), manifest.clone(), format!("node-{}", self.log.len()));
            let (mut next, message) = (Vec::new(), self.messages.get(&uid).cloned());
            self.change(&name, |pod| {
                next = kubelet::apply(transition, pod, &script, &manifest, host, now);
                kubelet::read_message(pod, message);
            });
            next.into_iter().for_each(|(delay, transition)| self.plan(&name, now + delay, transition));
        }
    }

    pub fn leave_message(&mut self, pod: &PodRef, message: String) {
        self.messages.insert(pod.uid.clone(), message);
    }

    /// The process in the pod's first container exits.
    pub fn end_main(&mut self, pod: &PodRef, code: i32, now: Time) {
        self.transitions.add(now + self.rng.millis(50), (pod.clone(), Transition::Exit(0, code)));
    }

    /// Ends a pod at once, for one of the kubelet's reasons. Its message may be lost with its node.
    pub fn kill(&mut self, pod: &PodRef, reason: &str, keeps_message: bool, now: Time) {
        let message = if keeps_message { self.messages.remove(&pod.uid) } else { None };
        if self.pod(&pod.name).is_some_and(|it| it.view.uid == pod.uid && !it.view.has_ended()) {
            self.change(&pod.name, |pod| {
                kubelet::kill(pod, now);
                kubelet::read_message(pod, message);
                pod.reason = Some(reason.into());
            });
        }
    }

    /// The kubelet will not start the pod, so that the caller can write its status.
    pub fn take_over(&mut self, name: &str) {
        if let Some(pod) = self.pods.get_mut(name) {
            pod.script =
                Rc::new(Script { node_name: pod.script.node_name.clone(), pends: true, ..Script::default() });
        }
    }

    /// Writes a pod, and removes it once it is deleted and nothing holds it.
    pub fn change(&mut self, name: &str, change: impl FnOnce(&mut PodView)) {
        let Some(pod) = self.pods.get_mut(name) else { return };
        let (slot_before, view) = (pod.view.slot, &mut pod.view);
        change(view);
        view.resource_version = self.log.len().to_string();
        let is_gone = !view.tracked
            && view.deletion.is_some_and(|deletion| deletion.grace_seconds == 0 || view.has_ended());
        self.log.push(PodWrite { pod: pod.clone(), slot_before, is_gone });
        if is_gone {
            self.pods.remove(name);
        }
    }

    fn named(&self, name: &str, uid: &str) -> Result<&PodView, Error> {
        match self.pods.get(name) {
            Some(pod) if pod.view.uid == uid || self.sabotage == Some(Sabotage::Uid) => Ok(&pod.view),
            Some(_) => Err(Error::Conflict("the pod has another UID".into())),
            None => Err(Error::NotFound("no such pod".into())),
        }
    }

    fn create(
        &mut self,
        now: Time,
        request: &Request,
        pod_id: &PodId,
        manifest: &Value,
    ) -> Result<PodView, Error> {
        let (name, mut script) = (&request.name, Script::of(manifest, pod_id));
        script.has_proxy |= self.has_mesh;
        if script.denied {
            return Err(Error::Rejected("denied by a policy".into()));
        }
        if self.pods.contains_key(name) {
            return Err(Error::AlreadyExists("the name is taken".into()));
        }
        self.created += 1;
        let gated = self.sabotage != Some(Sabotage::Gate);
        let view = PodView {
            namespace: request.owner.namespace.to_string(),
            name: name.clone(),
            uid: format!("uid-{}", self.created),
            id: Some(pod_id.clone()),
            slot: Some(request.owner.slot),
            database: Some(crate::database::NAME.into()),
            labels: serde_json::from_value(manifest["metadata"]["labels"].clone()).unwrap_or_default(),
            deadline_seconds: manifest["spec"]["activeDeadlineSeconds"].as_i64(),
            gated,
            tracked: true,
            ..PodView::default()
        };
        self.pods
            .insert(name.clone(), Pod { view, manifest: manifest.clone().into(), script: script.into() });
        self.change(name, |_| {});
        if !gated {
            self.plan(name, now, Transition::Start);
        }
        Ok(self.pods[name].view.clone())
    }

    fn delete(&mut self, now: Time, name: &str, options: &DeletePod) {
        let Some(pod) = self.pods.get(name).map(|pod| &pod.view) else { return };
        let at_once = pod.node_name.is_none() || pod.has_ended() || options.grace_seconds == Some(0);
        if pod.deletion.is_some() && !at_once {
            return;
        }
        let grace_seconds = if at_once { 0 } else { GRACE_SECONDS };
        let at = Time::from_secs(now.as_secs() + grace_seconds);
        self.change(name, |pod| pod.deletion = Some(Deletion { at, grace_seconds }));
        self.plan_death(name, now, Transition::Kill);
    }

    fn plan_death(&mut self, name: &str, time: Time, transition: Transition) {
        if let Some(pod) = self.pods.get(name).filter(|pod| !pod.script.vanishes) {
            self.plan(name, time + pod.script.linger, transition);
        }
    }

    /// The kubelet makes the transition a little after `time`.
    fn plan(&mut self, name: &str, time: Time, transition: Transition) {
        if let Some(pod) = self.pods.get(name) {
            let pod = PodRef { name: name.into(), uid: pod.view.uid.clone() };
            self.transitions.add(time + self.rng.millis(50), (pod, transition));
        }
    }
}
