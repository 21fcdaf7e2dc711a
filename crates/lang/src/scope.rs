//! What tags and expressions may know of the world: variables, the time and a seed.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;
use tiphys_model::Time;

use crate::seed::Seed;

/// A scope's answer for one name.
#[derive(Debug, Clone, PartialEq)]
pub enum Lookup<'a> {
    Text(Cow<'a, str>),
    /// A large text. What an expression parses from it is kept for the next that reads the same one.
    Shared(&'a Arc<str>),
    /// A typed value: a map or number `item`, `response.statusCode`, an artifact.
    Json(Value),
    /// The variable exists but has no value, like the output of a Skipped node. It is nil in an
    /// expression, so that `??` works, and an error in a simple tag.
    Absent,
    Unknown,
}

pub trait Scope {
    /// Looks up a flat dotted name, such as `steps.a-b.outputs.result`.
    fn get(&self, name: &str) -> Lookup<'_>;

    /// The same, for an expression that also reads `pod.*` or `outputs.*`. Argo evaluates that one in an inline
    /// template itself, and any other in its caller, where `node.name` is another.
    fn get_in_pod(&self, name: &str) -> Lookup<'_> {
        self.get(name)
    }

    /// Every full flat name under `prefix.`. Called only when an expression uses a namespace as a
    /// map, or to tell whether a namespace exists, so it may be slow.
    fn names(&self, prefix: &str) -> Vec<String>;

    fn now(&self) -> Time;

    /// Feeds sprig's random functions. Within one call of `render` or `eval` every draw differs. Another
    /// call with the same seed draws the same values again, so each field needs a place of its own.
    fn random_seed(&self) -> Seed {
        Seed::new(self.seed().to_be_bytes())
    }

    fn seed(&self) -> u64 {
        0
    }

    /// This scope, with random values that no other `place` has.
    fn at<P: AsRef<[u8]>>(&self, place: P) -> Placed<'_, P>
    where
        Self: Sized,
    {
        Placed::new(self, place)
    }
}

/// See [`Scope::at`].
pub struct Placed<'s, P> {
    scope: &'s dyn Scope,
    place: P,
}

impl<'s, P: AsRef<[u8]>> Placed<'s, P> {
    pub fn new(scope: &'s dyn Scope, place: P) -> Self {
        Self { scope, place }
    }
}

impl<P: AsRef<[u8]>> Scope for Placed<'_, P> {
    fn get(&self, name: &str) -> Lookup<'_> {
        self.scope.get(name)
    }

    fn get_in_pod(&self, name: &str) -> Lookup<'_> {
        self.scope.get_in_pod(name)
    }

    fn names(&self, prefix: &str) -> Vec<String> {
        self.scope.names(prefix)
    }

    fn now(&self) -> Time {
        self.scope.now()
    }

    fn random_seed(&self) -> Seed {
        self.scope.random_seed().at(&self.place)
    }
}

/// Answers with [`Scope::get_in_pod`].
pub(crate) struct InPod<'s>(pub &'s dyn Scope);

impl Scope for InPod<'_> {
    fn get(&self, name: &str) -> Lookup<'_> {
        self.0.get_in_pod(name)
    }

    fn names(&self, prefix: &str) -> Vec<String> {
        self.0.names(prefix)
    }

    fn now(&self) -> Time {
        self.0.now()
    }

    fn random_seed(&self) -> Seed {
        self.0.random_seed()
    }
}

/// A scope over a fixed set of variables. Strings answer as text, and `null` as absent.
#[derive(Debug, Clone, Default)]
pub struct MapScope {
    pub vars: BTreeMap<String, Value>,
    pub now: Time,
    pub seed: Seed,
}

impl<K: Into<String>, V: Into<Value>> FromIterator<(K, V)> for MapScope {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(vars: I) -> Self {
        Self {
            vars: vars.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
            ..Self::default()
        }
    }
}

impl Scope for MapScope {
    fn get(&self, name: &str) -> Lookup<'_> {
        match self.vars.get(name) {
            Some(Value::String(text)) => Lookup::Text(Cow::Borrowed(text)),
            Some(Value::Null) => Lookup::Absent,
            Some(value) => Lookup::Json(value.clone()),
            None => Lookup::Unknown,
        }
    }

    fn names(&self, prefix: &str) -> Vec<String> {
        let start = format!("{prefix}.");
        let from_start = self.vars.range(start.clone()..).map(|(name, _)| name);
        from_start.take_while(|name| name.starts_with(&start)).cloned().collect()
    }

    fn now(&self) -> Time {
        self.now
    }

    fn random_seed(&self) -> Seed {
        self.seed
    }
}
