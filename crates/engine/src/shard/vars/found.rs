//! A variable's value, or the reason that it has none.

use std::borrow::Cow;

use serde_json::{Value, json};
use tiphys_lang::Lookup;
use tiphys_model::{Artifact, Text, Values, Var};

pub const STATUS: &str = "workflow.status";
pub const FAILURES: &str = "workflow.failures";
/// The key of `NodeData::vars` under which a fan-out keeps its items' parameters as one list.
pub const ALL_PARAMETERS: &str = "outputs.parameters";

#[derive(Debug, PartialEq)]
pub enum Found<'a> {
    Text(Cow<'a, Text>),
    /// It has no location if it stands for the artifact of a step that was skipped.
    Artifact(Cow<'a, Artifact>),
    Absent(Absence),
}

/// Why a node that has ended lacks an output. An expression sees nil for each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Absence {
    /// It was Skipped or Omitted.
    Skipped,
    /// It ran, and did not give this output.
    Unwritten,
    /// It is a loop, and no item gave this output.
    NoItems,
}

impl<'a> Found<'a> {
    pub fn text(text: impl Into<Text>) -> Self {
        Self::Text(Cow::Owned(text.into()))
    }

    pub fn held(text: &'a Text) -> Self {
        Self::Text(Cow::Borrowed(text))
    }

    /// Reads a value of `NodeData::vars`.
    pub fn stored(value: &'a Var) -> Self {
        match value {
            Var::Text(text) => Self::held(text),
            Var::Json(Value::Bool(_)) => Self::Absent(Absence::Unwritten),
            Var::Json(Value::Array(_)) => Self::Absent(Absence::NoItems),
            Var::Json(other) => serde_json::from_value(other.clone())
                .map_or(Self::Absent(Absence::Skipped), |artifact| Self::Artifact(Cow::Owned(artifact))),
        }
    }

    pub fn into_stored(self) -> Var {
        Var::Json(match self {
            Self::Text(text) => return Var::Text(text.into_owned()),
            Self::Artifact(artifact) => json!(artifact),
            Self::Absent(Absence::Skipped) => Value::Null,
            Self::Absent(Absence::Unwritten) => false.into(),
            Self::Absent(Absence::NoItems) => json!([]),
        })
    }

    pub fn into_lookup(self) -> Lookup<'a> {
        match self {
            Self::Text(Cow::Borrowed(text)) => {
                text.shared().map_or(Lookup::Text(text.as_str().into()), Lookup::Shared)
            }
            Self::Text(Cow::Owned(text)) => Lookup::Text(text.to_string().into()),
            Self::Artifact(artifact) if artifact.has_location() => Lookup::Json(json!(artifact)),
            Self::Artifact(_) | Self::Absent(_) => Lookup::Absent,
        }
    }
}

/// `parameters.<name>` or `artifacts.<name>` among some inputs or outputs.
pub fn value_in<'a>(values: &'a Values, name: &str) -> Option<Found<'a>> {
    match name.split_once('.')? {
        ("parameters", name) => values.parameter(name)?.value.as_ref().map(Found::held),
        ("artifacts", name) => match values.artifact(name) {
            Some(artifact) => Some(Found::Artifact(Cow::Borrowed(artifact))),
            None => values.artifact(name.strip_suffix(".path")?)?.text("path").map(Found::text),
        },
        _ => None,
    }
}

pub fn names_in(values: &Values, prefix: &str) -> impl Iterator<Item = String> {
    let parameters = values.parameters.iter().map(move |p| format!("{prefix}.parameters.{}", p.name));
    parameters.chain(values.artifacts.iter().map(move |a| format!("{prefix}.artifacts.{}", a.name)))
}

/// The first word of a name.
pub fn root_of(name: &str) -> &str {
    name.split_once('.').map_or(name, |(root, _)| root)
}
