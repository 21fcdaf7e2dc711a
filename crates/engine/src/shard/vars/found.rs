//! A variable's value, or the reason that it has none.

use std::borrow::Cow;

use serde_json::{Value, json};
use tiphys_lang::Lookup;
use tiphys_model::{Artifact, Values};

#[derive(Debug, PartialEq)]
pub enum Found<'a> {
    Text(Cow<'a, str>),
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
    pub fn text(text: impl Into<Cow<'a, str>>) -> Self {
        Self::Text(text.into())
    }

    /// Reads a value of `NodeData::vars`.
    pub fn stored(value: &'a Value) -> Self {
        match value {
            Value::String(text) => Self::text(text),
            Value::Bool(_) => Self::Absent(Absence::Unwritten),
            Value::Array(_) => Self::Absent(Absence::NoItems),
            other => serde_json::from_value(other.clone())
                .map_or(Self::Absent(Absence::Skipped), |artifact| Self::Artifact(Cow::Owned(artifact))),
        }
    }

    pub fn into_stored(self) -> Value {
        match self {
            Self::Text(text) => text.into(),
            Self::Artifact(artifact) => json!(artifact),
            Self::Absent(Absence::Skipped) => Value::Null,
            Self::Absent(Absence::Unwritten) => false.into(),
            Self::Absent(Absence::NoItems) => json!([]),
        }
    }

    pub fn into_lookup(self) -> Lookup<'a> {
        match self {
            Self::Text(text) => Lookup::Text(text),
            Self::Artifact(artifact) if artifact.has_location() => Lookup::Json(json!(artifact)),
            Self::Artifact(_) | Self::Absent(_) => Lookup::Absent,
        }
    }
}

/// `parameters.<name>` or `artifacts.<name>` among some inputs or outputs.
pub(super) fn value_in<'a>(values: &'a Values, name: &str) -> Option<Found<'a>> {
    match name.split_once('.')? {
        ("parameters", name) => values.parameter(name)?.value.as_ref().map(Found::text),
        ("artifacts", name) => match values.artifact(name) {
            Some(artifact) => Some(Found::Artifact(Cow::Borrowed(artifact))),
            None => values.artifact(name.strip_suffix(".path")?)?.text("path").map(Found::text),
        },
        _ => None,
    }
}

pub(super) fn names_in(values: &Values, prefix: &str) -> impl Iterator<Item = String> {
    let parameters = values.parameters.iter().map(move |p| format!("{prefix}.parameters.{}", p.name));
    parameters.chain(values.artifacts.iter().map(move |a| format!("{prefix}.artifacts.{}", a.name)))
}
