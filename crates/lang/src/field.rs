//! The path of a field in an object, and a cursor over JSON that knows its own path.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use serde_json::Value;
use tiphys_model::ObjectRef;
pub(crate) use tiphys_model::json::list;

/// The object in which a field is written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The one that is being linted or compiled.
    Subject,
    Defaults,
    Library(ObjectRef),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Key(Cow<'static, str>),
    Index(usize),
}

/// A path such as `spec.templates[0].name`. It shares its parent's, so extending it is cheap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field(Arc<Link>);

#[derive(Debug, PartialEq, Eq)]
enum Link {
    Root(Origin),
    Child(Field, Step),
}

impl Default for Field {
    fn default() -> Self {
        Self::root(Origin::Subject)
    }
}

impl Field {
    pub fn root(origin: Origin) -> Self {
        Self(Arc::new(Link::Root(origin)))
    }

    pub fn key(&self, key: impl Into<Cow<'static, str>>) -> Self {
        Self(Arc::new(Link::Child(self.clone(), Step::Key(key.into()))))
    }

    pub fn index(&self, index: usize) -> Self {
        Self(Arc::new(Link::Child(self.clone(), Step::Index(index))))
    }

    pub fn is_root(&self) -> bool {
        matches!(*self.0, Link::Root(_))
    }

    pub fn origin(&self) -> &Origin {
        match &*self.0 {
            Link::Root(origin) => origin,
            Link::Child(parent, _) => parent.origin(),
        }
    }

    pub fn steps(&self) -> Vec<&Step> {
        match &*self.0 {
            Link::Root(_) => Vec::new(),
            Link::Child(parent, step) => {
                let mut steps = parent.steps();
                steps.push(step);
                steps
            }
        }
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plain = |key: &str| {
            (1..=160).contains(&key.len()) && key.chars().all(|c| c.is_alphanumeric() || "-_".contains(c))
        };
        for (depth, step) in self.steps().into_iter().enumerate() {
            match step {
                Step::Key(key) if !plain(key) => write!(f, "[{}]", crate::diagnostic::quoted(key))?,
                Step::Key(key) if depth == 0 => f.write_str(key)?,
                Step::Key(key) => write!(f, ".{key}")?,
                Step::Index(index) => write!(f, "[{index}]")?,
            }
        }
        Ok(())
    }
}

/// A value and where it is written. What is absent, or of another type, reads as empty: the schema
/// has reported wrong types already.
#[derive(Clone, Debug)]
pub(crate) struct At<'v> {
    pub value: &'v Value,
    pub field: Field,
}

impl<'v> At<'v> {
    pub fn get(&self, key: &'static str) -> At<'v> {
        At { value: &self.value[key], field: self.field.key(key) }
    }

    pub fn find(&self, key: &'static str) -> Option<At<'v>> {
        self.has(key).then(|| self.get(key))
    }

    pub fn has(&self, key: &str) -> bool {
        !self.value[key].is_null()
    }

    /// The text of a member, or "".
    pub fn text(&self, key: &str) -> &'v str {
        self.value[key].as_str().unwrap_or_default()
    }

    pub fn items(&self) -> impl Iterator<Item = At<'v>> + use<'v> {
        let field = self.field.clone();
        list(self.value).iter().enumerate().map(move |(index, value)| At { value, field: field.index(index) })
    }

    pub fn entries(&self) -> impl Iterator<Item = (&'v str, At<'v>)> + use<'v> {
        let field = self.field.clone();
        let entries = self.value.as_object().into_iter().flatten();
        entries.map(move |(key, value)| (key.as_str(), At { value, field: field.key(key.clone()) }))
    }
}

/// A string, number or boolean as text.
pub(crate) fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}
