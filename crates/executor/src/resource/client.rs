//! The Kubernetes API, as far as `resource` steps need it.

use std::env;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;
use tiphys_artifacts::{Patience, Retries};
use tiphys_model::json::list;

use crate::net::{self, escape};
use crate::pod::text;

pub const JSON: &str = "application/json";
pub const MERGE_PATCH: &str = "application/merge-patch+json";

/// Longer than the API server's own limit of a minute, so the connection is dead.
const TIMEOUT: Duration = Duration::from_secs(70);

pub struct Cluster {
    client: kube::Client,
    patience: Arc<dyn Patience>,
}

/// A kind of object, and where the API serves it.
pub struct Kind {
    prefix: String,
    plural: String,
    pub namespaced: bool,
}

impl Cluster {
    /// Never by `~/.kube/config`: a local run must not reach a cluster that nobody pointed it to.
    pub async fn connect(patience: Arc<dyn Patience>) -> Result<Self> {
        let mut config = match env::var_os("KUBECONFIG") {
            Some(_) => kube::Config::from_kubeconfig(&kube::config::KubeConfigOptions::default()).await?,
            None => {
                kube::Config::incluster().context("there is no service account token, and no KUBECONFIG")?
            }
        };
        // It would repeat a create that may have happened.
        config.default_retry = false;
        Ok(Self { client: config.try_into()?, patience })
    }

    /// Repeats a request through passing trouble. A create is repeated only if it surely had no effect.
    pub async fn send(&self, method: &str, path: &str, body: Option<(&str, &Value)>) -> Result<Value> {
        let repeatable = method != "POST" && body.is_none_or(|(_, body)| !body.is_array());
        let mut retries = Retries::new(&*self.patience, "the API server");
        loop {
            let (kind, bytes) =
                body.map_or((JSON, Vec::new()), |(kind, body)| (kind, body.to_string().into_bytes()));
            let request =
                http::Request::builder().method(method).uri(path).header("content-type", kind).body(bytes)?;
            let error = match tokio::time::timeout(TIMEOUT, self.client.request_text(request)).await {
                Ok(Ok(answer)) => return Ok(serde_json::from_str(&answer)?),
                Ok(Err(kube::Error::Api(status))) => {
                    Refusal { code: status.code, message: status.message }.into()
                }
                Ok(Err(error)) => anyhow::Error::from(error),
                Err(_) => anyhow!("the API server did not answer in {} s", TIMEOUT.as_secs()),
            };
            let never_sent = error.chain().filter_map(|cause| cause.downcast_ref::<std::io::Error>());
            let never_sent = never_sent
                .map(std::io::Error::kind)
                .any(|kind| kind == std::io::ErrorKind::ConnectionRefused);
            let again = never_sent || status(&error) == Some(429) || repeatable && is_passing(&error);
            if !(again && retries.pause(&error.root_cause().to_string()).await) {
                return Err(error);
            }
        }
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        self.send("GET", path, None).await
    }

    pub async fn kind_of(&self, object: &Value) -> Result<Kind> {
        let (Some(version), Some(kind)) = (text(&object["apiVersion"]), text(&object["kind"])) else {
            bail!("the manifest needs an apiVersion and a kind");
        };
        let found = self.find(version, |resource| resource["kind"] == kind).await?;
        found.with_context(|| format!("the server has no kind {kind} in {version}"))
    }

    /// By any of the names that kubectl takes: `pod`, `pods`, `po`, `jobs.batch`.
    pub async fn kind_named(&self, given: &str) -> Result<Kind> {
        let (name, group) = given.split_once('.').map_or((given, None), |(name, group)| (name, Some(group)));
        let is_named = |resource: &Value| {
            let names = ["name", "singularName", "kind"].map(|field| &resource[field]);
            names
                .into_iter()
                .chain(list(&resource["shortNames"]))
                .filter_map(text)
                .any(|each| each.eq_ignore_ascii_case(name))
        };
        let groups = self.get("/apis").await?;
        let wanted =
            list(&groups["groups"]).iter().filter(|each| group.is_none_or(|group| each["name"] == group));
        let versions = wanted.filter_map(|each| text(&each["preferredVersion"]["groupVersion"]));
        for version in group.is_none().then_some("v1").into_iter().chain(versions) {
            if let Some(kind) = self.find(version, is_named).await? {
                return Ok(kind);
            }
        }
        bail!("the server has no resource type {given:?}")
    }

    async fn find(&self, version: &str, wanted: impl Fn(&Value) -> bool) -> Result<Option<Kind>> {
        let prefix = format!("/{}/{version}", if version.contains('/') { "apis" } else { "api" });
        let resources = found(self.get(&prefix).await)?.unwrap_or_default();
        Ok(list(&resources["resources"]).iter().filter(|resource| wanted(resource)).find_map(|resource| {
            let plural = text(&resource["name"]).filter(|name| !name.contains('/'))?.to_owned();
            Some(Kind { prefix: prefix.clone(), plural, namespaced: resource["namespaced"] == true })
        }))
    }
}

impl Kind {
    pub fn collection(&self, namespace: &str) -> String {
        let Self { prefix, plural, .. } = self;
        if self.namespaced {
            format!("{prefix}/namespaces/{}/{plural}", escape(namespace))
        } else {
            format!("{prefix}/{plural}")
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Refusal {
    code: u16,
    message: String,
}

fn status(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref::<Refusal>().map(|refusal| refusal.code)
}

pub fn is_passing(error: &anyhow::Error) -> bool {
    status(error).map_or_else(|| net::is_passing(error.as_ref()), |code| code == 429 || code >= 500)
}

/// Turns NotFound into `None`.
pub fn found(answer: Result<Value>) -> Result<Option<Value>> {
    match answer {
        Err(error) if status(&error) == Some(404) => Ok(None),
        answer => answer.map(Some),
    }
}
