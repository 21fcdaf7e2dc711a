//! The latest sighting of each unreleased pod in our slots. A miss is not absence: the watch lags.
//!
//! Each sighting carries the history of those before it. An engine is dropped whenever the database is in
//! doubt, with all that it has seen and not committed, and the watch goes on meanwhile.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use dashmap::DashMap;
use tiphys_cluster::Watched;
use tiphys_model::pod::{History, PodView, Reach};
use tiphys_model::{ShardId, Slot};

/// Written by the main loop alone, through [`Mirror`]. The sweeper and the heartbeat read it too.
#[derive(Clone, Default)]
pub struct Cache(Arc<DashMap<String, Arc<PodView>>>);

fn key(namespace: &str, name: &str) -> String {
    [namespace, name].join("/")
}

impl Cache {
    pub fn get(&self, namespace: &str, name: &str) -> Option<Arc<PodView>> {
        self.0.get(&key(namespace, name)).map(|pod| pod.clone())
    }

    pub fn gated(&self) -> Vec<Arc<PodView>> {
        self.0.iter().filter(|pod| pod.gated).map(|pod| pod.clone()).collect()
    }

    /// By name.
    pub fn of_shard(&self, shard: ShardId) -> Vec<Arc<PodView>> {
        let is_its = |pod: &PodView| pod.id.as_ref().is_some_and(|pod_id| pod_id.shard == shard);
        let mut pods: Vec<_> = self.0.iter().filter(|pod| is_its(pod)).map(|pod| pod.clone()).collect();
        pods.sort_by(|a, b| a.name.cmp(&b.name));
        pods
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}

#[derive(Debug, PartialEq)]
pub enum Change {
    Seen(Arc<PodView>),
    /// It has left the watch, in this state.
    Left(Arc<PodView>),
    /// It left while we were not watching, so this state is out of date.
    Missing(Arc<PodView>),
}

/// Keeps a [`Cache`] in step with a watch.
#[derive(Default)]
pub struct Mirror {
    cache: Cache,
    /// During a list: the keys that it has given so far.
    listed: Option<HashSet<String>>,
}

impl Mirror {
    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    pub fn apply(&mut self, event: Watched<PodView>) -> Vec<Change> {
        let event = event.map(|pod| PodView { earlier: self.history_before(&pod), ..pod });
        let pods = &self.cache.0;
        let mut changes = Vec::new();
        match event {
            Watched::ListStarted => self.listed = Some(HashSet::new()),
            Watched::Seen(pod) => {
                let (key, pod) = (key(&pod.namespace, &pod.name), Arc::new(pod));
                if let Some(listed) = &mut self.listed {
                    listed.insert(key.clone());
                }
                match pods.insert(key, pod.clone()) {
                    Some(old) if old == pod => {}
                    Some(old) if old.uid != pod.uid => {
                        changes = vec![Change::Missing(old), Change::Seen(pod)]
                    }
                    _ => changes.push(Change::Seen(pod)),
                }
            }
            Watched::ListEnded => {
                let Some(listed) = self.listed.take() else { return changes };
                pods.retain(|key, pod| {
                    changes.extend((!listed.contains(key)).then(|| Change::Missing(pod.clone())));
                    listed.contains(key)
                });
            }
            Watched::Left(pod) => {
                pods.remove_if(&key(&pod.namespace, &pod.name), |_, cached| cached.uid == pod.uid);
                changes.push(Change::Left(Arc::new(pod)));
            }
        }
        changes
    }

    fn history_before(&self, pod: &PodView) -> History {
        match self.cache.get(&pod.namespace, &pod.name).filter(|last| last.uid == pod.uid) {
            None => History::default(),
            Some(last) if last.resource_version == pod.resource_version => last.earlier,
            // A watch gives every state, and a list skips those since the last that was seen.
            Some(last) if self.listed.is_some() => History { reach: Reach::Started, ..last.history() },
            Some(last) => last.history(),
        }
    }

    /// Forgets the pods of other slots.
    pub fn keep_only(&mut self, slots: &BTreeSet<Slot>) {
        self.cache.0.retain(|_, pod| pod.slot.is_some_and(|slot| slots.contains(&slot)));
    }
}
