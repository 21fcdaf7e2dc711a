//! Where an artifact is kept. What a location holds besides its kind and key stays as Argo writes it.

use serde_json::{Map, Value, json};

use crate::{Artifact, LocationKind};

#[derive(Clone, Debug, PartialEq)]
pub struct ArtifactLocation {
    pub kind: LocationKind,
    pub fields: Map<String, Value>,
}

impl ArtifactLocation {
    /// The one that an artifact's or a repository's fields name.
    pub fn among(fields: &Map<String, Value>) -> Option<Self> {
        let named =
            |kind: LocationKind| Some(Self { kind, fields: fields.get(kind.field())?.as_object()?.clone() });
        LocationKind::ALL.into_iter().find_map(named)
    }

    pub fn of_repository(repository: &Value) -> Option<Self> {
        Self::among(repository.as_object()?)
    }

    /// An artifact's whole location. As in Argo, a key-only one takes the kind of the repository.
    pub fn of(artifact: &Artifact, repository: Option<&Value>) -> Option<Self> {
        let own = Self::among(&artifact.fields)?;
        if !own.is_key_only() {
            return Some(own);
        }
        let Some(mut whole) = repository.and_then(Self::of_repository) else {
            // A bucket with no endpoint is Amazon's.
            return own.fields.contains_key("bucket").then_some(own);
        };
        if whole.kind == own.kind {
            whole.fields.extend(own.fields);
        } else {
            whole
                .fields
                .insert(whole.kind.key_field()?.into(), own.fields.get(own.kind.key_field()?)?.clone());
        }
        Some(whole)
    }

    /// Whether it takes a repository to say where this is.
    pub fn is_key_only(&self) -> bool {
        match self.kind {
            LocationKind::S3 | LocationKind::Azure => !self.fields.contains_key("endpoint"),
            LocationKind::Gcs => !self.fields.contains_key("bucket"),
            _ => false,
        }
    }

    /// Whether it names one thing, and not just a bucket.
    pub fn has_key(&self) -> bool {
        self.kind.key_field().is_none_or(|key| self.fields.contains_key(key))
    }

    pub fn into_repository(self) -> Value {
        json!({self.kind.field(): self.fields})
    }
}
