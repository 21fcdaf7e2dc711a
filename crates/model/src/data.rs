//! The parts of a node that may be large and rarely change. They are written only when they do.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Lock, Phase, Text, Time, is_default};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeData {
    /// The template's inputs. All have their values once the node is past `Stage::Inputs`.
    #[serde(skip_serializing_if = "is_default")]
    pub inputs: Values,
    /// On the root: the `globalName` outputs. On a fan-out: the aggregates, if something reads them.
    #[serde(skip_serializing_if = "is_default")]
    pub outputs: Values,
    /// On a fan-out: its items. The top of a child shard has only those of its range.
    #[serde(skip_serializing_if = "is_default")]
    pub items: Option<Items>,
    /// Variables by flat name: `lastRetry.*` on an attempt, `workflow.status` on the root, and on the
    /// top of a child shard whatever its items read from the parent.
    #[serde(skip_serializing_if = "is_default")]
    pub vars: BTreeMap<String, Var>,
    #[serde(skip_serializing_if = "is_default")]
    pub locks: Vec<Lock>,
    #[serde(skip_serializing_if = "is_default")]
    pub memo: Option<Memo>,
    /// The containers of a containerSet, which Argo shows as nodes.
    #[serde(skip_serializing_if = "is_default")]
    pub members: Vec<Member>,
    /// The tasks that a DAG's `target` names.
    #[serde(skip_serializing_if = "is_default")]
    pub targets: Vec<u32>,
    /// Hosts on which earlier attempts failed, for this node's pod or the pods directly inside it.
    #[serde(skip_serializing_if = "is_default")]
    pub avoid_hosts: Vec<String>,
    /// On an attempt of a Steps or DAG: hosts on which pods inside it have failed.
    #[serde(skip_serializing_if = "is_default")]
    pub failed_hosts: Vec<String>,
    /// From the template's `display-name` annotation.
    #[serde(skip_serializing_if = "is_default")]
    pub display_name: Option<String>,
    /// One of its hooks could not start (Error), or was killed (Failed).
    #[serde(skip_serializing_if = "is_default")]
    pub hook_failure: Option<(Phase, String)>,
    /// Its Error is not that of a pod or a step, but of the call: see the engine's `is_call_error`.
    #[serde(skip_serializing_if = "is_default")]
    pub call_error: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Var {
    Text(Text),
    /// An artifact, or the workflow's volumes. `null`, `false` and `[]` are outputs that have no value:
    /// their node was skipped, did not write them, or is a loop of which no item did.
    Json(Value),
}

impl Var {
    pub fn text(text: impl Into<Text>) -> Self {
        Self::Text(text.into())
    }

    pub fn as_text(&self) -> Option<&Text> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

/// Inputs, outputs or arguments, in the form of Argo's status.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Values {
    #[serde(skip_serializing_if = "is_default")]
    pub parameters: Vec<Parameter>,
    #[serde(skip_serializing_if = "is_default")]
    pub artifacts: Vec<Artifact>,
    #[serde(skip_serializing_if = "is_default")]
    pub result: Option<Text>,
    #[serde(skip_serializing_if = "is_default")]
    pub exit_code: Option<String>,
}

impl Values {
    pub fn is_empty(&self) -> bool {
        is_default(self)
    }

    pub fn parameter(&self, name: &str) -> Option<&Parameter> {
        self.parameters.iter().find(|parameter| parameter.name == name)
    }

    pub fn artifact(&self, name: &str) -> Option<&Artifact> {
        self.artifacts.iter().find(|artifact| artifact.name == name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Parameter {
    pub name: String,
    /// `None` until it is supplied, or while its ConfigMap is being read.
    #[serde(skip_serializing_if = "is_default")]
    pub value: Option<Text>,
    /// As Argo writes it: `path`, `supplied`, `configMapKeyRef` and so on.
    #[serde(skip_serializing_if = "is_default")]
    pub value_from: Option<Value>,
    #[serde(skip_serializing_if = "is_default")]
    pub global_name: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub default: Option<String>,
    #[serde(rename = "enum", skip_serializing_if = "is_default")]
    pub choices: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub description: Option<String>,
}

impl Parameter {
    pub fn new(name: impl Into<String>, value: impl Into<Text>) -> Self {
        Self { name: name.into(), value: Some(value.into()), ..Self::default() }
    }
}

/// An artifact as Argo writes it. The engine only passes these on, so the fields stay JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Artifact {
    pub name: String,
    #[serde(flatten)]
    pub fields: Map<String, Value>,
}

impl Artifact {
    /// The fields of which one says where an artifact is kept.
    pub const LOCATIONS: [&str; 10] =
        ["s3", "gcs", "azure", "http", "git", "raw", "artifactory", "hdfs", "oss", "plugin"];

    pub fn text(&self, field: &str) -> Option<&str> {
        self.fields.get(field)?.as_str()
    }

    pub fn is_optional(&self) -> bool {
        self.fields.get("optional") == Some(&Value::Bool(true))
    }

    pub fn has_location(&self) -> bool {
        Self::LOCATIONS.iter().any(|location| self.fields.contains_key(*location))
    }
}

/// What a fan-out loops over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Items {
    /// The first page begins with the item at index `first`.
    Pages { first: u32, pages: Vec<Page> },
    /// Parsed items from index `first` on, as 0.1.0 stored them. No new loop has these.
    List { first: u32, values: Vec<Value> },
    /// Item `i` is `start + i * step`, printed with Go's `format`.
    Sequence { start: i64, step: i64, format: Option<String> },
    /// A single step that was offered for the size of its subtree. Its one item has the plain name.
    Single,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Page {
    /// The index after that of its last item.
    pub end: u32,
    /// Each item's JSON as it was written, on one line.
    pub lines: Text,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Memo {
    pub hit: bool,
    pub key: String,
    pub cache_name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Member {
    pub name: String,
    pub phase: Phase,
    pub message: String,
    pub started_at: Option<Time>,
    pub finished_at: Option<Time>,
}
