//! The key under which Kubernetes knows an object.

use std::fmt;

use tiphys_model::Run;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub namespace: String,
    pub name: String,
}

impl From<&Run> for Name {
    fn from(run: &Run) -> Self {
        Self { namespace: run.namespace.clone(), name: run.name.clone() }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}
