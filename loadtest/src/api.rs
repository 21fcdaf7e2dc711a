//! Plain JSON requests to the Kubernetes API.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use http::Method;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::Value;

use crate::runtime::block_on;

/// Longer than the API server's own limit of a minute, so that it answers first.
const TIMEOUT: Duration = Duration::from_secs(90);
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(250);

pub fn pods_path(namespace: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/pods")
}

pub fn workflows_path(namespace: &str) -> String {
    format!("/apis/argoproj.io/v1alpha1/namespaces/{namespace}/workflows")
}

/// A client for the cluster that a kubeconfig file names. It never retries by itself.
pub async fn connect(kubeconfig: &Path) -> Result<kube::Client> {
    let file = Kubeconfig::read_from(kubeconfig)?;
    let mut config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    config.default_retry = false;
    config.proxy_url = None;
    // On loopback it only costs CPU.
    config.disable_compression = true;
    Ok(config.try_into()?)
}

/// A request that did not succeed.
#[derive(Debug)]
pub struct Failure {
    /// The HTTP status. `None` when no answer came, so the request may have taken effect.
    pub code: Option<u16>,
    pub message: String,
}

impl Failure {
    pub fn is_transient(&self) -> bool {
        self.code.is_none_or(|code| code == 429 || code >= 500)
    }

    /// The object is gone, or is not in the state that the request named.
    pub fn is_outdated(&self) -> bool {
        matches!(self.code, Some(404 | 409))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code {
            Some(code) => write!(f, "HTTP {code}: {}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

impl std::error::Error for Failure {}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self { code: Some(status.code), message: status.message },
            other => Self { code: None, message: other.to_string() },
        }
    }
}

#[derive(Debug, Default)]
struct Written {
    pods: AtomicU64,
    workflows: AtomicU64,
}

/// Clones share their connections and their count of writes.
#[derive(Clone)]
pub struct Api {
    client: kube::Client,
    written: Arc<Written>,
    accept: &'static str,
}

impl fmt::Debug for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Api").finish_non_exhaustive()
    }
}

impl Api {
    pub fn connect(kubeconfig: &Path) -> Result<Self> {
        let client =
            block_on(connect(kubeconfig)).with_context(|| format!("reading {}", kubeconfig.display()))?;
        Ok(Self { client, written: Arc::default(), accept: "*/*" })
    }

    /// For requests about one object, of which the answers then have only the metadata.
    pub(crate) fn answered_with_metadata(self) -> Self {
        Self { accept: "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1", ..self }
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        self.json(Method::GET, path, None)
    }

    pub fn create(&self, collection: &str, object: &Value) -> Result<Value> {
        self.json(Method::POST, collection, Some(object))
    }

    /// Leaves an object of the same name as it is.
    pub fn create_if_absent(&self, collection: &str, object: &Value) -> Result<()> {
        match self.create(collection, object) {
            Err(error) if error.downcast_ref::<Failure>().is_some_and(|it| it.code == Some(409)) => Ok(()),
            result => result.map(drop),
        }
    }

    /// A JSON merge patch.
    pub fn patch(&self, path: &str, patch: &Value) -> Result<Value> {
        self.json(Method::PATCH, path, Some(patch))
    }

    pub fn delete(&self, path: &str) -> Result<Value> {
        self.json(Method::DELETE, path, None)
    }

    /// Sends one request and returns the body of its successful reply. An error holds a [`Failure`].
    pub fn request(&self, method: Method, path: &str, body: Option<&Value>) -> Result<String> {
        block_on(self.send(&method, path, body)).with_context(|| format!("{method} {path}"))
    }

    fn json(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        Ok(serde_json::from_str(&self.request(method, path, body)?)?)
    }

    /// How many writes of pods and of Workflows this client has made, without subresources.
    pub(crate) fn written(&self) -> (u64, u64) {
        (self.written.pods.load(Ordering::Relaxed), self.written.workflows.load(Ordering::Relaxed))
    }

    pub(crate) async fn send(
        &self,
        method: &Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<String, Failure> {
        let mut request = build(method, path, body)?;
        request.headers_mut().insert(http::header::ACCEPT, http::HeaderValue::from_static(self.accept));
        let reply = match tokio::time::timeout(TIMEOUT, self.client.request_text(request)).await {
            Ok(reply) => reply.map_err(Failure::from),
            Err(_) => Err(Failure { code: None, message: format!("no answer in {TIMEOUT:?}") }),
        };
        if method != Method::GET && !matches!(reply, Err(Failure { code: None, .. })) {
            self.count_write(path);
        }
        reply
    }

    /// Repeats a request until the API server gives a definite answer. It must be safe to repeat.
    pub(crate) async fn insist(
        &self,
        method: &Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<String, Failure> {
        loop {
            match self.send(method, path, body).await {
                Err(failure) if failure.is_transient() => tokio::time::sleep(RETRY_PAUSE).await,
                definite => return definite,
            }
        }
    }

    pub(crate) async fn stream(&self, path: &str) -> Result<impl futures::AsyncBufRead + use<>, Failure> {
        Ok(self.client.request_stream(build(&Method::GET, path, None)?).await?)
    }

    fn count_write(&self, path: &str) {
        let Some((_, namespaced)) = path.split_once("/namespaces/") else { return };
        let mut parts = namespaced.split('/').skip(1);
        let counter = match (parts.next(), parts.nth(1)) {
            (Some("pods"), None) => &self.written.pods,
            (Some("workflows"), None) => &self.written.workflows,
            _ => return,
        };
        counter.fetch_add(1, Ordering::Relaxed);
    }
}

fn build(method: &Method, path: &str, body: Option<&Value>) -> Result<http::Request<Vec<u8>>, Failure> {
    let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
    let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
    let request = http::Request::builder().method(method).uri(path).header("content-type", kind).body(body);
    request.map_err(|error| Failure { code: Some(400), message: error.to_string() })
}
