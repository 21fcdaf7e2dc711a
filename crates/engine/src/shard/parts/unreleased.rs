//! The pods whose result is recorded, and that still have our finalizer.

use std::collections::BTreeMap;

use tiphys_model::pod::PodRef;

#[derive(Debug)]
pub struct Unreleased {
    names_by_uid: BTreeMap<String, String>,
}

impl Unreleased {
    pub fn new(pods: &[PodRef]) -> Self {
        Self { names_by_uid: pods.iter().map(|pod| (pod.uid.clone(), pod.name.clone())).collect() }
    }

    pub fn add(&mut self, pod: PodRef) {
        self.names_by_uid.insert(pod.uid, pod.name);
    }

    /// Says whether it was there.
    pub fn remove(&mut self, uid: &str) -> bool {
        self.names_by_uid.remove(uid).is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.names_by_uid.is_empty()
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.names_by_uid.values().any(|own| own == name)
    }

    pub fn pods(&self) -> Vec<PodRef> {
        self.names_by_uid.iter().map(|(uid, name)| PodRef { name: name.clone(), uid: uid.clone() }).collect()
    }
}
