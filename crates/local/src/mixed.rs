//! Pods of both kinds in one run: those whose outcome is scripted are simulated, and the rest run.

use async_trait::async_trait;
use futures::{FutureExt, StreamExt, stream};
use serde_json::Value;
use tiphys_cluster::{DeletePod, Error, LogOptions, Logs, NewPod, PodFilter, Pods, Result, Watch, Watched};
use tiphys_model::pod::{PodRef, PodView};
use tiphys_model::{Slot, labels};

use crate::simulated::UID_PREFIX;
use crate::{ProcessPods, SimulatedPods};

pub struct MixedPods {
    pub real: ProcessPods,
    pub simulated: SimulatedPods,
}

impl MixedPods {
    fn home(&self, pod: &PodRef) -> &dyn Pods {
        if pod.uid.starts_with(UID_PREFIX) { &self.simulated } else { &self.real }
    }
}

#[async_trait]
impl Pods for MixedPods {
    async fn create(&self, namespace: &str, manifest: &Value, slot: Slot, database: &str) -> Result<NewPod> {
        let is_scripted =
            labels::SIMULATED.iter().any(|name| manifest["metadata"]["annotations"][name].is_string());
        let home: &dyn Pods = if is_scripted { &self.simulated } else { &self.real };
        home.create(namespace, manifest, slot, database).await
    }

    async fn get(&self, namespace: &str, name: &str) -> Result<PodView> {
        match self.real.get(namespace, name).await {
            Err(Error::NotFound(_)) => self.simulated.get(namespace, name).await,
            found => found,
        }
    }

    async fn start(&self, namespace: &str, pod: &PodRef) -> Result<()> {
        self.home(pod).start(namespace, pod).await
    }

    async fn expire(&self, namespace: &str, pod: &PodRef) -> Result<()> {
        self.home(pod).expire(namespace, pod).await
    }

    async fn release(&self, namespace: &str, pod: &PodRef) -> Result<()> {
        self.home(pod).release(namespace, pod).await
    }

    async fn delete(&self, namespace: &str, pod: &PodRef, options: DeletePod) -> Result<()> {
        self.home(pod).delete(namespace, pod, options).await
    }

    /// One list of both: it begins with the simulated pods, which are at hand, and ends with the real ones.
    fn watch(&self, filter: PodFilter) -> Watch<PodView> {
        let mut simulated = self.simulated.watch(filter.clone());
        let at_hand = std::iter::from_fn(|| simulated.next().now_or_never().flatten());
        let listed: Vec<_> = at_hand.take_while(|event| !matches!(event, Watched::ListEnded)).collect();
        stream::iter(listed).chain(stream::select(self.real.watch(filter).skip(1), simulated)).boxed()
    }

    async fn logs(&self, namespace: &str, name: &str, options: LogOptions) -> Result<Logs> {
        match self.real.logs(namespace, name, options.clone()).await {
            Err(Error::NotFound(_)) if self.simulated.get(namespace, name).await.is_ok() => {
                self.simulated.logs(namespace, name, options).await
            }
            found => found,
        }
    }
}
