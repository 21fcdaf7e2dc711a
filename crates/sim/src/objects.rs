//! The API server's Workflows, with their versions and finalizers, and the objects that they refer to.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use tiphys_coordinator::decide::lifecycle::{Failure, Workflow};
use tiphys_model::ObjectRef;

use crate::options::Sabotage;

/// What a watch shows.
#[derive(Clone)]
pub struct WorkflowWrite {
    pub object: Workflow,
    pub is_gone: bool,
}

#[derive(Default)]
pub struct Objects {
    /// By name. They are all in one namespace.
    workflows: BTreeMap<String, Workflow>,
    /// Templates and ConfigMaps.
    definitions: Vec<Value>,
    last_version: u64,
    /// Those that have not been announced.
    writes: Vec<WorkflowWrite>,
    sabotage: Option<Sabotage>,
}

impl Objects {
    pub fn new(sabotage: Option<Sabotage>) -> Self {
        Self { sabotage, ..Self::default() }
    }

    pub fn get(&self, name: &str) -> Option<&Workflow> {
        self.workflows.get(name)
    }

    pub fn by_uid(&self, uid: &str) -> Option<&Workflow> {
        self.workflows().find(|object| object.uid() == uid)
    }

    pub fn workflows(&self) -> impl Iterator<Item = &Workflow> {
        self.workflows.values()
    }

    pub fn take_writes(&mut self) -> Vec<WorkflowWrite> {
        std::mem::take(&mut self.writes)
    }

    pub fn define(&mut self, definition: Value) {
        self.definitions.push(definition);
    }

    pub fn definition(&self, wanted: &ObjectRef) -> Option<Value> {
        let is_wanted =
            |it: &&Value| it["kind"] == json!(wanted.kind) && it["metadata"]["name"] == wanted.name;
        self.definitions.iter().find(is_wanted).cloned()
    }

    /// It keeps a UID that it comes with, so that a test can choose one.
    pub fn create(&mut self, mut object: Value) -> Result<Workflow, Failure> {
        if self.workflows.keys().any(|name| object["metadata"]["name"] == *name) {
            return Err(Failure::Unavailable);
        }
        if object["metadata"]["uid"].is_null() {
            object["metadata"]["uid"] = format!("uid-{}", self.last_version).into();
        }
        Ok(self.store(object))
    }

    /// A JSON merge patch.
    pub fn patch(&mut self, name: &str, patch: &Value) -> Result<Workflow, Failure> {
        self.change(name, patch, |object| merge(object, patch))
    }

    /// Sets `status`, and each member of `metadata`, as a whole.
    pub fn set_fields(&mut self, name: &str, fields: &Value) -> Result<Workflow, Failure> {
        self.change(name, fields, |object| {
            object["status"] = fields["status"].clone();
            for (field, value) in fields["metadata"].as_object().into_iter().flatten() {
                object["metadata"][field] = value.clone();
            }
        })
    }

    /// The object stays until it has no finalizer.
    pub fn delete(&mut self, name: &str) {
        _ = self.patch(name, &json!({"metadata": {"deletionTimestamp": "2027-01-15T08:00:00Z"}}));
    }

    fn change(
        &mut self,
        name: &str,
        guard: &Value,
        change: impl FnOnce(&mut Value),
    ) -> Result<Workflow, Failure> {
        let old =
            self.workflows.get(name).ok_or_else(|| Failure::NotFound(format!("{name} is not found")))?;
        let version = guard["metadata"]["resourceVersion"].as_str();
        if version.is_some_and(|version| version != old.version()) && self.sabotage != Some(Sabotage::Version)
        {
            return Err(Failure::ObjectChanged);
        }
        let mut object = Value::clone(old);
        change(&mut object);
        let finalizers = |object: &Value| object["metadata"]["finalizers"].as_array().map_or(0, Vec::len);
        if old.is_deleting() && finalizers(&object) > finalizers(old) {
            return Err(Failure::Rejected(
                "no new finalizers can be added to an object that is being deleted".into(),
            ));
        }
        Ok(self.store(object))
    }

    fn store(&mut self, mut object: Value) -> Workflow {
        self.last_version += 1;
        object["metadata"]["resourceVersion"] = self.last_version.to_string().into();
        let object = Workflow::from(object);
        let is_held = object.finalizers().next().is_some() && self.sabotage != Some(Sabotage::Finalizer);
        let is_gone = object.is_deleting() && !is_held;
        if is_gone {
            self.workflows.remove(object.metadata("name"));
        } else {
            self.workflows.insert(object.metadata("name").into(), object.clone());
        }
        self.writes.push(WorkflowWrite { object: object.clone(), is_gone });
        object
    }
}

fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(changes) = patch else { return target.clone_from(patch) };
    let mut fields = if let Value::Object(fields) = target.take() { fields } else { Map::new() };
    for (key, change) in changes {
        if change.is_null() {
            fields.remove(key);
        } else {
            merge(fields.entry(key).or_insert(Value::Null), change);
        }
    }
    *target = fields.into();
}
