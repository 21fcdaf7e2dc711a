//! Reading a Workflow object, which anybody may have written anything into.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Map, Value, json};
use tiphys_model::json::list;
use tiphys_model::{Halt, Phase, labels};

use crate::name::Name;
use crate::objects::text_map;

#[derive(Clone, Debug)]
pub struct Workflow(Arc<Value>);

impl From<Value> for Workflow {
    fn from(value: Value) -> Self {
        Self(Arc::new(value))
    }
}

impl std::ops::Deref for Workflow {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

impl Workflow {
    /// A text field of the metadata, or "".
    pub fn metadata(&self, field: &str) -> &str {
        self["metadata"][field].as_str().unwrap_or_default()
    }

    pub fn name(&self) -> Name {
        Name { namespace: self.metadata("namespace").into(), name: self.metadata("name").into() }
    }

    pub fn uid(&self) -> &str {
        self.metadata("uid")
    }

    pub fn version(&self) -> &str {
        self.metadata("resourceVersion")
    }

    /// A watch lags behind our own writes. Versions that are not numbers count as newer if they differ:
    /// the guard on each write then catches what is stale.
    pub fn is_newer_than(&self, other: &Self) -> bool {
        match (self.version().parse::<u128>(), other.version().parse::<u128>()) {
            (Ok(mine), Ok(theirs)) if self.uid() == other.uid() => mine > theirs,
            _ => self.uid() != other.uid() || self.version() != other.version(),
        }
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self["metadata"]["labels"][key].as_str()
    }

    pub fn labels(&self) -> BTreeMap<String, String> {
        text_map(&self["metadata"]["labels"])
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self["metadata"]["annotations"][key].as_str()
    }

    /// The database whose status this very object shows. A copy of the annotation names another UID.
    pub fn marked_by(&self) -> Option<&str> {
        let mut parts = self.annotation(labels::RUN)?.split('/');
        let (database, uid) = (parts.next()?, parts.next()?);
        (uid == self.uid()).then_some(database)
    }

    pub fn finalizers(&self) -> impl Iterator<Item = &str> {
        list(&self["metadata"]["finalizers"]).iter().filter_map(Value::as_str)
    }

    pub fn is_tracked(&self) -> bool {
        self.finalizers().any(|finalizer| finalizer == labels::FINALIZER)
    }

    /// Its finalizers, with or without ours.
    pub fn finalizers_if_tracked(&self, tracked: bool) -> Value {
        let others = self.finalizers().filter(|finalizer| *finalizer != labels::FINALIZER);
        others.chain(tracked.then_some(labels::FINALIZER)).collect()
    }

    pub fn is_deleting(&self) -> bool {
        !self.metadata("deletionTimestamp").is_empty()
    }

    /// A cron has made it, and not a user from a cron, and no status has been written yet.
    pub fn is_new_from_cron(&self) -> bool {
        self.marked_by().is_none() && self.annotation(labels::FIRED_BY).is_some()
    }

    /// A finished Workflow that we have let go of needs nothing until a client retries it.
    pub fn needs_reconciling(&self) -> bool {
        self.is_tracked() || !self.is_completed()
    }

    pub fn is_completed(&self) -> bool {
        self.label(labels::COMPLETED) == Some("true")
    }

    /// `status.phase`, or "".
    pub fn phase(&self) -> &str {
        self["status"]["phase"].as_str().unwrap_or_default()
    }

    pub fn nodes(&self) -> Option<&Map<String, Value>> {
        self["status"]["nodes"].as_object().filter(|nodes| !nodes.is_empty())
    }

    /// By id. Clients edit these in place.
    pub fn suspend_nodes(&self) -> BTreeMap<String, Value> {
        let nodes = self.nodes().into_iter().flatten().filter(|(_, node)| node["type"] == "Suspend");
        nodes.map(|(id, node)| (id.clone(), node.clone())).collect()
    }

    /// What `argo retry` leaves. Without the stale label, a run that ended before its first status write
    /// would look the same.
    pub fn looks_retried(&self) -> bool {
        let had_finished = self.label(labels::PHASE).and_then(Phase::parse).is_some_and(Phase::is_terminal);
        had_finished && self.phase().is_empty() && self.label(labels::COMPLETED).is_none()
    }

    /// What Kubeflow Pipelines' retry leaves. Each status of ours has the label `completed`.
    pub fn is_set_running(&self) -> bool {
        self.phase() == "Running" && self.label(labels::COMPLETED).is_none()
    }

    pub fn halt(&self) -> Option<Halt> {
        match self["spec"]["shutdown"].as_str() {
            _ if self.is_deleting() => Some(Halt::Terminate),
            None | Some("") => None,
            Some("Stop") => Some(Halt::Stop),
            // Argo spares exit handlers for Stop alone.
            Some(_) => Some(Halt::Terminate),
        }
    }

    pub fn is_suspended(&self) -> bool {
        self["spec"]["suspend"] == true
    }

    /// Makes a change land only on this very version.
    pub(super) fn guard(&self, mut change: Value) -> Value {
        change["metadata"]["resourceVersion"] = self.version().into();
        // They double the object's size, and the API server's work for each write.
        change["metadata"]["managedFields"] = json!([{}]);
        change
    }
}
