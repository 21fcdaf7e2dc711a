//! Every other object that Tiphys touches, as JSON, so that no field is dropped on the way.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use serde_json::Value;
use tiphys_model::ObjectKind;

use crate::{Result, Watch};

/// Each call makes one attempt, with a timeout. For a kind that has no namespace, the argument is
/// ignored. Every object that comes back has `apiVersion` and `kind`, and no `managedFields`.
#[async_trait]
pub trait Objects: Send + Sync + 'static {
    async fn get(&self, kind: Kind, namespace: &str, name: &str) -> Result<Value>;

    /// One page, in order of namespace and name. It has fewer objects than the limit if they would pass
    /// [`Paging::MAX_BYTES`]. An expired `Page::next` is a `Conflict`.
    async fn list(&self, kind: Kind, selection: &Selection, paging: &Paging) -> Result<Page>;

    /// How many objects one namespace has, or all, without reading them.
    async fn count(&self, kind: Kind, namespace: Option<&str>) -> Result<Count>;

    fn watch(&self, kind: Kind, selection: Selection) -> Watch<Value>;

    /// Honours `generateName`, and fills in `apiVersion` and `kind`.
    async fn create(&self, kind: Kind, namespace: &str, object: &Value) -> Result<Value>;

    /// What [`Self::create`] would answer. Nothing is stored.
    async fn dry_run(&self, kind: Kind, namespace: &str, object: &Value) -> Result<Value>;

    /// Replaces the object of that name, guarded by its `resourceVersion`.
    async fn replace(&self, kind: Kind, namespace: &str, object: &Value) -> Result<Value>;

    /// A JSON merge patch. A `metadata.resourceVersion` or `metadata.uid` in it is a precondition, and
    /// fails as a `Conflict`.
    async fn patch(&self, kind: Kind, namespace: &str, name: &str, patch: &Value) -> Result<Value>;

    /// Sets each member of `fields.metadata`, and each other member of `fields`, as a whole. Unlike
    /// [`Self::patch`] it can store a null. A `metadata.resourceVersion` is a precondition.
    async fn set_fields(&self, kind: Kind, namespace: &str, name: &str, fields: &Value) -> Result<Value>;

    /// Dependents go in the background. An object with finalizers stays until they are gone.
    async fn delete(&self, kind: Kind, namespace: &str, name: &str, only_if: &Preconditions) -> Result<()>;

    /// Asks whether the holder of a bearer token (without `Bearer `) may do something. The question is
    /// put with that token, so the server needs no rights of its own for it.
    async fn authorize(&self, token: Option<&str>, access: &Access) -> Result<Decision>;

    /// Who holds the token. `None` for no token or a bad one.
    async fn identify(&self, token: Option<&str>) -> Result<Option<User>>;

    /// The same cluster, reached with a caller's token in place of our own credentials.
    fn as_caller(self: Arc<Self>, token: &str) -> Result<Arc<dyn Objects>>;

    /// Every page. For collections that are known to be small.
    async fn list_all(&self, kind: Kind, selection: &Selection) -> Result<Vec<Value>> {
        let mut paging = Paging { limit: Some(Paging::USUAL_LIMIT), after: None };
        let mut items = Vec::new();
        loop {
            let page = self.list(kind, selection, &paging).await?;
            items.extend(page.items);
            paging.after = page.next;
            if paging.after.is_none() {
                return Ok(items);
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Workflow,
    CronWorkflow,
    WorkflowTemplate,
    ClusterWorkflowTemplate,
    ConfigMap,
    Secret,
    ServiceAccount,
    PersistentVolumeClaim,
    PodDisruptionBudget,
    Event,
    Namespace,
    /// For access checks, and for finding pods by label. Their lives go through [`crate::Pods`].
    Pod,
}

impl Kind {
    pub const ALL: [Self; 12] = [
        Self::Workflow,
        Self::CronWorkflow,
        Self::WorkflowTemplate,
        Self::ClusterWorkflowTemplate,
        Self::ConfigMap,
        Self::Secret,
        Self::ServiceAccount,
        Self::PersistentVolumeClaim,
        Self::PodDisruptionBudget,
        Self::Event,
        Self::Namespace,
        Self::Pod,
    ];

    /// `apiVersion`, `kind` and the resource's plural.
    fn names(self) -> (&'static str, &'static str, &'static str) {
        const ARGO: &str = "argoproj.io/v1alpha1";
        match self {
            Self::Workflow => (ARGO, "Workflow", "workflows"),
            Self::CronWorkflow => (ARGO, "CronWorkflow", "cronworkflows"),
            Self::WorkflowTemplate => (ARGO, "WorkflowTemplate", "workflowtemplates"),
            Self::ClusterWorkflowTemplate => (ARGO, "ClusterWorkflowTemplate", "clusterworkflowtemplates"),
            Self::ConfigMap => ("v1", "ConfigMap", "configmaps"),
            Self::Secret => ("v1", "Secret", "secrets"),
            Self::ServiceAccount => ("v1", "ServiceAccount", "serviceaccounts"),
            Self::PersistentVolumeClaim => ("v1", "PersistentVolumeClaim", "persistentvolumeclaims"),
            Self::PodDisruptionBudget => ("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets"),
            Self::Event => ("v1", "Event", "events"),
            Self::Namespace => ("v1", "Namespace", "namespaces"),
            Self::Pod => ("v1", "Pod", "pods"),
        }
    }

    pub fn api_version(self) -> &'static str {
        self.names().0
    }

    /// Empty for the core group.
    pub fn group(self) -> &'static str {
        self.api_version().split_once('/').map_or("", |(group, _)| group)
    }

    pub fn as_str(self) -> &'static str {
        self.names().1
    }

    pub fn plural(self) -> &'static str {
        self.names().2
    }

    pub fn is_namespaced(self) -> bool {
        !matches!(self, Self::ClusterWorkflowTemplate | Self::Namespace)
    }

    /// Reads an object's `kind`.
    pub fn parse(text: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.as_str() == text)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl From<ObjectKind> for Kind {
    fn from(kind: ObjectKind) -> Self {
        match kind {
            ObjectKind::WorkflowTemplate => Self::WorkflowTemplate,
            ObjectKind::ClusterWorkflowTemplate => Self::ClusterWorkflowTemplate,
            ObjectKind::ConfigMap => Self::ConfigMap,
        }
    }
}

/// The default selects everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection {
    /// `None` for all.
    pub namespace: Option<String>,
    /// A label selector, as `kubectl -l` takes it.
    pub labels: String,
    /// A field selector, such as `metadata.name=x`.
    pub fields: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Paging {
    pub limit: Option<u32>,
    /// The `next` of the page before.
    pub after: Option<String>,
}

impl Paging {
    /// The page size of Kubernetes' own clients.
    pub const USUAL_LIMIT: u32 = 500;
    /// Of a page with more than one object, as JSON. It takes ten times as much once it is parsed.
    pub const MAX_BYTES: usize = 4 << 20;
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Count {
    /// `None` if the server does not say.
    pub objects: Option<u64>,
    /// The moment at which they were counted.
    pub resource_version: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Page {
    pub items: Vec<Value>,
    /// Kubernetes' `continue`. `None` on the last page.
    pub next: Option<String>,
    pub resource_version: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Preconditions {
    pub uid: Option<String>,
    pub resource_version: Option<String>,
}

impl Preconditions {
    pub fn uid(uid: impl Into<String>) -> Self {
        Self { uid: Some(uid.into()), resource_version: None }
    }
}

/// Something that a caller wants to do.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    /// Kubernetes' verb: `get`, `list`, `watch`, `create`, `update`, `patch` or `delete`.
    pub verb: &'static str,
    pub kind: Kind,
    /// Such as `log`.
    pub subresource: Option<&'static str>,
    /// `None` for all namespaces.
    pub namespace: Option<String>,
    pub name: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    Allowed,
    /// No token, or one that Kubernetes does not accept.
    Unauthenticated,
    /// A known user without the right, and the authorizer's reason, which may be empty.
    Forbidden(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct User {
    pub name: String,
    pub groups: Vec<String>,
}
