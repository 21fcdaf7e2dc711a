//! A server with one running workflow, whose pods' logs are counted as they are read.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use async_trait::async_trait;
use axum::body::Bytes;
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tempfile::TempDir;
use tiphys_api::{Authentication, Config, LocalToken};
use tiphys_cluster::{DeletePod, Kind, LogOptions, Logs, NewPod, Objects, PodFilter, Pods, Result, Watch};
use tiphys_local::{Files, StateDir};
use tiphys_model::pod::{PodRef, PodView};
use tiphys_model::{Slot, labels};
use tiphys_store::Store;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream};

/// Only so that a hang ends. Nothing is timed.
const PATIENCE: Duration = Duration::from_secs(120);

/// A log's chunks, by their number.
pub type Script = fn(usize) -> Option<Bytes>;

pub struct Server {
    address: SocketAddr,
    token: String,
    pods: Arc<ScriptedLogs>,
    _folder: TempDir,
}

/// A response whose head has been read. Its body is read only when the test asks.
pub struct Response {
    pub status: u16,
    pub body: BufReader<TcpStream>,
}

impl Server {
    /// The workflow is `wf`, and its pods are `pod-0` and so on. A log stays open after its last chunk.
    pub async fn start(pods: usize, script: Script) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let state = StateDir::new(folder.path());
        let store = Store::connect(&format!("sqlite://{}", state.database().display())).await.unwrap();
        let (files, status) = (Files::new(&state), json!({"phase": "Running"}));
        let workflow = json!({"metadata": {"name": "wf"}, "status": status});
        files.create(Kind::Workflow, "ns", &workflow).await.unwrap();
        for pod in 0..pods {
            let metadata = json!({"name": format!("pod-{pod}"), "labels": {labels::WORKFLOW: "wf"}});
            files.create(Kind::Pod, "ns", &json!({"metadata": metadata, "status": status})).await.unwrap();
        }

        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, local) = (listener.local_addr().unwrap(), LocalToken::random());
        let token = local.url(address).split_once("#token=").unwrap().1.to_owned();
        let config = Config { authentication: Authentication::Local(local), ..Config::default() };
        let pods = Arc::new(ScriptedLogs { script, opened: Mutex::default() });
        let router = tiphys_api::router(config, store, Arc::new(files), pods.clone());
        tokio::spawn(tiphys_api::serve(listener, router, None, Default::default()));
        Self { address, token, pods, _folder: folder }
    }

    /// HTTP/1.0, so that a stream comes without the lengths of its chunks.
    pub async fn get(&self, path: &str) -> Response {
        let socket = TcpSocket::new_v4().unwrap();
        // Or the kernel would read megabytes for a client that reads nothing.
        socket.set_recv_buffer_size(128 << 10).unwrap();
        let mut body = BufReader::new(socket.connect(self.address).await.unwrap());
        let request = format!("GET {path} HTTP/1.0\r\nAuthorization: Bearer {}\r\n\r\n", self.token);
        body.write_all(request.as_bytes()).await.unwrap();
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(body.read_line(&mut head).await.unwrap(), 0, "{head}");
        }
        Response { status: head.split(' ').nth(1).unwrap().parse().unwrap(), body }
    }

    /// For each log that is open, oldest first, the bytes that the server has taken from it.
    pub fn open_logs(&self) -> Vec<usize> {
        let opened = self.pods.opened.lock().unwrap();
        opened.iter().filter_map(Weak::upgrade).map(|taken| taken.load(Ordering::Relaxed)).collect()
    }

    pub async fn wait_for_open_logs(&self, count: usize) {
        eventually(async || self.open_logs().len() == count).await;
    }
}

impl Response {
    pub async fn next_json(&mut self) -> Value {
        let mut line = String::new();
        tokio::time::timeout(PATIENCE, self.body.read_line(&mut line)).await.unwrap().unwrap();
        serde_json::from_str(&line).unwrap()
    }

    pub async fn next_log_line(&mut self) -> String {
        self.next_json().await["result"]["content"].as_str().unwrap().into()
    }
}

pub async fn eventually(mut holds: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(PATIENCE, wait).await.expect("it never happened");
}

struct ScriptedLogs {
    script: Script,
    /// Each counter lives for as long as its log is open.
    opened: Mutex<Vec<Weak<AtomicUsize>>>,
}

const ONLY_LOGS: &str = "the API reads only the logs of pods";

#[async_trait]
impl Pods for ScriptedLogs {
    async fn logs(&self, _: &str, _: &str, _: LogOptions) -> Result<Logs> {
        let taken = Arc::new(AtomicUsize::new(0));
        self.opened.lock().unwrap().push(Arc::downgrade(&taken));
        let chunks = stream::iter((0..).map_while(self.script)).chain(stream::pending());
        Ok(chunks.inspect(move |chunk| _ = taken.fetch_add(chunk.len(), Ordering::Relaxed)).map(Ok).boxed())
    }

    async fn create(&self, _: &str, _: &Value, _: Slot, _: &str) -> Result<NewPod> {
        unreachable!("{ONLY_LOGS}")
    }

    async fn get(&self, _: &str, _: &str) -> Result<PodView> {
        unreachable!("{ONLY_LOGS}")
    }

    async fn start(&self, _: &str, _: &PodRef) -> Result<()> {
        unreachable!("{ONLY_LOGS}")
    }

    async fn expire(&self, _: &str, _: &PodRef) -> Result<()> {
        unreachable!("{ONLY_LOGS}")
    }

    async fn release(&self, _: &str, _: &PodRef) -> Result<()> {
        unreachable!("{ONLY_LOGS}")
    }

    async fn delete(&self, _: &str, _: &PodRef, _: DeletePod) -> Result<()> {
        unreachable!("{ONLY_LOGS}")
    }

    fn watch(&self, _: PodFilter) -> Watch<PodView> {
        unreachable!("{ONLY_LOGS}")
    }
}
