//! Reading a Workflow object, which anybody may have written anything into.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Map, Value};
use tiphys_model::{Halt, Phase, Run, labels};

use super::Name;

#[derive(Clone, Debug)]
pub(super) struct Workflow(Arc<Value>);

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

/// The value of [`labels::RUN`] on an object that shows this generation of this run.
pub(super) fn marker(database: &str, run: &Run) -> String {
    format!("{database}/{}/{}", run.uid, run.generation)
}

/// Whether Kubernetes could have an object of this name.
pub(crate) fn is_object_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte);
    name.len() <= 253
        && name.bytes().all(is_allowed)
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
}

pub(super) fn text_map(value: &Value) -> BTreeMap<String, String> {
    let entries = value.as_object().into_iter().flatten();
    entries.filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned()))).collect()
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
        parts.next().filter(|_| parts.next() == Some(self.uid()))
    }

    pub fn finalizers(&self) -> impl Iterator<Item = &str> {
        self["metadata"]["finalizers"].as_array().into_iter().flatten().filter_map(Value::as_str)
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

    pub fn is_new_from_cron(&self) -> bool {
        self.marked_by().is_none() && self["metadata"]["labels"][labels::CRON_WORKFLOW].is_string()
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

    /// What `argo retry` leaves. Without the stale label, a run that ended before its first status write
    /// would look the same.
    pub fn looks_retried(&self) -> bool {
        let had_finished = self.label(labels::PHASE).and_then(Phase::parse).is_some_and(Phase::is_terminal);
        had_finished && self.phase().is_empty() && self.label(labels::COMPLETED).is_none()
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
}
