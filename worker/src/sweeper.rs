//! Finds gated pods that can never be started: those that a fenced worker made, or whose create landed late.
//!
//! A pod is created only after its order is committed. So a read that is made after the sighting, and
//! under our lease, either expects the pod or proves that nothing ever will.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tiphys_model::pod::PodView;
use tiphys_model::{Node, ShardId};
use tiphys_store::{Result, SlotLease, Store};

use crate::cache::Cache;
use crate::leases::Leases;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Gated {
    /// Nearly every pod is started within a pass, and is never looked up.
    Noticed,
    /// Its UID is committed, so its engine answers for it.
    Committed,
}

#[derive(Default)]
pub struct Sweeper {
    /// By UID, the pods that were gated at the last pass.
    gated: HashMap<String, Gated>,
}

impl Sweeper {
    /// Returns the pods to remove.
    pub async fn pass(&mut self, store: &Store, cache: &Cache, leases: &Leases) -> Vec<Arc<PodView>> {
        let earlier = std::mem::take(&mut self.gated);
        let mut lingering: BTreeMap<(SlotLease, Option<ShardId>), Vec<_>> = BTreeMap::new();
        for pod in cache.gated() {
            let Some(lease) = pod.slot.and_then(|slot| leases.get(slot)) else { continue };
            let shard = pod.id.as_ref().map(|pod_id| pod_id.shard);
            let state = earlier.get(&pod.uid).copied();
            self.gated.insert(pod.uid.clone(), state.unwrap_or(Gated::Noticed));
            if state == Some(Gated::Noticed) && pod.database.as_ref() == Some(&store.identity().database) {
                lingering.entry((lease, shard)).or_default().push(pod);
            }
        }
        let mut strays = Vec::new();
        for ((lease, shard), pods) in lingering {
            let found = match shard {
                Some(shard) => self.judge(store, lease, shard, pods).await,
                None => self.judge_nameless(store, lease, pods).await,
            };
            match found {
                Ok(found) => strays.extend(found),
                Err(error) if error.is_transient() => break,
                Err(error) => tracing::debug!(?shard, %error, "the sweeper skips a shard"),
            }
        }
        strays
    }

    /// No engine adopts a pod without its attempt, so only one whose UID is committed can yet be started.
    async fn judge_nameless(
        &mut self,
        store: &Store,
        lease: SlotLease,
        pods: Vec<Arc<PodView>>,
    ) -> Result<Vec<Arc<PodView>>> {
        let committed = store.hosting().pods_under_lease(lease).await?;
        let (expected, strays): (Vec<_>, _) = pods.into_iter().partition(|pod| committed.contains(&pod.uid));
        self.gated.extend(expected.iter().map(|pod| (pod.uid.clone(), Gated::Committed)));
        Ok(strays)
    }

    async fn judge(
        &mut self,
        store: &Store,
        lease: SlotLease,
        shard: ShardId,
        mut pods: Vec<Arc<PodView>>,
    ) -> Result<Vec<Arc<PodView>>> {
        let paths = pods.iter().filter_map(|pod| Some(pod.id.as_ref()?.path.clone())).collect();
        let Some((head, nodes)) = store.hosting().nodes_under_lease(lease, shard, &paths).await? else {
            return Ok(pods);
        };
        let nodes: BTreeMap<_, _> = nodes.iter().map(|node| (&node.path, node)).collect();
        pods.retain(|pod| {
            let Some(pod_id) = &pod.id else { return false };
            let node = nodes.get(&pod_id.path).copied();
            let expected = tiphys_engine::expects_pod(node, &head, pod_id, &pod.uid);
            if expected && node.and_then(Node::pod).is_some_and(|state| state.uid.as_ref() == Some(&pod.uid))
            {
                self.gated.insert(pod.uid.clone(), Gated::Committed);
            }
            !expected
        });
        Ok(pods)
    }
}
