//! Pods in memory, with Kubernetes' rules for names, UIDs and finalizers. They end when a test says so.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use async_trait::async_trait;
use futures::channel::mpsc::{UnboundedSender, unbounded};
use futures::{StreamExt, stream};
use serde_json::Value;
use tiphys_cluster::{DeletePod, Error, LogOptions, Logs, NewPod, PodFilter, Pods, Result, Watch, Watched};
use tiphys_model::pod::{Container, ContainerState, Deletion, PodId, PodPhase, PodRef, PodView};
use tiphys_model::{Slot, labels};
use tiphys_store::Store;

pub struct FakePods {
    store: Store,
    cluster: Mutex<Cluster>,
}

#[derive(Default)]
pub struct Cluster {
    pub pods: BTreeMap<String, PodView>,
    /// The verb of each request.
    pub requests: Vec<&'static str>,
    /// The attempt of each pod whose gate was lifted.
    pub ran: Vec<PodId>,
    /// A pod succeeds as soon as it starts.
    pub quick: bool,
    version: u64,
    watchers: Vec<(PodFilter, UnboundedSender<Watched<PodView>>)>,
}

impl Cluster {
    pub fn put(&mut self, mut pod: PodView) -> PodView {
        self.version += 1;
        pod.resource_version = self.version.to_string();
        let event = if pod.tracked { Watched::Seen } else { Watched::Left };
        for (_, watcher) in self.watchers.iter().filter(|(filter, _)| filter.matches(&pod)) {
            _ = watcher.unbounded_send(event(pod.clone()));
        }
        if !pod.tracked {
            pod.slot = None;
        }
        if pod.deletion.is_some() && !pod.tracked {
            self.pods.remove(&pod.name);
        } else {
            self.pods.insert(pod.name.clone(), pod.clone());
        }
        pod
    }

    pub fn is_unwatched(&self) -> bool {
        self.watchers.iter().all(|(filter, watcher)| filter.slots.is_empty() || watcher.is_closed())
    }

    pub fn running(&self) -> Vec<PodView> {
        self.pods.values().filter(|pod| pod.phase == PodPhase::Running).cloned().collect()
    }

    /// Lets the pods that run succeed, and all later ones too.
    pub fn finish_all(&mut self) {
        self.quick = true;
        for pod in self.running() {
            self.put(exited(pod, 0));
        }
    }

    fn find(&mut self, verb: &'static str, name: &str, uid: Option<&str>) -> Result<PodView> {
        self.requests.push(verb);
        match self.pods.get(name) {
            None => Err(Error::NotFound(name.into())),
            Some(pod) if uid.is_some_and(|uid| uid != pod.uid) => Err(Error::Conflict(name.into())),
            Some(pod) => Ok(pod.clone()),
        }
    }
}

fn in_state(pod: PodView, phase: PodPhase, state: ContainerState) -> PodView {
    let main = Container { name: "main".into(), known_to_runtime: true, state, ..Container::default() };
    PodView { phase, gated: false, node_name: Some("node".into()), containers: vec![main], ..pod }
}

fn exited(pod: PodView, exit_code: i32) -> PodView {
    let state = ContainerState::Terminated {
        exit_code,
        reason: None,
        message: None,
        started_at: None,
        finished_at: None,
    };
    in_state(pod, if exit_code == 0 { PodPhase::Succeeded } else { PodPhase::Failed }, state)
}

impl FakePods {
    pub fn new(store: Store) -> Self {
        Self { store, cluster: Mutex::default() }
    }

    pub fn cluster(&self) -> MutexGuard<'_, Cluster> {
        self.cluster.lock().unwrap()
    }
}

#[async_trait]
impl Pods for FakePods {
    async fn create(&self, namespace: &str, pod: &Value, slot: Slot, database: &str) -> Result<NewPod> {
        let (mut cluster, name) = (self.cluster(), pod["metadata"]["name"].as_str().unwrap());
        if cluster.find("create", name, None).is_ok() {
            return Err(Error::AlreadyExists(name.into()));
        }
        let pod = PodView {
            namespace: namespace.into(),
            name: name.into(),
            uid: format!("uid-{}", cluster.version),
            id: pod["metadata"]["annotations"][labels::ATTEMPT].as_str().unwrap().parse().ok(),
            slot: Some(slot),
            database: Some(database.into()),
            gated: true,
            tracked: true,
            ..PodView::default()
        };
        Ok(cluster.put(pod).into())
    }

    async fn get(&self, _: &str, name: &str) -> Result<PodView> {
        self.cluster().find("get", name, None)
    }

    async fn start(&self, _: &str, pod: &PodRef) -> Result<()> {
        let pod_id = self.cluster().pods[&pod.name].id.clone().unwrap();
        if let Ok(nodes) = self.store.hosting().shard_nodes(pod_id.shard).await {
            let stored =
                nodes.iter().find(|node| node.path == pod_id.path).and_then(|node| node.pod()?.uid.as_ref());
            assert_eq!(stored, Some(&pod.uid), "a pod is started only once its UID is committed");
        }
        let mut cluster = self.cluster();
        let pod = cluster.find("start", &pod.name, Some(&pod.uid))?;
        if pod.gated && pod.deletion.is_none() {
            cluster.ran.push(pod_id);
            let pod =
                cluster.put(in_state(pod, PodPhase::Running, ContainerState::Running { started_at: None }));
            if cluster.quick {
                cluster.put(exited(pod, 0));
            }
        }
        Ok(())
    }

    async fn expire(&self, _: &str, pod: &PodRef) -> Result<()> {
        let mut cluster = self.cluster();
        let pod = cluster.find("expire", &pod.name, Some(&pod.uid))?;
        cluster.put(exited(PodView { deadline_seconds: Some(PodView::EXPIRED), ..pod }, 143));
        Ok(())
    }

    async fn release(&self, _: &str, pod: &PodRef) -> Result<()> {
        let mut cluster = self.cluster();
        let pod = cluster.find("release", &pod.name, Some(&pod.uid))?;
        cluster.put(PodView { tracked: false, ..pod });
        Ok(())
    }

    async fn delete(&self, _: &str, pod: &PodRef, options: DeletePod) -> Result<()> {
        let mut cluster = self.cluster();
        let pod = cluster.find("delete", &pod.name, Some(&pod.uid))?;
        if options.resource_version.is_some_and(|version| version != pod.resource_version) {
            return Err(Error::Conflict(pod.name));
        }
        let pod = cluster.put(PodView { deletion: Some(Deletion::default()), ..pod });
        if pod.phase == PodPhase::Running {
            cluster.put(exited(pod, 143));
        }
        Ok(())
    }

    fn watch(&self, filter: PodFilter) -> Watch<PodView> {
        let (mut cluster, (sender, events)) = (self.cluster(), unbounded());
        let members = cluster.pods.values().filter(|pod| filter.matches(pod)).cloned().map(Watched::Seen);
        let list: Vec<_> =
            [Watched::ListStarted].into_iter().chain(members).chain([Watched::ListEnded]).collect();
        cluster.watchers.push((filter, sender));
        stream::iter(list).chain(events).chain(stream::pending()).boxed()
    }

    async fn logs(&self, _: &str, name: &str, _: LogOptions) -> Result<Logs> {
        Err(Error::NotFound(name.into()))
    }
}
