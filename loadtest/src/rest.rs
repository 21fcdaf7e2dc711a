//! Tiphys's REST API, from a client that can also stop reading.

use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use http::Method;
use serde_json::{Value, json};

use crate::runtime::block_on;
use crate::stack::PATIENCE;

/// A stalled reply keeps its connection, so this has no timeout of its own.
static CLIENT: LazyLock<reqwest::Client> = LazyLock::new(|| {
    let plain = reqwest::Client::builder().no_proxy().tls_certs_only([]);
    plain.build().expect("a client without TLS roots can be built")
});

#[derive(Clone, Debug)]
pub struct Rest {
    pub url: String,
    pub token: String,
    pub namespace: String,
}

/// A reply that has begun, and whose body nobody reads.
#[derive(Debug)]
pub struct Stalled(reqwest::Response);

impl Rest {
    /// The path of the namespace's workflows.
    pub fn workflows(&self) -> String {
        format!("/api/v1/workflows/{}", self.namespace)
    }

    /// The path of their watch.
    pub fn events(&self) -> String {
        format!("/api/v1/workflow-events/{}", self.namespace)
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        self.send(Method::GET, path, None)
    }

    /// Returns the Workflow's name.
    pub fn submit(&self, workflow: &Value) -> Result<String> {
        let made = self.send(Method::POST, &self.workflows(), Some(&json!({"workflow": workflow})))?;
        Ok(made["metadata"]["name"].as_str().context("the new Workflow has no name")?.to_owned())
    }

    pub fn terminate(&self, name: &str) -> Result<()> {
        self.send(Method::PUT, &format!("{}/{name}/terminate", self.workflows()), None).map(drop)
    }

    /// What `tiphys get -o json` prints.
    pub fn summary(&self, name: &str) -> Result<Value> {
        self.get(&format!("/tiphys/v1/runs/{}/{name}", self.namespace))
    }

    /// `None` until the Workflow has ended.
    pub fn final_phase(&self, name: &str) -> Result<Option<String>> {
        let workflow = self.get(&format!("{}/{name}?fields=status.phase", self.workflows()))?;
        let phase = workflow["status"]["phase"].as_str();
        Ok(phase.filter(|phase| matches!(*phase, "Succeeded" | "Failed" | "Error")).map(Into::into))
    }

    /// Asks, and then stops reading.
    pub fn stall(&self, path: &str) -> Result<Stalled> {
        block_on(self.open(Method::GET, path, None)).map(Stalled)
    }

    fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        block_on(async {
            let reply = self.open(method, path, body).await?;
            Ok(tokio::time::timeout(PATIENCE, reply.json()).await??)
        })
    }

    async fn open(&self, method: Method, path: &str, body: Option<&Value>) -> Result<reqwest::Response> {
        let mut request = CLIENT.request(method, format!("{}{path}", self.url)).bearer_auth(&self.token);
        if let Some(body) = body {
            request = request.json(body);
        }
        let reply = tokio::time::timeout(PATIENCE, request.send()).await??;
        let status = reply.status();
        ensure!(status.is_success(), "{path}: {status}: {}", reply.text().await.unwrap_or_default());
        Ok(reply)
    }
}

impl Stalled {
    /// Reads on, one JSON object a line, until `take` has had enough.
    pub fn resume(mut self, mut take: impl FnMut(Value) -> bool + Send) -> Result<()> {
        block_on(async {
            let mut unread = Vec::new();
            while let Some(chunk) = tokio::time::timeout(PATIENCE, self.0.chunk()).await?? {
                for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
                    unread.extend_from_slice(piece);
                    if piece.ends_with(b"\n") && !take(serde_json::from_slice(&std::mem::take(&mut unread))?)
                    {
                        return Ok(());
                    }
                }
            }
            bail!("the server has ended the stream")
        })
    }
}
